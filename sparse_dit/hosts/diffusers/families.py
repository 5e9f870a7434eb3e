"""One record for each model family: which layers are video self-attention, and where the video lies in them."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from torch import nn

from sparse_dit.hosts.diffusers import geometry
from sparse_dit.hosts.diffusers.geometry import Arguments, Geometry
from sparse_dit.text import parsing
from sparse_dit.text.errors import InputError

_PATTERN = r"([\w.]+)\.\*((?:\.\w+)*)"


def _heads_by_usual_names(config: Any) -> tuple[int, int] | None:
    heads, size = (getattr(config, name, None) for name in ("num_attention_heads", "attention_head_dim"))
    return (heads, size) if isinstance(heads, int) and isinstance(size, int) else None


@dataclass(frozen=True)
class Family:
    layers: tuple[str, ...]
    """Module names, with * for the block's number. Blocks count towards `dense_layers` in this order."""
    locate: Callable[[Any, Arguments], Geometry | None]
    """From the model's config and the arguments of its `forward`; None if the video is not one whole grid."""
    reads: str | None = None
    """An argument whose values `locate` reads. That waits for the device, so it is redone only for a new tensor."""
    channel_dim: int | None = 1
    """Where `hidden_states` has its channels, if that is known."""
    prompt: str = "encoder_hidden_states"
    """The argument that holds each row's prompt."""
    batches_guidance: bool = False
    """Its pipelines stack the guidance branches in one batch."""
    call_per_sample: bool = False
    """A layer makes one attention call for each row of the batch."""
    square_padding: bool = False
    """Its [tokens, tokens] mask is the outer product of the padding mask with itself."""
    text: Literal["first", "last"] | None = None
    """Where the text lies, if context parallelism splits it apart from the video."""
    doubles_video: bool = False
    """Its last blocks attend over two versions of the video, one after the other, and over no text."""
    optional_layers: tuple[str, ...] = ()
    """Those of `layers` that only some blocks have."""
    heads: Callable[[Any], tuple[int, int] | None] = _heads_by_usual_names
    """From the model's config: the number of heads and their size, if it says."""

    def find_layers(self, model: nn.Module) -> "FoundLayers":
        # A stack that was compiled on its own sits one level down, under `_orig_mod`.
        modules = {name.replace("._orig_mod", ""): module for name, module in model.named_modules()}
        found, depth_of = FoundLayers([], []), dict[str, int]()
        for pattern in self.layers:
            stack, inner = pattern.split(".*")
            if stack not in modules:
                found.missing.append(pattern)
                continue
            for number, block in modules[stack]._modules.items():
                if not number.isdigit() or block is None:
                    continue
                if (layer := _layer_in(block, inner)) is not None:
                    depth = depth_of.setdefault(f"{stack}.{number}", len(depth_of))
                    found.layers.append(FoundLayer(f"{stack}.{number}{layer[0]}", layer[1], depth))
                elif pattern not in self.optional_layers:
                    found.missing.append(f"{stack}.{number}{inner}")
        return found


class FoundLayer(NamedTuple):
    name: str
    module: nn.Module
    depth: int
    """Its block's number, counted through all the model's stacks of blocks."""


class FoundLayers(NamedTuple):
    layers: list[FoundLayer]
    """The video self-attention layers."""
    missing: list[str]
    """Names under which one should lie, and none with a `processor` does."""


def _layer_in(block: nn.Module, inner: str) -> tuple[str, nn.Module] | None:
    """The layer that `inner`, such as ".attn1", names; or the only one of that name behind another tool's wrappers."""
    with_processor = {
        f".{name}".rstrip("."): module
        for name, module in block.named_modules()
        if "processor" in vars(module) or "processor" in module._modules
    }
    names = [inner] if inner in with_processor else [name for name in with_processor if f"{inner}." in f"{name}."]
    return (names[0], with_processor[names[0]]) if len(names) == 1 else None


_ATTN1 = ("transformer_blocks.*.attn1",)
_JOINT = ("transformer_blocks.*.attn",)
_DOUBLE_THEN_SINGLE = (*_JOINT, "single_transformer_blocks.*.attn")
_SD3_SECOND = "transformer_blocks.*.attn2"
_WAN = Family(("blocks.*.attn1",), geometry.wan)
_COGVIDEOX = Family(_ATTN1, geometry.cogvideox, channel_dim=2, batches_guidance=True, text="first")
_FLUX = Family(_DOUBLE_THEN_SINGLE, geometry.flux, reads="img_ids", channel_dim=2, text="first")

