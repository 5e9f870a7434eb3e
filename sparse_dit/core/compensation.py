"""What stands in for the skipped keys.

Write a query as the centroid of its run plus a deviation, q = c + e. The centroid attends to every key exactly, which
costs one query in 64. The skipped keys are then expanded around it:

- each group of keys enters the softmax as its mean key and mean value, with the mass that its skipped keys have at c;
- a shift makes the output exact at c;
- the slope, a head's covariance of keys with values inside the groups, adds the first order in e.

A *lean* call leaves the centroids out, and expands around zero. The mean stand-ins and the slope are from PISA
(arXiv 2602.01077), which does the same. Keys and values here are the free ones, ordered: [heads, tokens, head_dim].
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit.core.blocks import GROUP_SIZE, split_blocks, stretch
from sparse_dit.core.runs import chunk_rows, for_estimates

ABSENT = -1e30
"""The logit of something left out. Finite, so that a row with nothing skipped gives no NaN."""
GROWTH_ALLOWED = 4
"""How much larger than at the renewal a group may grow before its part in the slope stops growing."""


class StandIns(NamedTuple):
    """All that a run of queries needs of the keys it skips."""

    key: Tensor
    """[heads, groups, head_dim]"""
    value: Tensor
    """[heads, groups, head_dim]"""
    bias: Tensor
    """Float32 [heads, runs, groups]: added to the stand-ins' logits; ABSENT where the whole group is kept."""
    shift: Tensor | None
    """[heads, runs, head_dim]: added to the stand-ins' output. A lean call has none."""
    slope: Tensor
    """[heads, head_dim, head_dim]: so is `query @ slope`, the query unscaled."""
    run_size: int


def group_means(tokens: Tensor) -> Tensor:
    return tokens.unflatten(1, (-1, GROUP_SIZE)).mean(2)


def weigh_groups(skipped_share: Tensor, size: Tensor) -> Tensor:
    """[heads, groups, 2]: each group's weight in the slope, and the most that its weight times its size may be.

    A group counts as much as its stand-in is used, so a large token that is kept, or that nobody attends to, counts for
    nothing. The bound does the same for one that appears between renewals. For `size`, see `find_slope`.
    """
    weight = skipped_share / skipped_share.sum(1, keepdim=True).clamp(min=1e-30)
    return torch.stack([weight, weight * size * GROWTH_ALLOWED], dim=-1).nan_to_num()


def find_slope(key: Tensor, value: Tensor, mean_key: Tensor, weights: Tensor, scale: float) -> Tensor:
    """A group's size is the root mean square length of its keys about their mean, times that of its values."""
    key, value = (for_estimates(tokens).unflatten(1, (-1, GROUP_SIZE)) for tokens in (key, value))
    residual = key - mean_key[:, :, None].to(key.dtype)
    size = torch.norm(residual, dim=(2, 3)).float() * torch.norm(value, dim=(2, 3)).float() / GROUP_SIZE
    weight = torch.minimum(weights[..., 0], weights[..., 1] / size.clamp(min=1e-30)) * (scale / GROUP_SIZE)
    return residual.mul_(weight[..., None, None].to(key.dtype)).flatten(1, 2).mT @ value.flatten(1, 2)


def lean_bias(kept: Tensor, leaf_size: int) -> Tensor:
    """The log of the number of keys skipped in each group, from the bool [heads, rows, leaves] that are kept."""
    skipped = torch.where(kept, 0.0, float(leaf_size)).unflatten(-1, (-1, GROUP_SIZE // leaf_size)).sum(-1)
    return skipped.log_().clamp_(min=ABSENT)


def centroid_pass(
    centroid: Tensor, key: Tensor, value: Tensor, mean_key: Tensor, kept: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Each centroid's bias, and what the stand-ins alone miss of its output over the skipped keys.

    `kept` is bool [heads, centroids, leaves]. The products are in the type of the tokens.
    """
    centroid, mean_value = (centroid * scale).to(key.dtype), group_means(value)
    leaves_per_group = kept.shape[2] // mean_key.shape[1]
    step = max(chunk_rows(key, len(key) * key.shape[1]), 64)
    biases, missed = [], []
    for centres, is_kept in zip(centroid.split(step, 1), kept.split(step, 1), strict=True):
        logits = (centres @ key.mT).unflatten(-1, (kept.shape[2], -1))
        logits = logits.add_(torch.where(is_kept, ABSENT, 0.0).to(key.dtype)[..., None]).flatten(2)
        row_max = logits.amax(-1, keepdim=True)
        # Denormal numbers are slow on a CPU, and a weight this small is as good as none.
        weights = logits.sub_(row_max).clamp_(min=-60).exp_()
        mass = weights.unflatten(-1, (-1, GROUP_SIZE)).sum(-1, dtype=torch.float32)
        bias = row_max + mass.log() - centres @ mean_key.to(key.dtype).mT
        is_whole = is_kept.unflatten(-1, (-1, leaves_per_group)).all(-1)
        biases.append(torch.where(is_whole, ABSENT, bias))
        missed.append((weights @ value - mass.to(key.dtype) @ mean_value) / mass.sum(-1, keepdim=True))
    return torch.cat(biases, 1), torch.cat(missed, 1)


def attend_stand_ins(query: Tensor, stand_ins: StandIns, scale: float) -> tuple[Tensor, Tensor]:
    """Softmax attention over the stand-ins alone, and its log-sum-exp [heads, tokens], both float32."""
    run_size, heads = stand_ins.run_size, len(query)
    mean_key, mean_value = stand_ins.key.float() * scale, stand_ins.value.float()
    step = chunk_rows(query, heads * run_size * max(mean_key.shape[1:]))
    outputs, lses = [], []
    for queries, bias in zip(query.split(step * run_size, 1), stand_ins.bias.split(step, 1), strict=True):
        logits = split_blocks(queries.float(), run_size).flatten(1, 2) @ mean_key.mT
        logits.unflatten(1, (-1, run_size)).add_(bias[:, :, None])
        row_max = logits.amax(-1, keepdim=True)
        weights = logits.sub_(row_max).clamp_(min=-60).exp_()
        mass = weights.sum(-1, keepdim=True)
        outputs.append((weights @ mean_value).div_(mass))
        lses.append((row_max + mass.log())[..., 0])
    return torch.cat(outputs, 1)[:, : query.shape[1]], torch.cat(lses, 1)[:, : query.shape[1]]


def add_first_order(output: Tensor, query: Tensor, stand_ins: StandIns) -> Tensor:
    """The stand-ins' `output` with the slope's term and the shift added, in place where its type allows."""
    output = for_estimates(output)
    output = output.baddbmm_(query.to(output.dtype), stand_ins.slope.to(output.dtype))
    if stand_ins.shift is not None:
        output += stretch(stand_ins.shift, stand_ins.run_size, 1)[:, : query.shape[1]]
    return output


def merge(exact: Tensor, exact_lse: Tensor, skipped: Tensor, skipped_lse: Tensor) -> Tensor:
    """One softmax over the kept keys and the stand-ins, from the output and log-sum-exp of each. Overwrites `exact`."""
    wide = torch.promote_types(exact.dtype, skipped.dtype)
    output = exact.to(wide).lerp_(skipped.to(wide), torch.sigmoid(skipped_lse - exact_lse)[..., None].to(wide))
    # The first-order term is an extrapolation, which outliers can carry past what fp16 holds.
    return (output.clamp_(-65504, 65504) if exact.dtype == torch.float16 else output).to(exact.dtype)
