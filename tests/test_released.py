"""The two promises: programs written for a release keep working, and what it stored keeps opening.

The files in data/released were written by commit 968a934, and those in its format_2 by commit 0c01b39. They are never
to be written again.
"""

import csv
import functools
import gzip
import inspect
import json
import pickle
import pickletools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sparse_dit
from sparse_dit import SparseAttention, SparseAttnProcessor, SparseConfig
from sparse_dit.cli import main
from sparse_dit.tools.accuracy.identity import Case
from sparse_dit.tools.accuracy.store import open_store

RELEASED = Path(__file__).parent / "data" / "released"
FOLDERS = RELEASED, RELEASED / "format_2"
INTERFACES = [json.loads((folder / "interface.json").read_text()) for folder in FOLDERS]


@pytest.fixture(params=FOLDERS, ids=["format 1", "format 2"])
def release(request):
    return request.param


@pytest.mark.parametrize("name", sorted({name for interface in INTERFACES for name in interface["signatures"]}))
def test_a_released_call_still_binds_to_the_same_parameters(name):
    parameters = inspect.signature(functools.reduce(getattr, name.split("."), sparse_dit)).parameters.values()
    current = {p.name: (p.kind.name, None if p.default is p.empty else repr(p.default)) for p in parameters}
    for signature in filter(None, (interface["signatures"].get(name) for interface in INTERFACES)):
        released = {parameter: (kind, default) for parameter, kind, default in signature}
        positional = [parameter for parameter, (kind, _) in released.items() if kind.startswith("POSITIONAL")]
        assert list(current)[: len(positional)] == positional
        assert {parameter: current.get(parameter) for parameter in released} == released
        assert all(default is not None for parameter, (_, default) in current.items() if parameter not in released)


