"""Takes the attention calls of one pass, through ComfyUI's `optimized_attention_override`."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparse_dit.api.attention import SparseAttention
from sparse_dit.hosts.comfyui.families import Tokens

SLOT = "optimized_attention_override"
_POSITIONAL = ("q", "k", "v", "heads", "mask", "attn_precision", "skip_reshape", "skip_output_reshape")


@dataclass(eq=False)
class Override:
    attention: SparseAttention
    tokens: Tokens
    layer_counts: Sequence[int]
    """Of the model's double-stream blocks, then of its single-stream ones if it has any."""
    samples: Sequence[Hashable]
    transformer: Hashable
    previous: Callable[..., Tensor] | None
    """The override that the user had, such as SageAttention's."""
    calls: Counter[int] = field(default_factory=Counter)
    """The self-attention calls so far, by layer."""

    # The compile node has no guard on transformer_options, so a graph would keep its first pass's names and grid.
    @torch.compiler.disable
    def attend(self, stock: Callable[..., Tensor], *args: Any, **keywords: Any) -> Tensor:
        users = stock if self.previous is None else partial(self.previous, stock)
        call = dict(zip(_POSITIONAL, args, strict=False)) | keywords
        inputs, heads = [call.pop(name) for name in "qkv"], call.pop("heads")
        heads_first = call.get("skip_reshape", False)
        if not self._is_self_attention(inputs, heads_first):
            return users(*args, **keywords)

        def dense(*inputs: Tensor) -> Tensor:
            output = users(*(each if heads_first else each.flatten(2) for each in inputs), heads, **call)
            output = output.transpose(1, 2) if call.get("skip_output_reshape") else output.unflatten(2, (heads, -1))
            return output.transpose(1, 2) if heads_first else output

        layer = self._layer(call["transformer_options"])
        self.calls[layer] += 1
        output = self.attention(
            *(each if heads_first else each.unflatten(2, (heads, -1)) for each in inputs),
            layout="bhsd" if heads_first else "bshd",
            layer=layer,
            layer_count=sum(self.layer_counts),
            # VACE's control blocks run under the number of the block that they feed.
            module=self.calls[layer],
            transformer=self.transformer,
            grid=self.tokens.grid,
            video_start=self.tokens.before,
            samples=self.samples,
            scale=call.get("scale"),
            mask=_with_all_axes(call.get("mask")),
            dense=dense,
        )
        output = output.transpose(1, 2) if heads_first else output
        return output.transpose(1, 2) if call.get("skip_output_reshape") else output.flatten(2)

    def _is_self_attention(self, inputs: Sequence[Tensor], heads_first: bool) -> bool:
        """ComfyUI marks no call, so the sizes must say."""
        query, key, value = inputs
        if not query.shape == key.shape == value.shape or query.ndim != 3 + heads_first:
            return False
        width = query.shape[-1] * (query.shape[1] if heads_first else 1)
        fits = (len(query), query.shape[-2]) == (len(self.samples), self.tokens.length)
        return fits and self.tokens.width in (None, width)

    def _layer(self, options: Mapping[str, Any]) -> int:
        if "block_index" not in options:
            # LTX does not number its blocks.
            return self.calls.total() % sum(self.layer_counts)
        return options["block_index"] + (self.layer_counts[0] if options.get("block_type") == "single" else 0)


def _with_all_axes(mask: Tensor | None) -> Tensor | None:
    """ComfyUI's masks may lack the axis of heads, or that and the batch's."""
    if mask is None or mask.ndim == 4:
        return mask
    return mask[:, None] if mask.ndim == 3 else mask[None, None]
