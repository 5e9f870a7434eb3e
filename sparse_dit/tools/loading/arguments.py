"""From a request to the keyword arguments of a pipeline's call. What the pipeline would ignore is refused."""

from __future__ import annotations

import ast
import inspect
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from sparse_dit.text import parsing
from sparse_dit.text.errors import InputError
from sparse_dit.tools.loading.pictures import load_image, load_video, size_like
from sparse_dit.tools.loading.published import class_recipe
from sparse_dit.tools.loading.request import Request

_RESERVED = {
    "generator": "the seed sets it",
    "output_type": "the frames are needed as an array",
    "return_dict": "the frames are found by name",
}


def parameters_of(pipeline_class: type) -> dict[str, inspect.Parameter]:
    """Those of its call, and of a base class's where it hands `**kwargs` on."""
    found: dict[str, inspect.Parameter] = {}
    for base in pipeline_class.__mro__:
        if "__call__" in vars(base):
            own = list(inspect.signature(base.__call__).parameters.values())[1:]
            found = {p.name: p for p in own if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)} | found
            if not any(p.kind is p.VAR_KEYWORD for p in own):
                break
    return found


def with_defaults(pipeline_class: type, request: Request, published: Mapping[str, Any] | None = None) -> Request:
    """`request` filled in from the `published` values, and then from the pipeline's signature, and checked."""
    parameters, names = parameters_of(pipeline_class), _argument_names(pipeline_class)
    defaults: dict[str, Any] = {
        option: parameters[name].default
        for option, name in names.items()
        if name in parameters and isinstance(parameters[name].default, (int, float))
    } | dict(published or {})
    # A second guidance scale was published to go with the first.
    call = [entry for entry in defaults.pop("call", ()) if request.guidance is None or "guidance" not in entry]
    size_for = defaults.pop("size_for", lambda image: size_like(image, area=defaults["height"] * defaults["width"]))
    is_free = request.height is request.width is None and not class_recipe(pipeline_class).one_size
    if request.image is not None and is_free and {"height", "width"} <= set(defaults):
        defaults |= size_for(load_image(request.image))
    # A pipeline that edits a video takes its length from that.
    if names["frames"] not in parameters:
        defaults.pop("frames", None)
    missing = {key: value for key, value in defaults.items() if getattr(request, key) is None}
    request = replace(request, **missing, call=(*call, *request.call))
    call_arguments(pipeline_class, request)
    return request


