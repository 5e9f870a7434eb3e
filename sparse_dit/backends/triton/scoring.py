"""`core.scoring.score` on the GPU. The queries are read where they lie, and their logits are never stored.

A *window* is GROUP consecutive queries of the order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dit.backends.triton.compensation import lift
from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.limits import find_limit
from sparse_dit.backends.triton.queries import Rows, gather_queries
from sparse_dit.backends.triton.replay import replayed, scratch
from sparse_dit.backends.triton.tiles import GROUP, LOG2_E, finite, precision, token_offsets, vector_strides
from sparse_dit.backends.triton.windows import gather_windows
from sparse_dit.core import scoring
from sparse_dit.core.blocks import count_blocks
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import OUTLIER_KEYS
from sparse_dit.core.packing import source_index
from sparse_dit.core.scoring import ScoredRows, Scores
from sparse_dit.core.windows import Windows

SIDE = tl.constexpr(32)
"""Groups, or windows, that a program of the smaller kernels takes."""
CHUNK = tl.constexpr(256)
LEAST_SHARE = tl.constexpr(scoring.LEAST_SHARE)


class KeyTables(NamedTuple):
    centre: Tensor
    """Float32 [heads, head_dim]: the mean of the mean keys. Half precision keeps more digits without it."""
    centred_mean: Tensor
    """[heads, groups, head_dim], in the keys' type."""
    key_spread: Tensor
    """Float32 [heads, groups], as is `value_spread`: the variance, summed over the channels."""
    value_spread: Tensor
    limit: Tensor
    """Float32 [heads]: the `outlier_limit` of the keys' spreads."""
    own_group: Tensor
    """Int32 [heads, video tokens]: the group that each key of the video is in."""


