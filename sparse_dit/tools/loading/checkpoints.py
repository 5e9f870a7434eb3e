"""Loading a pipeline in two stages: `resolve` finds every mistake that it can without weights, then `load_pipeline`."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors import SafetensorError

from sparse_dit.demo.pipeline import WEIGHTS, DemoPipeline
from sparse_dit.hosts.diffusers.families import FAMILIES
from sparse_dit.text.errors import InputError
from sparse_dit.text.parsing import shown
from sparse_dit.tools.families.record import Checkpoint
from sparse_dit.tools.families.table import recipe_for
from sparse_dit.tools.loading.arguments import with_defaults
from sparse_dit.tools.loading.devices import choose_device, default_dtype, make_current
from sparse_dit.tools.loading.loras import Lora, find_loras, load_loras
from sparse_dit.tools.loading.published import class_recipe, pipeline_recipe, prepare_vae, published_values
from sparse_dit.tools.loading.request import Request, check_prompts
from sparse_dit.tools.loading.user_setup import Setup, find_setup

logger = logging.getLogger(__name__)

# New releases warn about the old keyword, and old ones would ignore the new one.
_DTYPE_KEYWORD = "dtype" if tuple(map(int, diffusers.__version__.split(".")[:2])) >= (0, 43) else "torch_dtype"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Plan:
    request: Request
    """With the model's defaults, the device and the dtype filled in."""
    pipeline_class: Any
    device: torch.device
    dtype: torch.dtype
    loras: Sequence[Lora] = ()
    setup: Setup | None = None
    requests: Sequence[Request] = ()
    """`request` and the others that were resolved with it."""


def resolve(request: Request, *others: Request) -> Plan:
    """Check the requests against their model and this machine. Of the model it reads only small JSON files.

    `others` differ from `request` only in what a row of a prompt file can give.
    """
    device, requests = choose_device(request.device), [request, *others]
    with_image = [each for each in requests if each.image is not None]
    index = {} if request.model is None else _read_index(request.model)
    pipeline_class = DemoPipeline if request.model is None else _pipeline_class(request.model, index, bool(with_image))
    checkpoint = _checkpoint(request.model, pipeline_class, index)
    half = recipe_for(checkpoint).dtype
    place: dict[str, Any] = {"device": str(device), "dtype": request.dtype or default_dtype(device, half)}
    if request.offload and device.type == "cpu":
        logger.warning("--offload has no effect on a CPU, where the models are in host memory already")
        place["offload"] = None
    for number, each in enumerate(requests):
        try:
            requests[number] = replace(_filled_in(each, pipeline_class, checkpoint), **place)
        except InputError as error:
            raise InputError(f"{error} (for the prompt {shown(each.prompt)})" if others else str(error)) from None
    return plan_for(requests, pipeline_class, list(_transformers(index)))


def plan_for(requests: Sequence[Request], pipeline_class: type, transformers: Sequence[str]) -> Plan:
    """From requests that are filled in. It finds their LoRAs and their set-up."""
    request = requests[0]
    assert request.device is not None and request.dtype is not None
    loras = find_loras(request.lora, pipeline_class, transformers)
    setup = None if request.setup is None else find_setup(request.setup)
    device, dtype = torch.device(request.device), getattr(torch, request.dtype)
    return Plan(request, pipeline_class, device, dtype, loras, setup, requests)


def transformer_configs(plan: Plan) -> list[tuple[Any, dict[str, Any]]]:
    """The class and the configuration of each of the pipeline's transformers, without their weights."""
    model = plan.request.model
    if model is None:
        return [(diffusers.WanTransformer3DModel, diffusers.WanTransformer3DModel.load_config(WEIGHTS))]
    classes = {part: getattr(diffusers, name) for part, name in _transformers(_read_index(model)).items()}
    return [(cls, cls.load_config(model, subfolder=part)) for part, cls in classes.items()]


def load_pipeline(plan: Plan) -> Any:
    """The pipeline, on its device or offloaded from it. It is not yet compiled."""
    recipe = class_recipe(plan.pipeline_class)
    if plan.request.model is None:
        pipe = DemoPipeline.load(WEIGHTS, **{_DTYPE_KEYWORD: plan.dtype})
    else:
        dtypes = {"default": plan.dtype, **dict.fromkeys(recipe.float32_parts, torch.float32)}
        if plan.dtype == torch.bfloat16 and plan.device.type != "cpu":
            dtypes |= dict.fromkeys(recipe.float16_parts, torch.float16)
        try:
            pipe = plan.pipeline_class.from_pretrained(plan.request.model, **{_DTYPE_KEYWORD: dtypes})
        except (ValueError, SafetensorError) as error:
            raise InputError(f"--model: {plan.request.model} cannot be loaded: {error}") from error
    prepare_vae(getattr(pipe, "vae", None), recipe)
    if (scheduler := pipeline_recipe(pipe).scheduler) is not None:
        pipe.scheduler = getattr(diffusers, scheduler.name).from_config(pipe.scheduler.config, **scheduler.config)
    make_current(plan.device)
    # Before it moves to the device, which may have room for it only once it is quantised.
    pipe = customise(pipe, plan)
    if plan.request.offload == "model":
        pipe.enable_model_cpu_offload(device=plan.device)
    elif plan.request.offload == "sequential":
        pipe.enable_sequential_cpu_offload(device=plan.device)
    elif not any(hasattr(part, "_hf_hook") for part in pipe.components.values()):
        # Unless the set-up has turned offloading on by itself.
        pipe.to(plan.device)
    return pipe


