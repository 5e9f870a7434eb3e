"""One call from end to end: each sample goes through a method, or through dense attention."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sparse_dit.config import SparseConfig
from sparse_dit.core.budget import Budget, make_budget
from sparse_dit.core.call import Call
from sparse_dit.core.inputs import checked_scale, no_autocast
from sparse_dit.core.layout import Layout
from sparse_dit.core.operator import Operator
from sparse_dit.core.packing import pack, repeat_heads, unpack
from sparse_dit.core.stages import Stages
from sparse_dit.methods import weighed_padding
from sparse_dit.methods.clustered import attend_clustered, current_choice
from sparse_dit.methods.pooled import attend_pooled
from sparse_dit.methods.slot import Slot
from sparse_dit.runtime.route import Route


class DenseKernel(Protocol):
    def dense(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor: ...


class Result(NamedTuple):
    output: Tensor
    kept_pairs: Tensor | int
    total_pairs: int


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layouts: Sequence[Layout],
    config: SparseConfig,
    route: Route,
    scale: float | None = None,
    slots: Sequence[Slot] | None = None,
) -> Result:
    """Sparse attention over [batch, heads, tokens, head_dim], with a layout and a slot for each sample.

    Padded queries give zeros. Samples go one at a time, so that none depends on its neighbours.
    """
    output, own_stages = _new_output(query, layouts), route.backend.stages(query)
    kept: Tensor | int = 0
    total = 0
    with no_autocast(query):
        all_budgets = budgets(query, layouts, config, route)
        for sample, call in enumerate(calls(query, key, value, output, layouts, all_budgets, route.backend, scale)):
            budget, stages = call.budget, _stages(call, own_stages)
            every_pair = len(call.query) * budget.query_tokens * budget.key_tokens
            pairs: Tensor | int = every_pair
            if budget.skips_nothing:
                _attend_whole(call)
            elif route.method == "pooled":
                pairs = attend_pooled(call, stages)
            elif choice := current_choice(call, stages, slots[sample] if slots else Slot(), config):
                pairs = attend_clustered(call, stages, *choice)
            else:
                _attend_whole(replace(call, backend=call.backend.native()))
            kept, total = kept + pairs, total + every_pair
    return Result(output, kept, total)


def must_be_dense(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layouts: Sequence[Layout],
    config: SparseConfig,
    route: Route,
    scale: float | None,
    slots: Sequence[Slot],
) -> bool:
    """Whether `max_error` leaves no sample sparse. It renews the slots that are due, as `attend` otherwise would."""
    if any(slot.stale or slot.sparsity != config.sparsity for slot in slots):
        all_budgets, own_stages = budgets(query, layouts, config, route), route.backend.stages(query)
        # Choosing writes no output, so any tensor of that shape will do for one.
        samples = calls(query, key, value, query, layouts, all_budgets, route.backend, scale)
        with no_autocast(query):
            for call, slot in zip(samples, slots, strict=True):
                if not call.budget.skips_nothing:
                    current_choice(call, _stages(call, own_stages), slot, config)
    return all(slot.selection is None for slot in slots)


def calls(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    layouts: Sequence[Layout],
    all_budgets: Sequence[Budget],
    backend: Operator,
    scale: float | None,
) -> Iterator[Call]:
    """One for each sample."""
    heads, scale = query.shape[1], checked_scale(scale, query)
    for sample, (layout, budget) in enumerate(zip(layouts, all_budgets, strict=True)):
        keys, values = repeat_heads(key[sample], heads), repeat_heads(value[sample], heads)
        yield Call(
            query[sample], keys, values, output[sample], query_layout(query, layout), layout, budget, backend, scale
        )


def budgets(query: Tensor, layouts: Sequence[Layout], config: SparseConfig, route: Route) -> list[Budget]:
    """One for each sample."""
    return [
        make_budget(layout, query_layout(query, layout).packed_tokens, config, route.block_shape, route.unit_size)
        for layout in layouts
    ]


def attend_dense(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layouts: Sequence[Layout],
    backend: DenseKernel,
    scale: float | None = None,
) -> Tensor:
    """Dense attention that drops padded keys rather than mask them. Padded queries give zeros."""
    scale = checked_scale(scale, query)
    if not any(layout.padding for layout in layouts):
        return backend.dense(query, key, value, scale)
    output = _new_output(query, layouts)
    for sample, layout in enumerate(layouts):
        _attend_all(query[sample], key[sample], value[sample], output[sample], layout, backend, scale)
    return output


def _stages(call: Call, own: Stages) -> Stages:
    return own if call.key_layout.padding_bias is None else weighed_padding.WeighedPaddingStages()


def _attend_whole(call: Call) -> None:
    if call.key_layout.padding_bias is None:
        _attend_all(call.query, call.key, call.value, call.output, call.key_layout, call.backend, call.scale)
    else:
        weighed_padding.attend_all(call)


def _attend_all(
    query: Tensor, key: Tensor, value: Tensor, output: Tensor, layout: Layout, backend: DenseKernel, scale: float
) -> None:
    rows = query_layout(query, layout)
    packed = backend.dense(pack(query, rows)[None], pack(key, layout)[None], pack(value, layout)[None], scale)
    unpack(packed[0], 0, rows, output)


def query_layout(query: Tensor, layout: Layout) -> Layout:
    """A layout describes the keys. It holds for the queries too, unless there are more or fewer of them."""
    return layout if query.shape[-2] == layout.tokens else Layout(query.shape[-2])


def _new_output(query: Tensor, layouts: Sequence[Layout]) -> Tensor:
    """Token-major in memory, as the output projection that follows wants it."""
    batch, heads, tokens, head_dim = query.shape
    output = torch.empty(batch, tokens, heads, head_dim, dtype=query.dtype, device=query.device)
    for sample, layout in enumerate(layouts):
        for start, stop in layout.padding:
            output[sample, start:stop] = 0
    return output.transpose(1, 2)
