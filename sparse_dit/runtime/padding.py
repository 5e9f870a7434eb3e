"""Reads an attention mask as padding, the only kind of mask that sparse attention honours."""

import torch
from torch import Tensor

from sparse_dit.core.layout import Span


def read_padding(mask: Tensor, batch: int, tokens: int, square: bool) -> list[tuple[Span, ...]] | None:
    """The spans of masked keys in each batch row, or None if the mask says more than that. Waits for the device.

    `square` vouches that a [tokens, tokens] mask treats every real query alike, as its first row does.
    """
    if mask.dtype != torch.bool or mask.ndim != 4:
        return None
    rows, heads, queries, keys = mask.shape
    if rows not in (1, batch) or heads != 1 or keys != tokens or (queries != 1 and not square):
        return None
    masked = ~mask[:, 0, 0].cpu().expand(batch, tokens)
    edge = masked.new_zeros(batch, 1)
    changes = [row.nonzero().flatten().tolist() for row in masked.diff(prepend=edge, append=edge)]
    return [tuple(zip(row[::2], row[1::2], strict=True)) for row in changes]
