"""`clustered` stage by stage, in each form that the device has."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from sparse_dit.backends.ascend.stages import TritonMoves, why_not_triton
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import find_value_range
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.packing import source_index
from sparse_dit.core.stages import Stages
from sparse_dit.methods.clustered import current_order
from sparse_dit.methods.selecting import make_selection
from sparse_dit.methods.slot import Slot
from sparse_dit.tools.kernels.bench import Bench, Row


def stage_rows(bench: Bench, row: Row, call: Call, stages: Stages) -> Iterator[Row]:
    slot = Slot()
    order = current_order(call, stages, slot)
    selection = make_selection(call, stages, order)

    def renew() -> None:
        slot.stale = True
        current_order(call, stages, slot)

    def attend() -> None:
        for heads, part in call.head_chunks(stages.attention_chunk_tokens):
            stages.attend(part, order.of_heads(heads), selection.of_heads(heads))

    functions = {
        "first order": lambda: current_order(call, stages, Slot()),
        "renewed order": renew,
        "selection": lambda: make_selection(call, stages, order),
        "attention": attend,
    }
    for name, function in functions.items():
        function()
        yield bench.timed(replace(row, name=f"stage: {name}"), function, whole=False)


def move_rows(bench: Bench, row: Row, call: Call, stages: Stages) -> Iterator[Row]:
    """The two passes of an unfused call that only move memory, in torch and, where it runs, in Triton."""
    query, order = call.query, current_order(call, stages, Slot())
    has_triton = row.implementation == "triton" or (
        query.device.type == "npu" and why_not_triton(call.backend, query.device, query.dtype, query.shape[2]) is None
    )
    forms = {"torch": Stages(), "Triton": TritonMoves()} if has_triton else {"torch": Stages()}
    index, free = source_index(order.key, call.key_layout), call.budget.free_queries
    expected = _moved(Stages(), call, order)
    for form, moves in forms.items():
        error = max(
            float((found - wanted).norm() / wanted.norm())
            for found, wanted in zip(_moved(moves, call, order), expected, strict=True)
        )
        exact, skipped = query[:, free].contiguous(), call.value[:, free].contiguous()
        lse = torch.zeros(exact.shape[:2], device=exact.device)
        parts = exact, lse, skipped, lse, find_value_range(call.value)
        functions: dict[str, Callable[[], object]] = {
            "gather and pool": functools.partial(moves.gather_groups, call.key, index, call.budget.free_keys),
            "merge and scatter": functools.partial(moves.merge_and_scatter, call, order, *parts),
        }
        for name, function in functions.items():
            function()
            yield bench.timed(
                replace(row, name=f"stage: {name}", implementation=form, error=error), function, whole=False
            )


def _moved(stages: Stages, call: Call, order: Order) -> list[torch.Tensor]:
    """The last head's ordered keys, their means, and its merged output."""
    heads, part = list(call.head_chunks(1))[-1]
    order, free, part = (
        order.of_heads(heads),
        call.budget.free_queries,
        replace(part, output=torch.zeros_like(part.output)),
    )
    groups = stages.gather_groups(part.key, source_index(order.key, call.key_layout), call.budget.free_keys)
    exact, skipped = part.query[:, free].clone(), part.value[:, free].contiguous()
    exact_lse, skipped_lse = exact[..., 0].float().clone(), skipped[..., 0].float()
    stages.merge_and_scatter(part, order, exact, exact_lse, skipped, skipped_lse, find_value_range(part.value))
    return [result.float() for result in (*groups, part.output)]
