"""`accuracy` reuses a folder's results only while the model behind them is the same."""

import json
import shutil
from importlib import metadata
from pathlib import Path

import diffusers
import huggingface_hub
import pytest
import saved_pipes

from sparse_dit.cli import main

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
