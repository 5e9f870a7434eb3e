import argparse

import pytest

from sparse_dit import SparseConfig
from sparse_dit.cli import flags
from sparse_dit.tools.loading.request import Request


def read(*words):
    parser = argparse.ArgumentParser()
    flags.add_request_flags(parser)
    flags.add_setting_flags(parser)
    args = parser.parse_args([str(word) for word in words])
    return flags.config_from(args), flags.request_from(args)


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "saved.yaml"
    request = Request(model="owner/one", prompt="2024", steps=7, guidance=2.5, seed=3)
    SparseConfig(sparsity=0.5, top_p=0.9, dense_frame_rows=True).to_yaml(path, generation=request.to_dict())
    return path


def test_no_flags_give_the_defaults():
    assert read() == (SparseConfig(), Request())


def test_values_are_read_as_people_type_them():
    config, request = read(
        *("--sparsity", "80%", "--block-shape", "128x512", "--method", "Pooled", "--dense-frame-rows"),
        *("--dtype", "BF16", "--device", "CUDA:1", "--height", "1,024", "--offload"),
    )
    assert config == SparseConfig(sparsity=0.8, block_shape=(128, 512), method="pooled", dense_frame_rows=True)
    assert (request.dtype, request.device, request.height, request.offload) == ("bfloat16", "cuda:1", 1024, "model")


def test_flags_beat_the_file_which_beats_the_defaults(saved):
    config, request = read("--config", saved, "--sparsity", "0", "--seed", "0")
    assert config == SparseConfig(sparsity=0, top_p=0.9, dense_frame_rows=True)
    assert request == Request(model="owner/one", prompt="2024", steps=7, guidance=2.5, seed=0)


def test_a_flag_can_switch_off_what_the_file_set(saved):
    assert read("--config", saved, "--top-p", "none", "--dense-frame-rows", "false")[0] == SparseConfig(sparsity=0.5)


def test_another_models_generation_is_not_applied(saved, caplog):
    config, request = read("--config", saved, "--model", "owner/two")
    assert (config.sparsity, request) == (0.5, Request(model="owner/two"))
    assert "saved for another model" in caplog.text
    assert read("--config", saved, "--model", "owner/one")[1].steps == 7


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("steps", "0"),
        ("frames", "-1"),
        ("height", "1.5"),
        ("guidance", "nan"),
        ("guidance", "-1"),
        ("seed", str(2**64)),
        ("dtype", "int8"),
        ("device", "gpu"),
        ("offload", "disk"),
        ("model", ""),
        ("config", "absent.yaml"),
    ],
)
def test_a_bad_value_is_named(flag, value):
    with pytest.raises(ValueError, match=flag):
        read(f"--{flag}={value}")


@pytest.mark.parametrize(("line", "expected"), [("step: 3", "did you mean steps"), ("prompt: yes", "put quotes")])
def test_a_bad_generation_record_names_its_file(line, expected, tmp_path):
    (tmp_path / "mine.yaml").write_text(f"generation:\n  {line}\n")
    with pytest.raises(ValueError, match=rf"mine\.yaml.*{expected}"):
        read("--config", tmp_path / "mine.yaml")
