"""Each head's choice among orders, by the error that they give a few probe queries.

Judging heads on sampled rows is from Sparse VideoGen (arXiv 2502.01776).
"""

import functools

import torch
from torch import Tensor

from sparse_dit.methods.call import Call
from sparse_dit.methods.stages import Stages
from sparse_dit.ordering import Order
from sparse_dit.ordering.clusters import spread_evenly
from sparse_dit.packing import invert, pack, source_index

PROBES = 64


def best_order(call: Call, stages: Stages, candidates: list[Order]) -> tuple[Order, Tensor]:
    """For each head, the candidate of least error; and the bool [heads] that took the first one."""
    errors = torch.cat(
        [
            _errors(part, stages, [order.of_heads(heads) for order in candidates])
            for heads, part in call.head_chunks(stages.chunk_tokens)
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
def _probes(count: int, start: int, stop: int, device: torch.device) -> Tensor:
    return (start + spread_evenly(count, stop - start, torch.device("cpu"))).to(device, non_blocking=True)


def _errors(call: Call, stages: Stages, candidates: list[Order]) -> Tensor:
    """[candidates, heads]: the squared error of the probes' outputs."""
    row_size, free, layout = call.budget.block_shape[0], call.budget.free_queries, call.query_layout
    device = call.query.device
    positions = _probes(PROBES, free.start, free.stop, device)
    probes = positions + layout.video_start
    key, value = pack(call.key, call.key_layout), pack(call.value, call.key_layout)
    dense = call.backend.dense(call.query.index_select(1, probes)[None], key[None], value[None], call.scale)[0].float()

    errors = []
    for order in candidates:
        # Only the rows in which the probes fall under this order are planned.
        starts = invert(order.query).float().index_select(1, positions).div(row_size).floor() * row_size
        members = (starts[..., None] + torch.arange(row_size, device=device)).flatten(1).clamp(max=free.stop - 1)
        query_index = order.query.float().gather(1, members.long()).to(torch.int32) + layout.video_start
        output = stages.probe(call, query_index, source_index(order.key, call.key_layout), probes)
        errors.append((output.float() - dense).square().sum((1, 2)))
    return torch.stack(errors)