@pytest.mark.parametrize("command", INTERFACES[-1]["flags"])
def test_the_released_flags_remain(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    released = {flag for interface in INTERFACES for flag in interface["flags"][command]}
    assert released <= set(capsys.readouterr().out.replace(",", " ").split())


def test_the_released_stats_remain():
    assert {name for interface in INTERFACES for name in interface["stats"]} <= set(
        SparseAttnProcessor().stats().to_dict()
    )


def released_pickle(release):
    return pickle.loads(gzip.decompress((release / "pipeline.pickle.gz").read_bytes()))


def generate(stored):
    return stored["pipe"](generator=torch.Generator().manual_seed(0), **stored["arguments"])[0][0, :2]


def test_a_released_pickle_gives_the_clip_that_it_gave(release):
    stored = released_pickle(release)
    config = SparseConfig(sparsity=0.4, min_tokens=0, sink_frames=0, method="pooled", dense_steps=1)
    if release != RELEASED:
        config = config.replace(dense_layers=[0], budget="row")
        assert stored["processor"].config == stored["attention"].config == config
    assert stored["config"] == config
    assert (stored["stats"].sparse_calls, stored["stats"].to_dict()["precision"]) == (2, "native")
    torch.testing.assert_close(generate(stored), stored["latents"])


@pytest.mark.parametrize("used", [False, True])
def test_a_released_pickle_can_be_detached(release, used):
    stored = released_pickle(release)
    if used:
        generate(stored)
    processor, model = SparseAttnProcessor(), stored["pipe"].transformer
    processor.attach(stored["pipe"])
    processor.detach()
    assert not torch.allclose(generate(stored), stored["latents"], atol=1e-5)
    assert not model._forward_pre_hooks and not model._forward_hooks and "progress_bar" not in vars(stored["pipe"])


@pytest.mark.parametrize("used", [False, True])
def test_a_new_pickle_holds_a_versioned_config_and_no_private_class(release, used):
    stored = released_pickle(release)
    if used:
        generate(stored)
    data = pickle.dumps(stored, protocol=2)
    named = {text for opcode, text, _ in pickletools.genops(data) if opcode.name == "GLOBAL" and "sparse_dit" in text}
    assert b"format_version" in data and {text.split()[0] for text in named} == {"sparse_dit.pickling"}
    torch.testing.assert_close(generate(pickle.loads(data)), stored["latents"])


def test_former_modules_exist_only_once_a_pickle_imports_them():
    program = """
import pickle, sys, sparse_dit
made = lambda: [name for name, each in sys.modules.items() if "sparse_dit" in name and "__file__" not in vars(each)]
assert made() == []
assert pickle.loads(b"csparse_dit.stats\\nStats\\n.").__name__ == "Stats" and made() == ["sparse_dit.stats"]
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[1])


@pytest.mark.parametrize("public_class", [SparseAttention, SparseAttnProcessor])
def test_the_public_objects_pickle_as_their_settings(public_class):
    original = public_class("fast", dense_layers="0-2")
    assert pickle.loads(pickle.dumps(original)).config == original.config


def test_a_released_accuracy_folder_opens_whole_and_keeps_what_it_holds(release, tmp_path):
    folder = shutil.copytree(release / "accuracy", tmp_path / "accuracy")
    saved = json.loads((folder / "results.json").read_text())
    ((key, entry),) = saved["sparse"].items()
    (dense,) = saved["dense"].values()
    size = [saved["conditions"][name] for name in ("frames", "height", "width")]
    with open_store(folder, saved["conditions"], saved["environment"]) as store:
        assert store.results == saved
        assert store.dense(Case(dense["prompt"], dense["seed"])).shape == (*size, 3)
        assert SparseConfig.from_dict(entry["config"]) == SparseConfig.from_yaml(folder / "best.yaml")
        store.entry(SparseConfig(sparsity=0.6))
        store.save()
    assert json.loads((folder / "results.json").read_text())["sparse"][key] == entry


def places(value, path=()):
    """Where a JSON document has values, and of which kinds. Keys that are data, such as reasons, are passed over."""
    if isinstance(value, dict) and "dense_reasons" not in path:
        return {place for key, inner in value.items() for place in places(inner, (*path, key))}
    if isinstance(value, list):
        return {place for inner in value for place in places(inner, (*path, "[]"))}
    return {(path, "number" if type(value) in (int, float) else type(value).__name__)} if value is not None else set()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("clip.stats.json", ["generate", "--config={}/clip.settings.yaml", "--output=clip.mp4"]),
        ("latency.json", ["latency", "--config={}/clip.settings.yaml", "--repeats=1", "--output=."]),
        ("doctor.json", ["doctor", "--json", "--heads=1", "--head-dim=16", "--backend=torch"]),
    ],
)
def test_a_reader_of_a_released_file_finds_all_that_it_held_in_todays(
    release, name, words, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert main([*(word.format(release) for word in words), "--device=cpu"]) == 0
    today = json.loads(Path(name).read_text() if Path(name).exists() else capsys.readouterr().out)
    released = json.loads((release / name).read_text())
    assert today["format_version"] == released["format_version"]
    # Which packages are installed, and whether a time could be told from noise, depend on the machine.
    missing = {path for path, _ in places(released) - places(today) if not {"versions", "ceiling"} & set(path)}
    assert missing == set()


def test_the_released_columns_of_kernels_remain(release, tmp_path):
    flags = ["--shape=2x1600x64", "--sparsity=0.5", "--parts=operator", "--repeats=1", "--device=cpu"]
    assert main(["kernels", *flags, f"--output={tmp_path}"]) == 0
    released, today = (
        list(csv.DictReader((folder / "kernels.csv").read_text("utf-8-sig").splitlines()))
        for folder in (release, tmp_path)
    )
    for old, new in zip(released, today, strict=True):
        assert old.keys() <= new.keys()
        assert all(old[name] == new[name] for name in ("format_version", "shape", "name", "sparsity", "block_shape"))
