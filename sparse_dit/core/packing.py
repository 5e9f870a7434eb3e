"""Moving tokens between a model's sequence and the packed or ordered one. Tensors are [heads, tokens, head_dim]."""

import functools

import torch
from torch import Tensor

from sparse_dit.core.blocks import stretch
from sparse_dit.core.layout import Layout


def pack(tokens: Tensor, layout: Layout) -> Tensor:
    """The video, then the exact tokens, without the padding. A view where they already lie that way."""
    parts = [tokens[:, start:stop] for start, stop in layout.spans()]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def unpack(packed: Tensor, first: int, layout: Layout, output: Tensor) -> None:
    """Write `packed`, the stretch of the packed sequence that starts at `first`, to its places in `output`."""
    position = -first
    for start, stop in layout.spans():
        low, high = max(position, 0), min(position + stop - start, packed.shape[1])
        if low < high:
            output[:, start + low - position : start + high - position] = packed[:, low:high]
        position += stop - start


def source_index(order: Tensor, layout: Layout) -> Tensor:
    """Each packed position's token in the model's sequence, given an int32 [heads, video_tokens] order of the video."""
    if layout.video_tokens == layout.tokens:
        return order
    exact = _exact_tokens(layout, order.device).expand(len(order), -1)
    return torch.cat([order + layout.video_start, exact], dim=1)


@functools.lru_cache(maxsize=16)
def _exact_tokens(layout: Layout, device: torch.device) -> Tensor:
    spans = [torch.arange(start, stop, device=device, dtype=torch.int32) for start, stop in layout.spans()]
    return torch.cat(spans)[layout.video_tokens :].clone()


def take(tokens: Tensor, index: Tensor) -> Tensor:
    """`tokens[head, index[head]]` for every head, by one `index_select`: on Ascend the fastest way to move rows.

    The index may list the heads several times over.
    """
    table, rows = _as_table(tokens, index)
    return table.index_select(0, rows.flatten()).view(*index.shape, tokens.shape[-1])


def _as_table(tokens: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens' memory as a contiguous [rows, head_dim], and the indexed rows in it. Ascend would copy a view."""
    heads, count, head_dim = tokens.shape
    if tokens.stride(2) != 1 or tokens.stride(0) % head_dim or tokens.stride(1) % head_dim:
        tokens = tokens.clone(memory_format=torch.contiguous_format)
    head_step, token_step = tokens.stride(0) // head_dim, tokens.stride(1) // head_dim
    table = tokens.as_strided(((heads - 1) * head_step + (count - 1) * token_step + 1, head_dim), (head_dim, 1))
    starts = _first_rows(heads, index.shape[0], head_step, index.dtype, tokens.device)
    return table, torch.add(starts, index, alpha=token_step)


@functools.lru_cache(maxsize=64)
def _first_rows(heads: int, listed: int, head_step: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[listed, 1]: where each head starts in the table."""
    return (torch.arange(heads, device=device, dtype=dtype)[:, None] * head_step).repeat(listed // heads, 1)


def invert(order: Tensor) -> Tensor:
    """The inverse of each row's permutation. Sorted as floats, exact below 2^24, since Ascend sorts integers slowly."""
    return order.float().argsort(dim=-1)


def repeat_heads(tokens: Tensor, heads: int) -> Tensor:
    """Grouped keys or values, [..., key_heads, tokens, head_dim], with one head for each query head."""
    key_heads = tokens.shape[-3]
    if key_heads == heads:
        return tokens
    return stretch(tokens, heads // key_heads, -3)