@kernel
def _tabulate_keys(
    mean_ptr,
    key_variance_ptr,
    value_variance_ptr,
    groups: tl.int32,
    index_ptr,
    index_stride: tl.int64,
    video_tokens: tl.int32,
    tables,
    HEAD_DIM: tl.constexpr,
):
    """All the `KeyTables` but the limit."""
    head, channels = tl.program_id(1).to(tl.int64), tl.arange(0, HEAD_DIM)
    total = tl.zeros([SIDE, HEAD_DIM], tl.float32)
    for first in tl.range(0, groups, SIDE, num_stages=3):
        other = first + tl.arange(0, SIDE)[:, None]
        total += tl.load(mean_ptr + (head * groups + other) * HEAD_DIM + channels[None, :], other < groups, 0.0)
    centre = tl.sum(total, 0) / groups
    if tl.program_id(0) == 0:
        tl.store(tables.centre + head * HEAD_DIM + channels, centre)

    group = tl.program_id(0) * SIDE + tl.arange(0, SIDE)
    place, real = head * groups + tl.minimum(group, groups - 1), group < groups
    offsets = place[:, None] * HEAD_DIM + channels[None, :]
    centred = tl.load(mean_ptr + offsets) - centre[None, :]
    tl.store(tables.centred_mean + offsets, centred.to(tables.centred_mean.dtype.element_ty), real[:, None])
    tl.store(tables.key_spread + place, tl.sum(tl.load(key_variance_ptr + offsets), 1), real)
    tl.store(tables.value_spread + place, tl.sum(tl.load(value_variance_ptr + offsets), 1), real)
    positions = tl.program_id(0) * SIDE * GROUP + tl.arange(0, SIDE * GROUP)
    token = tl.load(index_ptr + head * index_stride + positions, positions < video_tokens, 0)
    tl.store(tables.own_group + head * video_tokens + token, positions // GROUP, positions < video_tokens)


@kernel
def _find_lifts(
    squares_ptr,
    windows: tl.int32,
    key_variance_ptr,
    key_tokens: tl.int32,
    tables,
    lift_ptr,
    spread_ptr,
    scale,
    HEAD_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """For each window and group: the bias of its stand-in in base 2, and its logits' variance times its values'."""
    window, group = tl.program_id(0) * SIDE + tl.arange(0, SIDE), tl.program_id(1) * SIDE + tl.arange(0, SIDE)
    head, channels, groups = tl.program_id(2).to(tl.int64), tl.arange(0, HEAD_DIM), tl.cdiv(key_tokens, GROUP)
    line, place = head * windows + tl.minimum(window, windows - 1), head * groups + tl.minimum(group, groups - 1)
    squares = tl.load(squares_ptr + line[:, None] * HEAD_DIM + channels[None, :]) * (scale * scale)
    key_variance = tl.load(key_variance_ptr + place[:, None] * HEAD_DIM + channels[None, :])
    variance = tl.dot(squares, tl.trans(key_variance), input_precision=PRECISION)
    limit = tl.load(tables.limit + head)
    factor = limit / tl.maximum(tl.load(tables.key_spread + place), limit)
    length = tl.maximum(tl.minimum(key_tokens - group * GROUP, GROUP), 1).to(tl.float32)
    targets, real = line[:, None] * groups + group[None, :], (window < windows)[:, None] & (group < groups)[None, :]
    tl.store(lift_ptr + targets, lift(variance * factor[None, :]) * LOG2_E + tl.log2(length)[None, :], real)
    tl.store(spread_ptr + targets, variance * tl.load(tables.value_spread + place)[None, :], real)


@triton.jit
def _load_groups(mean_key_ptr, lift_ptr, group, groups, HEAD_DIM: tl.constexpr):
    """Their mean keys and their lifts."""
    offsets = tl.minimum(group, groups - 1)[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    return tl.load(mean_key_ptr + offsets), tl.load(lift_ptr + group, mask=group < groups, other=-float("inf"))


@kernel
def _mean_shares(
    query_ptr,
    query_head_stride: tl.int64,
    query_token_stride: tl.int64,
    key_ptr,
    key_head_stride: tl.int64,
    key_token_stride: tl.int64,
    source_heads: tl.int32,
    index_ptr,
    index_stride: tl.int64,
    queries: tl.int32,
    has_own_keys: tl.int32,
    video_start: tl.int32,
    video_tokens: tl.int32,
    tables,
    lift_ptr,
    groups: tl.int32,
    share_ptr,
    scale,
    HEAD_DIM: tl.constexpr,
    GROUPS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    window, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    source, positions = head % source_heads, window * GROUP + tl.arange(0, GROUP)
    index = tl.load(index_ptr + head * index_stride + tl.minimum(positions, queries - 1))
    query = tl.load(query_ptr + token_offsets(source, query_head_stride, index, query_token_stride, HEAD_DIM))
    wide_query = finite(query.to(tl.float32))
    query = wide_query.to(query.dtype)
    own_token = tl.where(has_own_keys != 0, index, video_start)
    own_key = tl.load(key_ptr + token_offsets(source, key_head_stride, own_token, key_token_stride, HEAD_DIM))
    own_key = own_key.to(tl.float32) - tl.load(tables.centre + head * HEAD_DIM + tl.arange(0, HEAD_DIM))[None, :]
    own_logit = tl.sum(wide_query * own_key, 1) * (scale * LOG2_E)
    own_group = tl.where(
        has_own_keys != 0, tl.load(tables.own_group + head * video_tokens + own_token - video_start), -1
    )
    mean_key_ptr = tables.centred_mean + head * groups * HEAD_DIM
    line = (head * tl.num_programs(0) + window) * groups

    row_max, row_sum = tl.full([GROUP], -1e30, tl.float32), tl.zeros([GROUP], tl.float32)
    for first in range(0, groups, GROUPS):
        group = first + tl.arange(0, GROUPS)
        mean_key, lifts = _load_groups(mean_key_ptr, lift_ptr + line, group, groups, HEAD_DIM)
        logits = tl.dot(query, tl.trans(mean_key), input_precision=PRECISION) * (scale * LOG2_E) + lifts[None, :]
        logits = tl.where(group[None, :] == own_group[:, None], tl.maximum(logits, own_logit[:, None]), logits)
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        row_sum = row_sum * tl.exp2(row_max - new_max) + tl.sum(tl.exp2(logits - new_max[:, None]), 1)
        row_max = new_max

    # The second pass has the groups as rows, so that the sum over queries stays within each warp.
    origin = row_max + tl.log2(row_sum * tl.minimum(queries - window * GROUP, GROUP))
    origin = tl.where(positions < queries, origin, float("inf"))
    for first in range(0, groups, GROUPS):
        group = first + tl.arange(0, GROUPS)
        mean_key, lifts = _load_groups(mean_key_ptr, lift_ptr + line, group, groups, HEAD_DIM)
        logits = tl.dot(mean_key, tl.trans(query), input_precision=PRECISION) * (scale * LOG2_E) + lifts[:, None]
        logits = tl.where(group[:, None] == own_group[None, :], tl.maximum(logits, own_logit[None, :]), logits)
        shares = tl.exp2(tl.minimum(logits - origin[None, :], 0.0))
        tl.store(share_ptr + line + group, tl.sum(shares, 1), mask=group < groups)


@kernel
def _score_rows(
    share_ptr,
    spread_ptr,
    squares_ptr,
    windows: tl.int32,
    windows_per_row: tl.int32,
    groups: tl.int32,
    first_free: tl.int32,
    free_groups: tl.int32,
    scores,
    HEAD_DIM: tl.constexpr,
):
    """The means over each row's windows."""
    row, head, channels = tl.program_id(0), tl.program_id(2).to(tl.int64), tl.arange(0, HEAD_DIM)
    group = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    first, stop, real = row * windows_per_row, tl.minimum((row + 1) * windows_per_row, windows), group < free_groups
    errors, shares, squares = (
        tl.zeros([CHUNK], tl.float32),
        tl.zeros([CHUNK], tl.float32),
        tl.zeros([HEAD_DIM], tl.float32),
    )
    for window in range(first, stop):
        offsets = (head * windows + window) * groups + first_free + group
        share = tl.load(share_ptr + offsets, real, 0.0)
        errors += tl.load(spread_ptr + offsets, real, 0.0) * (share + LEAST_SHARE / groups)
        shares += share
        squares += tl.load(squares_ptr + (head * windows + window) * HEAD_DIM + channels)
    line = head * tl.num_programs(0) + row
    tl.store(scores.error + line * free_groups + group, errors / (stop - first), real)
    tl.store(scores.share + line * free_groups + group, shares / (stop - first), real)
    if tl.program_id(1) == 0:
        tl.store(scores.query_squares + line * HEAD_DIM + channels, squares / (stop - first))


def score(call: Call, query_index: Tensor, key_order: Tensor) -> ScoredRows:
    """As `Stages.score`."""
    free, rows = call.budget.free_groups, count_blocks(query_index.shape[1], call.budget.block_shape[0])
    key_index, head_dim = source_index(key_order, call.key_layout), call.key.shape[2]
    heads, keys = key_index.shape
    moments = call.key.new_empty(4, heads, count_blocks(keys, GROUP.value), head_dim, dtype=torch.float32).unbind()
    key, value = (Windows(call.key.new_empty(heads, keys, head_dim), *each) for each in (moments[:2], moments[2:]))
    widths = free.stop - free.start, free.stop - free.start, head_dim
    scored = ScoredRows(Scores(*(key.mean.new_empty(heads, rows, width) for width in widths)), key, value)
    _score(call, query_index, key_order, key_index, scored)
    return scored


@replayed
def _score(call: Call, index: Tensor, key_order: Tensor, key_index: Tensor, scored: ScoredRows) -> None:
    scores, (_, mean_key, key_variance), value_variance = scored.scores, scored.key, scored.value.variance
    for tokens, (ordered, mean, variance) in ((call.key, scored.key), (call.value, scored.value)):
        gather_windows(tokens, key_index, GROUP.value, ordered, mean, variance=variance)
    (heads, groups, head_dim), budget, dtype = mean_key.shape, call.budget, call.key.dtype
    tables = _key_tables(key_order, mean_key, key_variance, value_variance, dtype)
    windows = count_blocks(index.shape[1], GROUP.value)
    squares = scratch(mean_key, heads, windows, head_dim)
    gather_queries(call.query, index, GROUP.value, Rows(squares))
    lifts, spreads, shares = (scratch(mean_key, heads, windows, groups) for _ in range(3))
    _find_lifts[count_blocks(windows, SIDE.value), count_blocks(groups, SIDE.value), heads](
        *(squares, windows, key_variance, budget.key_tokens, tables, lifts, spreads, call.scale),
        HEAD_DIM=head_dim,
        PRECISION=precision(dtype),
    )
    _mean_shares[windows, heads](
        *(call.query, *vector_strides(call.query), call.key, *vector_strides(call.key)),
        source_heads=len(call.key),
        index_ptr=index,
        index_stride=index.stride(0),
        queries=index.shape[1],
        has_own_keys=int(call.query_layout == call.key_layout),
        video_start=call.key_layout.video_start,
        video_tokens=key_order.shape[1],
        tables=tables,
        lift_ptr=lifts,
        groups=groups,
        share_ptr=shares,
        scale=call.scale,
        HEAD_DIM=head_dim,
        GROUPS=32 if dtype == torch.float32 else 64,
        PRECISION=precision(dtype),
        num_warps=4,
        num_stages=1 if dtype == torch.float32 else 2,
    )
    _, rows, free_groups = scores.error.shape
    _score_rows[rows, count_blocks(free_groups, CHUNK.value), heads](
        *(shares, spreads, squares, windows, budget.block_shape[0] // GROUP.value),
        *(groups, budget.free_groups.start, free_groups, scores),
        HEAD_DIM=head_dim,
        num_warps=2,
    )


def _key_tables(
    order: Tensor, mean_key: Tensor, key_variance: Tensor, value_variance: Tensor, dtype: torch.dtype
) -> KeyTables:
    heads, groups, head_dim = mean_key.shape
    tables = KeyTables(
        scratch(mean_key, heads, head_dim),
        scratch(mean_key, *mean_key.shape, dtype=dtype),
        scratch(mean_key, heads, groups),
        scratch(mean_key, heads, groups),
        scratch(mean_key, heads),
        scratch(order, *order.shape),
    )
    _tabulate_keys[count_blocks(groups, SIDE.value), heads](
        mean_key,
        key_variance,
        value_variance,
        groups,
        order,
        order.stride(0),
        order.shape[1],
        tables,
        HEAD_DIM=head_dim,
    )
    find_limit(tables.key_spread, OUTLIER_KEYS, tables.limit)
    return tables
