"""Kernels that turn scores into each row's kept blocks: `selection.select`, with no sort."""

import triton
import triton.language as tl

from sparse_dit.backends.triton.centroids import ABSENT
from sparse_dit.backends.triton.jit import kernel

CHUNK = tl.constexpr(256)


@triton.jit
def _ranks(scores):
    """Non-negative integers in the order of the float32 scores, NaN counting as 0. The last bit is lost."""
    bits = tl.where(scores == scores, scores, 0.0).to(tl.int32, bitcast=True)
    return (tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits) >> 1) + 0x40000000


@triton.jit
def _block_totals(pointer, column, columns, parts):
    """The log-sum-exp of each column's `parts` consecutive entries."""
    total = tl.load(pointer + column * parts, mask=column < columns, other=ABSENT)
    for part in range(1, parts):
        more = tl.load(pointer + column * parts + part, mask=column < columns, other=ABSENT)
        total = tl.maximum(total, more) + tl.log(1 + tl.exp(-tl.abs(total - more)))
    return total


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
def _count_for_top_p(log_mass_ptr, parts, ranks_ptr, masses_ptr, columns, top_p):
    """How many of its best free columns a row takes before they and its pins hold `top_p` of its mass."""
    peak = tl.full([], ABSENT, tl.float32)
    for start in range(0, columns, CHUNK):
        peak = tl.maximum(peak, tl.max(_block_totals(log_mass_ptr, start + tl.arange(0, CHUNK), columns, parts)))
    total = tl.zeros([], tl.float32)
    for start in range(0, columns, CHUNK):
        column = start + tl.arange(0, CHUNK)
        mass = tl.exp(_block_totals(log_mass_ptr, column, columns, parts) - peak)
        tl.store(masses_ptr + column, mass, mask=column < columns)
        total += tl.sum(mass)
    tl.debug_barrier()
    lacking = _total_from(ranks_ptr, masses_ptr, columns, 0) - (1 - top_p) * total
    last = _threshold(ranks_ptr, masses_ptr, columns, lacking)
    above, held = _total_from(ranks_ptr, None, columns, last + 1), _total_from(ranks_ptr, masses_ptr, columns, last + 1)
    tied = _total_from(ranks_ptr, None, columns, last) - above
    tied_mass = tl.maximum(_total_from(ranks_ptr, masses_ptr, columns, last) - held, 1e-30)
    return tl.where(lacking > 0, above + tl.minimum(tl.ceil((lacking - held) / tied_mass * tied), tied), 0).to(tl.int32)


@triton.jit
def _share_skipped(mask_ptr, log_mass_ptr, bias_ptr, share_ptr, columns, groups_per_block, padded_groups):
    """Strike one row's kept groups from its bias, and give each other group's share of the centroid's skipped mass."""
    row = tl.program_id(0).to(tl.int64)
    peak, total = tl.full([], ABSENT, tl.float32), tl.zeros([], tl.float32)
    for WRITE in tl.static_range(2):
        for start in range(0, padded_groups, CHUNK):
            group = start + tl.arange(0, CHUNK)
            column = group // groups_per_block
            skipped = tl.load(mask_ptr + row * columns + column, mask=column < columns, other=1) == 0
            offsets, real = row * padded_groups + group, group < padded_groups
            log_mass = tl.load(log_mass_ptr + offsets, mask=skipped, other=ABSENT)
            if WRITE:
                tl.store(share_ptr + offsets, tl.where(skipped, tl.exp(log_mass - peak) / total, 0.0), mask=real)
                tl.store(bias_ptr + offsets, ABSENT, mask=real & ~skipped)
            else:
                new_peak = tl.maximum(peak, tl.max(log_mass))
                total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(log_mass - new_peak))
                peak = new_peak


@kernel
def choose_blocks(
    score_ptr,
    log_mass_ptr,
    bias_ptr,
    row_stride: tl.int32,
    parts: tl.int32,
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
    """One row's mask and tile list, from `parts` scores and masses for each block. A `top_p` of 1 is none.

    With a bias, the parts are groups that get stand-ins, and their shares take the place of their scores.
    """
    row = tl.program_id(0).to(tl.int64)
    ranks_ptr += row * columns
    for start in range(0, columns, CHUNK):
        column = start + tl.arange(0, CHUNK)
        ranks = _ranks(_block_totals(score_ptr + row * row_stride, column, columns, parts))
        free = (column >= left) & (column < columns - right)
        tl.store(ranks_ptr + column, tl.where(free, ranks, -1), mask=column < columns)
    tl.debug_barrier()

    wanted = keep
    if top_p < 1:
        masses_ptr += row * columns
        enough = _count_for_top_p(log_mass_ptr + row * row_stride, parts, ranks_ptr, masses_ptr, columns, top_p)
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
    if bias_ptr is not None:
        tl.debug_barrier()
        _share_skipped(mask_ptr, log_mass_ptr, bias_ptr, score_ptr, columns, parts, row_stride)
