"""Each of ComfyUI's model classes, on tiny random weights."""

from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from hosts.comfyui.clips import SPARSE, schedule
from hosts.comfyui.real import WAN
from scenarios import noise

from sparse_dit.hosts.comfyui.families import FAMILIES

FLUX = {"vec_in_dim": 8, "context_in_dim": 64, "hidden_size": 64, "mlp_ratio": 1.0, "num_heads": 2, "depth": 1}
FLUX |= {"depth_single_blocks": 1, "axes_dim": [8, 12, 12], "theta": 256, "qkv_bias": True, "guidance_embed": False}
FLUX |= {"in_channels": 16, "out_channels": 16}
HUNYUAN = FLUX | {"patch_size": [1, 2, 2], "byt5": False, "meanflow": False, "meanflow_sum": False}
HUNYUAN |= {"use_cond_type_embedding": False, "vision_in_dim": None}
HUNYUAN_15 = HUNYUAN | {"in_channels": 65, "out_channels": 32, "byt5": True, "vision_in_dim": 8, "vec_in_dim": None}
QWEN = {"num_layers": 2, "attention_head_dim": 32, "num_attention_heads": 2, "joint_attention_dim": 64}
QWEN |= {"axes_dims_rope": (8, 12, 12)}
LTX = {"num_layers": 2, "attention_head_dim": 32, "num_attention_heads": 2, "cross_attention_dim": 64}
LTX |= {"caption_channels": 64}
LTX_2 = LTX | {"caption_channels": 32, "audio_cross_attention_dim": 32, "audio_attention_head_dim": 16}
LTX_2 |= {"audio_num_attention_heads": 2, "connector_attention_head_dim": 16, "connector_num_attention_heads": 2}
VIDEO, IMAGE, POOLED = (16, 4, 23, 29), (16, 55, 61), {"pooled_output": noise(0, 1, 8)}
PADDED = {"attention_mask": torch.tensor([[1, 1, 1, 1, 0, 0, 0]])}
PICTURE = SimpleNamespace(penultimate_hidden_states=noise(0, 1, 257, 1280))


def frames(count, channels=16):
    return noise(count, 1, channels, count, 23, 29)


class Case(NamedTuple):
    model: str
    settings: dict
    shape: tuple
    conditioning: dict = {}  # noqa: RUF012
    grid: tuple = (4, 12, 15)
    layers: tuple = (0, 1)
    sound: tuple | None = None


