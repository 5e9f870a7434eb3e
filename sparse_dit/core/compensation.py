"""What stands in for the skipped blocks, and the scores that decide which those are.

Write a query as its row's centroid plus a deviation, q = c + e. The centroid attends to every key exactly, which costs
one query in 128. The skipped keys are then expanded around it:

- each group of keys enters the softmax as its mean key and mean value, with the mass that it has at c;
- a per-row shift makes the output exact at c;
- a per-head matrix, the covariance of keys with values inside the groups, adds the first order in e.

The mean stand-ins and the matrix are from PISA (arXiv 2602.01077), which expands around zero.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit.core.blocks import block_means, split_blocks
from sparse_dit.core.budget import Budget
from sparse_dit.core.selection import select

GROUP_SIZE = 64
"""Keys for each stand-in."""
CPU_CHUNK_ELEMENTS, DEVICE_CHUNK_ELEMENTS = 1 << 20, 1 << 25
"""Bound each float32 temporary that grows with the square of the length: a CPU wants it in its cache."""
ABSENT = -1e30
"""The logit of something left out. Finite, so that a row with nothing skipped gives no NaN."""


class StandIns(NamedTuple):
    """All that a row needs of the keys it skips. Groups cover the free keys."""

    key: Tensor
    """[heads, groups, head_dim]"""
    value: Tensor
    """[heads, groups, head_dim]"""
    bias: Tensor
    """[heads, rows, groups]: added to the stand-ins' logits; ABSENT where the row keeps the group's block."""
    shift: Tensor
    """[heads, rows, head_dim]: added to the stand-ins' output."""
    slope: Tensor
    """[heads, head_dim, head_dim]: so is `query @ slope`, the query unscaled."""


def select_and_summarise(
    query: Tensor, key: Tensor, value: Tensor, budget: Budget, scale: float
) -> tuple[Tensor, StandIns]:
    """The mask of the rows of `query`, and their stand-ins. Inputs are ordered [heads, tokens, head_dim]."""
    query_size, key_size = budget.block_shape
    query, key, value = query.float(), key.float(), value.float()
    centroid = block_means(query, query_size)
    deviation = (split_blocks(query, query_size) - centroid[:, :, None]).flatten(1, 2)[:, : query.shape[1]]
    spread = block_means(deviation.square_(), query_size) * scale**2

    free_value = value[:, budget.free_keys]
    groups = key[:, budget.free_keys].unflatten(1, (-1, GROUP_SIZE))
    mean_key, mean_value = groups.mean(2), block_means(free_value, GROUP_SIZE)
    residual = groups - mean_key[:, :, None]
    slope = residual.flatten(1, 2).mT @ free_value * (scale / free_value.shape[1])
    key_variance = residual.square_().mean(2)
    value_variance = (free_value.unflatten(1, (-1, GROUP_SIZE)) - mean_value[:, :, None]).square_().mean(2).sum(-1)

    free, groups_per_block = budget.free_columns, key_size // GROUP_SIZE
    chunk_rows = _chunk_rows(key, len(key) * key.shape[1])
    masks, biases, shifts = [], [], []
    for centre, centre_spread in zip(centroid.split(chunk_rows, 1), spread.split(chunk_rows, 1), strict=True):
        logits = (centre * scale) @ key.mT
        free_logits = logits[..., budget.free_keys].unflatten(-1, (-1, GROUP_SIZE))
        row_max = free_logits.amax(-1, keepdim=True)
        weights = (free_logits - row_max).exp_()
        mass = weights.sum(-1, keepdim=True)
        log_mass = (row_max + mass.log())[..., 0]
        # A stand-in's error grows with its mass, with how far the row's deviations spread its logits (which also
        # raises that mass), and with how much its values differ.
        logit_variance = centre_spread @ key_variance.mT
        group_scores = (
            log_mass + 0.5 * logit_variance + (logit_variance * value_variance[:, None]).clamp(min=1e-20).log()
        )
        scores = group_scores.unflatten(-1, (-1, groups_per_block)).logsumexp(-1)
        block_mass = None
        if budget.top_p is not None:
            block_mass = split_blocks(logits[..., None], key_size, ABSENT)[..., 0].logsumexp(-1)
        mask = select(scores, block_mass, budget)

        kept = mask[..., free.start : free.stop, None].expand(-1, -1, -1, groups_per_block).flatten(2)
        share = torch.where(kept, ABSENT, log_mass).softmax(-1)
        # What the centroid gives each skipped key, less the even share of its group that the stand-in gives it.
        missed = weights.div_(mass).sub_(1 / GROUP_SIZE).mul_(share[..., None])
        masks.append(mask)
        biases.append(torch.where(kept, ABSENT, log_mass - (centre * scale) @ mean_key.mT))
        shifts.append(missed.flatten(2) @ free_value - centre @ slope)
    return torch.cat(masks, 1), StandIns(mean_key, mean_value, torch.cat(biases, 1), torch.cat(shifts, 1), slope)


def merge(query: Tensor, exact: Tensor, exact_lse: Tensor, stand_ins: StandIns, row_size: int, scale: float) -> Tensor:
    """One softmax over the kept keys, given as their output and log-sum-exp, and the stand-ins of the rest."""
    heads, tokens, _ = query.shape
    mean_key, mean_value, slope = stand_ins.key.float() * scale, stand_ins.value.float(), stand_ins.slope.float()
    chunk_rows = _chunk_rows(query, heads * row_size * max(mean_key.shape[1:]))
    output = torch.empty_like(exact)
    for first in range(0, stand_ins.bias.shape[1], chunk_rows):
        rows = slice(first, first + chunk_rows)
        span = slice(first * row_size, min(rows.stop * row_size, tokens))
        length = span.stop - span.start
        queries = split_blocks(query[:, span].float(), row_size).flatten(1, 2)
        logits = (queries @ mean_key.mT).unflatten(1, (-1, row_size)).add_(stand_ins.bias[:, rows, None]).flatten(1, 2)
        row_max = logits.amax(-1, keepdim=True)
        weights = logits.sub_(row_max).exp_()
        mass = weights.sum(-1, keepdim=True)
        skipped = (weights @ mean_value).div_(mass).baddbmm_(queries, slope)
        skipped.unflatten(1, (-1, row_size)).add_(stand_ins.shift[:, rows, None])
        skipped_share = torch.sigmoid((row_max + mass.log())[:, :length] - exact_lse[:, span, None])
        output[:, span] = _saturate(torch.lerp(exact[:, span].float(), skipped[:, :length], skipped_share), exact.dtype)
    return output


def _chunk_rows(like: Tensor, elements_per_row: int) -> int:
    return max((CPU_CHUNK_ELEMENTS if like.device.type == "cpu" else DEVICE_CHUNK_ELEMENTS) // elements_per_row, 1)


def _saturate(output: Tensor, dtype: torch.dtype) -> Tensor:
    """The first-order term is an extrapolation, which outliers can carry past what fp16 holds."""
    return output.clamp_(-65504, 65504) if dtype == torch.float16 else output
