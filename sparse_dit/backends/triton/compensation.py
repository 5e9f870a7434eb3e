"""`core.compensation.summarise` on the GPU: the slope and the bias, from the moments that the gather left."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dit.backends.triton.device import interpreting
from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.queries import SATURATION
from sparse_dit.backends.triton.replay import scratch
from sparse_dit.backends.triton.tiles import GROUP, TILE, precision, token_offsets, vector_strides
from sparse_dit.backends.triton.windows import Moments
from sparse_dit.core import compensation as plain
from sparse_dit.core.blocks import count_blocks
from sparse_dit.core.call import Call

ABSENT = tl.constexpr(plain.ABSENT)
SLOPE_PARTS = 22
"""Stretches of the keys that run side by side. Fixed, so that a head's result does not depend on how many there are."""


class FreeGroups(NamedTuple):
    key: Moments
    value: Moments
    first: int
    """Where in the moments the free groups start."""
    limits: plain.OutlierLimits


@triton.jit
def lift(variance):
    """As `core.compensation.lift`."""
    bounded = tl.minimum(variance, SATURATION)
    return tl.sqrt(variance * bounded) - bounded / 2


@triton.jit
def _factors(keys, values, limits, head, place):
    """What brings a group's keys, and its values, within their limits."""
    key_limit, value_limit = tl.load(limits.key_limit + head), tl.load(limits.value_limit + head)
    key_factor = key_limit / tl.maximum(tl.load(keys.totals + place * 2), key_limit)
    return key_factor, tl.maximum(value_limit / tl.maximum(tl.load(values.totals + place * 2 + 1), value_limit), 1e-30)


