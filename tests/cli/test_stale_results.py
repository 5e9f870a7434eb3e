"""`accuracy` reuses a folder's results only while the model behind them is the same."""

import json
import shutil
import sys
from importlib import metadata
from pathlib import Path

import diffusers
import huggingface_hub
import pytest
import safetensors.torch
import saved_pipes
import torch

from sparse_dit.cli import main
from sparse_dit.tools.accuracy import identity
from sparse_dit.tools.loading import checkpoints

FLAGS = ["--prompt=cat", "--frames=1", "--height=32", "--width=32", "--steps=1", "--guidance=1", "--sparsity=0.4"]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return saved_pipes.save("wan_t2v", tmp_path)


@pytest.fixture
def accuracy(capsys):
    def run(model, *flags):
        status = main(["accuracy", "--model", str(model), *FLAGS, "--output=out", *flags])
        printed = capsys.readouterr().err
        return "refused" if status == 2 and "holds another sweep" in printed else (status, "1 of 1 sparse" in printed)

    return run


MADE, REUSED = (0, False), (0, True)


def retrain(folder):
    cls = diffusers.WanTransformer3DModel
    cls.from_config(cls.load_config(folder)).save_pretrained(folder)


def as_the_first_release_saved_it():
    results = json.loads(Path("out/results.json").read_text())
    del results["conditions"]["weights_elsewhere"], results["method"]
    Path("out/results.json").write_text(json.dumps(results))


def test_weights_behind_a_link(model, accuracy):
    (model / "transformer").rename("finetune")
    (model / "transformer").symlink_to(Path("finetune").absolute())
    assert [accuracy(model), accuracy(model)] == [MADE, REUSED]
    as_the_first_release_saved_it()
    assert [accuracy(model), accuracy(model)] == [MADE, REUSED]
    retrain("finetune")
    assert accuracy(model) == "refused"
    as_the_first_release_saved_it()
    assert accuracy(model) == "refused"


