"""The selection of `clustered`: score every head's rows, share out the layer's budget, and keep the best keys."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit.core.blocks import GROUP_SIZE, block_means, stretch, to_bits
from sparse_dit.core.budget import Budget
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import find_outlier_limits
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.packing import invert, source_index, take
from sparse_dit.core.scoring import OwnKeys, score
from sparse_dit.core.selection import Ranking, Selection, count_free_pairs, keep_best, rank, shared_counts
from sparse_dit.core.stages import Stages
from sparse_dit.core.windows import Windows, for_estimates


class ScoredHeads(NamedTuple):
    """All that a selection is made from, whatever its budget. The lists have an entry for each chunk of heads."""

    rankings: list[Ranking]
    shares: list[Tensor]
    """As in `RankedRows`."""
    key_variance: Tensor
    """[heads, free groups, head_dim]"""
    value_squares: Tensor
    """[heads, free groups]"""
    query_squares: Tensor
    """[heads, rows, head_dim]: each row's mean squared query."""


def make_selection(call: Call, stages: Stages, order: Order) -> Selection:
    """Heads are scored a chunk at a time, but the budget is shared out over all of them at once."""
    return select_best(score_heads(call, stages, order), call.budget)


def score_heads(call: Call, stages: Stages, order: Order) -> ScoredHeads:
    budget, free = call.budget, call.budget.free_groups
    rankings, shares, sizes = [], [], []
    for heads, part in call.head_chunks(stages.chunk_tokens):
        query_index = source_index(order.query[heads], call.query_layout)[:, budget.free_queries]
        ranking, share, query, key, value = rank_rows(part.with_finite_queries(), stages, query_index, order.key[heads])
        rankings.append(ranking)
        shares.append(share)
        value_squares = (value.variance + value.mean.square())[:, free].sum(-1)
        query_squares = block_means(query.variance + query.mean.square(), budget.block_shape[0] // GROUP_SIZE)
        sizes.append((key.variance[:, free], value_squares, query_squares))
    return ScoredHeads(rankings, shares, *map(torch.cat, zip(*sizes, strict=True)))


def select_best(scored: ScoredHeads, budget: Budget) -> Selection:
    counts, bits, skipped_shares = shared_counts(scored.rankings, budget), [], []
    for ranking, share, chunk_counts in zip(scored.rankings, scored.shares, counts, strict=True):
        kept = stretch(keep_best(ranking, chunk_counts), budget.unit // GROUP_SIZE)
        bits.append(to_bits(kept))
        skipped_shares.append(torch.where(kept, 0.0, share).sum(1))
    limits = find_outlier_limits(torch.cat(skipped_shares), scored.key_variance, scored.value_squares)
    most, every_count = None if budget.shared else budget.keep, torch.cat(counts)
    return Selection(torch.cat(bits), every_count, limits, count_free_pairs(every_count, budget), most)


class RankedRows(NamedTuple):
    ranking: Ranking
    """Of the units, by the error of skipping them."""
    share: Tensor
    """Each free group's share of each row's attention."""
    query: Windows
    key: Windows
    value: Windows


def rank_rows(call: Call, stages: Stages, query_index: Tensor, key_order: Tensor) -> RankedRows:
    """For the rows whose tokens `query_index` lists."""
    budget, key_index = call.budget, source_index(key_order, call.key_layout)
    query = stages.gather_windows(call.query, query_index, GROUP_SIZE)
    key, value = (stages.gather_windows(tokens, key_index, GROUP_SIZE) for tokens in (call.key, call.value))
    own = _own_keys(call, query.tokens, query_index, key_order)
    error, share = score(call, query, key, value, own, stages.mean_shares)
    groups_per_unit = budget.unit // GROUP_SIZE
    unit_share = None if budget.top_p is None else _sums(share, groups_per_unit)
    ranking = rank(_sums(error, groups_per_unit), unit_share, budget, budget.block_shape[1] // budget.unit)
    return RankedRows(ranking, share, query, key, value)


def _own_keys(call: Call, query: Tensor, query_index: Tensor, key_order: Tensor) -> OwnKeys:
    if call.query_layout != call.key_layout:
        return OwnKeys(*[query.new_full(query_index.shape, -1.0, dtype=torch.float32)] * 2)
    place = invert(key_order).float().gather(1, (query_index - call.key_layout.video_start).long())
    products = for_estimates(take(call.key, query_index)).mul_(for_estimates(query))
    return OwnKeys((place / GROUP_SIZE).floor(), products.sum(-1, dtype=torch.float32) * call.scale)


def _sums(groups: Tensor, count: int) -> Tensor:
    return groups if count == 1 else groups.unflatten(-1, (-1, count)).sum(-1)
