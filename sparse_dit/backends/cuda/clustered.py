"""`Stages.attend` on the GPU: gather and pool, summarise what is skipped, and attend in one kernel that scatters."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit.backends.cuda.launch import Operands, Scales, StandInTables, attend_tiles, suits_hopper
from sparse_dit.backends.triton.compensation import centroid_pass
from sparse_dit.backends.triton.quantise import Means, find_centres, in_order, to_fp8, to_int8
from sparse_dit.backends.triton.runs import gather_runs
from sparse_dit.backends.triton.slope import find_slope
from sparse_dit.backends.triton.tiles import TILE, aligned
from sparse_dit.backends.triton.units import list_units
from sparse_dit.core.blocks import GROUP_SIZE, UNIT_SIZE, count_blocks
from sparse_dit.core.call import Call
from sparse_dit.core.selection import Selection


class Gathered(NamedTuple):
    """A call's operands, and in the model's precision what the centroid pass needs."""

    operands: Operands
    centroid: Tensor
    mean_key: Tensor
    slope: Tensor
    """Transposed."""


def gather(call: Call, query_index: Tensor, key_index: Tensor, slope_weights: Tensor) -> Gathered:
    queries, keys, groups = _padded_counts(query_index, key_index, slope_weights)
    query, key, value = (_buffer(call, rows) for rows in (queries, keys + groups + TILE.value, keys + groups))
    centroid, mean_key = _buffer(call, queries // GROUP_SIZE), key[:, keys : keys + groups]
    slope = key[:, keys + groups : keys + groups + key.shape[2]]
    first_group = call.budget.free_keys.start // GROUP_SIZE
    gather_runs(call.query, query_index, GROUP_SIZE, query, centroid)
    gather_runs(call.value, key_index, GROUP_SIZE, value[:, :keys], value[:, keys:], first_run=first_group)
    gather_runs(call.key, key_index, GROUP_SIZE, key[:, :keys], mean_key, first_run=first_group)
    find_slope(call, key_index, mean_key, slope_weights, slope)
    operands = Operands(query[None], key[None], value[None], query_index.shape[1], key_index.shape[1])
    return Gathered(operands, centroid, mean_key, slope)


def gather_in_eight_bits(call: Call, query_index: Tensor, key_index: Tensor, slope_weights: Tensor) -> Gathered:
    """The keys' scales are left as [heads, units], for the lists to put in their own order."""
    (heads, _, head_dim), size = call.key.shape, TILE.value
    queries, keys, groups = _padded_counts(query_index, key_index, slope_weights)
    query, key = _buffer(call, queries, torch.int8), _buffer(call, keys + groups + size, torch.int8)
    value = _buffer(call, keys + groups, torch.float8_e4m3fn).view(heads, -1, UNIT_SIZE)
    centroid, summaries, mean_value = (_buffer(call, n) for n in (queries // GROUP_SIZE, groups + head_dim, groups))
    mean_key, slope = summaries[:, :groups], summaries[:, groups:]
    centres, interleaved = find_centres(call.key, call.value, key_index), suits_hopper(call.value)
    query_scales = centres.key.new_empty(heads, queries)
    key_scales = centres.key.new_empty(heads, key.shape[1] // UNIT_SIZE)
    first_group = call.budget.free_keys.start // GROUP_SIZE

    to_fp8(call.value, key_index, centres, value, interleaved, means=Means(mean_value, first_group))
    to_int8(call.query, query_index, centres, 0, query, query_scales, means=Means(centroid, 0))
    to_int8(call.key, key_index, centres, keys // size, key, key_scales, means=Means(mean_key, first_group))
    find_slope(call, key_index, mean_key, slope_weights, slope)
    index = in_order(heads, groups + head_dim, call.key.device)
    to_int8(summaries, index, centres, groups // size, key, key_scales, first_tile=keys // size)
    to_fp8(mean_value, index[:, :groups], centres, value, interleaved, first_tile=keys // size)
    scales = Scales(query_scales, key_scales, centres.value_scale, centres.value)
    operands = Operands(query[None], key[None], value[None], query_index.shape[1], key_index.shape[1], scales)
    return Gathered(operands, centroid, mean_key, slope)


def _padded_counts(*tables: Tensor) -> list[int]:
    return [count_blocks(table.shape[1], TILE.value) * TILE.value for table in tables]


def _buffer(call: Call, rows: int, dtype: torch.dtype | None = None) -> Tensor:
    return call.key.new_empty(len(call.key), rows, call.key.shape[2], dtype=dtype)


def attend(call: Call, query_index: Tensor, key_index: Tensor, selection: Selection, eight_bit: bool) -> None:
    """Fill `call.output`. The pinned rows go through the same kernel: alone, they would leave most of the GPU idle."""
    bits, counts, slope_weights = map(aligned, (selection.bits, selection.counts, selection.slope_weights))
    gathered = (gather_in_eight_bits if eight_bit else gather)(call, query_index, key_index, slope_weights)
    operands, scales = gathered.operands, gathered.operands.scales
    bias, shift = centroid_pass(call, key_index, gathered.centroid, gathered.mean_key, gathered.slope, bits)
    units = list_units(bits, counts, call.budget, operands.key.shape[2] // UNIT_SIZE, scales.key if scales else None)
    if scales is not None and units.key_scales is not None:
        operands = operands._replace(scales=scales._replace(key=units.key_scales))
    stand_ins = StandInTables(bias, shift, units.schedule)
    attend_tiles(operands, units.lists, call.output[None], call.scale, stand_ins=stand_ins, targets=query_index)
