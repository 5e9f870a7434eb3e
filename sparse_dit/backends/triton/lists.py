"""From a held selection to the work of one call: each tile of queries' list of groups, and the order of the tiles."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.replay import scratch
from sparse_dit.backends.triton.tiles import GROUP, GROUPS_PER_TILE, TILE, TileLists
from sparse_dit.core.blocks import count_blocks
from sparse_dit.core.budget import Budget

CHUNK = tl.constexpr(256)


class GroupLists(NamedTuple):
    lists: TileLists
    """After the groups that a row keeps come those of the summaries, which lie behind the keys."""
    schedule: Tensor
    """Int32 [heads x tiles]: the busiest head's tiles first, and in each head the longest first."""
    key_scales: Tensor | None
    """The 8-bit scale of each listed group."""
    bounds: Tensor
    """Float32 [heads, tiles]: no product of a tile's query with a key that it keeps is larger. Empty if not known."""


@triton.jit
def _ahead(work, numbers, own_work, own_number):
    """How many come before one: those with more work, and those with as much and a lower number."""
    return tl.sum(((work > own_work) | ((work == own_work) & (numbers < own_number))).to(tl.int32))


@triton.jit
def _work_of(counts_ptr, tile, tiles_per_row, first_free_row, free_rows):
    row = tile // tiles_per_row - first_free_row
    return tl.load(counts_ptr + row, mask=(row >= 0) & (row < free_rows), other=float("inf"))


@kernel
def _add_up_heads(chosen_ptr, rows: tl.int32, head_work_ptr):
    head, work = tl.program_id(0), tl.zeros([CHUNK], tl.float32)
    for start in range(0, rows, CHUNK):
        row = start + tl.arange(0, CHUNK)
        work += tl.load(chosen_ptr + head * rows + row, mask=row < rows, other=0.0)
    tl.store(head_work_ptr + head, tl.sum(work))


@kernel
def _list_groups(
    bits_ptr,
    row_bytes: tl.int32,
    chosen_ptr,
    head_work_ptr,
    tiles_per_row: tl.int32,
    first_free_row: tl.int32,
    free_rows: tl.int32,
    first_free_group: tl.int32,
    free_groups: tl.int32,
    key_groups: tl.int32,
    width: tl.int32,
    group_scale_ptr,
    longest_query_ptr,
    longest_key_ptr,
    key_windows: tl.int32,
    entries_ptr,
    listed_scale_ptr,
    counts_ptr,
    schedule_ptr,
    bound_ptr,
):
    tile, tiles, head = tl.program_id(0), tl.num_programs(0), tl.program_id(1).to(tl.int64)
    item, row = head * tiles + tile, tile // tiles_per_row - first_free_row
    own_groups = tl.where((row >= 0) & (row < free_rows), free_groups, 0)
    bits_ptr += (head * free_rows + row) * row_bytes
    listed, longest_key = 0, 0.0
    for start in range(0, width, CHUNK):
        group = start + tl.arange(0, CHUNK)
        is_free = (group >= first_free_group) & (group < first_free_group + own_groups)
        bit = group - first_free_group
        byte = tl.load(bits_ptr + (bit >> 3), mask=is_free, other=255)
        kept = tl.where(group < width, byte.to(tl.int32) >> (bit & 7) & 1, 0)
        places = item * width + listed + tl.cumsum(kept, 0) - 1
        tl.store(entries_ptr + places, group, mask=kept != 0)
        if group_scale_ptr is not None:
            scales = tl.load(group_scale_ptr + head * width + group, mask=kept != 0)
            tl.store(listed_scale_ptr + places, scales, mask=kept != 0)
        if longest_key_ptr is not None:
            norms = tl.load(longest_key_ptr + head * key_windows + group, (kept != 0) & (group < key_groups), 0.0)
            longest_key = tl.maximum(longest_key, tl.max(norms))
        listed += tl.sum(kept)
    tl.store(counts_ptr + item, (listed - (width - key_groups)) // GROUPS_PER_TILE)
    if longest_key_ptr is not None:
        longest_query = tl.load(longest_query_ptr + head * tl.cdiv(tiles, tiles_per_row) + tile // tiles_per_row)
        tl.store(bound_ptr + item, longest_query * longest_key)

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


def list_groups(
    bits: Tensor,
    chosen: Tensor,
    budget: Budget,
    width: int,
    group_scales: Tensor | None,
    longest_query: Tensor | None,
    longest_key: Tensor | None,
) -> GroupLists:
    """From a `Selection`'s bits and counts. `width` is the groups of keys and summaries; `group_scales` has as many.

    The bounds come from the longest query of each row and the longest key of each group.
    """
    heads, tiles = len(bits), count_blocks(budget.query_tokens, TILE.value)
    entries = scratch(bits, heads, tiles, width, dtype=torch.int32)
    counts, schedule = scratch(entries, heads, tiles), scratch(entries, heads * tiles)
    listed_scales = None if group_scales is None else scratch(group_scales, *entries.shape)
    bounds, head_work = scratch(chosen, heads, 0 if longest_key is None else tiles), scratch(chosen, heads)
    _add_up_heads[(heads,)](chosen, chosen.shape[1], head_work, num_warps=1)
    _list_groups[tiles, heads](
        bits_ptr=bits,
        row_bytes=bits.shape[2],
        chosen_ptr=chosen,
        head_work_ptr=head_work,
        tiles_per_row=budget.block_shape[0] // TILE.value,
        first_free_row=budget.free_rows.start,
        free_rows=len(budget.free_rows),
        first_free_group=budget.free_keys.start // GROUP.value,
        free_groups=(budget.free_keys.stop - budget.free_keys.start) // GROUP.value,
        key_groups=count_blocks(budget.key_tokens, TILE.value) * GROUPS_PER_TILE.value,
        width=width,
        group_scale_ptr=group_scales,
        longest_query_ptr=longest_query,
        longest_key_ptr=longest_key,
        key_windows=0 if longest_key is None else longest_key.shape[1],
        entries_ptr=entries,
        listed_scale_ptr=listed_scales,
        counts_ptr=counts,
        schedule_ptr=schedule,
        bound_ptr=bounds,
        num_warps=1,
    )
    return GroupLists(TileLists(entries, counts), schedule, listed_scales, bounds)
