"""Published pipelines at full size with random weights: the real cost of a run, with nothing to download.

The sizes are those of each model's published diffusers configuration. The clips are noise.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from sparse_dit.text.errors import InputError
from sparse_dit.text.parsing import parse_choice
from sparse_dit.tools.families.record import Blueprint, Part
from sparse_dit.tools.families.table import FAMILIES
from sparse_dit.tools.loading.published import class_recipe, prepare_vae

if TYPE_CHECKING:
    import torch

_SEED = 0
BLUEPRINTS = {name: blueprint for family in FAMILIES for name, blueprint in family.blueprints.items()}


def blueprint_name(typed: str) -> str:
    """The key of BLUEPRINTS for a name or a hub id, such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers."""
    name = re.sub(r"^.*/|2\.1|-t2v|-diffusers", "", typed.lower().replace("_", "-"))
    known = {key.replace("-", ""): key for key in BLUEPRINTS}
    return known.get(name.replace("-", "")) or parse_choice("--random-weights", typed, list(BLUEPRINTS))


def build_pipeline(blueprint: Blueprint, device: torch.device, dtype: torch.dtype) -> Any:
    """The pipeline, with each weight made directly on `device`, so that the host never holds a copy."""
    import diffusers
    import torch
    import transformers
    from accelerate import init_empty_weights

    def from_diffusers(part: Part) -> Any:
        return getattr(diffusers, part.name)(**part.config)

    # Buffers stay real: they hold rotary tables, which are computed rather than learned.
    with init_empty_weights(include_buffers=False):
        models = {"transformer": from_diffusers(blueprint.transformer), "vae": from_diffusers(blueprint.vae)}
    tokenizers = {}
    for suffix, part in zip(("", "_2"), blueprint.text_encoders, strict=False):
        model_class = getattr(transformers, part.name)
        with init_empty_weights(include_buffers=False):
            encoder = model_class(model_class.config_class(**part.config))
        # T5 has its embedding under two names, and building it empty has made two of them.
        encoder.set_input_embeddings(encoder.get_input_embeddings())
        models[f"text_encoder{suffix}"], tokenizers[f"tokenizer{suffix}"] = encoder, _word_counter()

    generator = None
    if device.type != "meta":
        _check_room(sum(model.num_parameters() for model in models.values()) * dtype.itemsize, device)
        generator = torch.Generator(device).manual_seed(_SEED)
    pipeline_class = getattr(diffusers, blueprint.pipeline)
    recipe = class_recipe(pipeline_class)
    for name, model in models.items():
        _fill(model, device, torch.float32 if name in recipe.float32_parts else dtype, generator)
    prepare_vae(models["vae"], recipe)
    return pipeline_class(**models, **tokenizers, scheduler=from_diffusers(blueprint.scheduler))


def _check_room(weight_bytes: int, device: torch.device) -> None:
    # On a CPU, running out would have the system kill the process without a word.
    from sparse_dit.tools.output.environment import environment

    memory_bytes = environment(device)["device_memory_bytes"]
    if weight_bytes > memory_bytes:
        raise InputError(
            f"this model's weights take {weight_bytes / 2**30:.0f} GiB, and {device} has {memory_bytes / 2**30:.0f}; "
            "choose a smaller model or a larger device"
        )


def _fill(model: Any, device: torch.device, dtype: torch.dtype, generator: torch.Generator | None) -> None:
    """Give each matrix a variance of 1 / fan-in, which keeps activations near unit size at any width."""
    import torch

    # As `from_pretrained` does: diffusers keeps these in float32 always, transformers only in place of float16.
    in_float32 = set(model._keep_in_fp32_modules or ())
    if type(model).__module__.startswith("transformers") and dtype != torch.float16:
        in_float32 = set()
    for name, empty in list(model.named_parameters()):
        path = name.split(".")
        values = torch.empty(empty.shape, device=device, dtype=torch.float32 if in_float32 & set(path) else dtype)
        if path[-1] == "bias":
            values.zero_()
        elif values.ndim == 1 or path[-1] == "gamma":
            values.fill_(1)
        else:
            values.normal_(std=values[0].numel() ** -0.5, generator=generator)
        setattr(model.get_submodule(".".join(path[:-1])), path[-1], torch.nn.Parameter(values, requires_grad=False))
    model.to(device).eval()


def _word_counter() -> Any:
    """A tokenizer that makes one token of every word. Only their number affects the time."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({"<pad>": 0, "<word>": 1}, unk_token="<word>"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<word>")