CASES = {
    "Wan": Case("WAN21_T2V", WAN, VIDEO),
    "Wan from an image": Case(
        "WAN21_I2V",
        WAN | {"model_type": "i2v", "in_dim": 36},
        VIDEO,
        {"concat_latent_image": frames(4), "clip_vision_output": PICTURE},
    ),
    "Wan 2.2 5B": Case("WAN22_T2V", WAN | {"in_dim": 48, "out_dim": 48}, (48, *VIDEO[1:])),
    "Wan, reference first": Case(
        "WAN21_T2V",
        WAN | {"in_dim_ref_conv": 16},
        VIDEO,
        {"reference_latents": [noise(0, 1, 16, 1, 24, 30)]},
    ),
    "Wan, references last": Case("WAN21_T2V", WAN, VIDEO, {"time_dim_concat": frames(2)}),
    "VACE": Case(
        "WAN21_Vace",
        WAN | {"vace_layers": 1, "vace_in_dim": 96},
        (16, 4, 24, 30),
        {"vace_frames": [noise(seed, 1, 32, 4, 24, 30) for seed in range(2)]},
        layers=(0, 0, 0, 1),
    ),
    "Wan with a camera": Case("WAN22_Camera", WAN | {"model_type": "camera_2.2"}, VIDEO),
    "Wan Animate": Case("WAN22_Animate", WAN, VIDEO),
    "HunyuanVideo": Case("HunyuanVideo", HUNYUAN, (16, 4, 24, 30), POOLED | PADDED),
    "HunyuanVideo, a reference": Case(
        "HunyuanVideo", HUNYUAN, (16, 4, 24, 30), POOLED | {"ref_latent": noise(0, 1, 16, 1, 24, 30)}
    ),
    "HunyuanVideo 1.5": Case(
        "HunyuanVideo15",
        HUNYUAN_15,
        (32, 4, 24, 30),
        POOLED
        | {
            "conditioning_byt5small": noise(0, 1, 3, 1472),
            "clip_vision_output": SimpleNamespace(last_hidden_state=noise(0, 1, 5, 8)),
        },
    ),
    "LTX": Case("LTXV", LTX, (128, 4, 12, 15), {"attention_mask": torch.ones(1, 7, dtype=torch.long)}),
    "LTX with a guide": Case(
        "LTXV",
        LTX,
        (128, 5, 12, 15),
        {
            "attention_mask": torch.ones(1, 7, dtype=torch.long),
            "keyframe_idxs": torch.zeros(1, 3, 180, 2, dtype=torch.long),
            "concat_mask": torch.cat([torch.ones(720), -torch.ones(30), torch.zeros(150)]).view(1, 1, 5, 12, 15),
        },
    ),
    "LTX-2": Case(
        "LTXAV", LTX_2, (128, 4, 12, 15), {"attention_mask": torch.ones(1, 7, dtype=torch.long)}, sound=(8, 720, 16)
    ),
    "Flux": Case("Flux", FLUX | {"patch_size": 2, "txt_ids_dims": []}, IMAGE, POOLED, (1, 28, 31)),
    "Flux, a reference": Case(
        "Flux",
        FLUX | {"patch_size": 2, "txt_ids_dims": []},
        IMAGE,
        POOLED | {"reference_latents": [noise(0, 1, 16, 9, 11)]},
        (1, 28, 31),
    ),
    "Qwen-Image": Case("QwenImage", QWEN, (16, 1, 55, 61), PADDED, (1, 28, 31)),
    "Qwen-Image, a reference": Case(
        "QwenImage", QWEN, (16, 1, 55, 61), {"reference_latents": [noise(0, 1, 16, 1, 9, 11)]}, (1, 28, 31)
    ),
}


def sample(real, model, case, latents, steps):
    if case.sound:
        latents = real.comfy.nested_tensor.NestedTensor([latents, noise(1, 1, *case.sound)])
    output = real.sample(model, latents, schedule(steps), [[[noise(1, 1, 7, 64), case.conditioning]]])
    return output.unbind()[0] if case.sound else output


@pytest.mark.parametrize("name", CASES)
def test_the_grid_is_where_the_model_puts_the_video(real, calls, reports, name):
    case = CASES[name]
    model, latents = real.model(case.model, **case.settings), noise(0, 1, *case.shape)
    sparse = real.node(model, "default", dense_steps="0", **SPARSE)
    assert sample(real, sparse, case, latents, 1).isfinite().all()
    assert f"{len(case.layers)} sparse, 0 dense" in reports()[0]
    assert [(call["layer"], call["grid"]) for call in calls] == [(layer, case.grid) for layer in case.layers]
    assert len({(call["layer"], call["module"]) for call in calls}) == len(case.layers)

    # In the first block a token's value depends on its own patch alone, so a changed patch shows where it went.
    patch, (count, height, width) = 1 if "LTX" in name else 2, case.grid
    latents.view(1, case.shape[0], -1, *case.shape[-2:])[:, :, count - 1, 5 * patch, 3 * patch] += 1
    sample(real, sparse, case, latents, 1)
    before, after = calls[0], calls[len(case.layers)]
    changed = (before["value"] != after["value"]).movedim(before["layout"].index("s"), 0).flatten(1).any(1)
    assert changed.nonzero().flatten().tolist() == [before["video_start"] + ((count - 1) * height + 5) * width + 3]


@pytest.mark.parametrize("name", CASES)
def test_sparsity_0_equals_stock_bit_for_bit(real, name):
    case = CASES[name]
    model, latents = real.model(case.model, **case.settings), noise(0, 1, *case.shape)
    found = sample(real, real.node(model, "default", sparsity="0"), case, latents, 2)
    assert torch.equal(found, sample(real, model, case, latents, 2))


def test_every_known_class_has_a_case(real):
    models = (real.model(case.model, **case.settings).model.diffusion_model for case in CASES.values())
    assert {type(model).__name__ for model in models} == set(FAMILIES)
