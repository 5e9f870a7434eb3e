"""`core.selection.select` in one kernel with no sort, for `pooled`, which selects in every call."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.tiles import TILE, TileLists
from sparse_dit.core import compensation
from sparse_dit.core.blocks import count_blocks
from sparse_dit.core.budget import Budget

ABSENT = tl.constexpr(compensation.ABSENT)
CHUNK = tl.constexpr(256)


@triton.jit
def _ranks(scores):
    """Non-negative integers in the order of the float32 scores, NaN counting as 0. The last bit is lost."""
    bits = tl.where(scores == scores, scores, 0.0).to(tl.int32, bitcast=True)
    return (tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits) >> 1) + 0x40000000


@triton.jit
def _total_from(ranks_ptr, weights_ptr, columns, rank):
    """The number of columns at or above `rank`, or with `weights_ptr` their weight."""
    total = tl.zeros([CHUNK], tl.float32)
    for start in range(0, columns, CHUNK):
        column = start + tl.arange(0, CHUNK)
        reached = (column < columns) & (tl.load(ranks_ptr + column, mask=column < columns) >= rank)
        if weights_ptr is None:
            total += reached.to(tl.float32)
        else:
            total += tl.load(weights_ptr + column, mask=reached, other=0.0)
    return tl.sum(total)


@triton.jit
def _threshold(ranks_ptr, weights_ptr, columns, needed):
    """Bit by bit, the highest rank down to which the columns total `needed`."""
    threshold = 0
    for bit in range(30, -1, -1):
        trial = threshold | (1 << bit)
        threshold = tl.where(_total_from(ranks_ptr, weights_ptr, columns, trial) >= needed, trial, threshold)
    return threshold


@triton.jit
def _count_for_top_p(log_mass_ptr, ranks_ptr, masses_ptr, columns, top_p):
    """How many of its best free columns a row takes before they and its pins hold `top_p` of its mass."""
    peak = tl.full([], ABSENT, tl.float32)
    for start in range(0, columns, CHUNK):
        column = start + tl.arange(0, CHUNK)
        peak = tl.maximum(peak, tl.max(tl.load(log_mass_ptr + column, mask=column < columns, other=ABSENT)))
    total = tl.zeros([], tl.float32)
    for start in range(0, columns, CHUNK):
        column = start + tl.arange(0, CHUNK)
        mass = tl.exp(tl.load(log_mass_ptr + column, mask=column < columns, other=ABSENT) - peak)
        tl.store(masses_ptr + column, mass, mask=column < columns)
        total += tl.sum(mass)
    tl.debug_barrier()
    lacking = _total_from(ranks_ptr, masses_ptr, columns, 0) - (1 - top_p) * total
    last = _threshold(ranks_ptr, masses_ptr, columns, lacking)
    above, held = _total_from(ranks_ptr, None, columns, last + 1), _total_from(ranks_ptr, masses_ptr, columns, last + 1)
    tied = _total_from(ranks_ptr, None, columns, last) - above
    tied_mass = tl.maximum(_total_from(ranks_ptr, masses_ptr, columns, last) - held, 1e-30)
    return tl.where(lacking > 0, above + tl.minimum(tl.ceil((lacking - held) / tied_mass * tied), tied), 0).to(tl.int32)


@kernel
def _choose_blocks(
    log_mass_ptr,
    ranks_ptr,
    masses_ptr,
    mask_ptr,
    tiles_ptr,
    counts_ptr,
    width: tl.int32,
    rows: tl.int32,
    first_free_row: tl.int32,
    stop_free_row: tl.int32,
    columns: tl.int32,
    left: tl.int32,
    right: tl.int32,
    keep: tl.int32,
    top_p,
    tiles_per_block: tl.int32,
    key_tiles: tl.int32,
):
    """One row's mask and tile list. A `top_p` of 1 is none."""
    row = tl.program_id(0).to(tl.int64)
    ranks_ptr += row * columns
    log_mass_ptr += row * columns
    for start in range(0, columns, CHUNK):
        column = start + tl.arange(0, CHUNK)
        ranks = _ranks(tl.load(log_mass_ptr + column, mask=column < columns, other=ABSENT))
        free = (column >= left) & (column < columns - right)
        tl.store(ranks_ptr + column, tl.where(free, ranks, -1), mask=column < columns)
    tl.debug_barrier()

    wanted = keep
    if top_p < 1:
        masses_ptr += row * columns
        enough = _count_for_top_p(log_mass_ptr, ranks_ptr, masses_ptr, columns, top_p)
        wanted = tl.minimum(keep, tl.maximum(enough, (left + right == 0).to(tl.int32)))
    threshold = _threshold(ranks_ptr, None, columns, tl.maximum(wanted, 1))
    room = wanted - _total_from(ranks_ptr, None, columns, threshold + 1).to(tl.int32)

    is_dense = (row % rows < first_free_row) | (row % rows >= stop_free_row)
    count = 0
    for start in range(0, columns, CHUNK):
        column = start + tl.arange(0, CHUNK)
        ranks = tl.load(ranks_ptr + column, mask=column < columns, other=-1)
        tied = (ranks == threshold).to(tl.int32)
        chosen = (ranks > threshold) | ((ranks == threshold) & (tl.cumsum(tied, 0) <= room))
        kept = (column < columns) & (chosen | (ranks < 0) | is_dense)
        tl.store(mask_ptr + row * columns + column, kept.to(tl.uint8), mask=column < columns)
        tiles = tl.where(kept, tl.minimum(key_tiles - column * tiles_per_block, tiles_per_block), 0)
        places = count + tl.cumsum(tiles, 0) - tiles
        for i in range(tiles_per_block):
            listed = (i < tiles) & (places + i < width)
            tl.store(tiles_ptr + row * width + places + i, column * tiles_per_block + i, mask=listed)
        room, count = room - tl.sum(tied), count + tl.sum(tiles)
    tl.store(counts_ptr + row, count)


def select(log_mass: Tensor, budget: Budget) -> tuple[Tensor, TileLists]:
    """The mask and tile lists of all the rows, pinned ones too, from contiguous [heads, rows, columns] masses."""
    heads, rows, columns = log_mass.shape
    tiles_per_block = budget.block_shape[1] // TILE.value
    mask = torch.empty_like(log_mass, dtype=torch.bool)
    tiles = log_mass.new_empty((heads, rows, budget.width * tiles_per_block), dtype=torch.int32)
    counts = tiles.new_empty(heads, rows)
    _choose_blocks[(heads * rows,)](
        log_mass_ptr=log_mass,
        ranks_ptr=torch.empty_like(mask, dtype=torch.int32),
        masses_ptr=torch.empty_like(log_mass),
        mask_ptr=mask.view(torch.uint8),
        tiles_ptr=tiles,
        counts_ptr=counts,
        width=tiles.shape[-1],
        rows=rows,
        first_free_row=budget.free_rows.start,
        stop_free_row=budget.free_rows.stop,
        columns=columns,
        left=budget.border.left,
        right=budget.border.right,
        keep=budget.keep,
        top_p=float(budget.top_p or 1),
        tiles_per_block=tiles_per_block,
        key_tiles=count_blocks(budget.key_tokens, TILE.value),
        num_warps=1,
    )
    return mask, TileLists(tiles, counts)
