"""The error of some probes under a *ladder* of selections of growing size, which are called *rungs*."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit.core.blocks import GROUP_SIZE, stretch
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import find_outlier_limits
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.packing import take
from sparse_dit.core.sampled_rows import Gather, Probes, SampledRows, probe_places
from sparse_dit.core.selection import Gains, ScoredHeads, find_rungs, with_pins
from sparse_dit.core.windows import finite, for_estimates


class Ladder(NamedTuple):
    """For one chunk of heads."""

    scored: ScoredHeads
    gains: Gains | None
    probes: Probes
    keeps: Tensor
    """Int32 [rungs]: each rung's `Budget.keep`."""


def ladder_errors(call: Call, gather: Gather, order: Order, ladder: Ladder) -> Tensor:
    """[rungs + 1]: the probes' summed squared error on each rung, and last their exact outputs' summed square."""
    budget, (scored, gains, probes, keeps) = call.budget, ladder
    query = finite(take(call.query, probe_places(call, order, probes)))
    rows = SampledRows(call, gather, for_estimates(query), order.key)
    limits = find_outlier_limits(scored.share.sum(1), scored.key_variance, scored.value_squares)
    rows.add_stand_ins(scored.query_squares.index_select(1, probes.row), limits)
    scores, least = find_rungs(scored.ranking, gains, probes.row, keeps)
    least = torch.cat([least, torch.full_like(least[..., :1], -torch.inf)], dim=-1)
    scores, least = (each.transpose(0, 1).contiguous() for each in (scores, least))
    kept = stretch(scores[:, :, None] >= least[..., None], budget.unit // GROUP_SIZE)
    outputs = finite(rows.outputs(with_pins(kept, budget.free_groups.start, rows.groups - budget.free_groups.stop)))
    outputs[:, :, :-1] -= outputs[:, :, -1:]
    return outputs.square_().sum((0, 1, 3))
