"""Reads an attention mask as padding, the only kind of mask that sparse attention honours."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sparse_dit.core.layout import Layout, Span
from sparse_dit.runtime.reasons import UNSUPPORTED_MASK

HIDDEN = -1000.0
"""A mask of numbers hides a key if it puts it at least so far below the others."""


def padded(layouts: Sequence[Layout], mask: Tensor | None, square: bool = False) -> Sequence[Layout] | str:
    """The layouts with the padding that an SDPA mask marks, or why it marks more than that. Waits for the device."""
    if mask is None:
        return layouts
    paddings = read_padding(mask, len(layouts), layouts[0].tokens, square)
    if paddings is None or any(map(_hides_video, layouts, paddings)):
        return UNSUPPORTED_MASK
    return [replace(layout, padding=spans) for layout, spans in zip(layouts, paddings, strict=True)]


def read_padding(mask: Tensor, batch: int, tokens: int, square: bool) -> list[tuple[Span, ...]] | None:
    """The spans of masked keys in each batch row, or None if the mask says more than that.

    `square` vouches that a [tokens, tokens] mask treats every real query alike, as its first row does.
    """
    if mask.ndim != 4:
        return None
    rows, heads, queries, keys = mask.shape
    if rows not in (1, batch) or heads != 1 or keys != tokens or (queries != 1 and not square):
        return None
    first = mask[:, 0, 0].cpu().expand(batch, tokens)
    if mask.dtype == torch.bool:
        masked = ~first
    else:
        bias = first.float() - first.amax(1, keepdim=True)
        masked = bias <= HIDDEN
        if not (masked | (bias == 0)).all():
            return None
    edge = masked.new_zeros(batch, 1)
    changes = [row.nonzero().flatten().tolist() for row in masked.diff(prepend=edge, append=edge)]
    return [tuple(zip(row[::2], row[1::2], strict=True)) for row in changes]


def _hides_video(layout: Layout, spans: tuple[Span, ...]) -> bool:
    return any(first < layout.video_start + layout.video_tokens and last > layout.video_start for first, last in spans)
