"""From a held selection to the work of one call: each tile of queries' list of units, and the order of the tiles."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.tiles import TILE, UNIT, UNITS_PER_TILE, TileLists
from sparse_dit.core.blocks import count_blocks
from sparse_dit.core.budget import Budget

CHUNK = tl.constexpr(256)


class UnitLists(NamedTuple):
    lists: TileLists
    """After the units that a row keeps come those of the summaries, which lie behind the keys."""
    schedule: Tensor
    """Int32 [heads x tiles]: the busiest head's tiles first, and in each head the longest first."""
    key_scales: Tensor | None
    """The 8-bit scale of each listed unit."""


@triton.jit
def _ahead(work, numbers, own_work, own_number):
    """How many come before one: those with more work, and those with as much and a lower number."""
    return tl.sum(((work > own_work) | ((work == own_work) & (numbers < own_number))).to(tl.int32))


@triton.jit
def _work_of(counts_ptr, tile, tiles_per_row, first_free_row, free_rows):
    row = tile // tiles_per_row - first_free_row
    return tl.load(counts_ptr + row, mask=(row >= 0) & (row < free_rows), other=float("inf"))


@kernel
def _list_units(
    bits_ptr,
    row_bytes: tl.int32,
    chosen_ptr,
    head_work_ptr,
    tiles_per_row: tl.int32,
    first_free_row: tl.int32,
    free_rows: tl.int32,
    first_free_unit: tl.int32,
    free_units: tl.int32,
    units_per_leaf: tl.int32,
    key_units: tl.int32,
    width: tl.int32,
    unit_scale_ptr,
    entries_ptr,
    listed_scale_ptr,
    counts_ptr,
    schedule_ptr,
):
    tile, tiles, head = tl.program_id(0), tl.num_programs(0), tl.program_id(1).to(tl.int64)
    item, row = head * tiles + tile, tile // tiles_per_row - first_free_row
    own_units = tl.where((row >= 0) & (row < free_rows), free_units, 0)
    bits_ptr += (head * free_rows + row) * row_bytes
    listed = 0
    for start in range(0, width, CHUNK):
        unit = start + tl.arange(0, CHUNK)
        is_free = (unit >= first_free_unit) & (unit < first_free_unit + own_units)
        bit = (unit - first_free_unit) // units_per_leaf
        byte = tl.load(bits_ptr + (bit >> 3), mask=is_free, other=255)
        kept = tl.where(unit < width, byte.to(tl.int32) >> (bit & 7) & 1, 0)
        places = item * width + listed + tl.cumsum(kept, 0) - 1
        tl.store(entries_ptr + places, unit, mask=kept != 0)
        if unit_scale_ptr is not None:
            scales = tl.load(unit_scale_ptr + head * width + unit, mask=kept != 0)
            tl.store(listed_scale_ptr + places, scales, mask=kept != 0)
        listed += tl.sum(kept)
    tl.store(counts_ptr + item, (listed - (width - key_units)) // UNITS_PER_TILE)

    place = 0
    for start in range(0, tl.num_programs(1), CHUNK):
        other = start + tl.arange(0, CHUNK)
        work = tl.load(head_work_ptr + other, mask=other < tl.num_programs(1), other=-1.0)
        place += tiles * _ahead(work, other, tl.load(head_work_ptr + head), head)
    chosen_ptr += head * free_rows
    own_work = _work_of(chosen_ptr, tile, tiles_per_row, first_free_row, free_rows)
    for start in range(0, tiles, CHUNK):
        other = start + tl.arange(0, CHUNK)
        work = tl.where(other < tiles, _work_of(chosen_ptr, other, tiles_per_row, first_free_row, free_rows), -1.0)
        place += _ahead(work, other, own_work, tile)
    tl.store(schedule_ptr + place, item.to(tl.int32))


def list_units(bits: Tensor, chosen: Tensor, budget: Budget, width: int, unit_scales: Tensor | None) -> UnitLists:
    """From a `Selection`'s bits and counts. `width` is the units of keys and summaries; `unit_scales` has as many."""
    heads, tiles = len(bits), count_blocks(budget.query_tokens, TILE.value)
    entries = bits.new_empty(heads, tiles, width, dtype=torch.int32)
    counts, schedule = entries.new_empty(heads, tiles), entries.new_empty(heads * tiles)
    listed_scales = None if unit_scales is None else unit_scales.new_empty(entries.shape)
    _list_units[tiles, heads](
        bits_ptr=bits,
        row_bytes=bits.shape[2],
        chosen_ptr=chosen,
        head_work_ptr=chosen.sum(1),
        tiles_per_row=budget.block_shape[0] // TILE.value,
        first_free_row=budget.free_rows.start,
        free_rows=len(budget.free_rows),
        first_free_unit=budget.free_keys.start // UNIT.value,
        free_units=(budget.free_keys.stop - budget.free_keys.start) // UNIT.value,
        units_per_leaf=budget.leaf_size // UNIT.value,
        key_units=count_blocks(budget.key_tokens, TILE.value) * UNITS_PER_TILE.value,
        width=width,
        unit_scale_ptr=unit_scales,
        entries_ptr=entries,
        listed_scale_ptr=listed_scales,
        counts_ptr=counts,
        schedule_ptr=schedule,
        num_warps=1,
    )
    return UnitLists(TileLists(entries, counts), schedule, listed_scales)
