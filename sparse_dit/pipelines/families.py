"""One record for each model family: which layers are video self-attention, and where the video lies in them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from sparse_dit.pipelines import geometry
from sparse_dit.pipelines.geometry import Arguments, Geometry


@dataclass(frozen=True)
class Family:
    layers: tuple[str, ...]
    """Module names, with * for the block's number. Blocks count towards `dense_layers` in this order."""
    locate: Callable[[Any, Arguments], Geometry | None]
    """From the model's config and the arguments of its `forward`; None if the video is not one whole grid."""
    reads: str | None = None
    """An argument whose values `locate` reads. That waits for the device, so it is redone only for a new tensor."""
    channel_dim: int = 1
    """Where `hidden_states` has its channels."""
    batches_guidance: bool = False
    """Its pipelines stack the guidance branches in one batch."""
    call_per_sample: bool = False
    """A layer makes one attention call for each row of the batch."""
    square_padding: bool = False
    """Its [tokens, tokens] mask is the outer product of the padding mask with itself."""
    text_sharded_apart: bool = False
    """Context parallelism splits text and image separately, so the ranks' pieces arrive interleaved."""

    def find_layers(self, model: nn.Module) -> list[tuple[str, nn.Module, int]]:
        """(name, attention module, depth of its block) of each video self-attention layer."""
        modules = dict(model.named_modules())
        depths: dict[tuple[str, str], int] = {}
        found = []
        for pattern in self.layers:
            blocks, layer = pattern.split(".*.")
            for name, module in modules.items():
                # A block that was compiled on its own sits one level down, under `_orig_mod`.
                match = re.fullmatch(rf"{blocks}\.(\d+)\.{layer}", name.replace("._orig_mod", ""))
                if match and "processor" in {*vars(module), *module._modules}:
                    found.append((name, module, depths.setdefault((blocks, match[1]), len(depths))))
        return found


_ATTN1 = ("transformer_blocks.*.attn1",)
_JOINT = ("transformer_blocks.*.attn",)
_DOUBLE_THEN_SINGLE = (*_JOINT, "single_transformer_blocks.*.attn")
_FLUX = Family(_DOUBLE_THEN_SINGLE, geometry.flux, reads="img_ids", channel_dim=2, text_sharded_apart=True)

FAMILIES = {
    "WanTransformer3DModel": Family(("blocks.*.attn1",), geometry.wan),
    "WanVACETransformer3DModel": Family(
        ("blocks.*.attn1", "vace_blocks.*.attn1"), geometry.wan_vace, reads="control_hidden_states"
    ),
    "SkyReelsV2Transformer3DModel": Family(("blocks.*.attn1",), geometry.wan),
    "HunyuanVideoTransformer3DModel": Family(_DOUBLE_THEN_SINGLE, geometry.hunyuan),
    "HunyuanVideo15Transformer3DModel": Family(_JOINT, geometry.hunyuan, square_padding=True),
    "CogVideoXTransformer3DModel": Family(_ATTN1, geometry.cogvideox, channel_dim=2, batches_guidance=True),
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
    "QwenImageTransformer2DModel": Family(_JOINT, geometry.qwen_image, channel_dim=2, text_sharded_apart=True),
    "SD3Transformer2DModel": Family((*_JOINT, "transformer_blocks.*.attn2"), geometry.sd3, batches_guidance=True),
}


def family_of(model: object) -> Family:
    """The record of the model's class or of a base class. A guessed layout would be silently wrong."""
    for cls in type(model).__mro__:
        if cls.__name__ in FAMILIES:
            return FAMILIES[cls.__name__]
    raise ValueError(
        f"sparse_dit does not know the token layout of {type(model).__name__}. Use a pipeline or a transformer of one "
        f"of these classes: {', '.join(FAMILIES)}; or add a record to sparse_dit/models.py, as docs/models.md shows"
    )
