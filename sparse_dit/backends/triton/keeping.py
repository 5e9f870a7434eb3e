"""From `clustered`'s ranked rows to its selection, in a few launches where plain torch takes sixty."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.replay import replayed, scratch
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
def _share_ties(above_ptr, tied_ptr, rows: tl.int32, keep_ptr, counts_ptr, whole_rows: tl.int32, width: tl.int32):
    STEP: tl.constexpr = 2048
    keep = tl.load(keep_ptr)
    room = (keep - 1) * rows
    for start in range(0, rows, STEP):
        row = start + tl.arange(0, STEP)
        room -= tl.sum(tl.load(above_ptr + row, row < rows, 0))
    for start in range(0, rows, STEP):
        row = start + tl.arange(0, STEP)
        tied = tl.load(tied_ptr + row, row < rows, 0)
        granted = tl.minimum(tl.maximum(room - (tl.cumsum(tied, 0) - tied), 0), tied)
        column = row % whole_rows
        place = counts_ptr + row // whole_rows * width + column
        tl.store(place, (tl.load(above_ptr + row, row < rows, 0) + granted + 1).to(tl.float32), row < rows)
        precedes_ragged = (row < rows) & (column + 1 == whole_rows) & (column + 1 < width)
        tl.store(place + 1, keep.to(tl.float32), precedes_ragged)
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


@kernel
def _find_rungs(
    ranked_ptr,
    descending_ptr,
    most_ptr,
    has_most: tl.int32,
    rows: tl.int32,
    units: tl.int32,
    units_per_block: tl.int32,
    gains,
    whole_rows: tl.int32,
    layer_rows: tl.int32,
    row_ptr,
    keeps_ptr,
    rungs: tl.int32,
    scores_ptr,
    least_ptr,
    RUNGS: tl.constexpr,
):
    head, row, rung = tl.program_id(1).to(tl.int64), tl.load(row_ptr + tl.program_id(0)), tl.arange(0, RUNGS)
    line, start = head * tl.num_programs(0) + tl.program_id(0), (head * rows + row) * units
    for first in range(0, units, CHUNK):
        unit = first + tl.arange(0, CHUNK)
        tl.store(scores_ptr + line * units + unit, tl.load(ranked_ptr + start + unit, unit < units), unit < units)
    counts = tl.load(keeps_ptr + rung, rung < rungs, 1)
    if row < whole_rows:
        thresholds = tl.load(gains.best_first + tl.maximum((counts - 1) * layer_rows - 1, 0))
        counts, blocks = tl.full([RUNGS], 1, tl.int32), units // units_per_block - 1
        for first in range(0, blocks, CHUNK):
            block = first + tl.arange(0, CHUNK)
            own = tl.load(gains.of_rows + (head * whole_rows + row) * blocks + block, block < blocks, float("nan"))
            counts += tl.sum((own[None, :] > thresholds[:, None]).to(tl.int32), 1)
    if has_most != 0:
        counts = tl.minimum(counts, tl.load(most_ptr + head * rows + row).to(tl.int32))
    least = tl.load(descending_ptr + start + counts * units_per_block - 1, counts > 0, float("inf"))
    tl.store(least_ptr + line * rungs + rung, least, rung < rungs)


def share_blocks(gains: Gains, keep: Tensor, rows: int) -> Tensor:
    """As `core.selection.share_blocks`."""
    counts = gains.of_rows.new_empty(gains.of_rows.shape[0], rows)
    _fill_counts(gains, keep, counts)
    return counts


@replayed
def _fill_counts(gains: Gains, keep: Tensor, counts: Tensor) -> None:
    heads, whole_rows, blocks = gains.of_rows.shape
    above, tied = (scratch(keep, heads * whole_rows) for _ in range(2))
    _count_gains[(heads * whole_rows,)](gains, blocks, keep, above, tied, num_warps=1)
    _share_ties[(1,)](above, tied, heads * whole_rows, keep, counts, whole_rows, counts.shape[1], num_warps=8)


def keep_groups(ranking: Ranking, counts: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """As `core.selection.keep_groups`. All are contiguous."""
    heads, rows, groups = share.shape
    bits, skipped = share.new_empty(heads, rows, count_blocks(groups, 8), dtype=torch.uint8), torch.empty_like(share)
    _fill_bits(ranking, aligned(counts), share, bits, skipped)
    return bits, skipped.sum(1)


@replayed
def _fill_bits(ranking: Ranking, counts: Tensor, share: Tensor, bits: Tensor, skipped: Tensor) -> None:
    (heads, rows, groups), units = share.shape, ranking.scores.shape[2]
    _keep_groups[(heads * rows,)](
        *(ranking.scores, ranking.descending, units, ranking.units_per_block, groups // units),
        *(counts, share, bits, skipped),
        num_warps=1,
    )


def find_rungs(ranking: Ranking, gains: Gains | None, rows: Tensor, keeps: Tensor) -> tuple[Tensor, Tensor]:
    """As `core.selection.find_rungs`, for up to 16 rungs."""
    (heads, every_row, units), probes, rungs = ranking.scores.shape, rows.shape[0], keeps.shape[0]
    scores, least = (scratch(ranking.scores, heads, probes, width) for width in (units, rungs))
    # What is absent is passed as some other tensor, and not read, so that one compiled kernel serves all.
    _find_rungs[probes, heads](
        ranked_ptr=ranking.scores,
        descending_ptr=ranking.descending,
        most_ptr=scores if ranking.most is None else ranking.most,
        has_most=int(ranking.most is not None),
        rows=every_row,
        units=units,
        units_per_block=ranking.units_per_block,
        gains=Gains(scores, scores) if gains is None else gains,
        whole_rows=0 if gains is None else gains.of_rows.shape[1],
        layer_rows=0 if gains is None else gains.layer_rows,
        row_ptr=rows,
        keeps_ptr=keeps,
        rungs=rungs,
        scores_ptr=scores,
        least_ptr=least,
        RUNGS=16,
    )
    return scores, least
