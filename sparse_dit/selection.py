"""From scores to kept blocks. Pure torch, with no host synchronisation and nothing that Ascend lacks."""

import torch
from torch import Tensor

from sparse_dit.blocks import block_lengths, block_means
from sparse_dit.budget import Budget


def pooled_scores(query: Tensor, key: Tensor, block_shape: tuple[int, int], scale: float) -> Tensor:
    """The logit of each mean query against each mean key: float32 [heads, rows, columns]."""
    pooled_query, pooled_key = block_means(query, block_shape[0]), block_means(key, block_shape[1])
    scores = (pooled_query * scale).unflatten(0, (len(key), -1)) @ pooled_key[:, None].mT
    return scores.flatten(0, 1)


def pooled_log_mass(scores: Tensor, budget: Budget) -> Tensor:
    return scores + block_lengths(budget.key_tokens, budget.block_shape[1], scores.device).log()


def select(log_mass: Tensor, budget: Budget) -> Tensor:
    """The mask of free rows: the pinned columns, and the free ones of most estimated mass. Ties go to the left.

    `log_mass` is float32 [..., rows, columns], and need not be normalised.
    """
    free = budget.free_columns
    log_mass = log_mass.nan_to_num()
    scores = log_mass[..., free.start : free.stop]
    if budget.keep == 0:
        chosen = torch.zeros_like(scores, dtype=torch.bool)
    else:
        best = scores.sort(dim=-1, descending=True).values[..., : budget.keep]
        count: Tensor | int = budget.keep
        threshold = best[..., -1:]
        if budget.top_p is not None and budget.top_p < 1:
            count = _count_for_top_p(log_mass, best, budget, budget.top_p)
            rank = torch.arange(budget.keep, device=scores.device, dtype=torch.float32)
            threshold = torch.where(rank < count, best, torch.inf).amin(-1, keepdim=True)
        above, tied = scores > threshold, scores == threshold
        room = count - above.sum(-1, keepdim=True, dtype=torch.float32)
        chosen = above | (tied & (tied.float().cumsum(-1) <= room))
    left, right = (chosen.new_ones(*chosen.shape[:-1], pinned) for pinned in budget.border[:2])
    return torch.cat([left, chosen, right], dim=-1)


def _count_for_top_p(log_mass: Tensor, best: Tensor, budget: Budget, top_p: float) -> Tensor:
    """How many of the `best` scores a row takes before they and its pins hold `top_p` of its mass."""
    total = log_mass.logsumexp(-1, keepdim=True)
    share = (log_mass - total).exp()
    free = budget.free_columns
    pinned = share[..., : free.start].sum(-1, keepdim=True) + share[..., free.stop :].sum(-1, keepdim=True)
    best_share = (best - total).exp()
    held_before = pinned + best_share.cumsum(-1) - best_share
    count = (held_before < top_p).sum(-1, keepdim=True, dtype=torch.float32)
    return count if budget.border.left + budget.border.right else count.clamp(min=1)


def count_pairs(mask: Tensor, budget: Budget) -> Tensor | int:
    """Query-key pairs kept, given the mask [heads, free rows, columns]. Only `top_p` makes it depend on the data."""
    heads = len(mask)
    if budget.top_p is None:
        return heads * budget.kept_pairs
    free, queries = budget.free_columns, budget.free_queries
    blocks_kept = mask[..., free.start : free.stop].sum((0, 2))
    row_lengths = block_lengths(queries.stop - queries.start, budget.block_shape[0], mask.device).long()
    return heads * budget.pinned_pairs + (blocks_kept * row_lengths).sum() * budget.block_shape[1]
