"""`core.ladder.ladder_errors` on the GPU: each probe attends to each group alone, and then merges the groups."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from sparse_dit.backends.triton.compensation import ABSENT, FreeGroups, find_bias, find_slope
from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.keeping import find_rungs
from sparse_dit.backends.triton.limits import limits_from_spread
from sparse_dit.backends.triton.queries import SATURATION
from sparse_dit.backends.triton.replay import replayed, scratch
from sparse_dit.backends.triton.tiles import GROUP, LOG2_E, aligned, finite, precision, token_offsets, vector_strides
from sparse_dit.backends.triton.windows import gather_windows
from sparse_dit.core.blocks import count_blocks
from sparse_dit.core.call import Call
from sparse_dit.core.ladder import Ladder

GROUPS_PER_PROGRAM = tl.constexpr(16)
LINES = tl.constexpr(16)
"""Of a product on the tensor cores. Each rung takes one, and the others keep every group."""


class Probed(NamedTuple):
    """The probes' own lines of a ladder's tables. All are [heads, probes, ...]."""

    query: Tensor
    """With no NaN or infinity."""
    query_squares: Tensor
    scores: Tensor
    least: Tensor
    """The least score that each rung keeps."""


class ByGroup(NamedTuple):
    """What each probe makes of each group. The logits are in base 2."""

    output: Tensor
    """[heads, probes, groups, head_dim]: attention over the group alone."""
    log_mass: Tensor
    """Float32 [heads, probes, groups], as is `mean_logit`."""
    mean_logit: Tensor


@kernel
def _gather_probes(
    query_ptr,
    head_stride: tl.int64,
    token_stride: tl.int64,
    index_ptr,
    index_stride: tl.int64,
    probes,
    squares_ptr,
    rows: tl.int32,
    probed,
    HEAD_DIM: tl.constexpr,
):
    head, probe, channels = tl.program_id(1).to(tl.int64), tl.program_id(0) + tl.arange(0, 1), tl.arange(0, HEAD_DIM)
    line = (head * tl.num_programs(0) + probe)[:, None] * HEAD_DIM + channels[None, :]
    token = tl.load(index_ptr + head * index_stride + tl.load(probes.place + probe))
    query = tl.load(query_ptr + token_offsets(head, head_stride, token, token_stride, HEAD_DIM))
    tl.store(probed.query + line, finite(query.to(tl.float32)).to(query.dtype))
    row = head * rows + tl.load(probes.row + probe)
    tl.store(probed.query_squares + line, tl.load(squares_ptr + row[:, None] * HEAD_DIM + channels[None, :]))


@kernel
def _attend_groups(
    query_ptr,
    probes: tl.int32,
    key_ptr,
    key_head_stride: tl.int64,
    key_token_stride: tl.int64,
    value_ptr,
    value_head_stride: tl.int64,
    value_token_stride: tl.int64,
    index_ptr,
    index_stride: tl.int64,
    key_tokens: tl.int32,
    by_group,
    scale,
    HEAD_DIM: tl.constexpr,
    PROBES: tl.constexpr,
    PRECISION: tl.constexpr,
):
    head, channels, groups = tl.program_id(2).to(tl.int64), tl.arange(0, HEAD_DIM), tl.cdiv(key_tokens, GROUP)
    probe = tl.program_id(0) * PROBES + tl.arange(0, PROBES)
    line, real = head * probes + tl.minimum(probe, probes - 1), probe < probes
    query = tl.load(query_ptr + line[:, None] * HEAD_DIM + channels[None, :])
    first = tl.program_id(1) * GROUPS_PER_PROGRAM
    for group in range(first, tl.minimum(first + GROUPS_PER_PROGRAM, groups)):
        positions = group * GROUP + tl.arange(0, GROUP)
        index = tl.load(index_ptr + head * index_stride + tl.minimum(positions, key_tokens - 1))
        key = tl.load(key_ptr + token_offsets(head, key_head_stride, index, key_token_stride, HEAD_DIM))
        value = tl.load(value_ptr + token_offsets(head, value_head_stride, index, value_token_stride, HEAD_DIM))
        logits = tl.dot(query, tl.trans(key), input_precision=PRECISION) * (scale * LOG2_E)
        place = line * groups + group
        tl.store(by_group.mean_logit + place, tl.sum(logits, 1) / GROUP, real)
        logits = tl.where((positions < key_tokens)[None, :], logits, ABSENT)
        peak = tl.max(logits, 1)
        weights = tl.exp2(logits - peak[:, None])
        mass = tl.sum(weights, 1)
        tl.store(by_group.log_mass + place, peak + tl.log2(mass), real)
        output = tl.dot(weights.to(value.dtype), value, input_precision=PRECISION) * (1 / mass)[:, None]
        tl.store(by_group.output + place[:, None] * HEAD_DIM + channels[None, :], output.to(value.dtype), real[:, None])


@kernel
def _merge_groups(
    probed,
    rungs: tl.int32,
    groups_per_unit: tl.int32,
    by_group,
    groups: tl.int32,
    first_free: tl.int32,
    free_groups: tl.int32,
    mean_value_ptr,
    bias_ptr,
    bias_width: tl.int32,
    slope_ptr,
    key_variance_ptr,
    squares_ptr,
    scale,
    HEAD_DIM: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """One probe's output on every rung, by an online softmax over the kept groups and the others' stand-ins."""
    head, channels, rung = tl.program_id(1).to(tl.int64), tl.arange(0, HEAD_DIM), tl.arange(0, LINES)
    line = head * tl.num_programs(0) + tl.program_id(0)
    least = tl.load(probed.least + line * rungs + rung, rung < rungs, -float("inf"))
    peak, total = tl.full([LINES], ABSENT, tl.float32), tl.zeros([LINES, HEAD_DIM], tl.float32)
    mass, skipped_mass = tl.zeros([LINES], tl.float32), tl.zeros([LINES], tl.float32)
    for first in range(0, groups, STEP):
        group = first + tl.arange(0, STEP)
        within, free = tl.minimum(group, groups - 1), group - first_free
        is_free = (free >= 0) & (free < free_groups)
        unit = line * (free_groups // groups_per_unit) + free // groups_per_unit
        is_kept = tl.load(probed.scores + unit, is_free, float("inf"))[None, :] >= least[:, None]
        is_kept |= ~is_free[None, :]
        stand_in = tl.load(bias_ptr + line * bias_width + free, is_free, 0.0) * LOG2_E
        stand_in += tl.load(by_group.mean_logit + line * groups + within)
        log_mass = tl.load(by_group.log_mass + line * groups + group, group < groups, ABSENT)
        logits = tl.where(is_kept, log_mass[None, :], stand_in[None, :])
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        rescale = tl.exp2(peak - new_peak)
        outputs = tl.load(by_group.output + (line * groups + within)[:, None] * HEAD_DIM + channels[None, :])
        means = tl.load(mean_value_ptr + (head * groups + within)[:, None] * HEAD_DIM + channels[None, :])
        # The masses add up the weights as rounded, so that what all values share leaves no error.
        weights = tl.exp2(logits - new_peak[:, None]).to(outputs.dtype).to(tl.float32)
        skipped = tl.where(is_kept, 0.0, weights)
        total = tl.dot((weights - skipped).to(outputs.dtype), outputs, total * rescale[:, None], PRECISION)
        total = tl.dot(skipped.to(outputs.dtype), means, total, PRECISION)
        mass, skipped_mass = mass * rescale + tl.sum(weights, 1), skipped_mass * rescale + tl.sum(skipped, 1)
        peak = new_peak

    query = tl.load(probed.query + line * HEAD_DIM + channels).to(tl.float32)
    variance = tl.sum(query * query * tl.load(key_variance_ptr + head * HEAD_DIM + channels)) * (scale * scale)
    slope = tl.load(slope_ptr + (head * HEAD_DIM + channels[:, None]) * HEAD_DIM + channels[None, :])
    lean = tl.sum(slope.to(tl.float32) * query[None, :], 1) * tl.rsqrt(tl.maximum(variance / SATURATION, 1.0))
    output = finite((total + skipped_mass[:, None] * lean[None, :]) / mass[:, None])
    is_exact = (rung == rungs)[:, None]
    gaps = tl.where(is_exact, output, output - tl.sum(tl.where(is_exact, output, 0.0), 0)[None, :])
    tl.store(squares_ptr + line * (rungs + 1) + rung, tl.sum(gaps * gaps, 1), rung <= rungs)


def ladder_errors(call: Call, query_index: Tensor, key_index: Tensor, ladder: Ladder) -> Tensor:
    """As `Stages.ladder_errors`, for fewer rungs than `LINES`. The ladder's tensors are contiguous."""
    scored, gains, probes, keeps = ladder
    ladder = ladder._replace(gains=gains and gains._replace(of_rows=aligned(gains.of_rows)))
    squares = scored.share.new_empty(key_index.shape[0] * probes.row.shape[0], keeps.shape[0] + 1)
    _find_squares(call, query_index, key_index, ladder, scored.share.sum(1), scored.key_variance.sum(-1), squares)
    return squares.sum(0)


