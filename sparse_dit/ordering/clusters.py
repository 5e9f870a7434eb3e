"""Clusters of equal size: halve each run of tokens along its principal direction, as the dot product sees it.

Grouping similar tokens before choosing blocks is from Sparse VideoGen2 (arXiv 2505.18875).
"""

import functools

import torch
from torch import Tensor

from sparse_dit.ordering.halving import levels
from sparse_dit.packing import take

SAMPLES = 128
"""Tokens of a run from which its direction is estimated."""
POWER_STEPS = 4
METRIC_SAMPLES = 1024


def spread_evenly(count: int, tokens: int, device: torch.device) -> Tensor:
    """`count` indices below `tokens`. Steps of the golden ratio cannot fall in step with a grid's rows or frames."""
    return (torch.arange(1, count + 1, device=device) * 2_654_435_769 % 2**32 * tokens) >> 32


def metric_of(tokens: Tensor) -> Tensor:
    """The covariance of [heads, tokens, head_dim], at unit scale: what the other side's distances are measured in."""
    sample = tokens.index_select(1, _metric_sample(tokens.shape[1], tokens.device)).float()
    sample = _unit(sample - sample.mean(1, keepdim=True), (1, 2))
    return _unit(sample.mT @ sample, (1, 2))


@functools.lru_cache(maxsize=8)
def _metric_sample(tokens: int, device: torch.device) -> Tensor:
    return spread_evenly(METRIC_SAMPLES, tokens, torch.device("cpu")).to(device, non_blocking=True)


def cluster_order(tokens: Tensor, metric: Tensor, block_size: int, leaf_size: int) -> Tensor:
    """An int32 permutation [heads, tokens] under which each block, and each leaf in it, holds similar tokens."""
    heads, count, _ = tokens.shape
    # Indices are held as floats, exact below 2^24, which every device can gather.
    order = torch.arange(count, device=tokens.device, dtype=torch.float32).expand(heads, count)
    for bounds in levels(count, block_size, leaf_size):
        members, real, sampled, unpadded = _runs(bounds, tokens.device)
        index = order.index_select(1, members.flatten())
        runs = take(tokens, index.long()).float().unflatten(1, members.shape)
        sample = runs.flatten(1, 2).index_select(1, sampled.flatten()).unflatten(1, sampled.shape)
        height = (runs @ _principal_direction(sample, metric).mT)[..., 0].nan_to_num()
        rank = torch.where(real, height, torch.inf).argsort(dim=-1, stable=True)
        order = index.view_as(rank).gather(-1, rank).flatten(1).index_select(1, unpadded)
    return order.to(torch.int32)


def _principal_direction(sample: Tensor, metric: Tensor) -> Tensor:
    """Power iteration on covariance x metric, which needs no factor of the metric. [heads, runs, 1, head_dim]."""
    sample = _unit(sample - sample.mean(2, keepdim=True), (2, 3))
    # The halving above left the run sorted along another direction, so alternate signs favour neither.
    direction = sample[:, :, :1] - sample[:, :, -1:]
    direction = (direction.flatten(1, 2) @ metric).view_as(direction)
    for _ in range(POWER_STEPS):
        direction = _unit((direction @ sample.mT) @ sample, (3,))
        direction = (direction.flatten(1, 2) @ metric).view_as(direction)
    return direction


def _unit(values: Tensor, dims: tuple[int, ...]) -> Tensor:
    return values / values.abs().amax(dims, keepdim=True).clamp(min=1e-30)


@functools.lru_cache(maxsize=64)
def _runs(bounds: tuple[int, ...], device: torch.device) -> tuple[Tensor, ...]:
    """A level's runs, padded to one length: their positions, which are real, those sampled, and the way back."""
    starts, lengths = torch.tensor(bounds[:-1])[:, None], torch.tensor(bounds).diff()[:, None]
    longest = max(b - a for a, b in zip(bounds, bounds[1:], strict=False))
    offsets = torch.arange(longest)
    members, real = starts + torch.minimum(offsets, lengths - 1), offsets < lengths
    row_starts = torch.arange(len(starts))[:, None] * longest
    count = min(SAMPLES, longest)
    sampled = row_starts + (2 * torch.arange(count) + 1) * lengths // (2 * count)
    unpadded = torch.cat(
        [torch.arange(b - a) + i * longest for i, (a, b) in enumerate(zip(bounds, bounds[1:], strict=False))]
    )
    return tuple(x.to(device, non_blocking=True) for x in (members, real, sampled, unpadded))
