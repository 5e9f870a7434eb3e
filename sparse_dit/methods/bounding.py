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
from sparse_dit.core.ladder import Ladder
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.packing import pack, take
from sparse_dit.core.sampled_rows import Probes, pick_probes, probe_places
from sparse_dit.core.selection import Selection, find_gains
from sparse_dit.core.stages import Stages
from sparse_dit.core.windows import finite
from sparse_dit.methods.selecting import score_heads, select_best
from sparse_dit.methods.slot import Estimate

RUNGS = 10
PROBES, LEAST_PROBES, LAYER_PROBES = 256, 128, 1536
"""Of each head; but a layer of many heads takes fewer of each, down to the second number, for the third in all."""
LEAST_SPARSITY = 0.2
"""Below it, a sparse call is about as slow as a dense one."""
MOST_GROWTH = 3.0


class Rungs(NamedTuple):
    keeps: Tensor
    """Int32 [rungs]: values of `Budget.keep`, from that of `sparsity` up to the most that still gains time."""
    every_keep: Tensor
    """Int32: each value from the first of those to the last; and one more, which stands for dense attention."""
    between: Tensor
    """Float32 [every keep, rungs + 1]: interpolates the errors of `ladder_errors`. Dense attention has none."""


def bounded_selection(
    call: Call, stages: Stages, order: Order, bound: float, last: Estimate | None
) -> tuple[Selection | None, Estimate]:
    """The selection, or None if the call must be dense to meet the bound. `last` is from the renewal before."""
    budget, rungs = call.budget, _rungs(call.budget, call.key.device)
    probes = pick_probes(call, min(max(LAYER_PROBES // len(call.query), LEAST_PROBES), PROBES))
    # A ladder takes about as much memory again as the scores.
    chunks = [(heads, part, order.of_heads(heads)) for heads, part in call.head_chunks(stages.chunk_tokens // 2)]
    scored = [score_heads(part, stages, own_order) for _, part, own_order in chunks]
    gains = find_gains([each.ranking for each in scored], budget)
    squares = (
        stages.ladder_errors(part, own_order, Ladder(own, gains and gains.of_heads(heads), probes, rungs.keeps))
        for (heads, part, own_order), own in zip(chunks, scored, strict=True)
    )
    norms = functools.reduce(torch.add, squares).sqrt()
    errors = rungs.between @ norms / norms[-1].clamp(min=1e-15)

    rounding = last.rounding if last and last.error is not None else _rounding_error(call, order, probes)
    # Unrelated errors add as squares.
    room, growth = bound**2 - rounding**2, _growth(last, bound)
    first_within = (errors.square() > room / growth**2).float().argmin(0, keepdim=True)
    choice = HostCopy(first_within, errors, *[rounding] if isinstance(rounding, Tensor) else [])
    kept = select_best(scored, gains, stages, rungs.every_keep.index_select(0, first_within))

    extra_blocks, rounded = int(choice.read(0)), float(choice.read(2)) if isinstance(rounding, Tensor) else rounding
    if rounded >= bound or extra_blocks == len(errors) - 1:
        return None, Estimate(None, rounded, growth)
    selection = kept.selection(replace(budget, keep=budget.keep + extra_blocks))
    return selection, Estimate(float(choice.read(1)[extra_blocks]), rounded, growth)


@functools.lru_cache(maxsize=16)
def _rungs(budget: Budget, device: torch.device) -> Rungs:
    spare_pairs = (1 - LEAST_SPARSITY) * budget.query_tokens * budget.key_tokens - budget.pinned_pairs
    most = max(budget.keep * spare_pairs // budget.free_pairs, budget.keep)
    keeps = sorted({round(budget.keep * (most / budget.keep) ** (rung / (RUNGS - 1))) for rung in range(RUNGS)})
    every_keep = np.arange(keeps[0], keeps[-1] + 2, dtype=np.int32)
    between = np.stack(
        [np.interp(every_keep, keeps, one, right=0) for one in np.eye(len(keeps) + 1, len(keeps))], axis=1
    )
    tables = np.array(keeps, dtype=np.int32), every_keep.clip(max=keeps[-1]), between.astype(np.float32)
    return Rungs(*(torch.from_numpy(table).to(device, non_blocking=True) for table in tables))


def _rounding_error(call: Call, order: Order, probes: Probes) -> Tensor | float:
    """What 8 bits cost the probes with nothing skipped."""
    if (native := call.backend.native()) is call.backend:
        return 0.0
    query = finite(take(call.query, probe_places(call, order, probes)))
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
