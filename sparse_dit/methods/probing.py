"""Each head's choice among orders, by the error that they give a few probe queries.

Judging heads on sampled rows is from Sparse VideoGen (arXiv 2502.01776).
"""

import functools

import torch
from torch import Tensor

from sparse_dit.compensation import ABSENT, merge
from sparse_dit.methods.call import Call
from sparse_dit.methods.stages import Stages
from sparse_dit.ordering import Order
from sparse_dit.ordering.clusters import spread_evenly
from sparse_dit.packing import invert, source_index

PROBES = 64


def best_order(call: Call, stages: Stages, candidates: list[Order]) -> tuple[Order, Tensor]:
    """For each head, the candidate of least error; and the bool [heads] that took the first one."""
    errors = torch.cat(
        [
            _errors(part, stages, [Order(order.query[heads], order.key[heads]) for order in candidates])
            for heads, part in call.head_chunks(min(stages.chunk_tokens, 1 << 19))
        ],
        dim=1,
    )
    choice = errors.nan_to_num(torch.inf).argmin(0)
    best = candidates[0]
    for number, candidate in enumerate(candidates[1:], start=1):
        best = Order(
            *(torch.where(choice[:, None] == number, new, old) for new, old in zip(candidate, best, strict=True))
        )
    return best, choice == 0


@functools.lru_cache(maxsize=8)
def _probes(start: int, stop: int, device: torch.device) -> Tensor:
    return (start + spread_evenly(PROBES, stop - start, torch.device("cpu"))).to(device, non_blocking=True)


def _errors(call: Call, stages: Stages, candidates: list[Order]) -> Tensor:
    """[candidates, heads]: the squared error of the probes' outputs."""
    budget, (query_size, key_size) = call.budget, call.budget.block_shape
    device, free = call.query.device, budget.free_queries
    probes = _probes(free.start, free.stop, device)
    query = call.query.index_select(1, probes + call.query_layout.video_start)

    errors, dense = [], None
    for order in candidates:
        # Plan only the rows in which the probes fall under this order.
        row_starts = invert(order.query).index_select(1, probes) // query_size * query_size
        members = (row_starts[..., None] + torch.arange(query_size, device=device)).flatten(1).clamp(max=free.stop - 1)
        query_index = order.query.float().gather(1, members).to(torch.int32) + call.query_layout.video_start
        plan = stages.plan(call, query_index, source_index(order.key, call.key_layout))

        logits = (query.float() * call.scale) @ plan.key.float().mT
        value = plan.value.float()
        if dense is None:
            dense = logits.softmax(-1) @ value
        kept = plan.mask[..., None].expand(-1, -1, -1, key_size).flatten(2)[..., : budget.key_tokens]
        logits = torch.where(kept, logits, ABSENT)
        output = merge(query, logits.softmax(-1) @ value, logits.logsumexp(-1), plan.stand_ins, 1, call.scale)
        errors.append((output - dense).square().sum((1, 2)))
    return torch.stack(errors)
