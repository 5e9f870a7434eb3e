"""From scores to kept blocks. Pure torch, with no host synchronisation and nothing that Ascend lacks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit.core.blocks import block_lengths, block_means, stretch, to_bits
from sparse_dit.core.budget import Budget
from sparse_dit.core.compensation import OutlierLimits
from sparse_dit.core.memory import joined


class Selection(NamedTuple):
    """What `clustered` holds from one renewal to the next, beside the order. It covers the free rows and keys.

    It may serve a call with another budget than it was made for, as when a guidance branch has a longer text. So what
    a row keeps is always read from here, never from the call's `Budget.keep`.
    """

    bits: Tensor
    """Uint8 [heads, rows, bytes]: a bit for each group of keys, set if the row keeps it."""
    counts: Tensor
    """Float32 [heads, rows]: the blocks' worth of keys that each row keeps."""
    limits: OutlierLimits
    free_pairs: Tensor | int
    """Query-key pairs that the counts of the whole layer buy."""
    most: int | None = None
    """No count is larger. None where only the device knows that."""

    def of_heads(self, heads: slice) -> "Selection":
        return self._replace(bits=self.bits[heads], counts=self.counts[heads], limits=self.limits.of_heads(heads))


class Ranking(NamedTuple):
    """The free units of some rows, by their scores. Counts are in blocks, and held as float32."""

    scores: Tensor
    """[heads, rows, units]"""
    descending: Tensor
    units_per_block: int
    most: Tensor | None
    """[heads, rows]: the count at which `top_p` stops each row."""


class ScoredHeads(NamedTuple):
    """All that the selection of a chunk of heads is made from, whatever its budget."""

    ranking: Ranking
    share: Tensor
    """As in `Scores`."""
    key_variance: Tensor
    """[heads, free groups, head_dim]"""
    value_squares: Tensor
    """[heads, free groups]"""
    query_squares: Tensor
    """[heads, rows, head_dim]: each row's mean squared query."""


class Gains(NamedTuple):
    """The error that each block of a layer's whole rows removes, but for each row's best, which it always keeps."""

    of_rows: Tensor
    """[heads, whole rows, blocks - 1], descending."""
    best_first: Tensor
    """All of them in one line, even where `of_rows` has only some of the heads."""

    def of_heads(self, heads: slice) -> "Gains":
        return self._replace(of_rows=self.of_rows[heads])

    @property
    def layer_rows(self) -> int:
        return self.best_first.shape[0] // self.of_rows.shape[2]

    def spare(self, keep: Tensor) -> Tensor:
        """How many of them are bought when rows keep the int32 `keep` blocks on average."""
        return (keep - 1) * self.layer_rows

    def threshold(self, spare: Tensor) -> Tensor:
        """For each number that is bought, the least gain among them."""
        return self.best_first.index_select(0, (spare - 1).clamp(min=0))


def pooled_log_mass(mean_query: Tensor, key: Tensor, key_size: int, scale: float) -> Tensor:
    """Each block's relative mass, taking tokens for their block's mean: float32 [heads, rows, columns]."""
    logits = (mean_query * scale) @ block_means(key, key_size).mT
    return logits + (block_lengths(key.shape[1], key_size, key.device) / key_size).log()


def select(log_mass: Tensor, budget: Budget) -> Tensor:
    """The mask of `pooled`'s free rows, from the float32 [heads, rows, columns] estimates of their blocks' masses."""
    free = slice(budget.free_columns.start, budget.free_columns.stop)
    share = None if budget.top_p is None else log_mass.nan_to_num().softmax(-1)[..., free]
    ranking = rank(log_mass[..., free], share, budget, units_per_block=1)
    return with_pins(keep_best(ranking, even_counts(ranking, budget)), *budget.border[:2])


def rank(scores: Tensor, share: Tensor | None, budget: Budget, units_per_block: int) -> Ranking:
    """`share`, which only `top_p` needs, is each free unit's part of its row's attention."""
    scores = scores.nan_to_num()
    descending, units = scores.sort(dim=-1, descending=True, stable=True)
    if share is None or budget.top_p is None or budget.top_p == 1:
        return Ranking(scores, descending, units_per_block, None)
    block_share = share.nan_to_num().gather(-1, units).unflatten(-1, (-1, units_per_block)).sum(-1)
    held_before = 1 - block_share.sum(-1, keepdim=True) + block_share.cumsum(-1) - block_share
    most = (held_before < budget.top_p).sum(-1, dtype=torch.float32)
    has_pins = budget.border.left + budget.border.right > 0
    return Ranking(scores, descending, units_per_block, most if has_pins else most.clamp(min=1))


def even_counts(ranking: Ranking, budget: Budget) -> Tensor:
    """[heads, rows]: `budget.keep` blocks for every row, or fewer where `top_p` stops it."""
    return _capped(ranking.scores.new_full(ranking.scores.shape[:2], budget.keep), ranking)


def find_gains(rankings: Sequence[Ranking], budget: Budget) -> Gains | None:
    """From the chunks of a layer's heads. None if every row is to keep the same number of blocks."""
    # A ragged row's blocks would cost less than the others', so it keeps the average and takes no part.
    whole_rows = (budget.free_queries.stop - budget.free_queries.start) // budget.block_shape[0]
    if not budget.shared or len(budget.free_columns) <= 1 or whole_rows == 0:
        return None
    per_block = rankings[0].units_per_block
    gains = joined(
        [each.descending[:, :whole_rows, per_block:].unflatten(-1, (-1, per_block)).sum(-1) for each in rankings]
    )
    return Gains(gains, gains.flatten().sort(descending=True).values)


