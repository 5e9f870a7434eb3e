"""`core.compensation.centroid_pass` on the GPU: one pass over the keys, then the bias and the shift from its results."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.tiles import GROUP, LN_2, LOG2_E, UNIT, precision, token_offsets, vector_strides
from sparse_dit.core import compensation as plain
from sparse_dit.core.call import Call

ABSENT = tl.constexpr(plain.ABSENT)
PARTS = tl.constexpr(8)
"""Stretches of the keys that run side by side. Fixed, so that a head's result does not depend on how many there are."""
TUNE = {}


@triton.jit
def _rows_of(pointer, rows, count, HEAD_DIM: tl.constexpr):
    """Rows of a contiguous matrix; those from `count` on repeat the last."""
    return tl.load(pointer + tl.minimum(rows, count - 1)[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :])


@kernel
def _attend_centroids(
    centroid_ptr,
    centroids: tl.int32,
    key_ptr,
    key_head_stride: tl.int64,
    key_token_stride: tl.int64,
    value_ptr,
    value_head_stride: tl.int64,
    value_token_stride: tl.int64,
    index_ptr,
    index_stride: tl.int64,
    groups: tl.int32,
    bits_ptr,
    row_bytes: tl.int32,
    centroids_per_row: tl.int32,
    first_free_row: tl.int32,
    free_rows: tl.int32,
    log_mass_ptr,
    missed_ptr,
    lse_ptr,
    scale,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Over one part of the skipped keys: each group's log mass, and what the stand-ins miss of the output."""
    part, parts, head = tl.program_id(1), tl.num_programs(1), tl.program_id(2).to(tl.int64)
    own = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    centroid = _rows_of(centroid_ptr + head * centroids * HEAD_DIM, own, centroids, HEAD_DIM)
    row = own // centroids_per_row - first_free_row
    is_free, real = (row >= 0) & (row < free_rows), own < centroids
    bits_ptr += (head * free_rows + row) * row_bytes
    members = tl.arange(0, GROUP)
    first, stop = part * groups // parts, (part + 1) * groups // parts
    # If the loop might not run, ptxas would make its products wait for one another.
    tl.assume(first < stop)

    missed = tl.zeros([ROWS, HEAD_DIM], tl.float32)
    row_max, row_sum = tl.full([ROWS], ABSENT, tl.float32), tl.zeros([ROWS], tl.float32)
    # A byte has the bits of four groups, two units each. It is loaded a step ahead.
    byte = tl.load(bits_ptr + first // 4, mask=is_free, other=255).to(tl.int32)
    for group in range(first, stop):
        kept = byte >> (group % 4 * 2)
        byte = tl.load(bits_ptr + tl.minimum(group + 1, groups - 1) // 4, mask=is_free, other=255).to(tl.int32)
        index = tl.load(index_ptr + head * index_stride + group * GROUP + members)
        key = tl.load(key_ptr + token_offsets(head, key_head_stride, index, key_token_stride, HEAD_DIM))
        value = tl.load(value_ptr + token_offsets(head, value_head_stride, index, value_token_stride, HEAD_DIM))
        logits = tl.dot(centroid, tl.trans(key), input_precision=PRECISION)
        is_kept = tl.where(members[None, :] < UNIT, (kept & 1)[:, None], (kept & 2)[:, None]) != 0
        logits = tl.where(is_kept, -float("inf"), logits)
        new_max = tl.maximum(row_max, tl.max(logits, 1) * (scale * LOG2_E))
        weights = tl.exp2(logits * (scale * LOG2_E) - new_max[:, None])
        rescale, mass = tl.exp2(row_max - new_max), tl.sum(weights, 1)
        log_mass = tl.where(mass > 0, (new_max + tl.log2(tl.maximum(mass, 1e-37))) * LN_2, ABSENT)
        tl.store(log_mass_ptr + (head * groups + group) * centroids + own, log_mass, mask=real)
        weights -= (mass * (1 / GROUP))[:, None]
        missed = tl.dot(weights.to(value.dtype), value, missed * rescale[:, None], input_precision=PRECISION)
        row_max, row_sum = new_max, row_sum * rescale + mass

    row_sum = tl.maximum(row_sum, 1e-30)
    place = (head * parts + part) * centroids + own
    offsets = place[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    tl.store(missed_ptr + offsets, missed / row_sum[:, None], mask=real[:, None])
    tl.store(lse_ptr + place, row_max + tl.log2(row_sum), mask=real)


@kernel
def _find_bias(
    centroid_ptr,
    centroids: tl.int32,
    mean_key_ptr,
    mean_stride: tl.int64,
    log_mass_ptr,
    groups: tl.int32,
    bias_ptr,
    scale,
    HEAD_DIM: tl.constexpr,
    SIDE: tl.constexpr,
    PRECISION: tl.constexpr,
):
    own, group = tl.program_id(0) * SIDE + tl.arange(0, SIDE), tl.program_id(1) * SIDE + tl.arange(0, SIDE)
    head, real = tl.program_id(2).to(tl.int64), (own < centroids)[:, None]
    centroid = _rows_of(centroid_ptr + head * centroids * HEAD_DIM, own, centroids, HEAD_DIM)
    mean_key = _rows_of(mean_key_ptr + head * mean_stride * 8, group, groups, HEAD_DIM)
    sources = (head * groups + group)[None, :] * centroids + own[:, None]
    log_mass = tl.load(log_mass_ptr + sources, mask=real & (group < groups)[None, :], other=ABSENT)
    bias = log_mass - scale * tl.dot(centroid, tl.trans(mean_key), input_precision=PRECISION)
    targets = (head * centroids + own)[:, None] * (tl.num_programs(1) * SIDE) + group[None, :]
    tl.store(bias_ptr + targets, bias, mask=real)


@kernel
def _find_shift(
    centroid_ptr,
    centroids: tl.int32,
    parts: tl.int32,
    missed_ptr,
    lse_ptr,
    slope_ptr,
    slope_stride: tl.int64,
    shift_ptr,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Merge the parts, and take away the centroid's own first-order term."""
    head, channels = tl.program_id(1).to(tl.int64), tl.arange(0, HEAD_DIM)
    own = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), centroids - 1)
    places = head * parts * centroids + own
    peak = tl.max(tl.load(lse_ptr + places[:, None] + tl.minimum(tl.arange(0, PARTS), parts - 1)[None, :] * centroids), 1)
    missed, total = tl.zeros([ROWS, HEAD_DIM], tl.float32), tl.zeros([ROWS], tl.float32)
    for part in tl.range(parts, loop_unroll_factor=4):
        place = places + part * centroids
        weight = tl.exp2(tl.load(lse_ptr + place) - peak)
        missed += weight[:, None] * tl.load(missed_ptr + place[:, None] * HEAD_DIM + channels[None, :])
        total += weight
    centroid = _rows_of(centroid_ptr + head * centroids * HEAD_DIM, own, centroids, HEAD_DIM)
    slope = tl.load(slope_ptr + head * slope_stride * 8 + channels[None, :] * HEAD_DIM + channels[:, None])
    shift = missed / total[:, None] - tl.dot(centroid, slope, input_precision=PRECISION)
    tl.store(shift_ptr + (head * centroids + own)[:, None] * HEAD_DIM + channels[None, :], shift)


def centroid_pass(
    call: Call, key_index: Tensor, centroid: Tensor, mean_key: Tensor, slope: Tensor, bits: Tensor
) -> tuple[Tensor, Tensor]:
    """The float32 bias and shift of every centroid, pinned rows too. The keys are read from the call, by their index.

    `mean_key` is [heads, groups, head_dim], padded to whole tiles, and the bias has as many groups. `slope` is transposed.
    """
    (heads, centroids, head_dim), budget = centroid.shape, call.budget
    free_index = key_index[:, budget.free_keys]
    groups, is_wide = free_index.shape[1] // GROUP.value, centroid.dtype == torch.float32

    def buffer(*shape: int) -> Tensor:
        return centroid.new_empty(heads, *shape, dtype=torch.float32)

    parts = min(PARTS.value, groups)
    log_mass, lse = buffer(groups, centroids), buffer(parts, centroids)
    missed = buffer(parts, centroids, head_dim)
    bias, shift = buffer(centroids, mean_key.shape[1]), buffer(centroids, head_dim)
    constants = {"HEAD_DIM": head_dim, "PRECISION": precision(centroid.dtype)}
    # Float32 tiles are twice the size, and must fit the same shared memory.
    rows, warps, stages = (32, 4, 1) if is_wide else TUNE.get("c", (128, 8, 3))
    _attend_centroids[triton.cdiv(centroids, rows), parts, heads](
        centroid,
        centroids,
        call.key,
        *vector_strides(call.key),
        call.value,
        *vector_strides(call.value),
        index_ptr=free_index,
        index_stride=free_index.stride(0),
        groups=groups,
        bits_ptr=bits,
        row_bytes=bits.shape[2],
        centroids_per_row=budget.block_shape[0] // GROUP.value,
        first_free_row=budget.free_rows.start,
        free_rows=len(budget.free_rows),
        log_mass_ptr=log_mass,
        missed_ptr=missed,
        lse_ptr=lse,
        scale=call.scale,
        **constants,
        ROWS=rows,
        num_warps=warps,
        num_stages=stages,
    )
    _find_bias[triton.cdiv(centroids, 64), mean_key.shape[1] // 64, heads](
        centroid_ptr=centroid,
        centroids=centroids,
        mean_key_ptr=mean_key,
        mean_stride=vector_strides(mean_key)[0],
        log_mass_ptr=log_mass,
        groups=groups,
        bias_ptr=bias,
        scale=call.scale,
        **constants,
        SIDE=64,
    )
    _find_shift[triton.cdiv(centroids, 16), heads](
        centroid, centroids, parts, missed, lse, slope, vector_strides(slope)[0], shift, **constants, ROWS=16
    )
    return bias, shift
