from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import saved_pipes
import tiny_pipes
import torch
from PIL import Image

from sparse_dit.text.errors import InputError
from sparse_dit.tools.loading.arguments import call_arguments
from sparse_dit.tools.loading.calling import call_pipeline, generate_clip
from sparse_dit.tools.loading.pictures import load_image
from sparse_dit.tools.loading.request import Request
from sparse_dit.tools.output.video import Clip, write_clip


class Returns:
    def __init__(self, **output):
        self.output = SimpleNamespace(**output)
        self.vocoder = SimpleNamespace(config=SimpleNamespace(output_sampling_rate=24000))

    def __call__(self, frame_rate=25, generator=None, output_type=None):
        return self.output


def test_qwen_image_gets_true_guidance_and_the_negative_prompt_that_turns_it_on():
    arguments = call_arguments(diffusers.QwenImagePipeline, Request(prompt="a", guidance=3))
    assert (arguments["true_cfg_scale"], arguments["negative_prompt"]) == (3, " ")
    assert "guidance_scale" not in arguments


def test_vace_takes_the_picture_as_a_reference(tmp_path):
    request = Request(prompt="a", image=saved_pipes.save_picture(tmp_path / "start.png"))
    assert [image.size for image in call_arguments(diffusers.WanVACEPipeline, request)["reference_images"]] == [
        (64, 48)
    ]


def test_a_pipeline_that_needs_a_video_is_refused():
    with pytest.raises(ValueError, match="existing video"):
        call_arguments(diffusers.WanVideoToVideoPipeline, Request(prompt="a"))


@pytest.mark.skipif(not hasattr(diffusers, "HunyuanVideo15Pipeline"), reason="needs diffusers 0.36")
def test_guidance_reaches_a_pipeline_that_keeps_it_in_a_guider():
    pipe, kwargs = tiny_pipes.FAMILIES["hunyuan_video_15"]()
    kwargs |= {"height": 32, "width": 32, "num_frames": 1, "num_inference_steps": 1}
    weak, strong = (call_pipeline(pipe, Request(guidance=scale), **kwargs).frames for scale in (2, 9))
    assert not torch.equal(weak, strong)


def test_a_clip_has_rounded_pixels_and_the_pipelines_rate_and_sound():
    clip = generate_clip(Returns(frames=np.full((1, 2, 4, 4, 3), 0.999), audio=torch.ones(1, 2, 80)), Request())
    assert clip.frames.shape == (2, 4, 4, 3) and (clip.frames == 255).all()
    assert (clip.fps, clip.audio.shape, clip.sample_rate) == (25, (2, 80), 24000)


def test_an_overflow_is_an_error_and_not_a_black_clip():
    with pytest.raises(ValueError, match="not finite"):
        generate_clip(Returns(frames=np.full((1, 2, 4, 4, 3), np.nan)), Request())


def test_a_photograph_is_turned_upright(tmp_path):
    orientation = Image.Exif()
    orientation[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "turned.jpg", exif=orientation)
    assert load_image(str(tmp_path / "turned.jpg")).size == (4, 8)


@pytest.mark.parametrize(
    ("mode", "colour", "expected"), [("RGBA", (9, 9, 9, 0), 255), ("I;16", 0x8000, 128), ("L", 7, 7)]
)
def test_other_kinds_of_picture_become_rgb(mode, colour, expected, tmp_path):
    Image.new(mode, (2, 2), colour).save(tmp_path / "picture.png")
    assert load_image(str(tmp_path / "picture.png")).getpixel((0, 0)) == (expected,) * 3


@pytest.mark.parametrize("name", ["ramp.pgm", "ramp.png", "ramp.tiff"])
def test_16_bit_grey_is_scaled_and_not_clipped(name, tmp_path):
    ramp = np.tile(np.arange(256), (8, 1))
    Image.fromarray((ramp * 257).astype("uint16")).save(tmp_path / name)
    np.testing.assert_array_equal(np.asarray(load_image(str(tmp_path / name)))[..., 0], ramp)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_picture_with_no_known_white_is_refused(dtype, tmp_path):
    Image.fromarray(np.ones((2, 2), dtype)).save(tmp_path / "deep.tiff")
    with pytest.raises(InputError, match="save it as PNG or JPEG"):
        load_image(str(tmp_path / "deep.tiff"))


@pytest.mark.parametrize(
    ("typed", "value"),
    [("3", 3), (" 2.5", 2.5), ("TRUE", True), ("None", None), ("(2, 2)", (2, 2)), ('{"a": null}', {"a": None}),
     ("a=b c", "a=b c"), ("'7'", "7"), ("exit(1)", "exit(1)")],
)  # fmt: skip
def test_a_value_of_call_is_a_literal_or_else_text(typed, value):
    request = Request(call=["attention-kwargs=1", f"attention_kwargs={typed}"])
    assert call_arguments(diffusers.WanPipeline, request)["attention_kwargs"] == value


def test_call_reads_a_video_from_a_file_and_never_from_a_url(tmp_path):
    write_clip(tmp_path / "in.mp4", Clip(np.zeros((3, 16, 32, 3), np.uint8), 8))
    video = call_arguments(diffusers.WanVideoToVideoPipeline, Request(call=f"video={tmp_path / 'in.mp4'}"))["video"]
    assert [frame.size for frame in video] == [(32, 16)] * 3
    with pytest.raises(InputError, match="there is no file"):
        call_arguments(diffusers.WanVideoToVideoPipeline, Request(call="video=https://example.invalid/in.mp4"))


def test_a_subclass_that_hands_its_arguments_on_takes_those_of_its_base():
    class Logged(diffusers.WanPipeline):
        def __call__(self, *args, tag=None, **kwargs):
            return super().__call__(*args, **kwargs)

    assert call_arguments(Logged, Request(frames=5, call="tag=1")).items() >= {"num_frames": 5, "tag": 1}.items()


def test_a_pipelines_own_refusal_is_the_users_mistake():
    pipe, kwargs = tiny_pipes.FAMILIES["wan_t2v"]()
    with pytest.raises(InputError, match=r"refuses the request.*divisible by 16"):
        call_pipeline(pipe, Request(), **kwargs | {"height": 20})
