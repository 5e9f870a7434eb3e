"""`max_error`: the fewest blocks that keep a call's error under a bound.

At a renewal the device works out the probes' errors for a ladder of budgets, all at once, and chooses from them. The
host waits for that choice while the device makes the selection. A held selection then gets worse as the tokens drift,
so its error is measured again when it is oldest, and the next renewal leaves room for as much growth.
"""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparse_dit.core.blocks import count_blocks
from sparse_dit.core.budget import Budget
from sparse_dit.core.call import Call
from sparse_dit.core.host_copy import HostCopy
from sparse_dit.core.memory import joined, within_memory
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.packing import pack, take
from sparse_dit.core.sampled_rows import Ladder, Probes, pick_probes
from sparse_dit.core.selection import Selection
from sparse_dit.core.stages import Stages
from sparse_dit.core.windows import finite
from sparse_dit.methods.selecting import ScoredHeads, score_heads, select_best
from sparse_dit.methods.slot import Estimate

PROBES, RUNGS = 256, 10
LEAST_SPARSITY = 0.2
"""Below it, a sparse call is about as slow as a dense one."""
MOST_GROWTH = 3.0


class Rungs(NamedTuple):
    keeps: Tensor
    """Int32 [rungs]: values of `Budget.keep`, from that of `sparsity` up to the most that still gains time."""
    between: Tensor
    """Float32 [every keep from the first to the last, rungs]: the weights that interpolate the rungs' errors."""


def bounded_selection(
    call: Call, stages: Stages, order: Order, bound: float, last: Estimate | None
) -> tuple[Selection | None, Estimate]:
    """The selection, or None if the call must be dense to meet the bound. `last` is from the renewal before."""
    budget, scored, rungs = call.budget, score_heads(call, stages, order), _rungs(call.budget, call.key.device)
    probes, places = pick_probes(call, order, PROBES)
    query = finite(take(call.query, places))
    ladder = Ladder(
        query, scored.query_squares.index_select(1, probes.row), *_probe_scores(scored, probes, rungs.keeps)
    )
    squares = within_memory(lambda: _squared_errors(call, stages, order, scored, ladder), call.query, call.key)
    errors = (rungs.between * (squares[:-1] / squares[-1].clamp(min=1e-30)).sqrt()).sum(1)

    growth = _growth(last, bound)
    rounding = squares.new_full((), last.rounding) if last and last.error is not None else _rounding_error(call, query)
    # How many budgets, from the least, miss the bound. Unrelated errors add as squares.
    is_met = ~(torch.addcmul(rounding.square(), errors, errors, value=growth**2) > bound**2)
    missed = (is_met.float().cumsum(0) == 0).sum(dtype=torch.int32)
    choice = HostCopy(missed, errors, rounding)
    kept = select_best(scored, stages, torch.minimum(rungs.keeps[:1] + missed, rungs.keeps[-1:]))

    extra_blocks, rounded = int(choice.read(0)), float(choice.read(2))
    if extra_blocks == len(errors):
        return None, Estimate(None, rounded, growth)
    selection = kept.selection(replace(budget, keep=budget.keep + extra_blocks))
    return selection, Estimate(float(choice.read(1)[extra_blocks]), rounded, growth)


@functools.lru_cache(maxsize=16)
def _rungs(budget: Budget, device: torch.device) -> Rungs:
    spare_pairs = (1 - LEAST_SPARSITY) * budget.query_tokens * budget.key_tokens - budget.pinned_pairs
    most = max(budget.keep * spare_pairs // budget.free_pairs, budget.keep)
    keeps = sorted({round(budget.keep * (most / budget.keep) ** (rung / (RUNGS - 1))) for rung in range(RUNGS)})
    between = np.stack([np.interp(range(keeps[0], keeps[-1] + 1), keeps, one) for one in np.eye(len(keeps))], axis=1)
    tables = np.array(keeps, dtype=np.int32), between.astype(np.float32)
    return Rungs(*(torch.from_numpy(table).to(device, non_blocking=True) for table in tables))


def _squared_errors(call: Call, stages: Stages, order: Order, scored: ScoredHeads, ladder: Ladder) -> Tensor:
    """As `Stages.ladder_errors`, over all the heads."""
    shares = joined([share.sum(1) for share in scored.shares])
    limits = stages.find_outlier_limits(shares, scored.key_variance, scored.value_squares)
    sums = (
        stages.ladder_errors(part, order.key[heads], limits.of_heads(heads), Ladder(*(each[heads] for each in ladder)))
        for heads, part in call.head_chunks(stages.chunk_tokens // 2)
    )
    return functools.reduce(torch.add, sums)


def _probe_scores(scored: ScoredHeads, probes: Probes, keeps: Tensor) -> tuple[Tensor, Tensor]:
    """The `scores` and `least` of a `Ladder`. The counts are `shared_counts`', but for ties."""
    rankings, gains = scored.rankings, scored.gains
    scores = joined([each.scores.index_select(1, probes.row) for each in rankings])
    descending = joined([each.descending.index_select(1, probes.row) for each in rankings])
    counts = keeps.float().expand(*scores.shape[:2], -1)
    if gains is not None:
        whole_rows = gains.of_rows.shape[1]
        own = gains.of_rows.index_select(1, probes.row.clamp(max=whole_rows - 1))
        above = own[:, :, None] > gains.threshold(gains.spare(keeps))[:, None]
        counts = torch.where((probes.row < whole_rows)[:, None], 1 + above.sum(-1, dtype=torch.float32), counts)
    if stops := [each.most.index_select(1, probes.row) for each in rankings if each.most is not None]:
        counts = torch.minimum(counts, joined(stops)[..., None])
    last_kept = (counts * rankings[0].units_per_block - 1).clamp(min=0).long()
    return scores, descending.gather(-1, last_kept).masked_fill_(counts == 0, math.inf)


def _rounding_error(call: Call, query: Tensor) -> Tensor:
    """What 8 bits cost these queries with nothing skipped."""
    if (native := call.backend.native()) is call.backend:
        return query.new_zeros((), dtype=torch.float32)
    inputs = query[None], pack(call.key, call.key_layout)[None], pack(call.value, call.key_layout)[None]
    # Not by `dense`, which may leave so few queries in the model's precision.
    shape, columns = call.budget.block_shape, call.budget.columns
    every_block = query.new_ones(1, len(query), count_blocks(query.shape[1], shape[0]), columns, dtype=torch.bool)
    rounded = finite(call.backend.attend_selected(*inputs, every_block, shape, call.scale, False, columns)[0].float())
    exact = finite(native.dense(*inputs, call.scale).float())
    return (rounded - exact).norm() / exact.norm().clamp(min=1e-30)


def _growth(last: Estimate | None, bound: float) -> float:
    """How many times its estimate the last selection's error had become when it was oldest."""
    if last is None:
        return 1.0
    if last.error is None:
        # A dense layer measures nothing, so one bad stretch would otherwise keep it dense for good.
        return math.sqrt(last.growth)
    if last.measured is None:
        return last.growth
    gap, exact = last.measured.read().tolist()
    if not math.isfinite(measured := gap / max(exact, 1e-30)):
        return last.growth
    # Far under the bound an error is mostly the kernel's rounding, which does not grow.
    skipping = math.sqrt(max(measured * measured - last.rounding * last.rounding, 0.0))
    return min(max(skipping / max(last.error, bound / MOST_GROWTH), 1.0), MOST_GROWTH)
