"""Reads an attention mask as padding, the only kind of mask that sparse attention honours."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit.core.layout import Layout, Span
from sparse_dit.runtime.reasons import UNSUPPORTED_MASK

HIDDEN = -1000.0
"""A mask of numbers hides a key if it puts it at least so far below the others."""


class Padding(NamedTuple):
    spans: list[tuple[Span, ...]]
    """Of the masked keys, in each batch row."""
    bias: float | None = None
    """As `Layout.padding_bias`."""


def padded(layouts: Sequence[Layout], mask: Tensor | None, square: bool = False) -> Sequence[Layout] | str:
    """The layouts with the padding that an SDPA mask marks, or why it marks more than that. Waits for the device."""
    if mask is None:
        return layouts
    found = read_padding(mask, len(layouts), layouts[0].tokens, square)
    if found is None or any(map(_hides_video, layouts, found.spans)):
        return UNSUPPORTED_MASK
    rows = zip(layouts, found.spans, strict=True)
    return [replace(layout, padding=spans, padding_bias=found.bias if spans else None) for layout, spans in rows]


def is_weighed(layouts: Sequence[Layout]) -> bool:
    """Whether some padding is weighed down, and so cannot simply be dropped."""
    return any(layout.padding_bias is not None for layout in layouts)


def read_padding(mask: Tensor, batch: int, tokens: int, square: bool) -> Padding | None:
    """None if the mask says more than which keys are padding.

    `square` vouches that a [tokens, tokens] mask is the outer product of its first row with itself.
    """
    if mask.ndim != 4:
        return None
    rows, heads, queries, keys = mask.shape
    if rows not in (1, batch) or heads != 1 or keys != tokens or (queries != 1 and not square):
        return None
    first, bias = mask[:, 0, 0].cpu().expand(batch, tokens), None
    if mask.dtype == torch.bool:
        masked = ~first
    elif queries != 1:
        masked, bias = first == 0, -1.0
        if not (masked | (first == 1)).all():
            return None
    else:
        below = first.float() - first.amax(1, keepdim=True)
        masked = below <= HIDDEN
        if not (masked | (below == 0)).all():
            return None
    edge = masked.new_zeros(batch, 1)
    changes = [row.nonzero().flatten().tolist() for row in masked.diff(prepend=edge, append=edge)]
    return Padding([tuple(zip(row[::2], row[1::2], strict=True)) for row in changes], bias)


def _hides_video(layout: Layout, spans: tuple[Span, ...]) -> bool:
    return any(first < layout.video_start + layout.video_tokens and last > layout.video_start for first, last in spans)
