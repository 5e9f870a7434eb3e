"""Clusters of equal size: halve each segment of tokens along its principal direction, as the dot product sees it.

Grouping similar tokens before choosing blocks is from Sparse VideoGen2 (arXiv 2505.18875).
"""

import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit.core.ordering.halving import levels
from sparse_dit.core.packing import take
from sparse_dit.core.windows import finite, for_estimates

SAMPLES = 128
"""Tokens of a segment from which its direction is estimated."""
STARTS = 16
"""Searches for a direction run side by side, and the best is taken."""
POWER_STEPS = 3
SIGN_STEPS = 4
METRIC_SAMPLES = 1024
QUERY_MEAN_WEIGHT = 0.25
"""A shift common to all keys changes no softmax. One common to all queries does rank the keys, but the stand-ins are
exact at each row's centroid, so it counts for less than the queries' differences."""


class Side(NamedTuple):
    """The queries or the keys that may move, [heads, tokens, head_dim], and the sizes that they are grouped in."""

    tokens: Tensor
    block_size: int
    leaf_size: int


class Sorter:
    """Sorts each segment along its direction. A back end may subclass it to do that faster."""

    def projections(self, tokens: Tensor, index: Tensor, directions: Tensor) -> Tensor:
        """Float32, for the [heads, segments, members] `index`: each member's product with its segment's direction."""
        return (directions @ take(tokens, index.flatten(1)).unflatten(1, index.shape[1:]).mT)[..., 0, :].float()

    def argsort(self, projections: Tensor) -> Tensor:
        return projections.argsort(dim=-1, stable=True)


PLAIN_SORTER = Sorter()


def cluster_orders(query: Side, key: Side, sorter: Sorter = PLAIN_SORTER) -> tuple[Tensor, Tensor]:
    """Each side's order, its distances being those that the other side sees."""
    query = query._replace(tokens=finite(query.tokens))
    return (
        cluster_order(query.tokens, metric_of(key.tokens), query.block_size, query.leaf_size, sorter),
        cluster_order(key.tokens, metric_of(query.tokens, QUERY_MEAN_WEIGHT), key.block_size, key.leaf_size, sorter),
    )


def spread_evenly(count: int, tokens: int, device: torch.device) -> Tensor:
    """`count` indices below `tokens`. Steps of the golden ratio cannot fall in step with a grid's rows or frames."""
    return (torch.arange(1, count + 1, device=device) * 2_654_435_769 % 2**32 * tokens) >> 32


def metric_of(tokens: Tensor, mean_weight: float = 0.0) -> Tensor:
    """What the other side's distances are measured in: the covariance of [heads, tokens, head_dim], at unit scale.

    A `mean_weight` of 1 would give the second moment in its place.
    """
    sample = _unit(tokens.index_select(1, _metric_sample(tokens.shape[1], tokens.device)).float())
    sample = sample - (1 - mean_weight**0.5) * sample.mean(1, keepdim=True)
    return _unit(sample.mT @ sample)


@functools.lru_cache(maxsize=8)
def _metric_sample(tokens: int, device: torch.device) -> Tensor:
    return spread_evenly(METRIC_SAMPLES, tokens, torch.device("cpu")).to(device, non_blocking=True)


def cluster_order(
    tokens: Tensor, metric: Tensor, block_size: int, leaf_size: int, sorter: Sorter = PLAIN_SORTER
) -> Tensor:
    """An int32 permutation [heads, tokens] under which each block, and each leaf in it, holds similar tokens."""
    heads, count, _ = tokens.shape
    # Centred once, so that projections keep their digits in half precision.
    tokens = for_estimates(tokens)
    tokens = tokens - tokens.index_select(1, _metric_sample(count, tokens.device)).mean(1, keepdim=True)
    metric = metric.to(tokens.dtype)
    # Indices are held as floats, exact below 2^24, which every device can gather.
    order = torch.arange(count, device=tokens.device, dtype=torch.float32).expand(heads, count)
    for bounds in levels(count, block_size, leaf_size):
        members, real, sampled, unpadded = _segments(bounds, tokens.device)
        index = order.index_select(1, members.flatten())
        sample = take(tokens, index.index_select(1, sampled.flatten()).int()).unflatten(1, sampled.shape)
        projection = sorter.projections(tokens, index.int().unflatten(1, members.shape), _direction(sample, metric))
        rank = sorter.argsort(torch.where(real, projection.nan_to_num(), torch.inf))
        order = index.view_as(rank).gather(-1, rank).flatten(1).index_select(1, unpadded)
    return order.to(torch.int32)


def _direction(sample: Tensor, metric: Tensor) -> Tensor:
    """[heads, segments, 1, head_dim]: the direction in which the halves of each segment's sample lie furthest apart.

    Power iteration on the sample's Gram matrix finds the direction of most variance, with no factor of the metric.
    Iterating on signs then turns it towards the line between the halves' means, as 2-means would.
    """
    sample = sample.sub_(sample.mean(2, keepdim=True))
    stretched = (sample.flatten(1, 2) @ metric).view_as(sample)
    gram = sample @ stretched.mT
    gram /= gram.diagonal(dim1=-2, dim2=-1).amax(-1).clamp(min=1e-30)[..., None, None]
    # Each search is a row: a CPU multiplies a few long rows twice as fast as a few long columns.
    projections = gram[..., :: max(gram.shape[-1] // STARTS, 1), :]
    for _ in range(POWER_STEPS):
        projections = projections @ gram
    for _ in range(SIGN_STEPS):
        projections = projections.sign() @ gram
    projections = projections.float()
    best = projections.abs().sum(-1, keepdim=True).argmax(-2, keepdim=True)
    sides = projections.gather(-2, best.expand(*best.shape[:-1], projections.shape[-1])).sign()
    # Searches often end on one direction or its opposite, and rounding must not decide which is taken.
    return torch.where(sides[..., :1] < 0, -sides, sides).to(stretched.dtype) @ stretched


def _unit(matrices: Tensor) -> Tensor:
    return matrices / matrices.abs().amax((-2, -1), keepdim=True).clamp(min=1e-30)


@functools.lru_cache(maxsize=64)
def _segments(bounds: tuple[int, ...], device: torch.device) -> tuple[Tensor, ...]:
    """A level's segments, padded to one length: their positions, which are real, those sampled, and the way back."""
    sizes = [stop - start for start, stop in itertools.pairwise(bounds)]
    longest, count = max(sizes), min(SAMPLES, max(sizes))
    with torch.device("cpu"):
        starts, lengths = torch.tensor(bounds[:-1])[:, None], torch.tensor(sizes)[:, None]
        offsets = torch.arange(longest)
        members, real = starts + torch.minimum(offsets, lengths - 1), offsets < lengths
        # One token from each of `count` equal stretches, at an uneven offset so as not to fall in step with the grid.
        draws = torch.arange(count) * 256 + spread_evenly(count, 256, torch.device("cpu"))
        sampled = torch.arange(len(sizes))[:, None] * longest + draws * lengths // (count * 256)
        unpadded = torch.cat([torch.arange(size) + segment * longest for segment, size in enumerate(sizes)])
    return tuple(x.to(device, non_blocking=True) for x in (members, real, sampled, unpadded))