def share_blocks(gains: Gains, keep: Tensor, rows: int) -> Tensor:
    """Float32 [heads, rows]: a row's best block, and those whose gains are among the layer's best.

    Ties go to the first rows. A ragged last row has `keep`.
    """
    threshold = gains.threshold(spare := gains.spare(keep))
    tests = gains.of_rows > threshold, gains.of_rows == threshold
    above, tied = (test.sum(-1, dtype=torch.int32).flatten() for test in tests)
    tied_before = tied.cumsum(0, dtype=torch.int32) - tied
    bought = above + torch.minimum((spare - above.sum(dtype=torch.int32) - tied_before).clamp(min=0), tied)
    heads, whole_rows, _ = gains.of_rows.shape
    return torch.cat([bought.view(heads, whole_rows) + 1, keep.expand(heads, rows - whole_rows)], dim=1).float()


def shared_counts(
    rankings: Sequence[Ranking],
    gains: Gains | None,
    keep: Tensor,
    share: Callable[[Gains, Tensor, int], Tensor] = share_blocks,
) -> list[Tensor]:
    """For each chunk of a layer's heads, its rows' counts when the layer's blocks go where they remove most error.

    `keep`, int32 [1], is their mean, so the total is that of `even_counts`. Every row keeps its best block.
    """
    heads, rows = [len(each.scores) for each in rankings], rankings[0].scores.shape[1]
    counts = keep.float().repeat(sum(heads), rows) if gains is None else share(gains, keep, rows)
    return [_capped(chunk, ranking) for chunk, ranking in zip(counts.split(heads), rankings, strict=True)]


def find_rungs(ranking: Ranking, gains: Gains | None, rows: Tensor, keeps: Tensor) -> tuple[Tensor, Tensor]:
    """The scores of some `rows`, and the least score that they keep under each of several budgets.

    Those are [heads, rows, units] and [heads, rows, keeps]. The counts are `shared_counts`', but for ties.
    """
    scores, descending = (each.index_select(1, rows) for each in (ranking.scores, ranking.descending))
    counts = keeps.float().expand(*scores.shape[:2], -1)
    if gains is not None:
        whole_rows = gains.of_rows.shape[1]
        own = gains.of_rows.index_select(1, rows.clamp(max=whole_rows - 1))
        above = own[:, :, None] > gains.threshold(gains.spare(keeps))[:, None]
        counts = torch.where((rows < whole_rows)[:, None], 1 + above.sum(-1, dtype=torch.float32), counts)
    if ranking.most is not None:
        counts = torch.minimum(counts, ranking.most.index_select(1, rows)[..., None])
    last_kept = (counts * ranking.units_per_block - 1).clamp(min=0).long()
    return scores, descending.gather(-1, last_kept).masked_fill_(counts == 0, torch.inf)


def _capped(counts: Tensor, ranking: Ranking) -> Tensor:
    return counts if ranking.most is None else torch.minimum(counts, ranking.most)


def keep_best(ranking: Ranking, counts: Tensor) -> Tensor:
    """Bool [heads, rows, units]: each row's best `counts` blocks' worth of units. Ties go to the left."""
    units = counts[..., None] * ranking.units_per_block
    threshold = ranking.descending.gather(-1, (units - 1).clamp(min=0).long())
    above, tied = ranking.scores > threshold, ranking.scores == threshold
    room = units - above.sum(-1, keepdim=True, dtype=torch.float32)
    return above | (tied & (tied.float().cumsum(-1) <= room))


def keep_groups(ranking: Ranking, counts: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """A `Selection`'s bits; and [heads, groups], each group's `share` summed over the rows that skip it."""
    kept = stretch(keep_best(ranking, counts), share.shape[2] // ranking.scores.shape[2])
    return to_bits(kept), torch.where(kept, 0.0, share).sum(1)


def with_pins(chosen: Tensor, left: int, right: int) -> Tensor:
    pins = chosen.new_ones(*chosen.shape[:-1], left), chosen.new_ones(*chosen.shape[:-1], right)
    return torch.cat([pins[0], chosen, pins[1]], dim=-1)


def count_free_pairs(counts: Tensor, budget: Budget) -> Tensor | int:
    """Query-key pairs that the free rows' `counts` buy. Only `top_p` makes that depend on the data."""
    if budget.top_p is None:
        return len(counts) * budget.free_pairs
    queries = budget.free_queries
    row_lengths = block_lengths(queries.stop - queries.start, budget.block_shape[0], counts.device).long()
    return (counts.sum(0).long() * row_lengths).sum() * budget.block_shape[1]


def count_pairs(mask: Tensor, budget: Budget) -> Tensor | int:
    """Query-key pairs kept, pins included, given `pooled`'s mask [heads, free rows, columns]."""
    if budget.top_p is None:
        return len(mask) * budget.kept_pairs
    counts = mask[..., budget.free_columns.start : budget.free_columns.stop].sum(-1)
    return len(mask) * budget.pinned_pairs + count_free_pairs(counts, budget)
