"""Kernels that gather tokens into their order, and summarise them on the way."""

import triton
import triton.language as tl

from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.tiles import TILE, token_offsets


@triton.jit
def _pick(which, for_query, for_key, for_value):
    return tl.where(which == 0, for_query, tl.where(which == 1, for_key, for_value))


@kernel
def gather_runs(
    query_ptr,
    query_head_stride: tl.int64,
    query_token_stride: tl.int64,
    key_ptr,
    key_head_stride: tl.int64,
    key_token_stride: tl.int64,
    value_ptr,
    value_head_stride: tl.int64,
    value_token_stride: tl.int64,
    source_heads: tl.int32,
    query_index_ptr,
    query_index_stride: tl.int64,
    queries: tl.int32,
    key_index_ptr,
    key_index_stride: tl.int64,
    keys: tl.int32,
    ordered_query_ptr,
    query_mean_ptr,
    query_variance_ptr,
    ordered_key_ptr,
    key_mean_ptr,
    key_variance_ptr,
    ordered_value_ptr,
    value_mean_ptr,
    value_variance_ptr,
    row_size: tl.int32,
    padded_groups: tl.int32,
    HEAD_DIM: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
):
    """Copy a run (a row of queries, or a group of keys or values) into order, with each channel's mean and variance.

    The indices may list the source's heads several times over. A group that only pads a tile gets a mean of zero.
    """
    run, head, rows = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.cdiv(queries, row_size)
    which = (run >= rows).to(tl.int32) + (run >= rows + padded_groups).to(tl.int32)
    run -= _pick(which, 0, rows, rows + padded_groups)
    count, run_size = tl.where(which == 0, queries, keys), tl.where(which == 0, row_size, GROUP)
    mean_ptr = _pick(which, query_mean_ptr, key_mean_ptr, value_mean_ptr)
    mean_ptr += (head * _pick(which, rows, padded_groups + TILE, padded_groups) + run) * HEAD_DIM
    channels = tl.arange(0, HEAD_DIM)
    first = run * run_size
    if first >= count:
        tl.store(mean_ptr + channels, 0.0)
        return

    tokens_ptr = _pick(which, query_ptr, key_ptr, value_ptr)
    head_stride = _pick(which, query_head_stride, key_head_stride, value_head_stride)
    token_stride = _pick(which, query_token_stride, key_token_stride, value_token_stride)
    ordered_ptr = _pick(which, ordered_query_ptr, ordered_key_ptr, ordered_value_ptr)
    index_ptr = tl.where(which == 0, query_index_ptr, key_index_ptr)
    index_ptr += head * tl.where(which == 0, query_index_stride, key_index_stride)
    source, stop = head % source_heads, tl.minimum(first + run_size, count)
    # Moments about one of the run's own tokens do not cancel, however far the run lies from zero.
    origin_index = tl.load(index_ptr + first + tl.arange(0, 1))
    origin = tl.load(tokens_ptr + token_offsets(source, head_stride, origin_index, token_stride, HEAD_DIM))
    origin = origin.to(tl.float32)
    total, squares = tl.zeros([HEAD_DIM], tl.float32), tl.zeros([HEAD_DIM], tl.float32)
    for start in range(first, stop, STEP):
        positions = start + tl.arange(0, STEP)
        real = positions < stop
        # Past the end the origin is read again, which adds nothing to the moments.
        index = tl.load(index_ptr + tl.where(real, positions, first))
        tokens = tl.load(tokens_ptr + token_offsets(source, head_stride, index, token_stride, HEAD_DIM))
        offsets = (head * count + positions)[:, None] * HEAD_DIM + channels[None, :]
        tl.store(ordered_ptr + offsets, tokens, mask=real[:, None])
        deviation = tokens.to(tl.float32) - origin
        total += tl.sum(deviation, 0)
        squares += tl.sum(deviation * deviation, 0)
    mean = total / (stop - first)
    variance = tl.maximum(squares / (stop - first) - mean * mean, 0.0)
    mean += tl.sum(origin, 0)
    tl.store(mean_ptr + channels, mean.to(mean_ptr.dtype.element_ty))
    variance_ptr = _pick(which, query_variance_ptr, key_variance_ptr, value_variance_ptr)
    offsets = (head * tl.cdiv(count, run_size) + run) * HEAD_DIM + channels
    tl.store(variance_ptr + offsets, variance.to(variance_ptr.dtype.element_ty))


@kernel
def sum_slopes(
    key_ptr,
    value_ptr,
    mean_key_ptr,
    mean_rows: tl.int32,
    slope_ptr,
    tokens: tl.int32,
    first_free_group: tl.int32,
    stop_free_group: tl.int32,
    HEAD_DIM: tl.constexpr,
    GROUP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """This program's part of the sum of (key - its group's mean) x value."""
    head = tl.program_id(1).to(tl.int64)
    channels = tl.arange(0, HEAD_DIM)
    offsets = (head * tokens + tl.arange(0, GROUP))[:, None] * HEAD_DIM + channels[None, :]
    slope = tl.zeros([HEAD_DIM, HEAD_DIM], tl.float32)
    for group in range(first_free_group + tl.program_id(0), stop_free_group, tl.num_programs(0)):
        key = tl.load(key_ptr + group * GROUP * HEAD_DIM + offsets)
        value = tl.load(value_ptr + group * GROUP * HEAD_DIM + offsets)
        mean_key = tl.load(mean_key_ptr + (head * mean_rows + group) * HEAD_DIM + channels)
        # Halved, since the difference of two fp16 numbers may not fit in one.
        residual = ((key.to(tl.float32) - mean_key.to(tl.float32)[None, :]) * 0.5).to(key.dtype)
        slope = tl.dot(tl.trans(residual), value, slope, input_precision=PRECISION)
    part = head * tl.num_programs(0) + tl.program_id(0)
    tl.store(slope_ptr + (part * HEAD_DIM + channels[:, None]) * HEAD_DIM + channels[None, :], slope * 2)