def call_arguments(pipeline_class: type, request: Request, extra: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Keyword arguments for one call, with a freshly seeded generator. `extra` are given from Python, and win."""
    parameters, names, label = parameters_of(pipeline_class), _argument_names(pipeline_class), pipeline_class.__name__
    arguments: dict[str, Any] = {}
    for option, name in names.items():
        value = getattr(request, option)
        if value is not None and name in parameters:
            arguments[name] = load_image(value) if option.endswith("image") else value
        elif value is not None and (option, value) != ("frames", 1) and not is_for_guider(pipeline_class, option):
            fix = "use an image-to-video checkpoint, or leave it out" if option == "image" else "leave it out"
            raise InputError(f"{label} does not take --{option.replace('_', '-')}; {fix}")
    if "reference_images" in arguments:
        arguments["reference_images"] = [arguments["reference_images"]]
    if names["guidance"] == "true_cfg_scale" and request.guidance is not None:
        # Such a pipeline turns guidance off unless it has a negative prompt.
        arguments.setdefault("negative_prompt", " ")
    files = named_files(request)
    for name, value in call_values(request).items():
        if flags := [option for option, taken in names.items() if taken == name]:
            raise InputError(f"--call {name}: that argument has its own flag, --{flags[0].replace('_', '-')}")
        check_argument(pipeline_class, name)
        arguments[name] = (
            (load_image if name.endswith("image") else load_video)(files[name]) if name in files else value
        )
    arguments |= extra or {}
    _check_inputs_given(pipeline_class, arguments)
    _check_size(pipeline_class, request)
    _check_negative_prompt(pipeline_class, request, arguments)
    # On the CPU, so that a seed gives the same noise on every device.
    return {"generator": torch.Generator().manual_seed(request.seed), "output_type": "np", **arguments}


def check_argument(pipeline_class: type, name: str) -> None:
    """Refuse a name that the user may not pass on to the pipeline."""
    if name in _RESERVED:
        raise InputError(f"{name} cannot be given, because {_RESERVED[name]}; leave it out")
    known = [known for known in parameters_of(pipeline_class) if known not in _RESERVED]
    if name not in known:
        fix = parsing.suggestion(name, known) or f"; it takes {', '.join(known)}"
        raise InputError(f"{pipeline_class.__name__} has no argument {name}{fix}")


def call_values(request: Request) -> dict[str, Any]:
    """What `--call` gives, by name."""
    return {name: _literal(text) for name, _, text in (entry.partition("=") for entry in request.call)}


def named_files(request: Request) -> dict[str, str]:
    """The paths of the pictures and videos among them."""
    texts = {name: value for name, value in call_values(request).items() if isinstance(value, str)}
    return {name: os.path.expanduser(text) for name, text in texts.items() if name.endswith(("image", "video"))}


def input_files(request: Request) -> list[str]:
    """The paths of all the request's pictures and videos that exist."""
    paths = request.image, request.last_image, *named_files(request).values()
    return [path for path in paths if path is not None and os.path.exists(path)]


def is_for_guider(pipeline_class: type, option: str) -> bool:
    return option == "guidance" and "guider" in inspect.signature(pipeline_class).parameters


def _argument_names(pipeline_class: type) -> dict[str, str]:
    return {
        "prompt": "prompt",
        "negative_prompt": "negative_prompt",
        "image": "reference_images" if "reference_images" in parameters_of(pipeline_class) else "image",
        "last_image": "last_image",
        "height": "height",
        "width": "width",
        "frames": "num_frames",
        "steps": "num_inference_steps",
        "guidance": class_recipe(pipeline_class).guidance_argument,
    }


def _literal(text: str) -> Any:
    """A number, a list or the like, as JSON or Python writes it. Anything else is text. It never runs code."""
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return read(text)
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)


def _check_inputs_given(pipeline_class: type, arguments: Mapping[str, Any]) -> None:
    parameters, label = parameters_of(pipeline_class), pipeline_class.__name__
    needed = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
    # Some give an input a default only because another may come in its place.
    if not {"image", "video", "latents"} & set(arguments):
        if "video" in parameters and _argument_names(pipeline_class)["image"] not in parameters:
            needed.append("video")
        elif "image" in parameters and any(sign in label for sign in ("ImageToVideo", "VideoToWorld", "Edit")):
            needed.append("image")
    needed += ["image"] * ("last_image" in arguments)
    for name in needed:
        if name not in arguments and name != "prompt":
            raise InputError(
                {
                    "image": f"{label} starts from a picture; add --image FILE, or an image for each prompt",
                    "video": f"{label} edits an existing video; add --call video=FILE",
                }.get(name, f"{label} needs {name}; add --call {name}={'FILE' if name.endswith('video') else 'VALUE'}")
            )


def _check_size(pipeline_class: type, request: Request) -> None:
    multiple = class_recipe(pipeline_class).size_multiple
    for side, pixels in (("height", request.height), ("width", request.width)):
        if pixels is not None and pixels % multiple:
            below = pixels // multiple * multiple
            nearest = f"{below} or {below + multiple}" if below else multiple
            raise InputError(f"--{side} must be a multiple of {multiple} for this model, got {pixels}; try {nearest}")


def _check_negative_prompt(pipeline_class: type, request: Request, arguments: Mapping[str, Any]) -> None:
    if not request.negative_prompt:
        return
    true_guidance = parameters_of(pipeline_class).get("true_cfg_scale")
    is_distilled = true_guidance is not None and true_guidance.default <= 1
    if is_distilled and "true_cfg_scale" not in arguments:
        raise InputError(
            f"{pipeline_class.__name__} has its guidance distilled in, and would ignore --negative-prompt; "
            "leave it out, or add --call true_cfg_scale=4"
        )
    if request.guidance is not None and request.guidance <= 1 and not is_distilled:
        raise InputError(f"--negative-prompt has no effect at guidance {request.guidance:g}; raise --guidance above 1")