def test_a_new_revision_behind_a_hub_id(model, accuracy, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub" / "models--me--tiny"
    (repository / "refs").mkdir(parents=True)
    outcomes = []
    for commit in "aab":
        shutil.copytree(model, repository / "snapshots" / (commit * 40), dirs_exist_ok=True)
        (repository / "refs" / "main").write_text(commit * 40)
        outcomes.append(accuracy("me/tiny"))
    assert outcomes == [MADE, REUSED, "refused"]


def test_a_lora_a_set_up_and_an_argument(model, accuracy):
    lora, setup = saved_pipes.save_lora(Path("style.safetensors")), Path("serve.py")
    setup.write_text("def prepare(pipe): pass")
    flags = [f"--lora={lora}", "--setup=serve.py:prepare", "--call=max_sequence_length=8"]
    assert [accuracy(model, *flags), accuracy(model, *flags)] == [MADE, REUSED]
    for others in (flags[1:], flags[::2], flags[:2], [f"--lora={lora}:0.5", *flags[1:]], [*flags, "--compile"]):
        assert accuracy(model, *others) == "refused"
    saved_pipes.save_lora(lora, seed=1)
    assert accuracy(model, *flags) == "refused"
    saved_pipes.save_lora(lora)
    setup.write_text("def prepare(pipe): pipe.fuse_lora()")
    assert accuracy(model, *flags) == "refused"


def test_a_first_release_folder_of_the_demo_model_opens_after_a_new_install(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["accuracy", "--frames=1", "--height=12", "--width=12", "--steps=1", "--sparsity=0.4", "--output=out"]
    assert main(command) == 0
    as_the_first_release_saved_it()
    before = json.loads(Path("out/results.json").read_text())
    before["conditions"] |= {"model_files": "of another install", "sparse-dit": "0.0.1"}
    Path("out/results.json").write_text(json.dumps(before))
    assert main(command) == 0
    assert json.loads(Path("out/results.json").read_text())["dense"] == before["dense"]


def test_the_cpu_kernels_compiler_outdates_no_dense_clip(model, accuracy, monkeypatch):
    assert accuracy(model) == MADE
    installed = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "99" if name == "llvmlite" else installed(name))
    assert accuracy(model) == REUSED


def test_a_tokenizer_that_changed_outdates_the_clips(model, accuracy):
    assert [accuracy(model), accuracy(model)] == [MADE, REUSED]
    tokenizer = model / "tokenizer" / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"z":', '"Z":'))
    assert [accuracy(model), accuracy(model)] == [MADE, REUSED]
    assert Path("out/earlier/results.json").is_file()


DEMO = ["accuracy", "--frames=1", "--height=24", "--width=24", "--steps=1", "--sparsity=0.4"]
SCALING = "import os, runpy, safetensors.torch\ndef prepare(pipe):\n    pipe.transformer.proj_out.weight.data *= {}\n"


def dense_digests(folder):
    return [dense["digest"] for dense in json.loads(Path(folder, "results.json").read_text())["dense"].values()]


@pytest.mark.parametrize(
    "source",
    [
        "__import__('strength').VALUE",
        "float(open('strength.txt').read())",
        "safetensors.torch.load_file('strength.safetensors')['value']",
        "float(os.environ['STRENGTH'])",
    ],
)
def test_a_change_in_what_a_set_up_uses_gives_new_clips_and_keeps_the_old(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("serve.py").write_text(SCALING.format(source))

    def sweep(value, folder):
        Path("strength.py").write_text(f"VALUE = {value}")
        Path("strength.txt").write_text(str(value))
        safetensors.torch.save_file({"value": torch.tensor(value)}, "strength.safetensors")
        monkeypatch.setenv("STRENGTH", str(value))
        assert main([*DEMO, "--setup=serve.py:prepare", f"--output={folder}"]) == 0
        sys.modules.pop("strength", None)
        return dense_digests(folder)

    first = sweep(1.0, "out")
    Path("out/clips/mine.txt").write_text("mine")
    assert sweep(1.0, "out") == first and not Path("out/earlier").exists()
    assert sweep(0.25, "out") == sweep(0.25, "fresh") != first
    assert dense_digests("out/earlier") == first and len(list(Path("out/earlier").glob("*/*"))) == 2
    assert Path("out/clips/mine.txt").read_text() == "mine"


def test_a_file_that_a_set_up_reads_counts_even_if_the_first_dense_clip_is_the_same(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("serve.py").write_text("def prepare(pipe):\n    pipe.threshold = open('threshold.txt').read()\n")
    for threshold in ("0.1", "0.2"):
        Path("threshold.txt").write_text(threshold)
        assert main([*DEMO, "--setup=serve.py:prepare", "--output=out"]) == 0
    assert dense_digests("out/earlier") == dense_digests("out")


@pytest.mark.parametrize("scale", [1, 0.25])
def test_an_upgrade_that_loads_the_model_another_way_is_noticed(scale, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main([*DEMO, "--output=out"]) == 0
    before, load = dense_digests("out"), checkpoints.load_pipeline

    def load_anew(plan):
        pipe = load(plan)
        pipe.transformer.proj_out.weight.data *= scale
        return pipe

    monkeypatch.setattr(identity, "loading_digest", lambda: "a later one")
    monkeypatch.setattr(checkpoints, "load_pipeline", load_anew)
    assert main([*DEMO, "--output=out"]) == 0
    assert (dense_digests("out") != before) == Path("out/earlier").exists() == (scale != 1)


def test_a_message_says_that_a_condition_was_not_set(tmp_path, capsys):
    assert main([*DEMO, f"--output={tmp_path}"]) == 0
    assert main([*DEMO, f"--output={tmp_path}", "--compile"]) == 2
    assert "compile was not set and is True" in capsys.readouterr().err
