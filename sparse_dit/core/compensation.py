"""What stands in for the skipped keys.

Take a group's keys and values as jointly normal. Its part in a query's softmax then has a closed form:

- it enters as its mean key and mean value, with a *bias*: the log of its keys' count, and the *lift* that the spread
  of their logits adds to their mean weight;
- its values lean towards the keys that the query favours, by their covariance with the keys. The *slope* is that
  covariance, averaged over a head's groups. They can lean no further than the value of the one key that takes all
  the weight, so a query with such sharp logits *damps* the slope's term.

That term is an extrapolation even so. The output is therefore held to the range of the values, as any softmax's is.
A NaN or an infinity in a query counts as zero in every estimate, so it reaches no output but its own.

The mean stand-ins and the slope are from PISA (arXiv 2602.01077). Tokens are
[heads, tokens, head_dim].
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit.core.blocks import GROUP_SIZE, block_lengths, split_blocks
from sparse_dit.core.windows import chunk_rows, for_estimates

ABSENT = -1e30
"""The logit of something left out. Finite, so that a row with nothing skipped gives no NaN."""
OUTLIER_KEYS, OUTLIER_VALUES = 2, 16
"""A group holds an outlier if its keys' variance, or values' mean square, is so many times the 90th percentile."""
SATURATION = 2 * math.log(GROUP_SIZE)
"""The variance of a group's logits from which the largest alone carries their sum."""


class Groups(NamedTuple):
    """Keys or values in their order."""

    tokens: Tensor
    free: Tensor
    """The free ones. Where they are a copy, it is contiguous: Ascend would copy a slice each time that it read one."""
    mean: Tensor
    """Of each free group."""


class OutlierLimits(NamedTuple):
    """How far each group may shape the stand-ins, as found at the renewal. All are float32."""

    weight: Tensor
    """[heads, groups]: its weight in the slope, which is its share of all that the head's stand-ins carry."""
    key_limit: Tensor
    """[heads, 1]: a group whose keys' variance exceeds this counts for less in the lift and in the slope."""
    value_limit: Tensor
    """[heads, 1]: one whose values' mean square exceeds this counts for less in the softmax and in the slope."""
    key_variance: Tensor
    """[heads, head_dim]: the keys' variance inside the groups, averaged as the slope is. It sets the damping."""

    def of_heads(self, heads: slice) -> "OutlierLimits":
        return OutlierLimits(*(part[heads] for part in self))


class ValueRange(NamedTuple):
    """Each channel's least and greatest value. Both are [heads, head_dim], in the values' type."""

    low: Tensor
    high: Tensor


class Spreads(NamedTuple):
    """The second moments that shape the stand-ins. All are float32."""

    query_squares: Tensor
    """[heads, rows, head_dim]: each row's mean squared query."""
    key_variance: Tensor
    """[heads, groups, head_dim]"""
    value_squares: Tensor
    """[heads, groups]: each group's mean squared value, summed over the channels."""


class StandIns(NamedTuple):
    """All that a row needs of the keys it skips."""

    key: Tensor
    """[heads, groups, head_dim]"""
    value: Tensor
    """[heads, groups, head_dim]"""
    bias: Tensor
    """Float32 [heads, rows, groups]: added to the stand-ins' logits; ABSENT where the group is kept."""
    slope: Tensor
    """[heads, head_dim, head_dim]: `query @ slope`, the query unscaled, is added to the stand-ins' output."""
    damping: Tensor
    """Float32 [heads, queries]: the factor on that term, at most 1."""
    row_size: int


def in_groups(tokens: Tensor, free: slice) -> Groups:
    copy = tokens[:, free].contiguous()
    return Groups(tokens, copy, copy.unflatten(1, (-1, GROUP_SIZE)).mean(2))


def outlier_limit(sizes: Tensor, times: float) -> Tensor:
    """[heads, 1]: so many `times` the 90th percentile of [heads, groups]."""
    place = (sizes.shape[1] - 1) * 9 // 10
    return (sizes.sort(1).values[:, place : place + 1] * times).clamp(min=1e-30)


def within(sizes: Tensor, limit: Tensor) -> Tensor:
    """The factor, at most 1, that brings each size within the limit."""
    return (limit / sizes).clamp(min=1e-30, max=1)


def find_outlier_limits(skipped_share: Tensor, key_variance: Tensor, value_squares: Tensor) -> OutlierLimits:
    """From each group's figures: `key_variance` is [heads, groups, head_dim], and the others [heads, groups]."""
    weight = (skipped_share / skipped_share.sum(1, keepdim=True).clamp(min=1e-30)).nan_to_num()
    total = key_variance.sum(-1)
    key_limit = outlier_limit(total, OUTLIER_KEYS)
    mean_variance = (key_variance * (weight * within(total, key_limit))[..., None]).sum(1)
    return OutlierLimits(weight, key_limit, outlier_limit(value_squares, OUTLIER_VALUES), mean_variance)


def find_value_range(value: Tensor) -> ValueRange:
    return ValueRange(value.amin(1), value.amax(1))


def lift(variance: Tensor) -> Tensor:
    """How far the log of the mean weight of a group's normal logits lies above their mean. Overwrites `variance`.

    That is half their variance, until the largest alone carries the sum. From there it grows as their deviation.
    """
    bounded = variance.clamp(max=SATURATION)
    return variance.mul_(bounded).sqrt_().sub_(bounded, alpha=0.5)


def damping(variance: Tensor) -> Tensor:
    """For a query whose logits have this variance inside a group. Past saturation the slope's term grows no more."""
    return (variance / SATURATION).clamp_(min=1).rsqrt_()


