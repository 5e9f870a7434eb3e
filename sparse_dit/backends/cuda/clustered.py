"""`Stages.attend` on the GPU: gather and pool, summarise what is skipped, and attend in one kernel that scatters."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit.backends.cuda.launch import Operands, Scales, StandInTables, attend_tiles, suits_hopper
from sparse_dit.backends.triton.compensation import FreeGroups, find_bias, find_slope
from sparse_dit.backends.triton.lists import list_groups
from sparse_dit.backends.triton.quantise import empty_values, find_centres, to_int8, to_value_bytes
from sparse_dit.backends.triton.queries import Rows, gather_queries
from sparse_dit.backends.triton.replay import replayed, scratch
from sparse_dit.backends.triton.tiles import TILE, aligned
from sparse_dit.backends.triton.windows import gather_values, gather_windows
from sparse_dit.core.blocks import GROUP_SIZE, count_blocks
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import OutlierLimits
from sparse_dit.core.selection import Selection


class Gathered(NamedTuple):
    operands: Operands
    rows: Rows
    groups: FreeGroups


def gather(call: Call, query_index: Tensor, key_index: Tensor, limits: OutlierLimits, on_hopper: bool) -> Gathered:
    queries, keys, groups = _padded_counts(query_index, key_index, limits.weight)
    query, key, value = (_buffer(call, rows) for rows in (queries, keys + groups + TILE.value, keys + groups))
    first_group = call.budget.free_keys.start // GROUP_SIZE
    mean_key = key[:, keys : keys + groups]
    # Only bf16 weights have the range to use a bound on the logits.
    bounded = call.key.dtype == torch.bfloat16 and on_hopper
    rows = _gather_rows(call, query_index, limits, query, bounded)
    values, value_range = gather_values(call.value, key_index, value[:, :keys], value[:, keys:], first_group)
    key_moments = gather_windows(call.key, key_index, GROUP_SIZE, key[:, :keys], mean_key, first_group, bounded)
    free = FreeGroups(key_moments, values, 0, limits)
    find_slope(call, key_index, free, key[:, keys + groups : keys + groups + key.shape[2]])
    lengths = query_index.shape[1], key_index.shape[1]
    return Gathered(Operands(query[None], key[None], value[None], *lengths, None, value_range), rows, free)


def gather_in_eight_bits(
    call: Call, query_index: Tensor, key_index: Tensor, limits: OutlierLimits, on_hopper: bool
) -> Gathered:
    """The keys' scales are left as [heads, groups], for the lists to put in their own order."""
    (heads, _, head_dim), size, budget = call.key.shape, TILE.value, call.budget
    queries, keys, groups = _padded_counts(query_index, key_index, limits.weight)
    query, key = _buffer(call, queries, torch.int8), _buffer(call, keys + groups + size, torch.int8)
    every_group, first_group = count_blocks(budget.key_tokens, GROUP_SIZE), budget.free_keys.start // GROUP_SIZE
    query_scales, key_scales = (scratch(limits.weight, heads, count) for count in (queries, key.shape[1] // GROUP_SIZE))
    rows = _gather_rows(call, query_index, limits, None, False)
    # The slope lies behind the mean keys, so that one launch quantises both.
    key_summaries, value_summaries = scratch(call.key, 2, heads, every_group + head_dim, head_dim).unbind()
    key_moments = gather_windows(call.key, key_index, GROUP_SIZE, None, key_summaries[:, :every_group])
    value_moments, value_range = gather_values(call.value, key_index, None, value_summaries[:, :every_group])
    free = FreeGroups(key_moments, value_moments, first_group, limits)
    find_slope(call, key_index, free, key_summaries[:, every_group:])

    centres = find_centres(key_moments, value_moments)
    value, value_scales = empty_values(centres, keys + groups, GROUP_SIZE, on_hopper)
    with_slope, without = _summary_rows(heads, first_group, limits.weight.shape[1], every_group, head_dim, key.device)
    to_int8(call.query, query_index, centres, 0, query, query_scales)
    to_int8(call.key, key_index, centres, keys // size, key, key_scales)
    to_int8(key_summaries, with_slope, centres, groups // size, key, key_scales, keys // size)
    to_value_bytes(call.value, key_index, centres, value, value_scales)
    to_value_bytes(value_summaries, without, centres, value, value_scales, keys // size)
    scales = Scales(query_scales, key_scales, value_scales, centres.value)
    lengths = query_index.shape[1], key_index.shape[1]
    return Gathered(Operands(query[None], key[None], value[None], *lengths, scales, value_range), rows, free)


def _gather_rows(call: Call, index: Tensor, limits: OutlierLimits, ordered: Tensor | None, find_longest: bool) -> Rows:
    squares = _buffer(call, call.budget.rows, torch.float32)
    rows = Rows(squares, scratch(squares, *index.shape), scratch(squares, *squares.shape[:2]) if find_longest else None)
    gather_queries(call.query, index, call.budget.block_shape[0], rows, ordered, limits.key_variance, call.scale)
    return rows


@functools.lru_cache(maxsize=16)
def _summary_rows(
    heads: int, first: int, groups: int, slope_row: int, head_dim: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Indices of the free groups' means, padded to whole tiles: with the slope's rows behind them, and without."""
    means = torch.arange(count_blocks(groups, TILE.value) * TILE.value, device=device).clamp(max=groups - 1) + first
    rows = torch.cat([means, torch.arange(slope_row, slope_row + head_dim, device=device)]).int().expand(heads, -1)
    return rows, rows[:, :-head_dim]


def _padded_counts(*tables: Tensor) -> list[int]:
    return [count_blocks(table.shape[1], TILE.value) * TILE.value for table in tables]


def _buffer(call: Call, rows: int, dtype: torch.dtype | None = None) -> Tensor:
    return scratch(call.key, call.key.shape[0], rows, call.key.shape[2], dtype=dtype)


def attend(call: Call, query_index: Tensor, key_index: Tensor, selection: Selection, eight_bit: bool) -> None:
    """Fill `call.output`. The pinned rows go through the same kernel: alone, they would leave most of the GPU idle."""
    bits, counts, *limits = map(aligned, (selection.bits, selection.counts, *selection.limits))
    _attend(call, query_index, key_index, bits, counts, OutlierLimits(*limits), eight_bit, suits_hopper(call.key))


@replayed
def _attend(
    call: Call,
    query_index: Tensor,
    key_index: Tensor,
    bits: Tensor,
    counts: Tensor,
    limits: OutlierLimits,
    eight_bit: bool,
    on_hopper: bool,
) -> None:
    gather_tokens = gather_in_eight_bits if eight_bit else gather
    operands, rows, groups = gather_tokens(call, query_index, key_index, limits, on_hopper)
    bias, scales = find_bias(call, rows.squares, groups, bits), operands.scales
    width, key_scales = operands.key.shape[2] // GROUP_SIZE, scales.key if scales else None
    listed = list_groups(bits, counts, call.budget, width, key_scales, rows.longest, groups.key.longest)
    if scales is not None and listed.key_scales is not None:
        operands = operands._replace(scales=scales._replace(key=listed.key_scales))
    assert rows.damping is not None
    stand_ins = StandInTables(bias, rows.damping, listed.schedule, listed.bounds)
    attend_tiles(operands, listed.lists, call.output[None], call.scale, stand_ins=stand_ins, targets=query_index)
