"""The definition of a sparse call, for a few of its queries and under many selections at once.

Each query's exact weights are summed group by group, once. Its output under a selection is then a short sum over the
groups that the selection keeps and the stand-ins of the others. The sampled queries are called *probes*.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit.core import compensation
from sparse_dit.core.blocks import GROUP_SIZE
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import ABSENT, OutlierLimits, Spreads
from sparse_dit.core.ordering.clusters import spread_evenly
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.packing import source_index
from sparse_dit.core.windows import Windows

Gather = Callable[[Tensor, Tensor, int], Windows]
"""As `windows.gather_windows`."""


class Probes(NamedTuple):
    """Both are int32 [probes], counted from the first free query of the order."""

    place: Tensor
    row: Tensor


class _StandIns(NamedTuple):
    weight: Tensor
    """Float32 [probes, heads, free groups]"""
    value: Tensor
    """[heads, free groups, head_dim]"""
    lean: Tensor
    """[probes, heads, head_dim]: the slope's term."""


def pick_probes(call: Call, count: int) -> Probes:
    """Spread over the free queries of any order."""
    free = call.budget.free_queries
    return _spread(count, free.stop - free.start, call.budget.block_shape[0], call.query.device)


def probe_places(call: Call, order: Order, probes: Probes) -> Tensor:
    """[heads, probes]: their places in the sequence."""
    return source_index(order.query, call.query_layout)[:, call.budget.free_queries].index_select(1, probes.place)


@functools.lru_cache(maxsize=16)
def _spread(count: int, queries: int, row_size: int, device: torch.device) -> Probes:
    place = spread_evenly(min(count, queries), queries, torch.device("cpu")).int()
    return Probes(place.to(device, non_blocking=True), (place // row_size).to(device, non_blocking=True))


class SampledRows:
    """`query` is the probes', [heads, probes, head_dim], in the type to compute in."""

    def __init__(self, call: Call, gather: Gather, query: Tensor, key_order: Tensor) -> None:
        self._call, self._query = call, query
        self._stand_ins: _StandIns | None = None
        index = source_index(key_order, call.key_layout)
        index = torch.cat([index, index[:, -1:].expand(-1, -index.shape[1] % GROUP_SIZE)], dim=1)
        key, value = (gather(tokens, index, GROUP_SIZE) for tokens in (call.key, call.value))
        # Softmax ignores what all keys have in common, and half precision keeps more digits without it.
        centre = key.mean.mean(1, keepdim=True).to(query.dtype)
        self.key = Windows(key.tokens.to(query.dtype).sub_(centre), key.mean - centre, key.variance)
        self.value = value._replace(tokens=value.tokens.to(query.dtype))

        # With the probes outermost, every product here and in `outputs` reads its operands where they lie.
        heads, probes, head_dim = query.shape
        weights = query.new_empty(probes, heads, index.shape[1])
        torch.bmm(query * call.scale, self.key.tokens.mT, out=weights.transpose(0, 1))
        weights[..., call.budget.key_tokens :] = ABSENT
        self._peak = weights.amax(-1, keepdim=True)
        weights = weights.sub_(self._peak).exp_().view(probes, -1, GROUP_SIZE)
        sums = query.new_empty(*weights.shape[:2], head_dim)
        torch.bmm(weights.transpose(0, 1), self.value.tokens.view(-1, GROUP_SIZE, head_dim), out=sums.transpose(0, 1))
        self._mass = weights.sum(-1, dtype=torch.float32).view(probes, heads, 1, -1)
        self._sums = sums.view(probes, heads, -1, head_dim)

    @property
    def groups(self) -> int:
        return self._sums.shape[2]

    def add_stand_ins(self, query_squares: Tensor, limits: OutlierLimits) -> None:
        """Until then, what is skipped is dropped. `query_squares` is the mean squared query of each probe's row."""
        query, scale, budget = self._query, self._call.scale, self._call.budget
        free = budget.free_groups
        keys, values = (
            each.tokens[:, budget.free_keys].unflatten(1, (-1, GROUP_SIZE)) for each in (self.key, self.value)
        )
        mean_key, mean_value = self.key.mean[:, free], self.value.mean[:, free]
        value_squares = (self.value.variance[:, free] + mean_value.square()).sum(-1)
        spreads = Spreads(query_squares, self.key.variance[:, free], value_squares)
        residual, none_kept = keys - mean_key[:, :, None].to(keys.dtype), query.new_zeros(1, dtype=torch.bool)
        bias, slope = compensation.bias_and_slope(spreads, residual, values, none_kept, limits, scale)
        logits = torch.baddbmm(bias, query.float(), mean_key.mT, alpha=scale).transpose(0, 1)
        damping = compensation.damping(query.float().square() @ (limits.key_variance * scale**2)[..., None])
        lean = (query @ slope * damping).transpose(0, 1)
        self._stand_ins = _StandIns((logits - self._peak).exp_(), mean_value.to(query.dtype), lean)

    def outputs(self, kept: Tensor) -> Tensor:
        """Float32 [probes, heads, selections, head_dim], from the bool [probes, heads, selections, groups] kept.

        It is NaN for a probe whose selection misses its best key by more than float32 can hold.
        """
        dtype = self._sums.dtype
        total, mass = (kept.to(dtype) @ self._sums).float(), torch.where(kept, self._mass, 0.0).sum(-1, keepdim=True)
        if self._stand_ins is None:
            return total / mass
        weight, value, lean = self._stand_ins
        weight = torch.where(kept[..., self._call.budget.free_groups], 0.0, weight[:, :, None])
        skipped_mass = weight.sum(-1, keepdim=True)
        total += torch.einsum("phsg,hgd->phsd", weight.to(dtype), value)
        return total.addcmul_(skipped_mass, lean[:, :, None]) / (mass + skipped_mass)
