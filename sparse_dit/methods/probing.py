"""Each head's choice among orders, by the error that they give a few probe queries.

Judging heads on sampled rows is from Sparse VideoGen (arXiv 2502.01776).
"""

import functools

import torch
from torch import Tensor

from sparse_dit.core.call import Call
from sparse_dit.core.ordering.clusters import spread_evenly
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.packing import invert, source_index
from sparse_dit.core.stages import Stages

PROBES = 64


def best_order(call: Call, stages: Stages, candidates: list[Order]) -> tuple[Order, Tensor]:
    """For each head, the candidate of least error; and the bool [heads] that took the first one."""
    # Fused stages hold the keys and values of every candidate at once.
    chunks = call.head_chunks(stages.chunk_tokens // 2)
    errors = [_errors(part, stages, [order.of_heads(heads) for order in candidates]) for heads, part in chunks]
    choice = torch.cat(errors, dim=1).nan_to_num(torch.inf).argmin(0)
    best = candidates[0]
    for number, candidate in enumerate(candidates[1:], start=1):
        best = candidate.for_heads(choice == number, otherwise=best)
    return best, choice == 0


@functools.lru_cache(maxsize=8)
def _probes(count: int, start: int, stop: int, device: torch.device) -> Tensor:
    return (start + spread_evenly(count, stop - start, torch.device("cpu"))).to(device, non_blocking=True)


def _errors(call: Call, stages: Stages, candidates: list[Order]) -> Tensor:
    """[candidates, heads]: the squared error of the probes' outputs."""
    row_size, free, layout = call.budget.block_shape[0], call.budget.free_queries, call.query_layout
    device = call.query.device
    positions = _probes(PROBES, free.start, free.stop, device)
    query_order, key_order = (torch.cat(side) for side in zip(*candidates, strict=True))
    query_order = query_order.float()
    # Only the rows in which the probes fall under each order are planned.
    starts = invert(query_order).float().index_select(1, positions).div(row_size).floor() * row_size
    members = (starts[..., None] + torch.arange(row_size, device=device)).flatten(1).clamp(max=free.stop - 1)
    query_index = query_order.gather(1, members.long()).to(torch.int32) + layout.video_start
    key_index = source_index(key_order, call.key_layout)
    return stages.probe_errors(call, query_index, key_index, positions + layout.video_start)
