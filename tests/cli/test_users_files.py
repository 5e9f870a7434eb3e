"""No command replaces a file that the user made or edited."""

import json
from pathlib import Path

import pytest

from sparse_dit.cli import main

TINY = ["--frames=1", "--height=24", "--width=24", "--steps=2", "--sparsity=0.4"]
COMMANDS = {
    "generate": ["generate", *TINY, "--output=out/mine.mp4"],
    "accuracy": ["accuracy", *TINY, "--sink-frames=0", "--per-layer", "--min-psnr=1", "--output=out"],
    "latency": ["latency", *TINY, "--repeats=1", "--output=out/mine.json"],
    "kernels": ["kernels", "--shape=1x512x16", "--sparsity=0.5", "--parts=operator", "--repeats=1", "--output=out"],
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_file_under_any_name_that_a_command_writes_is_kept(command):
    status = main([*COMMANDS[command], "--device=cpu"])
    Path("out/results.json").unlink(missing_ok=True)
    names = [*contents(), Path("out/.lock")]
    for path in names:
        path.write_text(f"my own {path}")
    assert main([*COMMANDS[command], "--device=cpu"]) == status < 2
    assert {f"my own {path}".encode() for path in names} <= set(contents().values())
    assert not any(path.read_bytes().startswith(b"my own") for path in names if path.name != ".lock")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("generate", "mine.settings.yaml"),
        ("generate", "mine.png"),
        ("accuracy", "results.csv"),
        ("accuracy", "report.html"),
    ],
)
def test_our_own_file_is_replaced_until_the_user_edits_it(command, name):
    words = [word for word in COMMANDS[command] if "min-psnr" not in word]
    assert main(words) == 0
    names = contents().keys()
    assert main([*words, "--seed=1"]) == 0
    assert [path for path in contents().keys() - names if "earlier" in path.name] == []
    Path("out", name).write_bytes(edited := Path("out", name).read_bytes() + b"# my note\n")
    assert main(words) == 0
    assert Path("out", name).with_stem(f"{Path(name).stem}-earlier-1").read_bytes() == edited


def test_a_gif_does_not_take_the_settings_of_an_mp4_of_the_same_name():
    for seed, name in enumerate(("mine.mp4", "mine.gif")):
        assert main(["generate", *TINY, "--frames=2", f"--seed={seed}", f"--output=out/{name}"]) == 0
    assert "seed: 0" in Path("out/mine.settings-earlier-1.yaml").read_text()
    assert json.loads(Path("out/mine.stats.json").read_text())["clip"]["file"] == "mine.gif"


def test_a_link_in_the_way_is_moved_and_its_target_is_left_alone():
    Path("out").mkdir()
    Path("notes.csv").write_text("mine")
    Path("out/results.csv").symlink_to(Path("notes.csv").absolute())
    assert main(COMMANDS["accuracy"]) < 2
    assert Path("notes.csv").read_text() == Path("out/results-earlier-1.csv").read_text() == "mine"
