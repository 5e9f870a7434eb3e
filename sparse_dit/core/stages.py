"""The stages of a sparse call in plain torch. They are the definition; a back end may subclass them to replace some."""

import torch
from torch import Tensor

from sparse_dit.core import compensation, scoring, windows
from sparse_dit.core.blocks import GROUP_SIZE, block_means, count_blocks, from_bits
from sparse_dit.core.budget import Budget
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import Groups, OutlierLimits, StandIns, ValueRange
from sparse_dit.core.ladder import Ladder, ladder_errors
from sparse_dit.core.ordering.clusters import Side, cluster_orders
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.packing import invert, pack, source_index, take, unpack
from sparse_dit.core.selection import (
    Gains,
    Ranking,
    Selection,
    count_pairs,
    keep_groups,
    pooled_log_mass,
    select,
    share_blocks,
    with_pins,
)


class Stages:
    chunk_tokens = 1 << 20
    """Heads x tokens that are ordered and scored at once."""
    attention_chunk_tokens = 1 << 18
    """Heads x tokens that attend at once. Ascend's operators interleave their heads, whose keys must all fit in L2."""
    note: str | None = None
    """Where a back end has several forms of them, which this is. The stats give it."""

    def pooled(self, call: Call) -> Tensor | int:
        """Fill `call.output` by the `pooled` method, and return the query-key pairs computed."""
        pairs: Tensor | int = 0
        for _, part in call.head_chunks(self.attention_chunk_tokens):
            query = pack(part.query, part.query_layout)
            key, value = pack(part.key, part.key_layout), pack(part.value, part.key_layout)
            budget, mask = part.budget, select_pooled(query, key, part)
            inputs = query[None, :, budget.free_queries], key[None], value[None], mask[None]
            output, _ = part.backend.attend_selected(*inputs, budget.block_shape, part.scale, False, budget.width)
            unpack(output[0], budget.free_queries.start, part.query_layout, part.output)
            part.attend_dense_rows(query, key, value)
            pairs = pairs + count_pairs(mask, budget)
        return pairs

    def cluster(self, query: Side, key: Side) -> tuple[Tensor, Tensor]:
        return cluster_orders(query, key)

    def gather_windows(self, tokens: Tensor, index: Tensor, window_size: int) -> windows.Windows:
        return windows.gather_windows(tokens, index, window_size)

    def score(self, call: Call, query_index: Tensor, key_order: Tensor) -> scoring.ScoredRows:
        """Of the rows whose tokens `query_index` lists."""
        key_index = source_index(key_order, call.key_layout)
        key, value = (self.gather_windows(tokens, key_index, GROUP_SIZE) for tokens in (call.key, call.value))
        query = self.gather_windows(windows.finite(call.query), query_index, GROUP_SIZE)
        own = scoring.own_keys(call, query.tokens, query_index, key_order)
        return scoring.ScoredRows(scoring.score(call, query, key, value, own, self.mean_shares), key, value)

    def mean_shares(self, query: Tensor, mean_key: Tensor, lift: Tensor, own: scoring.OwnKeys, scale: float) -> Tensor:
        return scoring.mean_shares(query, mean_key, lift, own, scale)

    def share_blocks(self, gains: Gains, keep: Tensor, rows: int) -> Tensor:
        return share_blocks(gains, keep, rows)

    def keep_groups(self, ranking: Ranking, counts: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        return keep_groups(ranking, counts, share)

    def find_outlier_limits(self, skipped_share: Tensor, key_variance: Tensor, value_squares: Tensor) -> OutlierLimits:
        return compensation.find_outlier_limits(skipped_share, key_variance, value_squares)

    def ladder_errors(self, call: Call, order: Order, ladder: Ladder) -> Tensor:
        return ladder_errors(call, self.gather_windows, order, ladder)

    def attend(self, call: Call, order: Order, selection: Selection) -> None:
        """Fill `call.output` by the `clustered` method. The stages below are its parts."""
        budget = call.budget
        query_index, key_index = source_index(order.query, call.query_layout), source_index(order.key, call.key_layout)
        places = query_index[:, budget.free_queries]
        # A ragged row is filled up with its last query, which costs less than padding a copy of them all.
        filler = places[:, -1:].expand(-1, -places.shape[1] % budget.block_shape[0])
        query = take(call.query, torch.cat([places, filler], dim=1))
        key, value = (self.gather_groups(tokens, key_index, budget.free_keys) for tokens in (call.key, call.value))
        kept = from_bits(selection.bits, key.mean.shape[1]).contiguous()
        rows = query.unflatten(1, (-1, budget.block_shape[0]))
        stand_ins = compensation.summarise(rows, places.shape[1], key, value, kept, selection.limits, call.scale)
        skipped, skipped_lse = self.attend_stand_ins(query, stand_ins, call.scale)
        skipped = compensation.add_first_order(skipped, query, stand_ins)
        exact, exact_lse = self.attend_kept(call, query, key.tokens, value.tokens, kept, selection.most)
        value_range = compensation.find_value_range(value.tokens)
        self.merge_and_scatter(call, order, exact, exact_lse, skipped, skipped_lse, value_range)
        attend_pinned_rows(call, query_index, key.tokens, value.tokens)

    def gather_groups(self, tokens: Tensor, index: Tensor, free: slice) -> Groups:
        return compensation.in_groups(take(tokens, index), free)

    def attend_stand_ins(self, query: Tensor, stand_ins: StandIns, scale: float) -> tuple[Tensor, Tensor]:
        return compensation.attend_stand_ins(query, stand_ins, scale)

    def attend_kept(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, kept: Tensor, most: int | None
    ) -> tuple[Tensor, Tensor]:
        """The output and log-sum-exp of the free rows over the keys that they keep, pins included.

        `kept` and `most` come from the `Selection`.
        """
        budget, unit = call.budget, call.budget.unit
        mask = kept_units(kept, budget)
        width = None if most is None else sum(_pinned_units(budget)) + most * budget.block_shape[1] // unit
        output, lse = call.backend.attend_selected(
            query[None], key[None], value[None], mask[None], (budget.block_shape[0], unit), call.scale, True, width
        )
        assert lse is not None
        return output[0], lse[0]

    def merge_and_scatter(
        self,
        call: Call,
        order: Order,
        exact: Tensor,
        exact_lse: Tensor,
        skipped: Tensor,
        skipped_lse: Tensor,
        value_range: ValueRange,
    ) -> None:
        """Write the free rows of `call.output`, each token to its place in the model's sequence. Filler is dropped."""
        free, merged = call.budget.free_queries, compensation.merge(exact, exact_lse, skipped, skipped_lse, value_range)
        unpack(take(merged, invert(order.query[:, free])), free.start, call.query_layout, call.output)


def attend_pinned_rows(call: Call, query_index: Tensor, key: Tensor, value: Tensor) -> None:
    """Write the rows of `call.output` that see every key. Their tokens keep their places in every order."""
    for span in call.budget.dense_queries:
        dense = call.backend.dense(take(call.query, query_index[:, span])[None], key[None], value[None], call.scale)
        unpack(dense[0], span.start, call.query_layout, call.output)


def kept_units(kept: Tensor, budget: Budget) -> Tensor:
    """The free rows' mask over all the units of keys, pins included, from their mask over the free groups."""
    return with_pins(kept[..., :: budget.unit // GROUP_SIZE], *_pinned_units(budget))


def _pinned_units(budget: Budget) -> tuple[int, int]:
    return budget.free_keys.start // budget.unit, count_blocks(budget.key_tokens - budget.free_keys.stop, budget.unit)


def select_pooled(query: Tensor, key: Tensor, call: Call) -> Tensor:
    """The mask of the free rows, from the packed query and key."""
    budget = call.budget
    mean_query = block_means(windows.finite(query[:, budget.free_queries]), budget.block_shape[0])
    return select(pooled_log_mass(mean_query, key, budget.block_shape[1], call.scale), budget)
