"""The selection of `clustered`: score every head's rows, share out the layer's budget, and keep the best keys."""

from collections.abc import Sequence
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
    ScoredHeads,
    Selection,
    count_free_pairs,
    find_gains,
    rank,
    shared_counts,
)
from sparse_dit.core.stages import Stages
from sparse_dit.core.windows import Windows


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
    scored = [score_heads(part, stages, order.of_heads(heads)) for heads, part in call.head_chunks(stages.chunk_tokens)]
    gains = find_gains([each.ranking for each in scored], call.budget)
    return select_best(scored, gains, stages, keep).selection(call.budget)


def score_heads(call: Call, stages: Stages, order: Order) -> ScoredHeads:
    free = call.budget.free_groups
    query_index = source_index(order.query, call.query_layout)[:, call.budget.free_queries]
    ranking, scores, key, value = rank_rows(call, stages, query_index, order.key)
    value_squares = torch.addcmul(value.variance, value.mean, value.mean)[:, free].sum(-1)
    return ScoredHeads(ranking, scores.share, key.variance[:, free].contiguous(), value_squares, scores.query_squares)


def select_best(scored: Sequence[ScoredHeads], gains: Gains | None, stages: Stages, keep: Tensor) -> Kept:
    """`keep`, int32 [1], takes the place of the budget's, so that the device may choose it."""
    rankings, shares, key_variance, value_squares, _ = zip(*scored, strict=True)
    counts = shared_counts(rankings, gains, keep, stages.share_blocks)
    bits, skipped_shares = zip(*map(stages.keep_groups, rankings, counts, shares), strict=True)
    limits = stages.find_outlier_limits(*map(joined, (skipped_shares, key_variance, value_squares)))
    return Kept(joined(bits), joined(counts), limits)


class RankedRows(NamedTuple):
    ranking: Ranking
    """Of the units, by the error of skipping them."""
    scores: Scores
    key: Windows
    value: Windows


def rank_rows(call: Call, stages: Stages, query_index: Tensor, key_order: Tensor) -> RankedRows:
    """For the rows whose tokens `query_index` lists."""
    budget, groups_per_unit = call.budget, call.budget.unit // GROUP_SIZE
    scores, key, value = stages.score(call, query_index, key_order)
    unit_share = None if budget.top_p is None else _sums(scores.share, groups_per_unit)
    ranking = rank(_sums(scores.error, groups_per_unit), unit_share, budget, budget.block_shape[1] // budget.unit)
    return RankedRows(ranking, scores, key, value)


def _sums(groups: Tensor, count: int) -> Tensor:
    return groups if count == 1 else groups.unflatten(-1, (-1, count)).sum(-1)
