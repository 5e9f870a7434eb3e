"""`max_error`: the fewest blocks that keep a call's error under a bound.

At a renewal the probes' errors are worked out for a ladder of budgets, all at once, and the host reads them. That is
the one wait for the device. A held selection then gets worse as the tokens drift, so its error is measured again when
it is oldest, and the next renewal leaves room for as much growth.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sparse_dit.core.blocks import GROUP_SIZE, count_blocks, stretch
from sparse_dit.core.budget import Budget
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import OutlierLimits, find_outlier_limits
from sparse_dit.core.memory import within_memory
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.packing import pack, take
from sparse_dit.core.selection import Ranking, Selection, with_pins
from sparse_dit.core.stages import Stages
from sparse_dit.core.windows import finite, for_estimates
from sparse_dit.methods.sampled_rows import Probes, SampledRows, pick_probes
from sparse_dit.methods.selecting import ScoredHeads, score_heads, select_best
from sparse_dit.methods.slot import Estimate

PROBES, RUNGS = 256, 10
LEAST_SPARSITY = 0.2
"""Below it, a sparse call is about as slow as a dense one."""
MOST_GROWTH = 3.0


def bounded_selection(
    call: Call, stages: Stages, order: Order, bound: float, last: Estimate | None
) -> tuple[Selection | None, Estimate]:
    """The selection, or None if the call must be dense to meet the bound. `last` is from the renewal before."""
    budget, scored = call.budget, score_heads(call, stages, order)
    probes, places = pick_probes(call, order, PROBES)
    query, ladder = finite(take(call.query, places)), _ladder(budget)
    squares = within_memory(
        lambda: _squared_errors(call, stages, order, query, probes, scored, ladder), call.query, call.key
    )

    rounding = last.rounding if last is not None and last.error is not None else _rounding_error(call, query)
    *gaps, exact = squares.tolist()
    errors = [math.sqrt(gap / max(exact, 1e-30)) for gap in gaps]
    room, growth = _rest(bound, rounding), _growth(last, bound)
    if room == 0 or (found := _fewest_blocks(ladder, errors, room / growth)) is None:
        return None, Estimate(None, rounding, growth)
    keep, error = found
    return select_best(scored, replace(budget, keep=keep)), Estimate(error, rounding, growth)


def _ladder(budget: Budget) -> list[int]:
    """Values of `Budget.keep`, from that of `sparsity` up to the most that still gains time."""
    spare_pairs = (1 - LEAST_SPARSITY) * budget.query_tokens * budget.key_tokens - budget.pinned_pairs
    most = max(budget.keep * spare_pairs // budget.free_pairs, budget.keep)
    return sorted({round(budget.keep * (most / budget.keep) ** (rung / (RUNGS - 1))) for rung in range(RUNGS)})


def _squared_errors(
    call: Call, stages: Stages, order: Order, query: Tensor, probes: Probes, scored: ScoredHeads, ladder: list[int]
) -> Tensor:
    """[rungs + 1]: the probes' summed squared error on each rung, and last their exact outputs' summed square."""
    budget = call.budget
    scores, least = _probe_scores(scored.rankings, budget, probes, ladder)
    shares = torch.cat([share.sum(1) for share in scored.shares])
    limits = find_outlier_limits(shares, scored.key_variance, scored.value_squares)
    query_squares, sums = scored.query_squares.index_select(1, probes.row), []
    for heads, part in call.head_chunks(stages.chunk_tokens // 2):
        rows = SampledRows(part, stages, for_estimates(query[heads]), order.key[heads])
        rows.add_stand_ins(query_squares[heads], OutlierLimits(*(each[heads] for each in limits)))
        kept = stretch(scores[:, heads, None] >= least[:, heads, :, None], budget.unit // GROUP_SIZE)
        outputs = finite(rows.outputs(with_pins(kept, budget.free_groups.start, rows.groups - budget.free_groups.stop)))
        outputs[:, :, :-1] -= outputs[:, :, -1:]
        sums.append(outputs.square_().sum((0, 1, 3)))
    return torch.stack(sums).sum(0)


def _probe_scores(
    rankings: Sequence[Ranking], budget: Budget, probes: Probes, ladder: list[int]
) -> tuple[Tensor, Tensor]:
    """For each probe's row: its units' scores, and the least that each rung keeps. One more rung keeps them all.

    They are [probes, heads, units] and [probes, heads, rungs + 1]. The counts are `shared_counts`', but for ties.
    """
    per_block = rankings[0].units_per_block
    scores = torch.cat([each.scores.index_select(1, probes.row) for each in rankings])
    descending = torch.cat([each.descending.index_select(1, probes.row) for each in rankings])
    whole_rows = (budget.free_queries.stop - budget.free_queries.start) // budget.block_shape[0]
    counts = torch.tensor(ladder, dtype=torch.float32, device="cpu").to(scores.device, non_blocking=True)
    counts = counts.expand(*scores.shape[:2], -1)
    if budget.shared and whole_rows and ladder[-1] > 1:
        gains = torch.cat(
            [each.descending[:, :, per_block:].unflatten(-1, (-1, per_block)).sum(-1) for each in rankings]
        )
        best_first = gains[:, :whole_rows].flatten().sort(descending=True).values
        thresholds = torch.stack([best_first[max((keep - 1) * len(gains) * whole_rows - 1, 0)] for keep in ladder])
        above = gains.index_select(1, probes.row)[:, :, None] > thresholds[:, None]
        counts = torch.where((probes.row < whole_rows)[:, None], 1 + above.sum(-1, dtype=torch.float32), counts)
    if stops := [each.most.index_select(1, probes.row) for each in rankings if each.most is not None]:
        counts = torch.minimum(counts, torch.cat(stops)[..., None])
    least = descending.gather(-1, (counts * per_block - 1).clamp(min=0).long()).masked_fill_(counts == 0, math.inf)
    least = torch.cat([least, torch.full_like(least[..., :1], -math.inf)], dim=-1)
    return scores.transpose(0, 1).contiguous(), least.transpose(0, 1).contiguous()


def _rounding_error(call: Call, query: Tensor) -> float:
    """What 8 bits cost these queries with nothing skipped."""
    if (native := call.backend.native()) is call.backend:
        return 0.0
    inputs = query[None], pack(call.key, call.key_layout)[None], pack(call.value, call.key_layout)[None]
    # Not by `dense`, which may leave so few queries in the model's precision.
    shape, columns = call.budget.block_shape, call.budget.columns
    every_block = query.new_ones(1, len(query), count_blocks(query.shape[1], shape[0]), columns, dtype=torch.bool)
    rounded = finite(call.backend.attend_selected(*inputs, every_block, shape, call.scale, False, columns)[0].float())
    exact = finite(native.dense(*inputs, call.scale).float())
    return ((rounded - exact).norm() / exact.norm().clamp(min=1e-30)).item()


def _growth(last: Estimate | None, bound: float) -> float:
    """How many times its estimate the last selection's error had become when it was oldest."""
    if last is None:
        return 1.0
    if last.error is None:
        # A dense layer measures nothing, so one bad stretch would otherwise keep it dense for good.
        return math.sqrt(last.growth)
    if last.measured is None:
        return last.growth
    gap, exact = last.measured.tolist()
    if not math.isfinite(measured := gap / max(exact, 1e-30)):
        return last.growth
    # Far under the bound an error is mostly the kernel's rounding, which does not grow.
    return min(max(_rest(measured, last.rounding) / max(last.error, bound / MOST_GROWTH), 1.0), MOST_GROWTH)


def _rest(error: float, part: float) -> float:
    """Unrelated errors add as squares."""
    return math.sqrt(max(error * error - part * part, 0.0))


def _fewest_blocks(ladder: list[int], errors: list[float], bound: float) -> tuple[int, float] | None:
    """The least `keep` whose error is within the bound, and that error. Between rungs it is taken to be linear."""
    if not errors[0] > bound:
        return ladder[0], errors[0]
    for (low, above), (high, below) in itertools.pairwise(zip(ladder, errors, strict=True)):
        if below <= bound:
            fall = (above - below) / (high - low)
            keep = min(low + math.ceil((above - bound) / fall), high)
            return keep, above - fall * (keep - low)
    return None
