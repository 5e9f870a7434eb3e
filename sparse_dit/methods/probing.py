"""Each head's choice among orders, by the error that they give a few probe queries.

Judging heads on sampled rows is from Sparse VideoGen (arXiv 2502.01776).
"""

import functools
import math

import torch
from torch import Tensor

from sparse_dit.core import compensation
from sparse_dit.core.blocks import GROUP_SIZE, stretch
from sparse_dit.core.call import Call
from sparse_dit.core.ordering.clusters import spread_evenly
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.packing import invert, pack
from sparse_dit.core.scoring import without_outliers
from sparse_dit.core.selection import even_counts, keep_best
from sparse_dit.core.stages import Stages
from sparse_dit.core.windows import finite, for_estimates
from sparse_dit.methods.selecting import rank_rows

PROBES = 64


def best_order(call: Call, stages: Stages, candidates: list[Order]) -> tuple[Order, Tensor]:
    """For each head, the candidate of least error; and the bool [heads] that took the first one."""
    # The candidates go through together, as so many more heads.
    errors = [
        _errors(part, stages, [order.of_heads(heads) for order in candidates])
        for heads, part in call.head_chunks(stages.chunk_tokens // 2)
    ]
    choice = torch.cat(errors, dim=1).nan_to_num(torch.inf).argmin(0)
    best = candidates[0]
    for number, candidate in enumerate(candidates[1:], start=1):
        best = candidate.for_heads(choice == number, otherwise=best)
    return best, choice == 0


@functools.lru_cache(maxsize=8)
def _probes(count: int, start: int, stop: int, device: torch.device) -> Tensor:
    return (start + spread_evenly(count, stop - start, torch.device("cpu"))).to(device, non_blocking=True)


def _errors(call: Call, stages: Stages, candidates: list[Order]) -> Tensor:
    """[candidates, heads]: the sum of the probes' errors. Squared, one unlucky probe would decide."""
    free, layout = call.budget.free_queries, call.query_layout
    positions = _probes(PROBES, free.start, free.stop, call.query.device)
    query = finite(call.query.index_select(1, positions + layout.video_start))
    key, value = pack(call.key, call.key_layout), pack(call.value, call.key_layout)
    dense = call.backend.native().dense(query[None], key[None], value[None], call.scale)[0].float()
    together = Order(*(torch.cat(side) for side in zip(*candidates, strict=True)))
    outputs = _attend_probes(call, stages, query.repeat(len(candidates), 1, 1), together, positions)
    return (outputs.unflatten(0, (len(candidates), -1)) - dense).square().sum(3).sqrt().sum(2)


def _attend_probes(call: Call, stages: Stages, query: Tensor, order: Order, positions: Tensor) -> Tensor:
    """Each probe's output under the order, were its row to keep the average number of blocks. The slope is left out."""
    budget, scale = call.budget, call.scale
    ranking, scores, key, value = rank_rows(call, stages, _rows_around(call, order, positions), order.key)
    kept = stretch(keep_best(ranking, even_counts(ranking, budget)), budget.unit // GROUP_SIZE)

    keys, values = for_estimates(key.tokens), for_estimates(value.tokens)
    mean_key, mean_value = (each.mean[:, budget.free_groups].to(keys.dtype) for each in (key, value))
    key_variance = without_outliers(key.variance[:, budget.free_groups])
    lifts = compensation.lift(compensation.logit_variance(scores.query_squares, key_variance, scale, keys.dtype))
    bias = torch.where(kept, compensation.ABSENT, lifts + math.log(GROUP_SIZE))

    query = query.to(keys.dtype) * scale
    logits = query @ keys.mT
    absent = torch.where(kept, 0.0, compensation.ABSENT).to(keys.dtype)
    logits[..., budget.free_keys].unflatten(-1, (kept.shape[2], -1)).add_(absent[..., None])
    weights = torch.cat([logits, (query @ mean_key.mT + bias).to(keys.dtype)], dim=-1).softmax(-1)
    exact, skipped = weights.split([budget.key_tokens, mean_key.shape[1]], dim=-1)
    return (exact @ values).float() + skipped @ mean_value


def _rows_around(call: Call, order: Order, positions: Tensor) -> Tensor:
    """Int32 [heads, probes x row size]: the tokens of each probe's row under the order."""
    row_size, free = call.budget.block_shape[0], call.budget.free_queries
    place = invert(order.query).float().index_select(1, positions)[..., None]
    members = (place // row_size * row_size + torch.arange(row_size, device=place.device)).flatten(1)
    return (
        order.query.float().gather(1, members.clamp(max=free.stop - 1).long()).to(torch.int32)
        + call.query_layout.video_start
    )
