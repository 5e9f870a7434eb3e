import json
import shutil
from dataclasses import replace

import diffusers
import pytest
import saved_pipes
import torch

from sparse_dit import backends
from sparse_dit.tools.loading import checkpoints as loading
from sparse_dit.tools.loading import devices
from sparse_dit.tools.loading.calling import generate_clip
from sparse_dit.tools.loading.request import Request


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    parent = tmp_path_factory.mktemp("models")
    return lambda name: saved_pipes.save(name, parent)


def dtypes(pipe, *parts):
    # A model's first parameters may be among those that it keeps in float32.
    return [max(getattr(pipe, part).parameters(), key=torch.numel).dtype for part in parts]


def test_wan_keeps_its_vae_and_image_encoder_in_float32(models, tmp_path):
    image = saved_pipes.save_picture(tmp_path / "start.png")
    request = Request(models("wan_i2v"), "a", image=image, height=32, width=32, frames=5, steps=1, dtype="bf16")
    plan = loading.resolve(request)
    pipe = loading.load_pipeline(plan)
    assert dtypes(pipe, "vae", "image_encoder") == [torch.float32] * 2
    assert dtypes(pipe, "transformer", "text_encoder") == [torch.bfloat16] * 2
    assert generate_clip(pipe, plan.request).frames.shape == (5, 32, 32, 3)


def test_hunyuan_video_mixes_its_dtypes_on_an_accelerator_and_tiles_its_vae(models):
    plan = loading.resolve(Request(models("hunyuan_video"), dtype="bfloat16"))
    pipe = loading.load_pipeline(replace(plan, device=torch.device("meta")))
    assert dtypes(pipe, "transformer", "text_encoder", "vae") == [torch.bfloat16, torch.float16, torch.float16]
    assert pipe.vae.use_tiling


@pytest.mark.parametrize(
    ("rotary", "capability", "expected"), [(True, 8, "bfloat16"), (False, 8, "float16"), (True, 7, "float16")]
)
def test_the_default_dtype_on_a_gpu(rotary, capability, expected, models, tmp_path, monkeypatch):
    config = shutil.copytree(models("cogvideox"), tmp_path / "model") / "transformer" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_rotary_positional_embeddings": rotary}))
    monkeypatch.setattr(devices, "_count", lambda kind: int(kind == "cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 0))
    request = loading.resolve(Request(tmp_path / "model")).request
    assert (request.device, request.dtype) == ("cuda", expected)


@pytest.mark.cuda
@pytest.mark.parametrize("offload", ["model", "sequential"])
def test_offloading_leaves_the_weights_off_the_card(offload, models):
    plan = loading.resolve(Request(models("wan_t2v"), "a", height=32, width=32, frames=5, steps=1, offload=offload))
    pipe = loading.load_pipeline(plan)
    assert generate_clip(pipe, plan.request).frames.shape == (5, 32, 32, 3)
    assert not any(parameter.is_cuda for parameter in pipe.transformer.parameters())


def test_offloading_on_a_cpu_is_dropped_with_a_warning(caplog):
    assert loading.resolve(Request(device="cpu", offload="sequential")).request.offload is None
    assert "--offload has no effect" in caplog.text


def test_a_picture_sets_the_proportions_unless_a_size_is_given(models, tmp_path):
    request = Request(models("wan_ti2v"), image=saved_pipes.save_picture(tmp_path / "four_by_three.png"))
    plan = loading.resolve(request)
    assert plan.pipeline_class is diffusers.WanImageToVideoPipeline
    assert (plan.request.height, plan.request.width) == (544, 736)
    assert loading.resolve(replace(request, height=320)).request.height == 320


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        ({"_class_name": "NextYearsPipeline"}, "upgrade diffusers"),
        ({"_class_name": "DDPMPipeline", "unet": ["diffusers", "UNet2DModel"]}, "no transformer"),
        ({"_class_name": "DiTPipeline", "transformer": ["diffusers", "DiTTransformer2DModel"]}, "DiTTransformer2D"),
    ],
)
def test_an_unsupported_model_is_refused_from_its_index_alone(index, expected, tmp_path):
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match=expected):
        loading.resolve(Request(tmp_path))


def test_a_hub_id_that_cannot_be_fetched_says_what_to_check(monkeypatch):
    def refuse(name):
        raise OSError("404")

    monkeypatch.setattr(diffusers.DiffusionPipeline, "load_config", refuse)
    with pytest.raises(ValueError, match=r"owner/name.*-Diffusers.*404"):
        loading.resolve(Request("owner/name"))


def test_a_missing_back_end_is_a_users_mistake(monkeypatch):
    monkeypatch.setattr(type(backends.load("torch")), "missing", lambda self: "not installed")
    with pytest.raises(ValueError, match=r"not installed.*--backend"):
        loading.check_backend("torch")