FAMILIES = {
    "WanTransformer3DModel": _WAN,
    "WanVACETransformer3DModel": Family(
        ("blocks.*.attn1", "vace_blocks.*.attn1"), geometry.wan_vace, reads="control_hidden_states"
    ),
    "WanAnimateTransformer3DModel": replace(_WAN, locate=geometry.wan_animate),
    "SkyReelsV2Transformer3DModel": _WAN,
    "ChronoEditTransformer3DModel": _WAN,
    "HeliosTransformer3DModel": replace(_WAN, locate=geometry.helios),
    "HunyuanVideoTransformer3DModel": Family(_DOUBLE_THEN_SINGLE, geometry.hunyuan, text="last"),
    "HunyuanVideo15Transformer3DModel": Family(_JOINT, geometry.hunyuan, square_padding=True, text="last"),
    "HunyuanVideoFramepackTransformer3DModel": Family(_DOUBLE_THEN_SINGLE, geometry.framepack),
    "MotifVideoTransformer3DModel": Family(_DOUBLE_THEN_SINGLE, geometry.hunyuan, doubles_video=True, text="last"),
    "Kandinsky5Transformer3DModel": Family(
        ("visual_transformer_blocks.*.self_attention",),
        geometry.kandinsky,
        channel_dim=4,
        heads=lambda config: (config.model_dim // sum(config.axes_dims), sum(config.axes_dims)),
    ),
    "CogVideoXTransformer3DModel": _COGVIDEOX,
    "ConsisIDTransformer3DModel": _COGVIDEOX,
    "EasyAnimateTransformer3DModel": Family(_ATTN1, geometry.easyanimate, batches_guidance=True, text="first"),
    "MochiTransformer3DModel": Family(_ATTN1, geometry.mochi, batches_guidance=True, call_per_sample=True),
    "LTXVideoTransformer3DModel": Family(
        _ATTN1, geometry.ltx, reads="video_coords", channel_dim=2, batches_guidance=True
    ),
    "LTX2VideoTransformer3DModel": Family(
        _ATTN1, geometry.ltx2, reads="video_coords", channel_dim=2, batches_guidance=True
    ),
    "CosmosTransformer3DModel": Family(_ATTN1, geometry.wan),
    "MiniMaxH3Transformer3DModel": Family(_JOINT, geometry.minimax_h3, reads="position_ids", channel_dim=2),
    "FluxTransformer2DModel": _FLUX,
    "Flux2Transformer2DModel": _FLUX,
    "ChromaTransformer2DModel": replace(_FLUX, square_padding=True),
    "ZImageTransformer2DModel": Family(
        ("layers.*.attention",),
        geometry.z_image,
        channel_dim=None,
        prompt="cap_feats",
        batches_guidance=True,
        heads=lambda config: (config.n_heads, config.dim // config.n_heads),
    ),
    "QwenImageTransformer2DModel": Family(_JOINT, geometry.qwen_image, channel_dim=2, text="first"),
    "SD3Transformer2DModel": Family(
        (*_JOINT, _SD3_SECOND), geometry.sd3, batches_guidance=True, text="last", optional_layers=(_SD3_SECOND,)
    ),
}


_REGISTERED: dict[type, Family] = {}

Locate = Callable[[Any, Arguments], tuple[Sequence[int], int]]


def register_model(
    model_class: type,
    *,
    like: str | type | None = None,
    layers: Sequence[str] | None = None,
    locate: Locate | None = None,
) -> None:
    """Make a transformer class, and its subclasses, acceptable to `SparseAttnProcessor`.

    Args:
        model_class: The class, not an instance.
        like: A supported class, or its name, that lays its tokens out in the same way.
        layers: Names of the video self-attention modules, with * for the block's number, as in "blocks.*.attn".
        locate: Takes the model's `config` (None if it has none) and the arguments of its `forward` by name.
            Returns ((frames, height, width), video_start), in tokens.

    Give `like`, or both `layers` and `locate`. Beside `like`, either of the two replaces that part of its record.
    """
    if not isinstance(model_class, type) or not issubclass(model_class, nn.Module):
        raise TypeError(f"register_model takes a subclass of torch.nn.Module, got {model_class!r}; try type(model)")
    changes: dict[str, Any] = {}
    if layers is not None:
        changes["layers"] = (layers,) if isinstance(layers, str) else tuple(layers)
        if not changes["layers"] or not all(re.fullmatch(_PATTERN, str(pattern)) for pattern in changes["layers"]):
            raise InputError(f"layers is {layers!r}: give each one * for the block's number, as in 'blocks.*.attn'")
    if locate is not None:
        if not callable(locate):
            raise TypeError(f"locate is {locate!r}: pass a function of (config, arguments)")
        changes |= {"locate": functools.partial(geometry.located_by_user, locate), "reads": None, "channel_dim": None}
        changes["heads"] = _heads_by_usual_names
    if like is None and (layers is None or locate is None):
        raise InputError("register_model needs like='WanTransformer3DModel' or the like, or both layers and locate")
    _REGISTERED[model_class] = Family(**changes) if like is None else replace(_family_named(like), **changes)


def _family_named(like: str | type) -> Family:
    known = FAMILIES | {cls.__name__: family for cls, family in _REGISTERED.items()}
    family = _find(like) if isinstance(like, type) else known.get(like)
    if family is None:
        fix = parsing.suggestion(str(like), list(known)) or f"; the classes are {', '.join(known)}"
        raise InputError(f"like is {like!r}, which is not a supported class{fix}")
    return family


def _find(model_class: type) -> Family | None:
    records = (_REGISTERED.get(cls) or FAMILIES.get(cls.__name__) for cls in model_class.__mro__)
    return next(filter(None, records), None)


def is_known(model: object) -> bool:
    return _find(type(model)) is not None


def family_of(model: object) -> Family:
    """The record of the model's class or of a base class. A guessed layout would be silently wrong."""
    family, name = _find(type(model)), type(model).__name__
    if family is None:
        raise InputError(
            f"sparse_dit does not know the token layout of {name}. If it is that of a supported class, register it:\n"
            f'    sparse_dit.register_model({name}, like="WanTransformer3DModel")\n'
            "If not, say where its layers and its video are:\n"
            f'    sparse_dit.register_model({name}, layers=["blocks.*.attn"], '
            "locate=lambda config, arguments: ((frames, height, width), video_start))\n"
            f"The supported classes are {', '.join(FAMILIES)}"
        )
    return family
