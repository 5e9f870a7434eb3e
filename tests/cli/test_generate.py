import json
import os
import subprocess
import sys
from pathlib import Path

import diffusers
import imageio_ffmpeg
import numpy as np
import pytest
import saved_pipes
import torch
from PIL import Image

from sparse_dit import SparseConfig
from sparse_dit.cli import main
from sparse_dit.config import read_config
from sparse_dit.demo.vocabulary import DEFAULT_PROMPT
from sparse_dit.tools.loading import checkpoints as loading

SMALL_DEMO = ["--frames", "4", "--height", "72", "--width", "96", "--steps", "2", "--min-tokens", "0", "--device=cpu"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    parent = tmp_path_factory.mktemp("models")
    return lambda name: str(saved_pipes.save(name, parent))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def record(stem="outputs/clip"):
    return json.loads(Path(f"{stem}.stats.json").read_text())


@pytest.mark.parametrize("name", ["wan_t2v", "wan_i2v", "hunyuan_video", "cogvideox"])
def test_a_saved_pipeline_makes_a_sparse_clip(name, models, capsys):
    image = ["--image", str(saved_pipes.save_picture(Path("start.png")))] if name == "wan_i2v" else []
    assert main(["generate", "--model", models(name), "--prompt", "a cat", *image, *saved_pipes.FLAGS]) == 0
    header, *frames = imageio_ffmpeg.read_frames("outputs/clip.mp4")
    assert (len(frames), header["size"]) == (saved_pipes.FRAMES, (saved_pipes.WIDTH, saved_pipes.HEIGHT))
    assert header["fps"] == {"hunyuan_video": 24, "cogvideox": 8}.get(name, 16)
    assert record()["format_version"] == 1 and record()["stats"]["sparse_calls"] > 0
    assert SparseConfig.from_yaml("outputs/clip.settings.yaml").sparsity == 0.4
    assert "achieved sparsity" in capsys.readouterr().out


def test_an_image_at_sparsity_0_is_the_stock_pipelines(models):
    flags = ["--height=64", "--width=96", "--steps=2", "--guidance=2", "--seed=5", "--sparsity=0", "--device=cpu"]
    assert main(["generate", "--model", models("flux"), "--prompt", "a cat", *flags, "--output", "new/cat.mp4"]) == 0
    stock = diffusers.FluxPipeline.from_pretrained(models("flux"))
    seeded = torch.Generator().manual_seed(5)
    expected = stock("a cat", height=64, width=96, num_inference_steps=2, guidance_scale=2, generator=seeded).images[0]
    np.testing.assert_array_equal(Image.open("new/cat.png"), expected)


def test_the_saved_settings_repeat_the_clip_without_replacing_it():
    assert main(["generate", *SMALL_DEMO, "--prompt", "a blue star", "--seed", "4", "--sparsity", "50%"]) == 0
    assert main(["generate", "--config", "outputs/clip.settings.yaml", "--device", "cpu"]) == 0
    assert record()["stats"]["sparse_calls"] == 5
    assert Path("outputs/clip-2.mp4").read_bytes() == Path("outputs/clip.mp4").read_bytes()
    assert Path("outputs/clip-2.settings.yaml").read_text() == Path("outputs/clip.settings.yaml").read_text()


def test_saved_paths_work_from_another_folder(models, monkeypatch):
    picture = saved_pipes.save_picture(Path("start.png"))
    flags = ["--prompt=a", f"--image={picture}", "--height=32", "--width=32", "--frames=1", "--steps=1"]
    assert main(["generate", "--model", os.path.relpath(models("wan_ti2v")), *flags]) == 0
    monkeypatch.chdir("outputs")
    assert main(["generate", "--config", "clip.settings.yaml", "--output", "again.png"]) == 0
    assert Path("again.png").read_bytes() == Path("clip.png").read_bytes()


TINY = ["--height=32", "--width=32", "--frames=5", "--steps=2", "--min-tokens=9999"]


def test_a_prompt_file_gives_a_clip_for_each_row_that_its_settings_repeat(models, monkeypatch):
    for seed, name in enumerate(("a.png", "b.png")):
        saved_pipes.save_picture(Path(name), seed)
    Path("rows.csv").write_text("prompt,image,seed\na cat,a.png,7\na dog,b.png,\n")
    flags = ["--model", models("wan22_i2v"), "--prompts=rows.csv", "--last-image=a.png", "--seed=3", *TINY]
    flags += [f"--lora={saved_pipes.save_lora(Path('style.safetensors'))}:2", "--call", "guidance_scale_2=9"]
    assert main(["generate", *flags, "--output", "one.mp4"]) == 2
    assert main(["generate", *flags]) == 0
    monkeypatch.chdir("outputs")
    saved = [read_config(f"{stem}.settings.yaml").generation for stem in ("clip", "clip-2")]
    rows = [(each["prompt"], Path(each["image"]).name, each["seed"]) for each in saved]
    assert rows == [("a cat", "a.png", "7"), ("a dog", "b.png", "3")]
    changes = [[], ["--call=guidance_scale_2=1"], ["--lora=../style.safetensors"], ["--last-image=../b.png"]]
    for change in changes:
        assert main(["generate", "--config=clip-2.settings.yaml", "--output=again.mp4", *change]) == 0
        assert (Path("again.mp4").read_bytes() == Path("clip-2.mp4").read_bytes()) == (not change)


def test_only_the_flag_runs_a_set_up(capsys):
    Path("serve.py").write_text("print('imported')\ndef prepare(pipe):\n    print(type(pipe).__name__)\nfail = len\n")
    tiny = ["--frames=1", "--height=12", "--width=12", "--steps=1"]
    assert main(["generate", *tiny, "--setup", "serve.py:prepare"]) == 0
    assert "DemoPipeline" in capsys.readouterr().out
    assert main(["generate", "--config", "outputs/clip.settings.yaml"]) == 2
    printed = capsys.readouterr()
    assert "imported" not in printed.out and "cannot name code to run" in printed.err
    assert main(["generate", "--config", "outputs/clip.settings.yaml", "--setup", "serve.py:fail"]) == 2
    assert "serve.py: TypeError" in capsys.readouterr().err


def test_a_run_that_ends_while_another_is_running_keeps_its_clip(monkeypatch):
    tiny, load = ["--frames=2", "--height=12", "--width=12", "--steps=1"], loading.load_pipeline

    def let_another_finish(plan):
        monkeypatch.setattr(loading, "load_pipeline", load)
        assert main(["generate", *tiny, "--seed=2"]) == 0
        return load(plan)

    monkeypatch.setattr(loading, "load_pipeline", let_another_finish)
    assert main(["generate", *tiny, "--seed=1"]) == 0
    seeds = [read_config(f"outputs/{stem}.settings.yaml").generation["seed"] for stem in ("clip", "clip-2")]
    assert seeds == ["2", "1"] and len(list(Path("outputs").iterdir())) == 6


@pytest.mark.parametrize(
    ("settings", "warned"), [([], True), (["--sparsity=0", "--top-p=0.9"], True), (["--sparsity=0"], False)]
)
def test_a_run_that_should_have_been_sparse_says_so(settings, warned, capsys):
    assert main(["generate", "--frames=1", "--height=12", "--width=12", "--steps=2", "--min-tokens=5", *settings]) == 0
    assert ("No call was sparse" in capsys.readouterr().out) == warned


@pytest.mark.parametrize(
    ("model", "words", "expected"),
    [
        (None, ["--sparsity", "1"], "below 1"),
        (None, ["--prompt", "a red cat"], "ball, square, triangle"),
        (None, ["--prompt", "notes.txt"], "use --prompts"),
        (None, ["--negative-prompt", "blurry", "--guidance", "2"], "'blurry'"),
        (None, ["--negative-prompt", "blue"], "raise --guidance"),
        (None, ["--height", "100"], "96 or 102"),
        (None, ["--image", "start.png"], "does not take --image"),
        (None, ["--output", "notes.txt/clip.mp4"], "cannot write"),
        (None, ["--output", "clip.png"], "one frame"),
        (None, ["--output", "clip.avi"], ".mp4"),
        (None, ["--device", "cuda:99"], "cuda"),
        (None, ["--ulysses", "2"], "torchrun --nproc-per-node 2"),
        (None, ["--model", "./absent", "--prompt", "a"], "no folder"),
        (None, ["--model", ".", "--prompt", "a"], "no model_index.json"),
        (None, ["--model", "notes.txt", "--prompt", "a"], "is a file"),
        (None, ["--call", "num_frame=3"], "did you mean num_frames"),
        (None, ["--call", "num_frames=3"], "its own flag, --frames"),
        (None, ["--call", "generator=3"], "the seed sets it"),
        (None, ["--call", "3"], "NAME=VALUE"),
        (None, ["--lora", "notes.txt"], "takes no LoRA"),
        (None, ["--setup", "serve.py"], "FILE.py:FUNCTION"),
        (None, ["--setup", "absent.py:prepare"], "no file"),
        (None, ["--setup", "notes.txt:prepare"], "SyntaxError"),
        (None, ["--last-image", "start.png"], "does not take --last-image"),
        ("wan_t2v", ["--prompt", "a", "--lora", "absent.safetensors"], "no file"),
        ("wan_t2v", ["--prompt", "a", "--lora", "notes.txt"], "not a file of weights"),
        ("wan_t2v", [], "--prompt"),
        ("wan_t2v", ["--prompt", "a", "--image", "start.png"], "image-to-video checkpoint"),
        ("wan_i2v", ["--prompt", "a"], "add --image"),
        ("wan_i2v", ["--prompt", "a", "--image", "absent.png"], "no file"),
        ("wan_i2v", ["--prompt", "a", "--image", "notes.txt"], "PNG or JPEG"),
        ("hunyuan_video", ["--prompt", "a", "--negative-prompt", "b"], "would ignore"),
        ("flux", ["--prompt", "a", "--frames", "9"], "does not take --frames"),
    ],
)
def test_a_mistake_stops_it_before_any_weights_load(model, words, expected, models, monkeypatch, capsys):
    words = ["--model", models(model), *words] if model else words
    saved_pipes.save_picture(Path("start.png"))
    Path("notes.txt").write_text("not a picture")
    monkeypatch.setattr(loading, "load_pipeline", lambda plan: pytest.fail("the weights were loaded"))
    capsys.readouterr()
    assert main(["generate", *words]) == 2
    message = capsys.readouterr().err
    assert expected in message and message.count("\n") == 1
    assert sorted(path.name for path in Path().iterdir()) == ["notes.txt", "start.png"]


@pytest.mark.skipif(not hasattr(diffusers, "ContextParallelConfig"), reason="needs diffusers 0.36")
class TestUlysses:
    @pytest.mark.parametrize(
        ("model", "processes", "degree", "expected"),
        [(None, 2, 1, "write --ulysses 2"), (None, 3, 3, "use one of 1, 2"), ("hunyuan_video", 2, 2, "no context")],
    )
    def test_a_split_that_cannot_work_is_refused(self, model, processes, degree, expected, models, monkeypatch, capsys):
        for name, value in {"WORLD_SIZE": processes, "RANK": 0, "LOCAL_RANK": 0}.items():
            monkeypatch.setenv(name, str(value))
        words = ["--model", models(model), "--prompt", "a"] if model else []
        assert main(["generate", *words, "--device", "cpu", "--ulysses", str(degree)]) == 2
        assert expected in capsys.readouterr().err

    def test_two_processes_make_the_clip_of_one(self):
        flags = [*SMALL_DEMO, "--frames=1", "--height=144", "--width=192", "--sparsity=0.5", "--method=pooled"]
        script = Path(__file__).parents[2] / "scripts" / "generate.py"
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [*torchrun, "--nproc-per-node=2", str(script), *flags, "--ulysses=2"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert done.stdout.count("achieved sparsity") == 1 and len(list(Path("outputs").iterdir())) == 3
        assert main(["generate", *flags, "--output", "one.png"]) == 0
        assert record()["stats"]["sparse_calls"] == record("one")["stats"]["sparse_calls"] == 5
        split, whole = (np.asarray(Image.open(path), dtype=int) for path in ("outputs/clip.png", "one.png"))
        assert np.abs(split - whole).max() <= 1


def test_the_demos_default_prompt_is_printed_and_saved(capsys):
    assert main(["generate", "--frames=1", "--height=12", "--width=12", "--steps=1"]) == 0
    printed = capsys.readouterr().out
    assert f"{DEFAULT_PROMPT!r}, seed 0" in printed and "None" not in printed
    assert read_config("outputs/clip.settings.yaml").generation["prompt"] == DEFAULT_PROMPT


def test_an_earlier_clip_that_is_this_ones_picture_is_kept(models):
    flags = ["--model", models("wan_ti2v"), "--prompt=a", *TINY, "--frames=1", "--output=still.png"]
    assert main(["generate", *flags]) == 0
    first = Path("still.png").read_bytes()
    assert main(["generate", *flags, "--image=still.png"]) == 0
    assert Path("still-earlier-1.png").read_bytes() == first
