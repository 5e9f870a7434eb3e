import json
import shutil
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import saved_pipes
import torch
from PIL import Image

from sparse_dit import backends
from sparse_dit.tools.loading import checkpoints as loading
from sparse_dit.tools.loading import devices
from sparse_dit.tools.loading.calling import frame_rate, generate_clip
from sparse_dit.tools.loading.request import Request
from sparse_dit.tools.output.video import Clip, write_clip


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
    assert (plan.request.height, plan.request.width) == (832, 1088)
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
        devices.check_backend("torch")


def checkpoint(parent, name, pipeline, transformer="WanTransformer3DModel", config=None, **index):
    """Only its JSON files, which is all that `resolve` reads."""
    if not hasattr(diffusers, pipeline):
        pytest.skip(f"diffusers {diffusers.__version__} has no {pipeline}")
    (parent / name / "transformer").mkdir(parents=True)
    (parent / name / "transformer" / "config.json").write_text(json.dumps(config or {}))
    index |= {"_class_name": pipeline, "transformer": ["diffusers", transformer]}
    (parent / name / "model_index.json").write_text(json.dumps(index))
    return parent / name


COGVIDEOX, FLUX = "CogVideoXTransformer3DModel", "FluxTransformer2DModel"


@pytest.mark.parametrize(
    ("name", "pipeline", "details", "expected"),
    [
        ("Wan2.1-T2V-1.3B", "WanPipeline", {}, (480, 832, 81, 50, 5)),
        ("renamed", "WanPipeline", {"config": {"num_attention_heads": 40}}, (720, 1280, 81, 50, 5)),
        ("renamed", "WanPipeline", {"expand_timesteps": True}, (704, 1280, 121, 50, 5)),
        ("renamed", "WanPipeline", {"boundary_ratio": 0.875}, (720, 1280, 81, 40, 4)),
        ("Wan2.1-I2V-14B-480P", "WanImageToVideoPipeline", {}, (544, 736, 81, 40, 5)),
        ("Wan2.1-I2V-14B-720P", "WanImageToVideoPipeline", {}, (832, 1120, 81, 40, 5)),
        ("renamed", "WanImageToVideoPipeline", {"boundary_ratio": 0.9}, (832, 1120, 81, 40, 3.5)),
        ("1.5", "CogVideoXPipeline", {"transformer": COGVIDEOX, "config": {"patch_size_t": 2}}, (768, 1360, 81, 50, 6)),
        ("s", "FluxPipeline", {"transformer": FLUX, "config": {"guidance_embeds": False}}, (None, None, None, 4, 0)),
        ("Kontext", "FluxKontextPipeline", {"transformer": FLUX}, (896, 1184, None, 28, 2.5)),
        ("Z-Image-Turbo", "ZImagePipeline", {"transformer": "ZImageTransformer2DModel"}, (None, None, None, 8, 0)),
    ],
)
def test_a_checkpoint_gets_its_publishers_values(name, pipeline, details, expected, tmp_path):
    picture = saved_pipes.save_picture(tmp_path / "4x3.png") if "ImageTo" in pipeline or name == "Kontext" else None
    found = loading.resolve(Request(checkpoint(tmp_path, name, pipeline, **details), image=picture)).request
    assert (found.height, found.width, found.frames, found.steps, found.guidance) == expected


def test_wan_22s_second_guidance_goes_with_the_published_first(tmp_path):
    model = checkpoint(tmp_path, "A14B", "WanPipeline", boundary_ratio=0.875)
    asked = [{}, {"guidance": 1}, {"call": "guidance_scale_2=2"}]
    calls = [loading.resolve(Request(model, **flags)).request.call for flags in asked]
    assert calls == [("guidance_scale_2=3.0",), (), ("guidance_scale_2=2",)]


@pytest.mark.parametrize(
    ("pipeline", "fps"), [("Cosmos2_5_PredictBasePipeline", 16), ("HunyuanVideoFramepackPipeline", 30)]
)
def test_frame_rates_that_differ_from_the_familys(pipeline, fps):
    assert frame_rate(object.__new__(getattr(diffusers, pipeline))) == fps


