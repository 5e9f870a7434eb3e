"""From scores to kept blocks. Pure torch, with no host synchronisation and nothing that Ascend lacks."""

import torch
from torch import Tensor

from sparse_dit.core.blocks import block_lengths, block_means
from sparse_dit.core.budget import Budget


def pooled_log_mass(query: Tensor, key: Tensor, block_shape: tuple[int, int], scale: float) -> Tensor:
    """Each block's relative mass, taking tokens for their block's mean: float32 [heads, rows, columns]."""
    logits = (block_means(query, block_shape[0]) * scale) @ block_means(key, block_shape[1]).mT
    return logits + (block_lengths(key.shape[1], block_shape[1], key.device) / block_shape[1]).log()


def select(scores: Tensor, log_mass: Tensor | None, budget: Budget) -> Tensor:
    """The mask of free rows: the pinned columns, and the free ones that score highest. Ties go to the left.

    Both are float32. `scores` is [..., rows, free columns]. `log_mass`, which only `top_p` needs, is the estimated
    attention mass of all the columns, normalised or not.
    """
    if budget.keep == 0:
        chosen = torch.zeros_like(scores, dtype=torch.bool)
    else:
        scores = scores.nan_to_num()
        best, columns = (x[..., : budget.keep] for x in scores.sort(dim=-1, descending=True, stable=True))
        count: Tensor | int = budget.keep
        threshold = best[..., -1:]
        if log_mass is not None and budget.top_p is not None and budget.top_p < 1:
            count = _count_for_top_p(log_mass.nan_to_num().softmax(-1), columns, budget, budget.top_p)
            rank = torch.arange(budget.keep, device=scores.device, dtype=torch.float32)
            threshold = torch.where(rank < count, best, torch.inf).amin(-1, keepdim=True)
        above, tied = scores > threshold, scores == threshold
        room = count - above.sum(-1, keepdim=True, dtype=torch.float32)
        chosen = above | (tied & (tied.float().cumsum(-1) <= room))
    left, right = (chosen.new_ones(*chosen.shape[:-1], pinned) for pinned in budget.border[:2])
    return torch.cat([left, chosen, right], dim=-1)


def _count_for_top_p(share: Tensor, best_columns: Tensor, budget: Budget, top_p: float) -> Tensor:
    """How many of its best free columns a row takes before they and its pins hold `top_p` of its mass."""
    free_share = share[..., budget.free_columns.start : budget.free_columns.stop]
    best_share = free_share.gather(-1, best_columns)
    held_before = 1 - free_share.sum(-1, keepdim=True) + best_share.cumsum(-1) - best_share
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
