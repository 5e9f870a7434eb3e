"""The stages of a sparse call that an x86 CPU has a faster way to do. Tensors are [heads, tokens, head_dim]."""

import torch
from torch import Tensor

from sparse_dit.backends.x86 import passes
from sparse_dit.backends.x86.launch import attend_at
from sparse_dit.core import scoring
from sparse_dit.core.blocks import GROUP_SIZE, from_bits
from sparse_dit.core.budget import Budget
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import Spreads, StandIns, bias_and_slope, damping, find_value_range
from sparse_dit.core.ordering.clusters import Side, Sorter, cluster_orders
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.packing import source_index
from sparse_dit.core.selection import Selection
from sparse_dit.core.stages import Stages, attend_pinned_rows, kept_units
from sparse_dit.core.windows import Windows


class X86Stages(Stages):
    def cluster(self, query: Side, key: Side) -> tuple[Tensor, Tensor]:
        return cluster_orders(query, key, X86Sorter())

    def gather_windows(self, tokens: Tensor, index: Tensor, window_size: int) -> Windows:
        return passes.gather_windows(tokens, index, window_size)

    def mean_shares(self, query: Tensor, mean_key: Tensor, lift: Tensor, own: scoring.OwnKeys, scale: float) -> Tensor:
        return scoring.mean_shares(query, mean_key, lift, own, scale, raise_own_groups)

    def attend(self, call: Call, order: Order, selection: Selection) -> None:
        """The queries are read, and the output written, in place. Stand-ins and kept keys share one softmax."""
        budget, row_size = call.budget, call.budget.block_shape[0]
        query_index, key_index = source_index(order.query, call.query_layout), source_index(order.key, call.key_layout)
        places = query_index[:, budget.free_queries]
        weights = selection.limits.key_variance * call.scale**2
        query_squares, logit_variance = passes.query_squares(call.query, places, row_size, weights)
        key, value = (passes.gather_windows(tokens, key_index, GROUP_SIZE) for tokens in (call.key, call.value))
        kept = from_bits(selection.bits, selection.limits.weight.shape[1])

        (keys, mean_key, key_variance), (values, mean_value, value_variance) = (
            _free_groups(windows, budget) for windows in (key, value)
        )
        value_squares = (value_variance + mean_value.square()).sum(-1)
        spreads = Spreads(query_squares, key_variance, value_squares)
        bias, slope = bias_and_slope(spreads, keys - mean_key[:, :, None], values, kept, selection.limits, call.scale)
        tensors = call.query, key.tokens, value.tokens, call.output, kept_units(kept, budget)
        stand_ins = StandIns(mean_key, mean_value, bias, slope, damping(logit_variance), row_size)
        attend_at(
            places,
            *tensors,
            (row_size, budget.unit),
            call.scale,
            stand_ins=stand_ins,
            value_range=find_value_range(value.tokens),
        )
        attend_pinned_rows(call, query_index, key.tokens, value.tokens)


def _free_groups(windows: Windows, budget: Budget) -> Windows:
    """Their tokens are [heads, groups, GROUP_SIZE, head_dim]."""
    tokens = windows.tokens[:, budget.free_keys].unflatten(1, (-1, GROUP_SIZE))
    return Windows(tokens, windows.mean[:, budget.free_groups], windows.variance[:, budget.free_groups])


def raise_own_groups(logits: Tensor, group: Tensor, least: Tensor) -> Tensor:
    """As `scoring.raise_own_groups`, in place. It touches one logit of each query."""
    return logits.scatter_reduce_(-1, group.clamp(min=0).long(), least.masked_fill(group < 0, -torch.inf), "amax")


class X86Sorter(Sorter):
    def projections(self, tokens: Tensor, index: Tensor, directions: Tensor) -> Tensor:
        return passes.projections(tokens, index, directions)

    def argsort(self, projections: Tensor) -> Tensor:
        """Of float32 with no NaN. NumPy sorts integers with vector instructions, some five times as fast as torch.

        Each integer holds a projection's bits above its position, which breaks the ties.
        """
        # Adding zero makes -0 equal to 0. A negative float's other bits count the wrong way, so they are flipped.
        bits = (projections + 0.0).view(torch.int32)
        ascending = bits ^ (bits >> 31 & 0x7FFF_FFFF)
        packed = ascending.long() << 32 | torch.arange(projections.shape[-1], device=projections.device)
        packed.numpy().sort()
        return packed & 0xFFFF_FFFF