def _probed(call: Call, query_index: Tensor, ladder: Ladder) -> Probed:
    (scored, gains, probes, keeps), index = ladder, query_index[:, call.budget.free_queries]
    (heads, rows, head_dim), count = scored.query_squares.shape, len(probes.row)
    query, squares = (scratch(like, heads, count, head_dim) for like in (call.query, scored.query_squares))
    probed = Probed(query, squares, *find_rungs(scored.ranking, gains, probes.row, keeps))
    _gather_probes[count, heads](
        *(call.query, *vector_strides(call.query), index, index.stride(0), probes, scored.query_squares, rows, probed),
        HEAD_DIM=head_dim,
        num_warps=1,
    )
    return probed


@replayed
def _find_squares(
    call: Call, query_index: Tensor, index: Tensor, ladder: Ladder, share: Tensor, key_spread: Tensor, squares: Tensor
) -> None:
    probed = _probed(call, query_index, ladder)
    limits = limits_from_spread(share, key_spread, ladder.scored.key_variance, ladder.scored.value_squares)
    (heads, probes, head_dim), budget, dtype = probed.query.shape, call.budget, call.key.dtype
    groups, is_wide = count_blocks(budget.key_tokens, GROUP.value), dtype == torch.float32
    keys, values = (
        gather_windows(tokens, index, GROUP.value, None, scratch(tokens, heads, groups, head_dim))
        for tokens in (call.key, call.value)
    )
    free, slope = (
        FreeGroups(keys, values, budget.free_groups.start, limits),
        scratch(call.key, heads, head_dim, head_dim),
    )
    find_slope(call, index, free, slope)
    bias = find_bias(call, probed.query_squares, free, None)
    tables = (scratch(squares, heads, probes, groups) for _ in range(2))
    by_group, probes_per_program = (
        ByGroup(scratch(call.key, heads, probes, groups, head_dim), *tables),
        32 if is_wide else 64,
    )
    shared = {"HEAD_DIM": head_dim, "PRECISION": precision(dtype), "num_stages": 1 if is_wide else 3}
    _attend_groups[count_blocks(probes, probes_per_program), count_blocks(groups, GROUPS_PER_PROGRAM.value), heads](
        *(probed.query, probes, call.key, *vector_strides(call.key), call.value, *vector_strides(call.value)),
        *(index, index.stride(0), budget.key_tokens, by_group, call.scale),
        PROBES=probes_per_program,
        **shared,
    )
    _merge_groups[probes, heads](
        probed=probed,
        rungs=probed.least.shape[2],
        groups_per_unit=budget.unit // GROUP.value,
        by_group=by_group,
        groups=groups,
        first_free=free.first,
        free_groups=limits.weight.shape[1],
        mean_value_ptr=values.mean,
        bias_ptr=bias,
        bias_width=bias.shape[2],
        slope_ptr=slope,
        key_variance_ptr=limits.key_variance,
        squares_ptr=squares,
        scale=call.scale,
        STEP=32,
        num_warps=2,
        **shared,
    )
