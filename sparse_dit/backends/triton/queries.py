"""The pass that summarises each row of queries for the stand-ins, and may copy them into their order on the way."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.tiles import TILE, finite, token_offsets, vector_strides
from sparse_dit.core import compensation

STEP = tl.constexpr(32)
SATURATION = tl.constexpr(compensation.SATURATION)


class Rows(NamedTuple):
    """To be filled. All are float32 and contiguous, and count a NaN or an infinity in a query as zero."""

    squares: Tensor
    """[heads, rows, head_dim]: each row's mean squared query."""
    damping: Tensor | None = None
    """[heads, queries]: see `compensation.damping`."""
    longest: Tensor | None = None
    """[heads, rows]: the largest norm of a query."""


@kernel
def _gather_queries(
    tokens_ptr,
    head_stride: tl.int64,
    token_stride: tl.int64,
    source_heads: tl.int32,
    index_ptr,
    index_stride: tl.int64,
    count: tl.int32,
    row_size: tl.int32,
    ordered_ptr,
    squares_ptr,
    damping_ptr,
    longest_ptr,
    key_variance_ptr,
    scale,
    HEAD_DIM: tl.constexpr,
):
    first, head, channels = tl.program_id(0) * row_size, tl.program_id(1).to(tl.int64), tl.arange(0, HEAD_DIM)
    row, padded_count = head * tl.num_programs(0) + tl.program_id(0), tl.cdiv(count, TILE) * TILE
    if damping_ptr is not None:
        weights = tl.load(key_variance_ptr + head * HEAD_DIM + channels) * (scale * scale / SATURATION)
    total, squared_norms = tl.zeros([HEAD_DIM], tl.float32), tl.zeros([STEP], tl.float32)
    for start in range(first, tl.minimum(first + row_size, padded_count), STEP):
        positions = start + tl.arange(0, STEP)
        index = tl.load(index_ptr + head * index_stride + tl.minimum(positions, count - 1))
        offsets = token_offsets(head % source_heads, head_stride, index, token_stride, HEAD_DIM)
        tokens = tl.load(tokens_ptr + offsets, (positions < count)[:, None], 0.0)
        if ordered_ptr is not None:
            tl.store(ordered_ptr + (head * padded_count + positions)[:, None] * HEAD_DIM + channels[None, :], tokens)
        tokens = finite(tokens.to(tl.float32))
        squares = tokens * tokens
        total += tl.sum(squares, 0)
        if damping_ptr is not None:
            factors = tl.rsqrt(tl.maximum(tl.sum(squares * weights[None, :], 1), 1.0))
            tl.store(damping_ptr + head * count + positions, factors, positions < count)
        if longest_ptr is not None:
            squared_norms = tl.maximum(squared_norms, tl.sum(squares, 1))
    tl.store(squares_ptr + row * HEAD_DIM + channels, total / tl.minimum(count - first, row_size))
    if longest_ptr is not None:
        tl.store(longest_ptr + row, tl.sqrt(tl.max(squared_norms)))


def gather_queries(
    query: Tensor,
    index: Tensor,
    row_size: int,
    rows: Rows,
    ordered: Tensor | None = None,
    key_variance: Tensor | None = None,
    scale: float = 1.0,
) -> None:
    """Fill `rows`, and `ordered` to whole tiles, from `query[head, index[head]]`. The index may list heads again.

    The damping needs the `OutlierLimits`' `key_variance`, and the logits' `scale`.
    """
    _gather_queries[rows.squares.shape[1], len(index)](
        *(query, *vector_strides(query), len(query), index, index.stride(0), index.shape[1], row_size),
        ordered_ptr=ordered,
        squares_ptr=rows.squares,
        damping_ptr=rows.damping,
        longest_ptr=rows.longest,
        key_variance_ptr=key_variance,
        scale=scale,
        HEAD_DIM=query.shape[2],
        num_warps=1,
    )
