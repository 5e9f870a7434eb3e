"""The selection of `clustered`: score every head's rows, share out the layer's budget, and keep the best keys."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit.core.blocks import GROUP_SIZE, block_means, stretch, to_bits
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import find_trust
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.packing import invert, source_index, take
from sparse_dit.core.runs import Runs, for_estimates
from sparse_dit.core.scoring import OwnKeys, score, variance_in_group
from sparse_dit.core.selection import Ranking, Selection, count_free_pairs, keep_best, rank, shared_counts
from sparse_dit.core.stages import Stages


def make_selection(call: Call, stages: Stages, order: Order) -> Selection:
    """Heads are scored a chunk at a time, but the budget is shared out over all of them at once."""
    budget, leaf_size = call.budget, call.budget.leaf_size
    rankings, shares, sizes = [], [], []
    for heads, part in call.head_chunks(stages.chunk_tokens):
        query_index = source_index(order.query[heads], call.query_layout)[:, budget.free_queries]
        ranking, share, _, key, value = rank_rows(part, stages, query_index, order.key[heads])
        rankings.append(ranking)
        shares.append(share)
        sizes.append(_group_sizes(key, value, budget.free_keys, leaf_size))

    counts, bits, skipped_shares = shared_counts(rankings, budget), [], []
    for ranking, share, chunk_counts in zip(rankings, shares, counts, strict=True):
        kept = stretch(keep_best(ranking, chunk_counts), budget.unit // leaf_size)
        bits.append(to_bits(kept))
        skipped_shares.append(_sums(torch.where(kept, 0.0, share).sum(1), GROUP_SIZE // leaf_size))
    trust = find_trust(torch.cat(skipped_shares), *map(torch.cat, zip(*sizes, strict=True)))
    return Selection(torch.cat(bits), torch.cat(counts), trust, count_free_pairs(torch.cat(counts), budget))


class RankedRows(NamedTuple):
    ranking: Ranking
    """Of the units, by the error of skipping them."""
    share: Tensor
    """Each free leaf's share of each row's attention."""
    query: Runs
    key: Runs
    value: Runs


def rank_rows(call: Call, stages: Stages, query_index: Tensor, key_order: Tensor) -> RankedRows:
    """For the rows whose tokens `query_index` lists."""
    budget, key_index = call.budget, source_index(key_order, call.key_layout)
    query = stages.gather_runs(call.query, query_index, GROUP_SIZE)
    key, value = (stages.gather_runs(tokens, key_index, budget.leaf_size) for tokens in (call.key, call.value))
    own = _own_keys(call, query.tokens, query_index, key_order, budget.leaf_size)
    error, share = score(call, query, key, value, own, stages.mean_shares)
    leaves_per_unit = budget.unit // budget.leaf_size
    unit_share = None if budget.top_p is None else _sums(share, leaves_per_unit)
    ranking = rank(_sums(error, leaves_per_unit), unit_share, budget, budget.block_shape[1] // budget.unit)
    return RankedRows(ranking, share, query, key, value)


def _own_keys(call: Call, query: Tensor, query_index: Tensor, key_order: Tensor, leaf_size: int) -> OwnKeys:
    if call.query_layout != call.key_layout:
        return OwnKeys(*[query.new_full(query_index.shape, -1.0, dtype=torch.float32)] * 2)
    place = invert(key_order).float().gather(1, (query_index - call.key_layout.video_start).long())
    products = for_estimates(take(call.key, query_index)).mul_(for_estimates(query))
    return OwnKeys((place / leaf_size).floor(), products.sum(-1, dtype=torch.float32) * call.scale)


def _sums(leaves: Tensor, count: int) -> Tensor:
    return leaves if count == 1 else leaves.unflatten(-1, (-1, count)).sum(-1)


def _group_sizes(key: Runs, value: Runs, free: slice, leaf_size: int) -> tuple[Tensor, Tensor]:
    """Each free group's variance of keys and mean square of values, summed over the channels."""
    leaves, per_group = slice(free.start // leaf_size, free.stop // leaf_size), GROUP_SIZE // leaf_size
    key_squares = variance_in_group(key, leaves, leaf_size)
    value_squares = value.variance[:, leaves] + value.mean[:, leaves].square()
    return block_means(key_squares, per_group).sum(-1), block_means(value_squares, per_group).sum(-1)
