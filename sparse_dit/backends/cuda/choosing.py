"""Kernels that turn scores into each row's kept blocks: `selection.select`, with no sort."""

import triton
import triton.language as tl

from sparse_dit.backends.cuda.centroids import ABSENT
from sparse_dit.backends.cuda.tiles import kernel


@triton.jit
def _ranks(scores):
    """Non-negative integers in the order of the float32 scores, NaN counting as 0. The last bit is lost."""
    bits = tl.where(scores == scores, scores, 0.0).to(tl.int32, bitcast=True)
    return (tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits) >> 1) + 0x40000000


@kernel
def choose_blocks(
    score_ptr,
    score_stride: tl.int64,
    scores_a_block: tl.int32,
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
    tiles_a_block: tl.int32,
    key_tiles: tl.int32,
    COLUMNS: tl.constexpr,
):
    """One row's mask and tile list. A block's score is the log-sum-exp of its own; a `top_p` of 1 is none."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, COLUMNS)
    real = column < columns
    score_ptr += row * score_stride + column * scores_a_block
    scores = tl.load(score_ptr, mask=real, other=ABSENT)
    for i in range(1, scores_a_block):
        more = tl.load(score_ptr + i, mask=real, other=ABSENT)
        scores = tl.maximum(scores, more) + tl.log(1 + tl.exp(-tl.abs(scores - more)))
    free = (column >= left) & (column < columns - right)
    ranks = tl.where(free, _ranks(scores), -1)

    # Bit by bit, the highest rank that the row must go down to.
    threshold = 0
    for bit in range(30, -1, -1):
        trial = threshold | (1 << bit)
        threshold = tl.where(tl.sum((ranks >= trial).to(tl.int32)) >= keep, trial, threshold)
    wanted = keep
    if top_p < 1:
        mass = tl.where(real, tl.exp(scores - tl.max(scores)), 0.0)
        lacking = top_p * tl.sum(mass) - tl.sum(tl.where(free, 0.0, mass))
        enough = 0
        for bit in range(30, -1, -1):
            trial = enough | (1 << bit)
            enough = tl.where(tl.sum(tl.where(ranks >= trial, mass, 0.0)) >= lacking, trial, enough)
        held = tl.sum(tl.where(ranks > enough, mass, 0.0))
        tied_mass = tl.where(ranks == enough, mass, 0.0)
        needed = (ranks > enough) | ((ranks == enough) & (held + tl.cumsum(tied_mass, 0) - tied_mass < lacking))
        wanted = tl.minimum(keep, tl.maximum(tl.sum(needed.to(tl.int32)), (left + right == 0).to(tl.int32)))
        threshold = tl.maximum(threshold, enough)
    above, tied = ranks > threshold, ranks == threshold
    chosen = above | (tied & (tl.cumsum(tied.to(tl.int32), 0) <= wanted - tl.sum(above.to(tl.int32))))

    is_dense = (row % rows < first_free_row) | (row % rows >= stop_free_row)
    kept = real & (chosen | ~free | is_dense)
    tl.store(mask_ptr + row * columns + column, kept.to(tl.uint8), mask=real)
    places = (tl.cumsum(kept.to(tl.int32), 0) - 1) * tiles_a_block
    for i in range(tiles_a_block):
        tl.store(tiles_ptr + row * width + places + i, column * tiles_a_block + i, mask=kept & (places + i < width))
    tiles = tl.minimum(key_tiles - column * tiles_a_block, tiles_a_block)
    tl.store(counts_ptr + row, tl.sum(tl.where(kept, tiles, 0)))


@kernel
def share_skipped(
    mask_ptr, log_mass_ptr, bias_ptr, share_ptr, columns: tl.int32, groups_a_block: tl.int32, padded_groups: tl.int32
):
    """Strike one row's kept groups from its bias, and give each other group's share of the centroid's skipped mass."""
    row = tl.program_id(0).to(tl.int64)
    CHUNK: tl.constexpr = 512
    peak, total = tl.full([], ABSENT, tl.float32), tl.zeros([], tl.float32)
    for WRITE in tl.static_range(2):
        for start in range(0, padded_groups, CHUNK):
            group = start + tl.arange(0, CHUNK)
            column = group // groups_a_block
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
