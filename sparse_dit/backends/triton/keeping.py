"""From `clustered`'s ranked rows to its selection, in a few launches where plain torch takes sixty."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.tiles import aligned
from sparse_dit.core.blocks import count_blocks
from sparse_dit.core.selection import Gains, Ranking

CHUNK = tl.constexpr(512)


@triton.jit
def _count_from(numbers_ptr, count, threshold):
    """How many of the numbers are above the threshold, and how many equal it."""
    above, tied = 0, 0
    for start in range(0, count, CHUNK):
        places = start + tl.arange(0, CHUNK)
        numbers = tl.load(numbers_ptr + places, places < count, float("nan"))
        above += tl.sum((numbers > threshold).to(tl.int32))
        tied += tl.sum((numbers == threshold).to(tl.int32))
    return above, tied


@kernel
def _count_gains(gains, blocks: tl.int32, keep_ptr, above_ptr, tied_ptr):
    row, spare = tl.program_id(0).to(tl.int64), (tl.load(keep_ptr) - 1) * tl.num_programs(0)
    above, tied = _count_from(
        gains.of_rows + row * blocks, blocks, tl.load(gains.best_first + tl.maximum(spare - 1, 0))
    )
    tl.store(above_ptr + row, above)
    tl.store(tied_ptr + row, tied)


@kernel
def _share_ties(above_ptr, tied_ptr, rows: tl.int32, keep_ptr, bought_ptr):
    STEP: tl.constexpr = 2048
    room = (tl.load(keep_ptr) - 1) * rows
    for start in range(0, rows, STEP):
        row = start + tl.arange(0, STEP)
        room -= tl.sum(tl.load(above_ptr + row, row < rows, 0))
    for start in range(0, rows, STEP):
        row = start + tl.arange(0, STEP)
        tied = tl.load(tied_ptr + row, row < rows, 0)
        granted = tl.minimum(tl.maximum(room - (tl.cumsum(tied, 0) - tied), 0), tied)
        tl.store(bought_ptr + row, tl.load(above_ptr + row, row < rows, 0) + granted, row < rows)
        room -= tl.sum(tied)


@kernel
def _keep_groups(
    scores_ptr,
    descending_ptr,
    units: tl.int32,
    units_per_block: tl.int32,
    groups_per_unit: tl.int32,
    counts_ptr,
    share_ptr,
    bits_ptr,
    skipped_ptr,
):
    row, groups = tl.program_id(0).to(tl.int64), units * groups_per_unit
    wanted = tl.load(counts_ptr + row).to(tl.int32) * units_per_block
    threshold = tl.load(descending_ptr + row * units + tl.maximum(wanted - 1, 0))
    above, _ = _count_from(scores_ptr + row * units, units, threshold)
    room = (wanted - above) * groups_per_unit
    for start in range(0, groups, CHUNK):
        group = start + tl.arange(0, CHUNK)
        real = group < groups
        scores = tl.load(scores_ptr + row * units + group // groups_per_unit, real, float("nan"))
        tied = (scores == threshold).to(tl.int32)
        kept = (scores > threshold) | ((tied != 0) & (tl.cumsum(tied, 0) <= room))
        room -= tl.sum(tied)
        share = tl.load(share_ptr + row * groups + group, real, 0.0)
        tl.store(skipped_ptr + row * groups + group, tl.where(kept, 0.0, share), real)
        packed = tl.sum(kept.to(tl.int32).reshape(CHUNK // 8, 8) << tl.arange(0, 8)[None, :], 1)
        byte = start // 8 + tl.arange(0, CHUNK // 8)
        tl.store(bits_ptr + row * tl.cdiv(groups, 8) + byte, packed.to(tl.uint8), byte * 8 < groups)


def count_bought(gains: Gains, keep: Tensor) -> Tensor:
    """As `core.selection.count_bought`."""
    heads, rows, blocks = gains.of_rows.shape
    above, tied, bought = (keep.new_empty(heads, rows) for _ in range(3))
    _count_gains[(heads * rows,)](gains, blocks, keep, above, tied, num_warps=1)
    _share_ties[(1,)](above, tied, heads * rows, keep, bought, num_warps=8)
    return bought


def keep_groups(ranking: Ranking, counts: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """As `core.selection.keep_groups`. All are contiguous."""
    (heads, rows, groups), units = share.shape, ranking.scores.shape[2]
    bits, skipped = share.new_empty(heads, rows, count_blocks(groups, 8), dtype=torch.uint8), torch.empty_like(share)
    _keep_groups[(heads * rows,)](
        *(ranking.scores, ranking.descending, units, ranking.units_per_block, groups // units),
        *(aligned(counts), share, bits, skipped),
        num_warps=1,
    )
    return bits, skipped.sum(1)
