"""The kernels of `ordering.clusters`: three a level. A segment is split at its median, which needs no sort.

An order holds the queries' indices, and from `first_key` to `count` the keys'.
"""

import triton
import triton.language as tl

from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.tiles import TILE, finite, token_offsets

BINS = tl.constexpr(256)


@triton.jit
def _load_side(is_key, query, key, head, index, HEAD_DIM: tl.constexpr):
    """Float32 [len(index), head_dim] from one of two sides, each a pointer and its head and token strides."""
    head_stride, token_stride = tl.where(is_key, key[1], query[1]), tl.where(is_key, key[2], query[2])
    offsets = token_offsets(head, head_stride, index, token_stride, HEAD_DIM)
    return finite(tl.load(tl.where(is_key, key[0], query[0]) + offsets).to(tl.float32))


@triton.jit
def _spread_evenly(first, tokens):
    draw = (first + 1 + tl.arange(0, TILE)).to(tl.int64)
    return ((draw * 2_654_435_769 & 0xFFFFFFFF) * tokens) >> 32


@kernel
def find_metrics(
    query_ptr,
    query_head_stride: tl.int64,
    query_token_stride: tl.int64,
    key_ptr,
    key_head_stride: tl.int64,
    key_token_stride: tl.int64,
    first_key: tl.int32,
    count: tl.int32,
    metric_ptr,
    query_centring,
    HEAD_DIM: tl.constexpr,
    SAMPLES: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """`metric_of` one side, stored as the other's. Queries lose the share `query_centring` of their mean."""
    is_key, head = tl.program_id(0) == 0, tl.program_id(1).to(tl.int64)
    query, key = (query_ptr, query_head_stride, query_token_stride), (key_ptr, key_head_stride, key_token_stride)
    tokens = tl.where(is_key, count - first_key, first_key)
    total, largest = tl.zeros([HEAD_DIM], tl.float32), tl.full([], 1e-30, tl.float32)
    for first in range(0, SAMPLES, TILE):
        raw = _load_side(is_key, query, key, head, _spread_evenly(first, tokens), HEAD_DIM)
        total, largest = total + tl.sum(raw, 0), tl.maximum(largest, tl.max(tl.abs(raw)))
    centre = total * (tl.where(is_key, 1.0, query_centring) / SAMPLES)
    metric = tl.zeros([HEAD_DIM, HEAD_DIM], tl.float32)
    for first in tl.range(0, SAMPLES, TILE, num_stages=1):
        raw = _load_side(is_key, query, key, head, _spread_evenly(first, tokens), HEAD_DIM)
        sample = ((raw - centre[None, :]) * (1 / largest)).to(metric_ptr.dtype.element_ty)
        metric = tl.dot(tl.trans(sample), sample, metric, input_precision=PRECISION)
    metric *= 1 / tl.maximum(tl.max(metric), 1e-30)
    channels = tl.arange(0, HEAD_DIM)
    metric_ptr += (head * 2 + tl.program_id(0)) * HEAD_DIM * HEAD_DIM
    tl.store(metric_ptr + channels[:, None] * HEAD_DIM + channels[None, :], metric.to(metric_ptr.dtype.element_ty))


@kernel
def find_directions(
    query_ptr,
    query_head_stride: tl.int64,
    query_token_stride: tl.int64,
    key_ptr,
    key_head_stride: tl.int64,
    key_token_stride: tl.int64,
    first_key: tl.int32,
    count: tl.int32,
    order_ptr,
    segments_ptr,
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
    """A segment's direction, scaled so that projections on it are 1 from their mean on average, and that mean."""
    segment, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    start, stop = tl.load(segments_ptr + segment * 3), tl.load(segments_ptr + segment * 3 + 2)
    draw, channels = tl.arange(0, SAMPLES), tl.arange(0, HEAD_DIM)
    # One token from each of as many equal stretches, at an uneven offset so as not to fall in step with the grid.
    within = (draw * 158 + 79) % 256
    sampled = start + (draw * 256 + within).to(tl.int64) * (stop - start) // (SAMPLES * 256)
    index = tl.load(order_ptr + head * count + sampled)
    query, key = (query_ptr, query_head_stride, query_token_stride), (key_ptr, key_head_stride, key_token_stride)
    raw = _load_side(start >= first_key, query, key, head, index, HEAD_DIM)
    mean = tl.sum(raw, 0) / SAMPLES
    metric_ptr += (head * 2 + (start >= first_key).to(tl.int32)) * HEAD_DIM * HEAD_DIM
    metric = tl.load(metric_ptr + channels[:, None] * HEAD_DIM + channels[None, :])
    sample = (raw - mean[None, :]).to(metric.dtype)
    stretched = tl.dot(sample, metric, input_precision=PRECISION).to(metric.dtype)
    gram = tl.dot(stretched, tl.trans(sample), input_precision=PRECISION)
    largest = tl.maximum(tl.max(gram), 1e-30)
    gram = (gram * (1 / largest)).to(metric.dtype)

    # The searches are rows, and the Gram matrix is symmetric. As columns they take Hopper's warp-group instructions,
    # and Triton 3.6 then gets this chain of products wrong.
    starts = tl.arange(0, STARTS)
    projections = (starts[:, None] * (SAMPLES // STARTS) == draw[None, :]).to(tl.float32)
    for _ in range(POWER_STEPS + 1):
        projections = tl.dot(projections.to(metric.dtype), gram, input_precision=PRECISION)
    for _ in range(SIGN_STEPS):
        projections = tl.dot(tl.where(projections > 0, 1.0, -1.0).to(metric.dtype), gram, input_precision=PRECISION)
    separation, best = tl.max(tl.sum(tl.abs(projections), 1), 0, return_indices=True)
    directions = tl.dot(tl.where(projections > 0, 1.0, -1.0).to(metric.dtype), stretched, input_precision=PRECISION)
    direction = tl.sum(tl.where(starts[:, None] == best, directions, 0.0), 0)
    direction *= SAMPLES / tl.maximum(separation * largest, 1e-30)
    place = head * tl.num_programs(0) + segment
    tl.store(direction_ptr + place * HEAD_DIM + channels, direction)
    tl.store(centre_ptr + place, tl.sum(direction * mean))


@kernel
def measure_projections(
    query_ptr,
    query_head_stride: tl.int64,
    query_token_stride: tl.int64,
    key_ptr,
    key_head_stride: tl.int64,
    key_token_stride: tl.int64,
    first_key: tl.int32,
    count: tl.int32,
    order_ptr,
    tiles_ptr,
    segments: tl.int32,
    direction_ptr,
    centre_ptr,
    bins_ptr,
    HEAD_DIM: tl.constexpr,
):
    """Each token's projection on its segment's direction, as a bin. Bins are finest in the middle, at the cut."""
    tiles_ptr += tl.program_id(0) * 3
    start, stop, head = tl.load(tiles_ptr), tl.load(tiles_ptr + 1), tl.program_id(1).to(tl.int64)
    positions = start + tl.arange(0, TILE)
    index = tl.load(order_ptr + head * count + tl.minimum(positions, stop - 1))
    query, key = (query_ptr, query_head_stride, query_token_stride), (key_ptr, key_head_stride, key_token_stride)
    tokens = _load_side(start >= first_key, query, key, head, index, HEAD_DIM)
    place = head * segments + tl.load(tiles_ptr + 2)
    direction = tl.load(direction_ptr + place * HEAD_DIM + tl.arange(0, HEAD_DIM))
    projection = tl.sum(tokens * direction[None, :], 1) - tl.load(centre_ptr + place)
    squashed = projection / (1 + tl.abs(projection))
    bins = (tl.where(tl.abs(squashed) <= 1, squashed, 0.0) + 1) * ((BINS - 1) / 2)
    tl.store(bins_ptr + head * count + positions, bins.to(tl.int32).to(tl.uint8), mask=positions < stop)


@kernel
def split_segments(order_ptr, halved_ptr, bins_ptr, count: tl.int32, segments_ptr, CHUNK: tl.constexpr):
    """Move a segment's lowest tokens before its middle, and the others after it, each side keeping its order."""
    segment, base = tl.program_id(0), tl.program_id(1).to(tl.int64) * count
    start, half, stop = (
        tl.load(segments_ptr + segment * 3),
        tl.load(segments_ptr + segment * 3 + 1),
        tl.load(segments_ptr + segment * 3 + 2),
    )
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
