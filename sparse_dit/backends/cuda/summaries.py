"""Kernels that gather tokens into their order, and summarise them on the way."""

import triton.language as tl

from sparse_dit.backends.cuda.tiles import kernel, token_offsets


@kernel
def gather_runs(
    tokens_ptr,
    head_stride: tl.int64,
    token_stride: tl.int64,
    index_ptr,
    index_stride: tl.int64,
    ordered_ptr,
    mean_ptr,
    mean_rows: tl.int32,
    variance_ptr,
    count: tl.int32,
    run_size: tl.int32,
    HEAD_DIM: tl.constexpr,
    STEP: tl.constexpr,
):
    """Copy a run (a row of queries, or a group of keys or values) into order, with each channel's mean and variance."""
    run, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    first = run * run_size
    stop = tl.minimum(first + run_size, count)
    index_ptr += head * index_stride
    # Moments about one of the run's own tokens do not cancel, however far the run lies from zero.
    origin_index = tl.load(index_ptr + first + tl.arange(0, 1))
    origin = tl.load(tokens_ptr + token_offsets(head, head_stride, origin_index, token_stride, HEAD_DIM)).to(tl.float32)
    channels = tl.arange(0, HEAD_DIM)
    total, squares = tl.zeros([HEAD_DIM], tl.float32), tl.zeros([HEAD_DIM], tl.float32)
    for start in range(first, stop, STEP):
        positions = start + tl.arange(0, STEP)
        real = positions < stop
        # Past the end the origin is read again, which adds nothing to the moments.
        index = tl.load(index_ptr + tl.where(real, positions, first))
        tokens = tl.load(tokens_ptr + token_offsets(head, head_stride, index, token_stride, HEAD_DIM))
        offsets = (head * count + positions)[:, None] * HEAD_DIM + channels[None, :]
        tl.store(ordered_ptr + offsets, tokens, mask=real[:, None])
        deviation = tokens.to(tl.float32) - origin
        total += tl.sum(deviation, 0)
        squares += tl.sum(deviation * deviation, 0)
    mean = total / (stop - first)
    variance = tl.maximum(squares / (stop - first) - mean * mean, 0.0)
    mean += tl.sum(origin, 0)
    tl.store(mean_ptr + (head * mean_rows + run) * HEAD_DIM + channels, mean.to(mean_ptr.dtype.element_ty))
    offsets = (head * tl.num_programs(0) + run) * HEAD_DIM + channels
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