@kernel
def _sum_slopes(
    key_ptr,
    key_head_stride: tl.int64,
    key_token_stride: tl.int64,
    value_ptr,
    value_head_stride: tl.int64,
    value_token_stride: tl.int64,
    index_ptr,
    index_stride: tl.int64,
    keys,
    mean_stride: tl.int64,
    values,
    moments_per_head: tl.int32,
    first_group: tl.int32,
    groups: tl.int32,
    limits,
    slope_ptr,
    scale,
    HEAD_DIM: tl.constexpr,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """This program's part of the slope."""
    head, channels = tl.program_id(1).to(tl.int64), tl.arange(0, HEAD_DIM)
    slope = tl.zeros([HEAD_DIM, HEAD_DIM], tl.float32)
    # If the loop might not run, ptxas would make its products wait for one another.
    tl.assume(tl.program_id(0) < groups)
    for group in range(tl.program_id(0), groups, tl.num_programs(0)):
        index = tl.load(index_ptr + head * index_stride + group * GROUP + tl.arange(0, GROUP))
        key = tl.load(key_ptr + token_offsets(head, key_head_stride, index, key_token_stride, HEAD_DIM))
        value = tl.load(value_ptr + token_offsets(head, value_head_stride, index, value_token_stride, HEAD_DIM))
        mean_key = tl.load(keys.mean + head * mean_stride * 8 + (first_group + group) * HEAD_DIM + channels)
        key_factor, value_factor = _factors(keys, values, limits, head, head * moments_per_head + first_group + group)
        weight = tl.load(limits.weight + head * groups + group) * key_factor * value_factor
        residual = (key.to(tl.float32) - mean_key.to(tl.float32)[None, :]) * weight
        slope = tl.dot(tl.trans(residual.to(OPERAND)), value.to(OPERAND), slope, input_precision=PRECISION)
    part = head * tl.num_programs(0) + tl.program_id(0)
    tl.store(slope_ptr + (part * HEAD_DIM + channels[:, None]) * HEAD_DIM + channels[None, :], slope * (scale / GROUP))


@kernel
def _add_slopes(
    parts_ptr, count: tl.int32, target_ptr, target_stride: tl.int64, HEAD_DIM: tl.constexpr, PARTS: tl.constexpr
):
    """One row of the slope, stored as a column."""
    row, head, part, channels = (
        tl.program_id(0),
        tl.program_id(1).to(tl.int64),
        tl.arange(0, PARTS),
        tl.arange(0, HEAD_DIM),
    )
    offsets = ((head * count + part) * HEAD_DIM + row)[:, None] * HEAD_DIM + channels[None, :]
    slope = tl.sum(tl.load(parts_ptr + offsets, (part < count)[:, None], 0.0), 0)
    if target_ptr.dtype.element_ty == tl.float16:
        slope = tl.where(slope > 65504.0, 65504.0, tl.where(slope < -65504.0, -65504.0, slope))
    tl.store(target_ptr + head * target_stride + channels * HEAD_DIM + row, slope.to(target_ptr.dtype.element_ty))


@kernel
def _find_bias(
    squares_ptr,
    rows: tl.int32,
    tiles_per_row: tl.int32,
    tiles: tl.int32,
    keys,
    values,
    moments_per_head: tl.int32,
    first_group: tl.int32,
    groups: tl.int32,
    limits,
    bits_ptr,
    row_bytes: tl.int32,
    first_free_row: tl.int32,
    free_rows: tl.int32,
    bias_ptr,
    scale,
    HEAD_DIM: tl.constexpr,
    SIDE: tl.constexpr,
    PRECISION: tl.constexpr,
):
    tile, group = tl.program_id(0) * SIDE + tl.arange(0, SIDE), tl.program_id(1) * SIDE + tl.arange(0, SIDE)
    head, channels = tl.program_id(2).to(tl.int64), tl.arange(0, HEAD_DIM)
    row = tl.minimum(tile, tiles - 1) // tiles_per_row
    offsets = (head * rows + row)[:, None] * HEAD_DIM + channels[None, :]
    query_squares = tl.load(squares_ptr + offsets) * (scale * scale)
    place = head * moments_per_head + first_group + tl.minimum(group, groups - 1)
    key_factor, value_factor = _factors(keys, values, limits, head, place)
    key_variance = tl.load(keys.variance + place[:, None] * HEAD_DIM + channels[None, :])
    variance = tl.dot(query_squares, tl.trans(key_variance), input_precision=PRECISION) * key_factor[None, :]
    bias = lift(variance) + tl.log(tl.sqrt(value_factor) * GROUP)[None, :]
    if bits_ptr is not None:
        row -= first_free_row
        is_free = ((row >= 0) & (row < free_rows))[:, None] & (group < groups)[None, :]
        bits_ptr += ((head * free_rows + row) * row_bytes)[:, None]
        kept = tl.load(bits_ptr + (group >> 3)[None, :], is_free, 255).to(tl.int32) >> (group & 7)[None, :] & 1
        bias = tl.where(kept == 0, bias, ABSENT)
    targets = (head * tiles + tile)[:, None] * (tl.num_programs(1) * SIDE) + group[None, :]
    tl.store(bias_ptr + targets, bias, mask=(tile < tiles)[:, None])


def find_slope(call: Call, key_index: Tensor, groups: FreeGroups, target: Tensor) -> None:
    """Write the slope, transposed, to `target`. The keys and values are read from the call, by their index."""
    (heads, _, head_dim), free_index = call.key.shape, key_index[:, call.budget.free_keys]
    count = min(SLOPE_PARTS, groups.limits.weight.shape[1])
    parts = scratch(call.key, heads, count, head_dim, head_dim, dtype=torch.float32)
    is_wide = call.key.dtype == torch.float32
    _sum_slopes[count, heads](
        call.key,
        *vector_strides(call.key),
        call.value,
        *vector_strides(call.value),
        index_ptr=free_index,
        index_stride=free_index.stride(0),
        mean_stride=groups.key.mean.stride(0) // 8,
        **_group_arguments(groups),
        slope_ptr=parts,
        scale=call.scale,
        HEAD_DIM=head_dim,
        # Weighted differences can be too large or too small for fp16, and the interpreter has no bf16.
        OPERAND=tl.float32 if is_wide or interpreting() else tl.bfloat16,
        PRECISION=precision(call.key.dtype),
        num_warps=8,
        num_stages=1 if is_wide else 5,
    )
    _add_slopes[head_dim, heads](
        parts, count, target, target.stride(0), HEAD_DIM=head_dim, PARTS=triton.next_power_of_2(SLOPE_PARTS)
    )


def find_bias(call: Call, query_squares: Tensor, groups: FreeGroups, bits: Tensor | None) -> Tensor:
    """Float32 [heads, tiles of queries, groups], for pinned rows too, the groups padded to whole tiles.

    Without a selection's `bits` there is a line for each row of `query_squares`, in which no group is absent.
    """
    (heads, rows, head_dim), budget, side = query_squares.shape, call.budget, 32
    tiles = rows if bits is None else count_blocks(budget.query_tokens, TILE.value)
    bias = scratch(query_squares, heads, tiles, count_blocks(groups.limits.weight.shape[1], TILE.value) * TILE.value)
    _find_bias[count_blocks(tiles, side), bias.shape[2] // side, heads](
        squares_ptr=query_squares,
        rows=rows,
        tiles_per_row=1 if bits is None else budget.block_shape[0] // TILE.value,
        tiles=tiles,
        **_group_arguments(groups),
        bits_ptr=bits,
        row_bytes=0 if bits is None else bits.shape[2],
        first_free_row=budget.free_rows.start,
        free_rows=len(budget.free_rows),
        bias_ptr=bias,
        scale=call.scale,
        HEAD_DIM=head_dim,
        SIDE=side,
        PRECISION=precision(call.key.dtype),
    )
    return bias


def _group_arguments(groups: FreeGroups) -> dict[str, object]:
    return {
        "keys": groups.key,
        "values": groups.value,
        "moments_per_head": groups.key.variance.shape[1],
        "first_group": groups.first,
        "groups": groups.limits.weight.shape[1],
        "limits": groups.limits,
    }
