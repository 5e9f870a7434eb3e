"""Loading a pipeline in two stages: `resolve` finds every mistake that it can without weights, then `load_pipeline`."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import diffusers
import torch

from sparse_dit import backends
from sparse_dit.demo.pipeline import WEIGHTS, DemoPipeline
from sparse_dit.pipelines.families import FAMILIES
from sparse_dit.tools.loading.calling import with_defaults
from sparse_dit.tools.loading.devices import choose_device, has_bfloat16, make_current
from sparse_dit.tools.loading.recipes import recipe_for
from sparse_dit.tools.loading.request import Request, check_prompts

logger = logging.getLogger(__name__)

# New releases warn about the old keyword, and old ones would ignore the new one.
_DTYPE_KEYWORD = "dtype" if tuple(map(int, diffusers.__version__.split(".")[:2])) >= (0, 43) else "torch_dtype"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# These checkpoints name their text-to-video pipeline, and the same weights also start from a picture.
_WITH_IMAGE = {"LTXPipeline": "LTXImageToVideoPipeline", "LTX2Pipeline": "LTX2ImageToVideoPipeline"}


@dataclass(frozen=True)
class Plan:
    request: Request
    """With the model's defaults, the device and the dtype filled in."""
    pipeline_class: Any
    device: torch.device
    dtype: torch.dtype


def resolve(request: Request) -> Plan:
    """Check `request` against its model and this machine. Of the model it reads only small JSON files."""
    device = choose_device(request.device)
    pipeline_class = DemoPipeline if request.model is None else _pipeline_class(request.model, request)
    request = with_defaults(pipeline_class, request)
    check_prompts(request)
    dtype = request.dtype or _default_dtype(pipeline_class, request, device)
    if request.offload and device.type == "cpu":
        logger.warning("--offload has no effect on a CPU, where the models are in host memory already")
        request = replace(request, offload=None)
    return Plan(replace(request, device=str(device), dtype=dtype), pipeline_class, device, getattr(torch, dtype))


def check_backend(name: str) -> None:
    """Raise ValueError now for a named back end that would be refused once the weights were loaded."""
    try:
        backends.check_installed(name)
    except RuntimeError as error:
        raise ValueError(f"{error}. Leave out --backend to use the best one here") from error


def transformer_configs(plan: Plan) -> list[tuple[Any, dict[str, Any]]]:
    """The class and the configuration of each of the pipeline's transformers, without their weights."""
    model = plan.request.model
    if model is None:
        return [(diffusers.WanTransformer3DModel, diffusers.WanTransformer3DModel.load_config(WEIGHTS))]
    classes = {part: getattr(diffusers, name) for part, name in _transformers(_read_index(model)).items()}
    return [(cls, cls.load_config(model, subfolder=part)) for part, cls in classes.items()]


def load_pipeline(plan: Plan) -> Any:
    """The stock pipeline, on its device or offloaded from it."""
    recipe = recipe_for(plan.pipeline_class)
    if plan.request.model is None:
        pipe = DemoPipeline.load(WEIGHTS, **{_DTYPE_KEYWORD: plan.dtype})
    else:
        dtypes = {"default": plan.dtype, **dict.fromkeys(recipe.float32_parts, torch.float32)}
        if plan.dtype == torch.bfloat16 and plan.device.type != "cpu":
            dtypes |= dict.fromkeys(recipe.float16_parts, torch.float16)
        pipe = plan.pipeline_class.from_pretrained(plan.request.model, **{_DTYPE_KEYWORD: dtypes})
    if recipe.tiled_vae:
        pipe.vae.enable_tiling()
    make_current(plan.device)
    if plan.request.offload == "model":
        pipe.enable_model_cpu_offload(device=plan.device)
    elif plan.request.offload == "sequential":
        pipe.enable_sequential_cpu_offload(device=plan.device)
    else:
        pipe.to(plan.device)
    return pipe


def _pipeline_class(model: str, request: Request) -> Any:
    index = _read_index(model)
    name = index.get("_class_name")
    if request.image is not None and isinstance(name, str):
        is_wan_ti2v = name == "WanPipeline" and index.get("expand_timesteps")
        name = "WanImageToVideoPipeline" if is_wan_ti2v else _WITH_IMAGE.get(name, name)
    if not isinstance(name, str) or not hasattr(diffusers, name):
        raise ValueError(
            f"{model} needs the pipeline {name!r}, which diffusers {diffusers.__version__} lacks; upgrade diffusers, "
            "or load the model in Python and call pipe.set_attn_processor"
        )
    transformers = set(_transformers(index).values())
    if not transformers or not transformers <= set(FAMILIES):
        found = ", ".join(sorted(transformers - set(FAMILIES))) or "no transformer"
        raise ValueError(f"{model} has {found}; use a model built on one of {', '.join(FAMILIES)}")
    return getattr(diffusers, name)


def _transformers(index: dict[str, Any]) -> dict[str, str]:
    """The class name of each transformer that `model_index.json` lists as a [library, class] pair."""
    listed = {
        part: entry for part, entry in index.items() if part.startswith("transformer") and isinstance(entry, list)
    }
    return {part: entry[-1] for part, entry in listed.items() if entry and entry[-1]}


def _read_index(model: str) -> dict[str, Any]:
    path = Path(model)
    if path.is_file():
        raise ValueError(f"--model: {model} is a file; give the folder that holds model_index.json, or a hub id")
    if path.is_dir() and not (path / "model_index.json").is_file():
        if (path / "modular_model_index.json").is_file():
            raise ValueError(f"{model} is a modular pipeline; load it in Python and call pipe.set_attn_processor")
        raise ValueError(
            f"--model: {model} has no model_index.json; give the top folder of a model in diffusers format"
        )
    if not path.is_dir() and not _HUB_ID.fullmatch(model):
        raise ValueError(
            f"--model: there is no folder {model!r}; give one, or a hub id such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
        )
    try:
        return diffusers.DiffusionPipeline.load_config(model)
    except OSError as error:
        if path.is_dir():
            raise
        raise ValueError(
            f"--model: {model!r} is not a folder, and the Hugging Face hub gave no model_index.json for it; check the "
            f"name (diffusers-format copies often end in -Diffusers), the connection and your access ({error})"
        ) from error


def _default_dtype(pipeline_class: Any, request: Request, device: torch.device) -> str:
    if device.type == "cpu":
        return "float32"
    if not has_bfloat16(device):
        return "float16"
    if pipeline_class.__name__.startswith("CogVideoX"):
        # The 2B model, the only one without rotary embeddings, was trained in float16.
        config = diffusers.CogVideoXTransformer3DModel.load_config(request.model, subfolder="transformer")
        return "bfloat16" if config.get("use_rotary_positional_embeddings") else "float16"
    return recipe_for(pipeline_class).dtype