def customise(pipe: Any, plan: Plan) -> Any:
    """The pipeline with the plan's LoRAs, and then its set-up."""
    load_loras(pipe, plan.loras)
    return pipe if plan.setup is None else plan.setup.apply(pipe)


def _filled_in(request: Request, pipeline_class: type, checkpoint: Checkpoint) -> Request:
    request = with_defaults(pipeline_class, request, published_values(checkpoint))
    check_prompts(request)
    recipe = recipe_for(checkpoint)
    for side, most in recipe.largest_size(checkpoint).items():
        if (getattr(request, side) or 0) > most:
            raise InputError(f"{request.model} has positions for a {side} of up to {most}; lower --{side}")
    if recipe.needs_last_image and request.last_image is None:
        raise InputError(f"{request.model} runs from a first frame to a last one; add --last-image FILE")
    if recipe.refuses_last_image and request.last_image is not None:
        raise InputError(f"{request.model} takes one picture; leave out --last-image, or use an FLF2V checkpoint")
    return request


def _checkpoint(model: str | None, pipeline_class: type, index: dict[str, Any]) -> Checkpoint:
    folder, config = Path(model or "").absolute(), {}
    for part, name in list(_transformers(index).items())[:1]:
        # A config that is missing is reported when the weights are loaded.
        with suppress(OSError):
            config = getattr(diffusers, name).load_config(model, subfolder=part)
    # The hub's cache names a model's folder after its revision, two levels down.
    name = folder.parents[1].name if folder.parent.name == "snapshots" else folder.name
    return Checkpoint(pipeline_class.__name__, name, index, config)


def _pipeline_class(model: str, index: dict[str, Any], with_image: bool) -> Any:
    name = index.get("_class_name")
    if with_image and isinstance(name, str):
        name = recipe_for(Checkpoint(name, model_index=index)).image_pipeline or name
    if not isinstance(name, str) or not hasattr(diffusers, name):
        raise InputError(
            f"{model} needs the pipeline {name!r}, which diffusers {diffusers.__version__} lacks; upgrade diffusers, "
            "or load the model in Python and call pipe.set_attn_processor"
        )
    transformers = set(_transformers(index).values())
    supported = {known for known in FAMILIES if hasattr(diffusers, known)}
    if not transformers or not transformers <= supported:
        found = ", ".join(sorted(transformers - supported)) or "no transformer"
        raise InputError(f"{model} has {found}; use a model built on one of {', '.join(sorted(supported))}")
    pipeline_class = getattr(diffusers, name)
    if "dummy" in pipeline_class.__module__:
        raise InputError(f"{name} needs {', '.join(pipeline_class._backends)}; install those that are missing")
    return pipeline_class


def _transformers(index: dict[str, Any]) -> dict[str, str]:
    """The class name of each transformer that `model_index.json` lists as a [library, class] pair."""
    listed = {
        part: entry for part, entry in index.items() if part.startswith("transformer") and isinstance(entry, list)
    }
    return {part: entry[-1] for part, entry in listed.items() if entry and entry[-1]}


def _read_index(model: str) -> dict[str, Any]:
    path = Path(model)
    if path.is_file():
        raise InputError(f"--model: {model} is a file; give the folder that holds model_index.json, or a hub id")
    if path.is_dir() and not (path / "model_index.json").is_file():
        if (path / "modular_model_index.json").is_file():
            raise InputError(f"{model} is a modular pipeline; load it in Python and call pipe.set_attn_processor")
        raise InputError(
            f"--model: {model} has no model_index.json; give the top folder of a model in diffusers format"
        )
    if not path.is_dir() and not _HUB_ID.fullmatch(model):
        raise InputError(
            f"--model: there is no folder {model!r}; give one, or a hub id such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
        )
    try:
        index = diffusers.DiffusionPipeline.load_config(model)
    except OSError as error:
        if path.is_dir():
            raise
        raise InputError(
            f"--model: {model!r} is not a folder, and the Hugging Face hub gave no model_index.json for it; check the "
            f"name (diffusers-format copies often end in -Diffusers), the connection and your access ({error})"
        ) from error
    if not isinstance(index, dict):
        raise InputError(f"--model: the model_index.json of {model} lists no parts; download it again")
    return index
