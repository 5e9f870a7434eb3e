"""The one pass over a call's queries: they are copied into their order, or into 8 bits, and summarised on the way."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from sparse_dit.backends.hadamard import hadamard
from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.quantise import TOKENS_PER_PROGRAM, store_int8
from sparse_dit.backends.triton.tiles import TILE, finite, precision, token_offsets, vector_strides
from sparse_dit.core import compensation
from sparse_dit.core.blocks import count_blocks

STEP = tl.constexpr(64)
SATURATION = tl.constexpr(compensation.SATURATION)


class Damping(NamedTuple):
    """Asks for `compensation.damping`. Both are float32 and contiguous."""

    key_variance: Tensor
    """[heads, head_dim], from the `OutlierLimits`."""
    factors: Tensor
    """[heads, queries], to be filled."""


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
    per_program: tl.int32,
    ordered_ptr,
    turn_ptr,
    scale_ptr,
    squares_ptr,
    longest_ptr,
    damping,
    scale,
    HEAD_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
    STAGES: tl.constexpr,
):
    head, channels, padded_count = tl.program_id(1).to(tl.int64), tl.arange(0, HEAD_DIM), tl.cdiv(count, TILE) * TILE
    start = tl.program_id(0) * per_program
    if turn_ptr is not None:
        turn = tl.load(turn_ptr + channels[:, None] * HEAD_DIM + channels[None, :])
    if damping is not None:
        weights = tl.load(damping.key_variance + head * HEAD_DIM + channels) * (scale * scale / SATURATION)
    total, longest = tl.zeros([HEAD_DIM], tl.float32), 0.0
    stop = tl.minimum(start + per_program, count if ordered_ptr is None else padded_count)
    for first in tl.range(start, stop, STEP, num_stages=STAGES):
        positions = first + tl.arange(0, STEP)
        index = tl.load(index_ptr + head * index_stride + tl.minimum(positions, count - 1))
        tokens = tl.load(tokens_ptr + token_offsets(head % source_heads, head_stride, index, token_stride, HEAD_DIM))
        if turn_ptr is not None:
            turned = tl.dot(tokens, turn, input_precision=PRECISION)
            store_int8(turned, ordered_ptr, scale_ptr, head * padded_count + first, 1)
        elif ordered_ptr is not None:
            tl.store(ordered_ptr + (head * padded_count + positions)[:, None] * HEAD_DIM + channels[None, :], tokens)
        if squares_ptr is not None:
            row, row_start = head * tl.cdiv(count, row_size) + first // row_size, first // row_size * row_size
            real = finite(tl.where((positions < count)[:, None], tokens.to(tl.float32), 0.0))
            squares = real * real
            total = tl.where(row_start == first, 0.0, total) + tl.sum(squares, 0)
            # Each step of a row overwrites what the one before has stored.
            tl.store(squares_ptr + row * HEAD_DIM + channels, total / tl.minimum(count - row_start, row_size))
            if longest_ptr is not None:
                longest = tl.maximum(tl.where(row_start == first, 0.0, longest), tl.max(tl.sum(squares, 1)))
                tl.store(longest_ptr + row, tl.sqrt(longest))
            if damping is not None:
                factors = tl.rsqrt(tl.maximum(tl.sum(squares * weights[None, :], 1), 1.0))
                tl.store(damping.factors + head * count + positions, factors, positions < count)


def gather_queries(
    query: Tensor,
    index: Tensor,
    row_size: int = TILE.value,
    *,
    ordered: Tensor | None = None,
    scales: Tensor | None = None,
    squares: Tensor | None = None,
    longest: Tensor | None = None,
    damping: Damping | None = None,
    scale: float = 1.0,
) -> None:
    """Fill those of the outputs that are given, from `query[head, index[head]]`. All are contiguous.

    Args:
        query: [heads, tokens, head_dim]. The index may list the heads several times over.
        ordered: [heads, queries, head_dim], padded to whole tiles: the queries as they are, or with `scales` in INT8.
        scales: Float32 [heads, queries], padded likewise.
        squares: Float32 [heads, rows, head_dim]: each row's mean squared query. The next two need it. In all three a
            NaN or an infinity counts as zero.
        longest: Float32 [heads, rows]: the largest norm in each row.
        damping: For logits of this `scale`.
    """
    per_program = count_blocks(TOKENS_PER_PROGRAM, row_size) * row_size
    _gather_queries[count_blocks(index.shape[1], per_program), len(index)](
        query,
        *vector_strides(query),
        source_heads=len(query),
        index_ptr=index,
        index_stride=index.stride(0),
        count=index.shape[1],
        row_size=row_size,
        per_program=per_program,
        ordered_ptr=ordered,
        turn_ptr=None if scales is None else hadamard(query.shape[2], query.dtype, query.device),
        scale_ptr=scales,
        squares_ptr=squares,
        longest_ptr=longest,
        damping=damping,
        scale=scale,
        HEAD_DIM=query.shape[2],
        PRECISION=precision(query.dtype),
        STAGES=2 if query.dtype == torch.float32 else 3,
        num_warps=4,
    )
