"""Running a pipeline once, and turning its output into a clip."""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np

from sparse_dit.text.errors import InputError
from sparse_dit.tools.loading.arguments import call_arguments, call_values, is_for_guider, parameters_of
from sparse_dit.tools.loading.published import pipeline_recipe
from sparse_dit.tools.loading.request import Request
from sparse_dit.tools.output.video import Clip


def call_pipeline(pipe: Any, request: Request, **extra: Any) -> Any:
    """Run the pipeline once and return its own output. `extra` go to it as they are."""
    if request.guidance is not None and is_for_guider(type(pipe), "guidance"):
        pipe.guider = pipe.guider.new(guidance_scale=request.guidance)
    arguments = call_arguments(type(pipe), request, extra)
    try:
        return pipe(**arguments)
    except (ValueError, TypeError) as error:
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
        if any(module.startswith("sparse_dit.") and ".demo." not in module for module in modules):
            raise
        if request.call:
            raise InputError(
                f"{type(pipe).__name__} failed ({error}); check --call {' '.join(request.call)}"
            ) from error
        if isinstance(error, ValueError) and modules and modules[-1].startswith("diffusers."):
            raise InputError(f"{type(pipe).__name__} refuses the request: {error}") from error
        raise


def generate_clip(pipe: Any, request: Request, **extra: Any) -> Clip:
    """Run the pipeline once. An image model gives a clip of one frame."""
    output = call_pipeline(pipe, request, **extra)
    is_video = hasattr(output, "frames")
    # Kandinsky alone calls its pictures `image`.
    batch = output.frames if is_video else output.images if hasattr(output, "images") else output.image
    if len(batch) != 1:
        raise InputError(f"the pipeline made {len(batch)} clips for one prompt; ask for one, and give several seeds")
    frames = np.asarray(batch[0] if is_video else batch)
    # Frame by frame: a 720p clip in floats is over a gigabyte, and each step here would copy it.
    if not all(np.isfinite(frame).all() for frame in frames):
        raise InputError("the model's output is not finite; try --dtype bfloat16 or float32, and compare --sparsity 0")
    pixels = np.stack([(frame.clip(0, 1) * 255).round().astype(np.uint8) for frame in frames])
    fps = frame_rate(pipe, call_values(request) | extra)
    if getattr(output, "audio", None) is None:
        return Clip(pixels, fps)
    audio = output.audio[0].float().cpu().numpy()
    if not np.isfinite(audio).all():
        raise InputError("the model's sound is not finite; try --dtype bfloat16 or float32, and compare --sparsity 0")
    return Clip(pixels, fps, audio, pipe.vocoder.config.output_sampling_rate)


def frame_rate(pipe: Any, arguments: Mapping[str, Any] | None = None) -> float:
    """Frames a second: the rate that the pipeline conditions on, or else the one that the model was trained at."""
    parameters = parameters_of(type(pipe))
    for name in {"frame_rate", "fps"} & set(parameters):
        if isinstance(rate := (arguments or {}).get(name, parameters[name].default), (int, float)):
            return rate
    return pipeline_recipe(pipe).fps


def makes_one_frame(pipeline_class: type, request: Request) -> bool:
    parameters = parameters_of(pipeline_class)
    return request.frames == 1 or not any(name == "num_frames" or name.endswith("video") for name in parameters)
