"""`ordering.clusters` in three kernels a level. A run is split at its median, which needs no sort."""

import functools
import itertools

import torch
import triton.language as tl
from torch import Tensor

from sparse_dit.backends.cuda import interpreting
from sparse_dit.backends.cuda.tiles import TILE, kernel, precision, token_offsets, vector_strides
from sparse_dit.ordering.clusters import POWER_STEPS, SAMPLES, SIGN_STEPS, STARTS
from sparse_dit.ordering.halving import levels, middle

BINS = tl.constexpr(256)


@kernel
def _find_directions(
    tokens_ptr,
    head_stride: tl.int64,
    token_stride: tl.int64,
    order_ptr,
    count: tl.int32,
    runs_ptr,
    metric_ptr,
    direction_ptr,
    centre_ptr,
    HEAD_DIM: tl.constexpr,
    SAMPLES: tl.constexpr,
    STARTS: tl.constexpr,
    POWER_STEPS: tl.constexpr,
    SIGN_STEPS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """A run's direction, scaled so that heights along it are 1 from their mean on average, and its mean height."""
    run, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    start, stop = tl.load(runs_ptr + run * 3), tl.load(runs_ptr + run * 3 + 2)
    draw, channels = tl.arange(0, SAMPLES), tl.arange(0, HEAD_DIM)
    # One token from each of as many equal stretches, at an uneven offset so as not to fall in step with the grid.
    within = (draw * 158 + 79) % 256
    sampled = start + (draw * 256 + within).to(tl.int64) * (stop - start) // (SAMPLES * 256)
    index = tl.load(order_ptr + head * count + sampled)
    raw = tl.load(tokens_ptr + token_offsets(head, head_stride, index, token_stride, HEAD_DIM)).to(tl.float32)
    mean = tl.sum(raw, 0) / SAMPLES
    metric = tl.load(metric_ptr + (head * HEAD_DIM + channels[:, None]) * HEAD_DIM + channels[None, :])
    sample = (raw - mean[None, :]).to(metric.dtype)
    stretched = tl.dot(sample, metric, input_precision=PRECISION).to(metric.dtype)
    gram = tl.dot(stretched, tl.trans(sample), input_precision=PRECISION)
    largest = tl.maximum(tl.max(gram), 1e-30)
    gram = (gram * (1 / largest)).to(metric.dtype)

    starts = tl.arange(0, STARTS)
    heights = (draw[:, None] == starts[None, :] * (SAMPLES // STARTS)).to(tl.float32)
    for _ in tl.static_range(POWER_STEPS + 1):
        heights = tl.dot(gram, heights.to(metric.dtype), input_precision=PRECISION)
    for _ in tl.static_range(SIGN_STEPS):
        heights = tl.dot(gram, tl.where(heights > 0, 1.0, -1.0).to(metric.dtype), input_precision=PRECISION)
    separation, best = tl.max(tl.sum(tl.abs(heights), 0), 0, return_indices=True)
    # A sum, because as one more dot, of `stretched` transposed, Triton 3.6 computes it wrongly on Hopper.
    signs = tl.sum(tl.where(starts[None, :] == best, tl.where(heights > 0, 1.0, -1.0), 0.0), 1)
    direction = tl.sum(stretched.to(tl.float32) * signs[:, None], 0)
    direction *= SAMPLES / tl.maximum(separation * largest, 1e-30)
    place = head * tl.num_programs(0) + run
    tl.store(direction_ptr + place * HEAD_DIM + channels, direction)
    tl.store(centre_ptr + place, tl.sum(direction * mean))


@kernel
def _measure_heights(
    tokens_ptr,
    head_stride: tl.int64,
    token_stride: tl.int64,
    order_ptr,
    count: tl.int32,
    run_of_tile_ptr,
    runs: tl.int32,
    direction_ptr,
    centre_ptr,
    bins_ptr,
    HEAD_DIM: tl.constexpr,
):
    """Each token's height along its run's direction, as a bin. Bins are finest in the middle, where the cut falls."""
    head = tl.program_id(1).to(tl.int64)
    positions = tl.program_id(0) * TILE + tl.arange(0, TILE)
    index = tl.load(order_ptr + head * count + tl.minimum(positions, count - 1))
    tokens = tl.load(tokens_ptr + token_offsets(head, head_stride, index, token_stride, HEAD_DIM))
    place = head * runs + tl.load(run_of_tile_ptr + tl.program_id(0))
    direction = tl.load(direction_ptr + place * HEAD_DIM + tl.arange(0, HEAD_DIM))
    height = tl.sum(tokens.to(tl.float32) * direction[None, :], 1) - tl.load(centre_ptr + place)
    squashed = height / (1 + tl.abs(height))
    bins = (tl.where(tl.abs(squashed) <= 1, squashed, 0.0) + 1) * ((BINS - 1) / 2)
    tl.store(bins_ptr + head * count + positions, bins.to(tl.int32).to(tl.uint8), mask=positions < count)


@kernel
def _split_runs(order_ptr, halved_ptr, bins_ptr, count: tl.int32, runs_ptr, CHUNK: tl.constexpr):
    """Move a run's lowest tokens before its middle, and the others after it, each side keeping its order."""
    run, base = tl.program_id(0), tl.program_id(1).to(tl.int64) * count
    start, half, stop = tl.load(runs_ptr + run * 3), tl.load(runs_ptr + run * 3 + 1), tl.load(runs_ptr + run * 3 + 2)
    histogram = tl.zeros([BINS], tl.int32)
    for first in range(start, stop, CHUNK):
        positions = first + tl.arange(0, CHUNK)
        bins = tl.load(bins_ptr + base + positions, mask=positions < stop, other=BINS - 1).to(tl.int32)
        histogram += tl.histogram(bins, BINS)
    below_cut = tl.cumsum(histogram, 0) < half - start
    cut = tl.sum(below_cut.to(tl.int32))
    room = half - start - tl.sum(tl.where(below_cut, histogram, 0))

    lower_before, tied_before = 0, 0
    for first in range(start, stop, CHUNK):
        positions = first + tl.arange(0, CHUNK)
        real = positions < stop
        bins = tl.load(bins_ptr + base + positions, mask=real, other=BINS - 1).to(tl.int32)
        # Both counts ride in one scan.
        flags = (bins < cut).to(tl.int32) + ((bins == cut).to(tl.int32) << 16)
        scanned, totals = tl.cumsum(flags, 0), tl.sum(flags)
        tied = tied_before + (scanned >> 16)
        gone_left = lower_before + (scanned & 0xFFFF) + tl.minimum(tied, room)
        goes_left = (bins < cut) | ((bins == cut) & (tied <= room))
        target = tl.where(goes_left, start + gone_left - 1, half + positions - start - gone_left)
        tl.store(halved_ptr + base + target, tl.load(order_ptr + base + positions, mask=real), mask=real)
        lower_before, tied_before = lower_before + (totals & 0xFFFF), tied_before + (totals >> 16)


def cluster_order(tokens: Tensor, metric: Tensor, block_size: int, leaf_size: int) -> Tensor:
    heads, count, head_dim = tokens.shape
    order = torch.arange(count, dtype=torch.int32, device=tokens.device).repeat(heads, 1)
    halved, bins = torch.empty_like(order), torch.empty_like(order, dtype=torch.uint8)
    tree = _tree(count, block_size, leaf_size, tokens.device)
    most_runs = max((len(runs) for runs, _ in tree), default=0)
    directions = torch.empty(heads * most_runs, head_dim, dtype=torch.float32, device=tokens.device)
    centres = torch.empty(heads * most_runs, dtype=torch.float32, device=tokens.device)
    metric = metric.to(torch.float32 if interpreting() else torch.bfloat16)
    source = (tokens, *vector_strides(tokens))
    for level, (runs, run_of_tile) in enumerate(tree):
        _find_directions[len(runs), heads](
            *(*source, order, count, runs, metric, directions, centres),
            HEAD_DIM=head_dim,
            SAMPLES=SAMPLES,
            STARTS=STARTS,
            POWER_STEPS=POWER_STEPS,
            SIGN_STEPS=SIGN_STEPS,
            PRECISION=precision(metric.dtype),
            num_warps=4,
        )
        _measure_heights[len(run_of_tile), heads](
            *source, order, count, run_of_tile, len(runs), directions, centres, bins, HEAD_DIM=head_dim, num_warps=8
        )
        # The first level is always long and the last never, so that any length compiles both forms.
        long = level == 0 or count // len(runs) > 1024
        _split_runs[len(runs), heads](
            order, halved, bins, count, runs, CHUNK=4096 if long else 256, num_warps=16 if long else 1
        )
        order, halved = halved, order
    return order


@functools.lru_cache(maxsize=16)
def _tree(count: int, block_size: int, leaf_size: int, device: torch.device) -> list[tuple[Tensor, ...]]:
    """For each level: the (start, middle, stop) of its runs, and the run that each tile of tokens belongs to."""
    tree = []
    for bounds in levels(count, block_size, leaf_size):
        runs = [(start, middle(start, stop, block_size, leaf_size), stop) for start, stop in itertools.pairwise(bounds)]
        # Only a finished run, which is not split, can start inside a tile.
        run_of_tile = torch.bucketize(torch.arange(0, count, TILE.value), torch.tensor(bounds[1:]), right=True)
        tables = torch.tensor(runs), run_of_tile
        tree.append(tuple(table.to(torch.int32).to(device, non_blocking=True) for table in tables))
    return tree
