"""`core.windows.gather_windows` in one kernel: tokens are copied into their order, and summarised on the way."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.replay import scratch
from sparse_dit.backends.triton.tiles import finite, token_offsets, vector_strides
from sparse_dit.core.blocks import GROUP_SIZE, count_blocks
from sparse_dit.core.compensation import ValueRange

STEP = tl.constexpr(32)


class Moments(NamedTuple):
    """Of each window. All but the mean are float32 and contiguous."""

    mean: Tensor
    variance: Tensor
    totals: Tensor
    """[heads, windows, 2]: over all channels, the variance and the mean square."""
    longest: Tensor | None
    """[heads, windows]: the largest norm of a token, if asked for. It covers every window, summarised or not."""


@kernel
def _gather_windows(
    tokens_ptr,
    head_stride: tl.int64,
    token_stride: tl.int64,
    source_heads: tl.int32,
    index_ptr,
    index_stride: tl.int64,
    count: tl.int32,
    ordered_ptr,
    ordered_stride: tl.int64,
    padded_count: tl.int32,
    window_size: tl.int32,
    mean_ptr,
    mean_stride: tl.int64,
    variance_ptr,
    totals_ptr,
    longest_ptr,
    extremes_ptr,
    first_summarised: tl.int32,
    summarised: tl.int32,
    HEAD_DIM: tl.constexpr,
    FINITE: tl.constexpr,
):
    window, head, channels = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, HEAD_DIM)
    source, first = head % source_heads, window * window_size
    index_ptr += head * index_stride
    # Moments about one of the window's own tokens do not cancel, however far the window lies from zero.
    origin_index = tl.load(index_ptr + tl.minimum(first + tl.arange(0, 1), count - 1))
    origin = tl.load(tokens_ptr + token_offsets(source, head_stride, origin_index, token_stride, HEAD_DIM))
    origin = origin.to(tl.float32)
    if FINITE:
        origin = finite(origin)
    if extremes_ptr is not None:
        low, high = tl.sum(origin, 0), tl.sum(origin, 0)
    total, squares = tl.zeros([HEAD_DIM], tl.float32), tl.zeros([HEAD_DIM], tl.float32)
    squared_norms = tl.zeros([STEP], tl.float32)
    for start in range(first, tl.minimum(first + window_size, padded_count), STEP):
        positions = start + tl.arange(0, STEP)
        # Past the end the origin is read again, which adds nothing to the moments.
        index = tl.load(index_ptr + tl.where(positions < count, positions, tl.minimum(first, count - 1)))
        tokens = tl.load(tokens_ptr + token_offsets(source, head_stride, index, token_stride, HEAD_DIM))
        if ordered_ptr is not None:
            offsets = token_offsets(head, ordered_stride, positions, HEAD_DIM // 8, HEAD_DIM)
            tl.store(ordered_ptr + offsets, tokens, mask=(positions < padded_count)[:, None])
        tokens = tokens.to(tl.float32)
        if FINITE:
            tokens = finite(tokens)
        if extremes_ptr is not None:
            low, high = tl.minimum(low, tl.min(tokens, 0)), tl.maximum(high, tl.max(tokens, 0))
        if longest_ptr is not None:
            squared_norms = tl.maximum(squared_norms, tl.sum(tokens * tokens, 1))
        deviation = tokens - origin
        total += tl.sum(deviation, 0)
        squares += tl.sum(deviation * deviation, 0)

    if longest_ptr is not None:
        tl.store(longest_ptr + head * tl.num_programs(0) + window, tl.sqrt(tl.max(squared_norms)))
    if extremes_ptr is not None:
        extremes_ptr += (head * tl.num_programs(0) + window) * 2 * HEAD_DIM
        tl.store(extremes_ptr + channels, low.to(extremes_ptr.dtype.element_ty))
        tl.store(extremes_ptr + HEAD_DIM + channels, high.to(extremes_ptr.dtype.element_ty))
    place = window - first_summarised
    if (place >= 0) & (place < summarised):
        length = tl.maximum(tl.minimum(count - first, window_size), 1)
        offset = total / length
        mean, variance = offset + tl.sum(origin, 0), tl.maximum(squares / length - offset * offset, 0.0)
        tl.store(mean_ptr + head * mean_stride * 8 + place * HEAD_DIM + channels, mean.to(mean_ptr.dtype.element_ty))
        tl.store(variance_ptr + (head * summarised + place) * HEAD_DIM + channels, variance)
        tl.store(totals_ptr + (head * summarised + place) * 2, tl.sum(variance))
        tl.store(totals_ptr + (head * summarised + place) * 2 + 1, tl.sum(mean * mean + variance))


@kernel
def _find_range(extremes_ptr, count: tl.int32, value_range, HEAD_DIM: tl.constexpr, CHANNELS: tl.constexpr):
    ROWS: tl.constexpr = 512
    head, channels = tl.program_id(1).to(tl.int64), tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    low = tl.full([ROWS, CHANNELS], float("inf"), tl.float32)
    high = -low
    for first in range(0, count, ROWS):
        rows = head * count + tl.minimum(first + tl.arange(0, ROWS), count - 1)
        extremes = tl.load(extremes_ptr + rows[:, None] * HEAD_DIM + channels[None, :]).to(tl.float32)
        low, high = tl.minimum(low, extremes), tl.maximum(high, extremes)
    tl.store(value_range.low + head * HEAD_DIM + channels, tl.min(low, 0).to(extremes_ptr.dtype.element_ty))
    tl.store(value_range.high + head * HEAD_DIM + channels, tl.max(high, 0).to(extremes_ptr.dtype.element_ty))


def gather_windows(
    tokens: Tensor,
    index: Tensor,
    window_size: int,
    ordered: Tensor | None,
    mean: Tensor,
    first_window: int = 0,
    find_longest: bool = False,
    *,
    as_finite: bool = False,
    extremes: Tensor | None = None,
    variance: Tensor | None = None,
) -> Moments:
    """Fill `ordered` with `tokens[head, index[head]]`, and `mean` from the window `first_window` on.

    All are [heads, ..., head_dim]. Outputs may be longer than needed, and are then filled up with finite values.
    The index may list the heads several times over.

    Queries are summarised `as_finite`. `extremes` is for `gather_values`. `variance` defaults to scratch memory.
    """
    variance = scratch(mean, *mean.shape, dtype=torch.float32) if variance is None else variance
    totals = scratch(variance, *mean.shape[:2], 2)
    padded_count, windows = _extent(index, window_size, ordered, mean, first_window)
    longest = scratch(variance, len(index), windows) if find_longest else None
    _gather_windows[windows, len(index)](
        tokens,
        *vector_strides(tokens),
        source_heads=tokens.shape[0],
        index_ptr=index,
        index_stride=index.stride(0),
        count=index.shape[1],
        ordered_ptr=ordered,
        ordered_stride=0 if ordered is None else ordered.stride(0) // 8,
        padded_count=padded_count,
        window_size=window_size,
        mean_ptr=mean,
        mean_stride=mean.stride(0) // 8,
        variance_ptr=variance,
        totals_ptr=totals,
        longest_ptr=longest,
        extremes_ptr=extremes,
        first_summarised=first_window,
        summarised=mean.shape[1],
        HEAD_DIM=tokens.shape[-1],
        FINITE=as_finite,
        num_warps=1,
    )
    return Moments(mean, variance, totals, longest)


def gather_values(
    value: Tensor, index: Tensor, ordered: Tensor | None, mean: Tensor, first_group: int = 0
) -> tuple[Moments, ValueRange]:
    """As `gather_windows` in groups, with the range of all the values listed."""
    _, windows = _extent(index, GROUP_SIZE, ordered, mean, first_group)
    heads, head_dim = len(index), value.shape[2]
    extremes, value_range = (
        scratch(value, heads, 2 * windows, head_dim),
        ValueRange(*scratch(value, 2, heads, head_dim)),
    )
    moments = gather_windows(value, index, GROUP_SIZE, ordered, mean, first_group, extremes=extremes)
    _find_range[head_dim // 16, heads](extremes, 2 * windows, value_range, HEAD_DIM=head_dim, CHANNELS=16, num_warps=8)
    return moments, value_range


def _extent(index: Tensor, window_size: int, ordered: Tensor | None, mean: Tensor, first: int) -> tuple[int, int]:
    """The tokens to write for each head, and the windows that it takes to fill both outputs."""
    padded_count = index.shape[1] if ordered is None else ordered.shape[1]
    return padded_count, max(count_blocks(padded_count, window_size), first + mean.shape[1])
