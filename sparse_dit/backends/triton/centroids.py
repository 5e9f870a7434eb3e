"""Kernels in which each row's centroid attends to the keys: the two passes of `compensation.select_and_summarise`."""

import triton
import triton.language as tl

from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.tiles import LN_2, LOG2_E, TILE
from sparse_dit.core.compensation import ABSENT as _ABSENT

ABSENT = tl.constexpr(_ABSENT)
GROUPS_PER_PROGRAM = tl.constexpr(16)


@triton.jit
def _rows_of(pointer, first, count, stop, HEAD_DIM: tl.constexpr):
    """Rows `first` to `first + count` of a contiguous matrix; those from `stop` on repeat the last."""
    rows = tl.minimum(first + tl.arange(0, count), stop - 1)
    return tl.load(pointer + rows[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :])


@kernel
def score_groups(
    centroid_ptr,
    spread_ptr,
    key_ptr,
    mean_key_ptr,
    key_variance_ptr,
    value_variance_ptr,
    log_mass_ptr,
    score_ptr,
    bias_ptr,
    rows: tl.int32,
    tokens: tl.int32,
    padded_groups: tl.int32,
    scale,
    HEAD_DIM: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """For each row and group: the log of the centroid's mass, the score, and the bias were the group skipped."""
    first_row, first_group = tl.program_id(0) * ROWS, tl.program_id(1) * GROUPS_PER_PROGRAM
    head = tl.program_id(2).to(tl.int64)
    centroid = _rows_of(centroid_ptr + head * rows * HEAD_DIM, first_row, ROWS, rows, HEAD_DIM)
    groups = first_group + tl.arange(0, GROUPS_PER_PROGRAM)
    real_groups = tl.cdiv(tokens, GROUP)
    peaks = tl.full([ROWS, GROUPS_PER_PROGRAM], ABSENT, tl.float32)
    sums = tl.full([ROWS, GROUPS_PER_PROGRAM], 1.0, tl.float32)
    for group in range(first_group, tl.minimum(first_group + GROUPS_PER_PROGRAM, real_groups)):
        key = _rows_of(key_ptr + head * tokens * HEAD_DIM, group * GROUP, GROUP, tokens, HEAD_DIM)
        logits = tl.dot(centroid, tl.trans(key), input_precision=PRECISION)
        logits = tl.where(group * GROUP + tl.arange(0, GROUP)[None, :] < tokens, logits, ABSENT)
        peak = tl.max(logits, 1) * (scale * LOG2_E)
        total = tl.sum(tl.exp2(logits * (scale * LOG2_E) - peak[:, None]), 1)
        peaks = tl.where(groups[None, :] == group, peak[:, None], peaks)
        sums = tl.where(groups[None, :] == group, total[:, None], sums)
    log_mass = (peaks + tl.log2(sums)) * LN_2

    spread = _rows_of(spread_ptr + head * rows * HEAD_DIM, first_row, ROWS, rows, HEAD_DIM)
    key_variance_ptr += head * real_groups * HEAD_DIM
    value_variance_ptr += head * real_groups * HEAD_DIM
    mean_key_ptr += head * (padded_groups + TILE) * HEAD_DIM
    key_variance = _rows_of(key_variance_ptr, first_group, GROUPS_PER_PROGRAM, real_groups, HEAD_DIM)
    value_variance = _rows_of(value_variance_ptr, first_group, GROUPS_PER_PROGRAM, real_groups, HEAD_DIM)
    mean_key = _rows_of(mean_key_ptr, first_group, GROUPS_PER_PROGRAM, real_groups, HEAD_DIM)
    logit_variance = tl.dot(spread, tl.trans(key_variance), input_precision=PRECISION) * (scale * scale)
    error = tl.maximum(logit_variance * tl.sum(value_variance.to(tl.float32), 1)[None, :], 1e-20)
    score = log_mass + 0.5 * logit_variance + tl.log(error)
    bias = log_mass - scale * tl.dot(centroid, tl.trans(mean_key), input_precision=PRECISION)

    row = first_row + tl.arange(0, ROWS)
    offsets = (head * rows + row)[:, None] * padded_groups + groups[None, :]
    real = (row < rows)[:, None]
    tl.store(log_mass_ptr + offsets, log_mass, mask=real)
    tl.store(score_ptr + offsets, score, mask=real)
    tl.store(bias_ptr + offsets, tl.where(groups[None, :] < real_groups, bias, ABSENT), mask=real)


@triton.jit
def _first_order(
    centroid_ptr, row, sum_ptr, factor, slope_ptr, publish, HEAD_DIM: tl.constexpr, PRECISION: tl.constexpr
):
    """`centroid @ slope`, the slope being `factor` times its sum. With `publish`, also stores the slope, transposed."""
    channels = tl.arange(0, HEAD_DIM)
    product = tl.zeros([row.shape[0], HEAD_DIM], tl.float32)
    for first in tl.range(0, HEAD_DIM, 32, num_stages=1):
        inner = first + tl.arange(0, 32)
        slope = tl.load(sum_ptr + inner[:, None] * HEAD_DIM + channels[None, :]) * factor
        if slope_ptr.dtype.element_ty == tl.float16:
            slope = tl.clamp(slope, -65504.0, 65504.0, propagate_nan=tl.PropagateNan.ALL)
        slope = slope.to(slope_ptr.dtype.element_ty)
        if publish:
            tl.store(slope_ptr + channels[None, :] * HEAD_DIM + inner[:, None], slope)
        centroid = tl.load(centroid_ptr + row[:, None] * HEAD_DIM + inner[None, :])
        product = tl.dot(centroid, slope, product, input_precision=PRECISION)
    return product


@kernel
def shift_rows(
    centroid_ptr,
    key_ptr,
    value_ptr,
    share_ptr,
    log_mass_ptr,
    slope_sum_ptr,
    mean_key_ptr,
    shift_ptr,
    rows: tl.int32,
    tokens: tl.int32,
    padded_groups: tl.int32,
    first_free_group: tl.int32,
    stop_free_group: tl.int32,
    scale,
    HEAD_DIM: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """This program's part of what the stand-ins miss of each centroid's output. `share` is 0 for a kept group.

    The first part also takes away the centroid's first-order term, and puts the slope after the mean keys.
    """
    first_row, part, parts = tl.program_id(0) * ROWS, tl.program_id(1), tl.num_programs(1)
    head = tl.program_id(2).to(tl.int64)
    centroid = _rows_of(centroid_ptr + head * rows * HEAD_DIM, first_row, ROWS, rows, HEAD_DIM)
    row = first_row + tl.arange(0, ROWS)
    row_offsets = (head * rows + tl.minimum(row, rows - 1)) * padded_groups
    channels = tl.arange(0, HEAD_DIM)
    offsets = (head * tokens + tl.arange(0, GROUP))[:, None] * HEAD_DIM + channels[None, :]
    # Lifts the tiny weights of a long sequence above fp16's subnormals.
    LIFT: tl.constexpr = 4096.0
    span = tl.cdiv(stop_free_group - first_free_group, parts)
    first_group = first_free_group + part * span
    shift = tl.zeros([ROWS, HEAD_DIM], tl.float32)
    for group in range(first_group, tl.minimum(first_group + span, stop_free_group)):
        key = tl.load(key_ptr + group * GROUP * HEAD_DIM + offsets)
        value = tl.load(value_ptr + group * GROUP * HEAD_DIM + offsets)
        share = tl.load(share_ptr + row_offsets + group) * LIFT
        log_mass = tl.load(log_mass_ptr + row_offsets + group) * LOG2_E
        logits = tl.dot(centroid, tl.trans(key), input_precision=PRECISION)
        within = tl.exp2(tl.minimum(logits * (scale * LOG2_E) - log_mass[:, None], 0.0))
        missed = within * share[:, None] - (share / GROUP)[:, None]
        shift = tl.dot(missed.to(value.dtype), value, shift, input_precision=PRECISION)
    shift /= LIFT
    # Before the loop, as its accumulator's start, this would make ptxas run the loop's multiplications one at a time.
    if part == 0:
        slope_sum_ptr += head * HEAD_DIM * HEAD_DIM
        slope_ptr = mean_key_ptr + (head * (padded_groups + TILE) + padded_groups) * HEAD_DIM
        factor = scale / ((stop_free_group - first_free_group) * GROUP)
        own, publish = head * rows + tl.minimum(row, rows - 1), first_row == 0
        shift -= _first_order(centroid_ptr, own, slope_sum_ptr, factor, slope_ptr, publish, HEAD_DIM, PRECISION)
    targets = ((head * parts + part) * rows + row)[:, None] * HEAD_DIM + channels[None, :]
    tl.store(shift_ptr + targets, shift, mask=(row < rows)[:, None])