@pytest.mark.parametrize(
    ("config", "pictures", "message"),
    [
        ({"image_dim": 16, "pos_embed_seq_len": 514}, ["image"], "add --last-image"),
        ({"image_dim": 16}, ["image", "last_image"], "takes one picture"),
        ({}, ["last_image"], "add --image"),
    ],
)
def test_the_number_of_pictures_is_checked_before_any_weights_load(config, pictures, message, tmp_path):
    model = checkpoint(tmp_path, "wan", "WanImageToVideoPipeline", config=config)
    with pytest.raises(ValueError, match=message):
        loading.resolve(Request(model, **dict.fromkeys(pictures, saved_pipes.save_picture(tmp_path / "a.png"))))


def test_each_lora_goes_to_its_transformer_at_its_weight(models, tmp_path):
    names = ["Style_HighNoise", "lightning-low_noise_model", "flow", "high"]
    high, low, both, named = (saved_pipes.save_lora(tmp_path / f"{name}.safetensors") for name in names)
    loras = [f"{high}:0.5", low, f"{both}:-1", f"transformer_2={named}:2"]
    picture = saved_pipes.save_picture(tmp_path / "a.png")
    pipe = loading.load_pipeline(loading.resolve(Request(models("wan22_i2v"), image=picture, lora=loras)))
    layers = [model.blocks[1].attn1.to_v for model in (pipe.transformer, pipe.transformer_2)]
    weights = [[layer.scaling[name] for name in layer.active_adapters if name in layer.scaling] for layer in layers]
    assert weights == [[0.5, -1], [1, -1, 2]]


@pytest.mark.parametrize("details", [{"width": 64}, {"layer": "transformer_blocks.0.attn.to_q"}])
def test_another_models_lora_is_refused(details, models, tmp_path):
    lora = saved_pipes.save_lora(tmp_path / "other.safetensors", **details)
    with pytest.raises(ValueError, match=r"other\.safetensors does not fit"):
        loading.load_pipeline(loading.resolve(Request(models("wan_t2v"), lora=lora)))


def cogvideox_15(parent, pipeline, sample=(300, 300)):
    config = {"patch_size_t": 2, "sample_height": sample[0], "sample_width": sample[1]}
    return checkpoint(parent, "1.5", pipeline, COGVIDEOX, config)


@pytest.mark.parametrize(
    ("picture", "sample", "expected"),
    [
        ((1920, 1080), (300, 300), (1360, 768)),
        ((640, 480), (300, 300), (1024, 768)),
        ((90, 160), (300, 300), (768, 1360)),
        ((300, 100), (96, 170), (1360, 768)),
        ((90, 160), (96, 170), (768, 768)),
    ],
)
def test_cogvideox_15_keeps_to_its_short_side_and_its_rotary_table(picture, sample, expected, tmp_path):
    Image.new("RGB", picture).save(tmp_path / "a.png")
    model = cogvideox_15(tmp_path, "CogVideoXImageToVideoPipeline", sample)
    found = loading.resolve(Request(model, image=tmp_path / "a.png")).request
    assert (found.width, found.height) == expected
    with pytest.raises(ValueError, match=f"a height of up to {8 * sample[0]}"):
        loading.resolve(replace(found, height=8 * sample[0] + 16))


def test_cogvideox_15_takes_its_length_from_a_video(tmp_path):
    write_clip(tmp_path / "in.mp4", Clip(np.zeros((3, 16, 32, 3), np.uint8), 8))
    model = cogvideox_15(tmp_path, "CogVideoXVideoToVideoPipeline")
    found = loading.resolve(Request(model, call=f"video={tmp_path / 'in.mp4'}")).request
    assert (found.height, found.width, found.frames) == (768, 1360, None)


@pytest.mark.parametrize(
    ("rotary", "scheduler", "call"), [(True, "DPM", ("use_dynamic_cfg=true",)), (False, "DDIM", ())]
)
def test_cogvideox_is_loaded_as_its_publisher_does(rotary, scheduler, call, models, tmp_path):
    config = shutil.copytree(models("cogvideox"), tmp_path / "model") / "transformer" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_rotary_positional_embeddings": rotary}))
    plan = loading.resolve(Request(tmp_path / "model"))
    pipe = loading.load_pipeline(plan)
    assert (type(pipe.scheduler).__name__, plan.request.call) == (f"CogVideoX{scheduler}Scheduler", call)
    assert pipe.vae.use_tiling and pipe.vae.use_slicing
