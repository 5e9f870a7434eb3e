"""From a request to a pipeline's arguments, and from its output to a clip."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from sparse_dit.tools.loading.recipes import recipe_for
from sparse_dit.tools.loading.request import Request
from sparse_dit.tools.output.video import Clip

_SIZE_STEP = 32


def with_defaults(pipeline_class: type, request: Request) -> Request:
    """`request` with the defaults of the pipeline's signature filled in. Raises ValueError if it cannot be met."""
    parameters, names = _parameters(pipeline_class), _argument_names(pipeline_class)
    defaults = {
        option: parameters[name].default
        for option, name in names.items()
        if name in parameters and isinstance(parameters[name].default, (int, float, str))
    }
    if request.image is not None and request.height is request.width is None and {"height", "width"} <= set(defaults):
        defaults |= _size_like(load_image(request.image), area=defaults["height"] * defaults["width"])
    defaults.pop("negative_prompt", None)
    request = replace(request, **{key: value for key, value in defaults.items() if getattr(request, key) is None})
    call_arguments(pipeline_class, request)
    return request


def call_arguments(pipeline_class: type, request: Request) -> dict[str, Any]:
    """Keyword arguments for one call, with a freshly seeded generator. It refuses what the pipeline would ignore."""
    parameters, names, label = _parameters(pipeline_class), _argument_names(pipeline_class), pipeline_class.__name__
    if "video" in parameters and names["image"] not in parameters:
        raise ValueError(f"{label} edits an existing video, which this command cannot give it; call it from Python")
    if request.image is None and "image" in parameters and _needs_image(label, parameters["image"]):
        raise ValueError(f"{label} starts from a picture; add --image FILE")
    arguments: dict[str, Any] = {}
    for option, name in names.items():
        value = getattr(request, option)
        if value is not None and name in parameters:
            arguments[name] = value
        elif value is not None and (option, value) != ("frames", 1) and not _is_for_guider(pipeline_class, option):
            fix = "use an image-to-video checkpoint, or leave it out" if option == "image" else "leave it out"
            raise ValueError(f"{label} does not take --{option.replace('_', '-')}; {fix}")
    _check_size(pipeline_class, request)
    _check_negative_prompt(pipeline_class, request)
    if request.image is not None:
        image = load_image(request.image)
        arguments[names["image"]] = image if names["image"] == "image" else [image]
    if names["guidance"] == "true_cfg_scale":
        # Such a pipeline turns guidance off unless it has a negative prompt.
        arguments.setdefault("negative_prompt", " ")
    # On the CPU, so that a seed gives the same noise on every device.
    return {**arguments, "generator": torch.Generator().manual_seed(request.seed), "output_type": "np"}


def call_pipeline(pipe: Any, request: Request, **overrides: Any) -> Any:
    """Run the pipeline once and return its own output. `overrides` go to it as they are."""
    if request.guidance is not None and _is_for_guider(type(pipe), "guidance"):
        pipe.guider = pipe.guider.new(guidance_scale=request.guidance)
    return pipe(**call_arguments(type(pipe), request) | overrides)


def generate_clip(pipe: Any, request: Request) -> Clip:
    """Run the pipeline once. An image model gives a clip of one frame."""
    output = call_pipeline(pipe, request)
    frames = np.asarray(output.frames[0] if hasattr(output, "frames") else output.images[:1])
    # Frame by frame: a 720p clip in floats is over a gigabyte, and each step here would copy it.
    if not all(np.isfinite(frame).all() for frame in frames):
        raise ValueError("the model's output is not finite; try --dtype bfloat16 or float32, and compare --sparsity 0")
    pixels = np.stack([(frame.clip(0, 1) * 255).round().astype(np.uint8) for frame in frames])
    if getattr(output, "audio", None) is None:
        return Clip(pixels, frame_rate(pipe))
    return Clip(
        pixels, frame_rate(pipe), output.audio[0].float().cpu().numpy(), pipe.vocoder.config.output_sampling_rate
    )


def frame_rate(pipe: Any) -> float:
    """Frames a second: the rate that the pipeline conditions on, or else the one that the model was trained at."""
    parameters = _parameters(type(pipe))
    for name in ("frame_rate", "fps"):
        if name in parameters and isinstance(parameters[name].default, (int, float)):
            return parameters[name].default
    if type(pipe).__name__.startswith("CogVideoX") and pipe.transformer.config.patch_size_t:
        return 16  # CogVideoX 1.5
    if type(pipe).__name__.startswith("Wan") and pipe.config.get("expand_timesteps"):
        return 24  # Wan 2.2 TI2V
    return recipe_for(type(pipe)).fps


def makes_one_frame(pipeline_class: type, request: Request) -> bool:
    return request.frames == 1 or "num_frames" not in _parameters(pipeline_class)


def load_image(path: str) -> Image.Image:
    """In RGB and upright, as a viewer shows it; what is transparent becomes white."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except FileNotFoundError:
        raise ValueError(f"--image: there is no file {path!r}") from None
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"--image: cannot read {path!r} as a picture ({error}); give a PNG or JPEG file") from None
    if image.mode.startswith("I;16"):
        # Pillow would clip 16-bit grey at 255 instead of scaling it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _parameters(pipeline_class: type) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(pipeline_class.__call__).parameters)


def _argument_names(pipeline_class: type) -> dict[str, str]:
    return {
        "prompt": "prompt",
        "negative_prompt": "negative_prompt",
        "image": "reference_images" if "reference_images" in _parameters(pipeline_class) else "image",
        "height": "height",
        "width": "width",
        "frames": "num_frames",
        "steps": "num_inference_steps",
        "guidance": recipe_for(pipeline_class).guidance_argument,
    }


def _needs_image(label: str, parameter: inspect.Parameter) -> bool:
    # Some give `image` a default only because a video or latents may come in its place.
    return parameter.default is parameter.empty or any(
        sign in label for sign in ("ImageToVideo", "VideoToWorld", "Edit")
    )


def _is_for_guider(pipeline_class: type, option: str) -> bool:
    return option == "guidance" and "guider" in inspect.signature(pipeline_class).parameters


def _size_like(image: Image.Image, area: int) -> dict[str, int]:
    """The picture's proportions at the model's usual number of pixels; pipelines would stretch it otherwise."""
    scale = (area / (image.height * image.width)) ** 0.5 / _SIZE_STEP
    return {side: max(1, round(getattr(image, side) * scale)) * _SIZE_STEP for side in ("height", "width")}


def _check_size(pipeline_class: type, request: Request) -> None:
    multiple = recipe_for(pipeline_class).size_multiple
    for side, pixels in (("height", request.height), ("width", request.width)):
        if pixels is not None and pixels % multiple:
            below = pixels // multiple * multiple
            nearest = f"{below} or {below + multiple}" if below else multiple
            raise ValueError(f"--{side} must be a multiple of {multiple} for this model, got {pixels}; try {nearest}")


def _check_negative_prompt(pipeline_class: type, request: Request) -> None:
    if not request.negative_prompt:
        return
    true_guidance = _parameters(pipeline_class).get("true_cfg_scale")
    if true_guidance is not None and true_guidance.default <= 1:
        raise ValueError(
            f"{pipeline_class.__name__} has its guidance distilled in, and would ignore --negative-prompt; leave it out"
        )
    if request.guidance is not None and request.guidance <= 1:
        raise ValueError(f"--negative-prompt has no effect at guidance {request.guidance:g}; raise --guidance above 1")
