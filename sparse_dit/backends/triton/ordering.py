"""`ordering.clusters.cluster_orders` on the GPU. The two sides lie end to end, and share each level's launches."""

import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit.backends.triton import clusters
from sparse_dit.backends.triton.device import interpreting
from sparse_dit.backends.triton.replay import replayed, scratch
from sparse_dit.backends.triton.tiles import TILE, precision, vector_strides
from sparse_dit.core.ordering import clusters as plain
from sparse_dit.core.ordering.clusters import Side
from sparse_dit.core.ordering.halving import levels, middle

Sizes = tuple[int, int, int]
"""A side's tokens, block size and leaf size."""


class Level(NamedTuple):
    segments: Tensor
    """Int32 [segments, 3]: start, middle and stop."""
    tiles: Tensor
    """Int32 [tiles, 3]: start, stop and the segment that it lies in."""
    longest_segment: int


def cluster_orders(query: Side, key: Side) -> tuple[Tensor, Tensor]:
    heads, first_key, _ = query.tokens.shape
    sizes = tuple((side.tokens.shape[1], side.block_size, side.leaf_size) for side in (query, key))
    raster, _ = _tree(sizes, query.tokens.device)
    first = raster.expand(heads, -1).clone(memory_format=torch.contiguous_format)
    orders = first, torch.empty_like(first)
    _halve(query.tokens, key.tokens, sizes, orders)
    # A side stays where its own last level left it.
    query_order, key_order = (orders[len(levels(*side)) % 2] for side in sizes)
    return query_order[:, :first_key], key_order[:, first_key:]


@replayed
def _halve(query: Tensor, key: Tensor, sizes: tuple[Sizes, ...], orders: tuple[Tensor, Tensor]) -> None:
    """Each level reads one of the two `orders`, starting with the first, and writes the other."""
    (heads, count), head_dim, (_, tree) = orders[0].shape, query.shape[2], _tree(sizes, query.device)
    most_segments = max((len(level.segments) for level in tree), default=0)
    bins = scratch(query, heads, count, dtype=torch.uint8)
    directions = scratch(query, heads * most_segments, head_dim, dtype=torch.float32)
    centres = scratch(directions, heads * most_segments)
    metrics, source = metrics_for(query, key), _source(query, key)
    for depth, (segments, tiles, longest_segment) in enumerate(tree):
        order, halved, segment_count = orders[depth % 2], orders[1 - depth % 2], len(segments)
        clusters.find_directions[segment_count, heads](
            *(*source, order, segments, metrics, directions, centres),
            SAMPLES=plain.SAMPLES,
            STARTS=plain.STARTS,
            POWER_STEPS=plain.POWER_STEPS,
            SIGN_STEPS=plain.SIGN_STEPS,
            HEAD_DIM=head_dim,
            PRECISION=precision(metrics.dtype),
            num_warps=4,
        )
        clusters.measure_projections[len(tiles), heads](
            *source, order, tiles, segment_count, directions, centres, bins, HEAD_DIM=head_dim, num_warps=8
        )
        # The first level is always long and the last never, so that any length compiles both forms.
        long = depth == 0 or longest_segment > 1024
        clusters.split_segments[segment_count, heads](
            order, halved, bins, count, segments, CHUNK=4096 if long else 256, num_warps=16 if long else 1
        )


def metrics_for(query: Tensor, key: Tensor) -> Tensor:
    """[heads, 2, head_dim, head_dim]: what the queries' distances are measured in, and what the keys' are."""
    heads, _, head_dim = key.shape
    metrics = scratch(key, heads, 2, head_dim, head_dim, dtype=torch.float32 if interpreting() else torch.bfloat16)
    clusters.find_metrics[2, heads](
        *(*_source(query, key), metrics, 1 - plain.QUERY_MEAN_WEIGHT**0.5),
        HEAD_DIM=head_dim,
        SAMPLES=plain.METRIC_SAMPLES,
        PRECISION=precision(metrics.dtype),
        num_warps=8,
    )
    return metrics


def _source(query: Tensor, key: Tensor) -> tuple[Tensor | int, ...]:
    return query, *vector_strides(query), key, *vector_strides(key), query.shape[1], query.shape[1] + key.shape[1]


@functools.lru_cache(maxsize=16)
def _tree(sizes: tuple[Sizes, ...], device: torch.device) -> tuple[Tensor, list[Level]]:
    """Both sides in raster order, and the work of each level."""

    def table(rows: list[tuple[int, int, int]]) -> Tensor:
        return torch.tensor(rows, dtype=torch.int32, device="cpu").to(device, non_blocking=True)

    tree = []
    for both in itertools.zip_longest(*(levels(*side) for side in sizes), fillvalue=()):
        segments = [
            (offset + start, offset + middle(start, stop, *side[1:]), offset + stop)
            for offset, side, bounds in zip((0, sizes[0][0]), sizes, both, strict=True)
            for start, stop in itertools.pairwise(bounds)
        ]
        # A finished segment is not split, so its tokens need no projections.
        tiles = [
            (first, min(first + TILE.value, stop), number)
            for number, (start, half, stop) in enumerate(segments)
            if half < stop
            for first in range(start, stop, TILE.value)
        ]
        tree.append(Level(table(segments), table(tiles), max(stop - start for start, _, stop in segments)))
    return torch.cat([torch.arange(side[0], dtype=torch.int32, device=device) for side in sizes]), tree