def logit_variance(query_squares: Tensor, key_variance: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """Float32 [heads, rows, groups], from each channel's mean squared query and variance of keys, as if independent."""
    return ((query_squares * scale**2).to(dtype) @ key_variance.to(dtype).mT).float()


def summarise(
    rows: Tensor, queries: int, key: Groups, value: Groups, kept: Tensor, limits: OutlierLimits, scale: float
) -> StandIns:
    """`rows` is [heads, rows, row size, head_dim], with filler after the `queries`. `kept` is [heads, rows, groups]."""
    keys, values = (for_estimates(each.free).unflatten(1, (-1, GROUP_SIZE)) for each in (key, value))
    residual, row_size = keys - key.mean[:, :, None].to(keys.dtype), rows.shape[2]
    squares = for_estimates(rows).square().nan_to_num_(0.0, 0.0, 0.0)
    squares.flatten(1, 2)[:, queries:] = 0
    spreads = Spreads(
        squares.sum(2).float() / block_lengths(queries, row_size, rows.device)[:, None],
        _sum_of_squares(residual, 2) / GROUP_SIZE,
        _sum_of_squares(values.flatten(2), 2) / GROUP_SIZE,
    )
    bias, slope = bias_and_slope(spreads, residual, values, kept, limits, scale)
    variance = squares.flatten(1, 2) @ (limits.key_variance * scale**2).to(squares.dtype)[..., None]
    return StandIns(key.mean, value.mean, bias, slope, damping(variance[..., 0].float()), row_size)


def bias_and_slope(
    spreads: Spreads, residual: Tensor, values: Tensor, kept: Tensor, limits: OutlierLimits, scale: float
) -> tuple[Tensor, Tensor]:
    """`residual`, which is overwritten, is the keys less their groups' means. It and `values` are split into groups."""
    key_factor = within(spreads.key_variance.sum(-1), limits.key_limit)
    value_factor = within(spreads.value_squares, limits.value_limit)
    residual *= (limits.weight * key_factor * value_factor * (scale / GROUP_SIZE))[..., None, None].to(residual.dtype)
    slope = residual.flatten(1, 2).mT @ values.flatten(1, 2)

    variance = logit_variance(
        spreads.query_squares, spreads.key_variance * key_factor[..., None], scale, residual.dtype
    )
    bias = lift(variance).add_((GROUP_SIZE * value_factor.sqrt()).log()[:, None])
    return bias.masked_fill_(kept, ABSENT), slope


def _sum_of_squares(tokens: Tensor, dim: int) -> Tensor:
    # A CPU's norm is slow along any axis but the last. Elsewhere a norm saves writing the squares.
    if tokens.device.type == "cpu" and dim != tokens.ndim - 1:
        return tokens.square().sum(dim)
    return torch.linalg.vector_norm(tokens, dim=dim).float().square_()


def attend_stand_ins(query: Tensor, stand_ins: StandIns, scale: float) -> tuple[Tensor, Tensor]:
    """Softmax attention over the stand-ins alone, and its log-sum-exp [heads, tokens], both float32."""
    row_size, heads = stand_ins.row_size, len(query)
    mean_key, mean_value = stand_ins.key.float() * scale, stand_ins.value.float()
    if query.device.type == "cpu":
        rows = split_blocks(query.float(), row_size)
        keys, values = (each[:, None].expand(-1, rows.shape[1], -1, -1) for each in (mean_key, mean_value))
        # The kernel behind SDPA, which has the log-sum-exp that SDPA throws away.
        attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        output, lse = attend(rows, keys, values, attn_mask=stand_ins.bias[:, :, None], scale=1.0)
        return output.flatten(1, 2)[:, : query.shape[1]], lse.flatten(1)[:, : query.shape[1]]
    step = chunk_rows(query, heads * row_size * max(mean_key.shape[1:]))
    outputs, lses = [], []
    for queries, bias in zip(query.split(step * row_size, 1), stand_ins.bias.split(step, 1), strict=True):
        logits = split_blocks(queries.float(), row_size).flatten(1, 2) @ mean_key.mT
        logits.unflatten(1, (-1, row_size)).add_(bias[:, :, None])
        row_max = logits.amax(-1, keepdim=True)
        weights = logits.sub_(row_max).exp_()
        mass = weights.sum(-1, keepdim=True)
        outputs.append((weights @ mean_value).div_(mass))
        lses.append((row_max + mass.log())[..., 0])
    return torch.cat(outputs, 1)[:, : query.shape[1]], torch.cat(lses, 1)[:, : query.shape[1]]


def add_first_order(output: Tensor, query: Tensor, stand_ins: StandIns) -> Tensor:
    """The stand-ins' `output` plus the slope's term, in place where its type allows."""
    output = for_estimates(output)
    damped = query.to(output.dtype) * stand_ins.damping[..., None].to(output.dtype)
    return output.baddbmm_(damped, stand_ins.slope.to(output.dtype))


def merge(exact: Tensor, exact_lse: Tensor, skipped: Tensor, skipped_lse: Tensor, value_range: ValueRange) -> Tensor:
    """One softmax over the kept keys and the stand-ins, from the output and log-sum-exp of each. Overwrites `exact`."""
    wide = torch.promote_types(exact.dtype, skipped.dtype)
    output = exact.to(wide).lerp_(skipped.to(wide), torch.sigmoid(skipped_lse - exact_lse)[..., None].to(wide))
    low, high = (bound[:, None].to(wide) for bound in value_range)
    return output.clamp_(low, high).to(exact.dtype)
