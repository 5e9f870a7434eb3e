"""Published pipelines at full size with random weights: the real cost of a run, with nothing to download.

The sizes are those of each model's published diffusers configuration. The clips are noise.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sparse_dit.text.errors import InputError
from sparse_dit.text.parsing import parse_choice
from sparse_dit.tools.loading.recipes import recipe_for

if TYPE_CHECKING:
    import torch

_SEED = 0


@dataclass(frozen=True)
class Part:
    """A class of diffusers or transformers, and where its configuration differs from that class's defaults."""

    name: str
    config: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Blueprint:
    pipeline: str
    transformer: Part
    text_encoders: tuple[Part, ...]
    vae: Part
    scheduler: Part
    # The size that the model is usually run at, under the names of the command's flags.
    height: int
    width: int
    frames: int


_T5_XXL = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 24, "feed_forward_proj": "gated-gelu"}
_LLAMA_3_8B = {"vocab_size": 128320, "intermediate_size": 14336, "num_key_value_heads": 8}
_CLIP_L = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}


def _wan(height: int, width: int, **transformer: int) -> Blueprint:
    return Blueprint(
        "WanPipeline",
        Part("WanTransformer3DModel", transformer),
        (Part("UMT5EncoderModel", {**_T5_XXL, "vocab_size": 256384}),),
        Part("AutoencoderKLWan"),
        Part("UniPCMultistepScheduler", {"prediction_type": "flow_prediction", "use_flow_sigmas": True}),
        height,
        width,
        frames=81,
    )


BLUEPRINTS = {
    "wan-1.3b": _wan(480, 832, num_attention_heads=12, ffn_dim=8960, num_layers=30),
    "wan-14b": _wan(720, 1280, num_attention_heads=40, ffn_dim=13824, num_layers=40),
    "hunyuanvideo": Blueprint(
        "HunyuanVideoPipeline",
        Part("HunyuanVideoTransformer3DModel"),
        (Part("LlamaModel", _LLAMA_3_8B), Part("CLIPTextModel", _CLIP_L)),
        Part("AutoencoderKLHunyuanVideo"),
        Part("FlowMatchEulerDiscreteScheduler", {"shift": 7.0}),
        height=720,
        width=1280,
        frames=129,
    ),
    "cogvideox-5b": Blueprint(
        "CogVideoXPipeline",
        Part(
            "CogVideoXTransformer3DModel",
            {"num_attention_heads": 48, "num_layers": 42, "use_rotary_positional_embeddings": True},
        ),
        (Part("T5EncoderModel", _T5_XXL),),
        Part("AutoencoderKLCogVideoX"),
        Part("CogVideoXDDIMScheduler", {"prediction_type": "v_prediction", "timestep_spacing": "trailing"}),
        height=480,
        width=720,
        frames=49,
    ),
}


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
    recipe = recipe_for(pipeline_class)
    for name, model in models.items():
        _fill(model, device, torch.float32 if name in recipe.float32_parts else dtype, generator)
    if recipe.tiled_vae:
        models["vae"].enable_tiling()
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
