import pytest
import torch

from sparse_dit.tools.loading import random_weights
from sparse_dit.tools.loading.random_weights import BLUEPRINTS, blueprint_name, build_pipeline
from sparse_dit.tools.output import environment

_WAN_ENDS = {"text_encoder": 5_680_910_336, "vae": 126_892_531}
PARAMETERS = {
    "wan-1.3b": {"transformer": 1_418_996_800, **_WAN_ENDS},
    "wan-14b": {"transformer": 14_288_491_584, **_WAN_ENDS},
    "hunyuanvideo": {
        "transformer": 12_821_012_544,
        "text_encoder": 7_505_186_816,
        "text_encoder_2": 123_060_480,
        "vae": 246_478_803,
    },
    "cogvideox-5b": {"transformer": 5_570_283_072, "text_encoder": 4_762_310_656, "vae": 215_583_907},
}


@pytest.mark.parametrize("name", BLUEPRINTS)
def test_sizes_and_dtypes(name):
    pipe = build_pipeline(BLUEPRINTS[name], torch.device("meta"), torch.bfloat16)
    models = {key: part for key, part in pipe.components.items() if isinstance(part, torch.nn.Module)}
    assert {key: model.num_parameters() for key, model in models.items()} == PARAMETERS[name]
    assert pipe.transformer.dtype == torch.bfloat16
    if name.startswith("wan"):
        assert pipe.vae.dtype == pipe.transformer.scale_shift_table.dtype == torch.float32


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("Wan2.1-1.3B", "wan-1.3b"),
        ("Wan-AI/Wan2.1-T2V-14B-Diffusers", "wan-14b"),
        ("hunyuan_video", "hunyuanvideo"),
    ],
)
def test_names_as_people_write_them(typed, name):
    assert blueprint_name(typed) == name


def test_a_different_model_is_not_taken_for_a_known_one():
    with pytest.raises(ValueError, match="must be one of"):
        blueprint_name("Wan-AI/Wan2.1-I2V-14B-720P-Diffusers")


def test_a_model_too_large_for_the_device_is_refused_before_it_is_filled(monkeypatch):
    monkeypatch.setattr(environment, "environment", lambda device: {"device_memory_bytes": 8 << 30})
    monkeypatch.delattr(random_weights, "_fill")
    with pytest.raises(ValueError, match="take 13 GiB, and cpu has 8"):
        build_pipeline(BLUEPRINTS["wan-1.3b"], torch.device("cpu"), torch.bfloat16)
