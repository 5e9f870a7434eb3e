"""The selection of `clustered`: score every head's rows, share out the layer's budget, and keep the best keys."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit.core.blocks import GROUP_SIZE
from sparse_dit.core.budget import Budget
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import OutlierLimits
from sparse_dit.core.memory import joined
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.packing import source_index
from sparse_dit.core.scoring import Scores
from sparse_dit.core.selection import (
    Gains,
    Ranking,
    Selection,
    count_free_pairs,
    find_gains,
    rank,
    shared_counts,
)
from sparse_dit.core.stages import Stages
from sparse_dit.core.windows import Windows


class ScoredHeads(NamedTuple):
    """All that a selection is made from, whatever its budget. The lists have an entry for each chunk of heads."""

    rankings: list[Ranking]
    shares: list[Tensor]
    """As in `Scores`."""
    gains: Gains | None
    key_variance: Tensor
    """[heads, free groups, head_dim]"""
    value_squares: Tensor
    """[heads, free groups]"""
    query_squares: Tensor
    """[heads, rows, head_dim]: each row's mean squared query."""


class Kept(NamedTuple):
    """The parts of a `Selection` that the device makes."""

    bits: Tensor
    counts: Tensor
    limits: OutlierLimits

    def selection(self, budget: Budget) -> Selection:
        """`budget` has the `keep` that they were made for."""
        return Selection(*self, count_free_pairs(self.counts, budget), None if budget.shared else budget.keep)


def make_selection(call: Call, stages: Stages, order: Order) -> Selection:
    """Heads are scored a chunk at a time, but the budget is shared out over all of them at once."""
    keep = order.key.new_full((1,), call.budget.keep)
    return select_best(score_heads(call, stages, order), stages, keep).selection(call.budget)


def score_heads(call: Call, stages: Stages, order: Order) -> ScoredHeads:
    budget, free = call.budget, call.budget.free_groups
    rankings, shares, sizes = [], [], []
    for heads, part in call.head_chunks(stages.chunk_tokens):
        query_index = source_index(order.query[heads], call.query_layout)[:, budget.free_queries]
        ranking, scores, key, value = rank_rows(part, stages, query_index, order.key[heads])
        rankings.append(ranking)
        shares.append(scores.share)
        value_squares = torch.addcmul(value.variance, value.mean, value.mean)[:, free].sum(-1)
        sizes.append((key.variance[:, free].contiguous(), value_squares, scores.query_squares))
    return ScoredHeads(rankings, shares, find_gains(rankings, budget), *map(joined, zip(*sizes, strict=True)))


def select_best(scored: ScoredHeads, stages: Stages, keep: Tensor) -> Kept:
    """`keep`, int32 [1], takes the place of the budget's, so that the device may choose it."""
    counts = shared_counts(scored.rankings, scored.gains, keep, stages.count_bought)
    bits, skipped_shares = zip(*map(stages.keep_groups, scored.rankings, counts, scored.shares), strict=True)
    limits = stages.find_outlier_limits(joined(skipped_shares), scored.key_variance, scored.value_squares)
    return Kept(joined(bits), joined(counts), limits)


class RankedRows(NamedTuple):
    ranking: Ranking
    """Of the units, by the error of skipping them."""
    scores: Scores
    key: Windows
    value: Windows


def rank_rows(call: Call, stages: Stages, query_index: Tensor, key_order: Tensor) -> RankedRows:
    """For the rows whose tokens `query_index` lists."""
    budget, key_index = call.budget, source_index(key_order, call.key_layout)
    key, value = (stages.gather_windows(tokens, key_index, GROUP_SIZE) for tokens in (call.key, call.value))
    scores, groups_per_unit = stages.score(call, query_index, key_order, key, value), budget.unit // GROUP_SIZE
    unit_share = None if budget.top_p is None else _sums(scores.share, groups_per_unit)
    ranking = rank(_sums(scores.error, groups_per_unit), unit_share, budget, budget.block_shape[1] // budget.unit)
    return RankedRows(ranking, scores, key, value)


def _sums(groups: Tensor, count: int) -> Tensor:
    return groups if count == 1 else groups.unflatten(-1, (-1, count)).sum(-1)
