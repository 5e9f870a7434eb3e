"""How wrong a row's output would be if a stand-in took the place of some keys.

To second order a stand-in's squared error is the share of the attention that it carries, times the variance of the
logits that it evens out, times that of its values.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit.core.blocks import GROUP_SIZE, block_lengths, block_means, split_blocks
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import OUTLIER_KEYS, lift, logit_variance, outlier_limit, within
from sparse_dit.core.packing import invert, take
from sparse_dit.core.windows import Windows, chunk_rows, for_estimates

LEAST_SHARE = 0.003
"""Of an even share. An outlier can drag its group's mean key out of sight, and it is then that a stand-in does harm."""


class OwnKeys(NamedTuple):
    """Each query's own key, the one at its place in the video. Both are float32 [heads, queries]."""

    group: Tensor
    """-1 where a query has no key of its own."""
    logit: Tensor


MeanShares = Callable[[Tensor, Tensor, Tensor, OwnKeys, float], Tensor]


class Scores(NamedTuple):
    """All are float32."""

    error: Tensor
    """[heads, rows, free groups], as is `share`."""
    share: Tensor
    """Of the row's attention. What the free groups lack of 1 goes to the pinned keys."""
    query_squares: Tensor
    """[heads, rows, head_dim]: each row's mean squared query."""


class ScoredRows(NamedTuple):
    scores: Scores
    key: Windows
    """In their order and in groups, as is `value`."""
    value: Windows


def own_keys(call: Call, query: Tensor, query_index: Tensor, key_order: Tensor) -> OwnKeys:
    """`query` holds the tokens that `query_index` lists."""
    if call.query_layout != call.key_layout:
        return OwnKeys(*[query.new_full(query_index.shape, -1.0, dtype=torch.float32)] * 2)
    place = invert(key_order).float().gather(1, (query_index - call.key_layout.video_start).long())
    products = for_estimates(take(call.key, query_index)).mul_(for_estimates(query))
    return OwnKeys((place / GROUP_SIZE).floor(), products.sum(-1, dtype=torch.float32) * call.scale)


def score(call: Call, query: Windows, key: Windows, value: Windows, own: OwnKeys, find_shares: MeanShares) -> Scores:
    """All three are in windows of GROUP_SIZE. `query` holds whole rows, but for a ragged last one."""
    budget, scale, free = call.budget, call.scale, call.budget.free_groups
    dtype, query_squares = for_estimates(query.tokens[:, :0]).dtype, query.variance + query.mean.square()
    lifts = lift(logit_variance(query_squares, without_outliers(key.variance), scale, dtype))
    lifts += block_lengths(budget.key_tokens, GROUP_SIZE, lifts.device).log()
    # Softmax ignores what all keys have in common, and half precision keeps more digits without it.
    centre = key.mean.mean(1, keepdim=True)
    centre_logit = for_estimates(query.tokens) @ (centre * scale).to(dtype).mT
    own = OwnKeys(own.group, own.logit - centre_logit[..., 0])
    share = find_shares(query.tokens, key.mean - centre, lifts, own, scale)[..., free]
    error = logit_variance(query_squares, key.variance[:, free], scale, dtype)
    error *= share + LEAST_SHARE / lifts.shape[2]
    error *= value.variance[:, free].sum(-1)[:, None]
    windows_per_row = budget.block_shape[0] // GROUP_SIZE
    return Scores(*(block_means(each, windows_per_row) for each in (error, share, query_squares)))


def raise_own_groups(logits: Tensor, group: Tensor, least: Tensor) -> Tensor:
    """The [..., groups] logits, each query's own `group` being at `least` so large. Those two are [..., 1]."""
    groups = torch.arange(logits.shape[-1], device=logits.device, dtype=torch.float32)
    return torch.where(groups == group, torch.maximum(logits, least), logits)


def mean_shares(
    query: Tensor,
    mean_key: Tensor,
    lifts: Tensor,
    own: OwnKeys,
    scale: float,
    raise_own: Callable[[Tensor, Tensor, Tensor], Tensor] = raise_own_groups,
) -> Tensor:
    """[heads, windows, groups]: each query's softmax over the groups' mean keys, averaged over its window.

    Every query has its say. A window's mean query would miss the groups that only a few of its queries attend to.
    No group weighs less for a query than its own key does: on a sharp head that is the one that a mean would hide.
    """
    query = for_estimates(query)
    mean_key = (mean_key * scale).to(query.dtype)
    step = chunk_rows(query, len(query) * GROUP_SIZE * mean_key.shape[1])
    parts = []
    own_group, own_logit = (split_blocks(each[..., None], GROUP_SIZE) for each in own)
    for first in range(0, lifts.shape[1], step):
        windows, queries = slice(first, first + step), query[:, first * GROUP_SIZE : (first + step) * GROUP_SIZE]
        logits = (split_blocks(queries, GROUP_SIZE).flatten(1, 2) @ mean_key.mT).unflatten(1, (-1, GROUP_SIZE))
        logits += lifts[:, windows, None].to(query.dtype)
        shares = (
            raise_own(logits, own_group[:, windows], own_logit[:, windows].to(query.dtype)).softmax(-1).flatten(1, 2)
        )
        parts.append(block_means(shares[:, : queries.shape[1]], GROUP_SIZE))
    return torch.cat(parts, 1)


def without_outliers(variance: Tensor) -> Tensor:
    total = variance.sum(-1)
    return variance * within(total, outlier_limit(total, OUTLIER_KEYS))[..., None]
