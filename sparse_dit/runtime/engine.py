"""One call from end to end: each sample goes through a method, or through dense attention."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sparse_dit.config import SparseConfig
from sparse_dit.core.budget import Budget, make_budget
from sparse_dit.core.call import Call
from sparse_dit.core.inputs import checked_scale, no_autocast
from sparse_dit.core.layout import Layout
from sparse_dit.core.packing import pack, repeat_heads, unpack
from sparse_dit.methods import weighed_padding
from sparse_dit.methods.clustered import attend_clustered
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
    heads = query.shape[1]
    output = _new_output(query, layouts)
    scale = checked_scale(scale, query)
    own_stages = route.backend.stages(query)
    kept: Tensor | int = 0
    total = 0
    with no_autocast(query):
        for sample, (layout, budget) in enumerate(zip(layouts, budgets(query, layouts, config, route), strict=True)):
            query_layout = _query_layout(query, layout)
            keys, values = repeat_heads(key[sample], heads), repeat_heads(value[sample], heads)
            call = Call(query[sample], keys, values, output[sample], query_layout, layout, budget, route.backend, scale)
            pairs = heads * budget.query_tokens * budget.key_tokens
            total += pairs
            stages = own_stages if layout.padding_bias is None else weighed_padding.WeighedPaddingStages()
            if budget.skips_nothing and layout.padding_bias is not None:
                weighed_padding.attend_all(call)
                kept = kept + pairs
            elif budget.skips_nothing:
                _attend_all(call.query, keys, values, call.output, layout, route.backend, scale)
                kept = kept + pairs
            elif route.method == "pooled":
                kept = kept + attend_pooled(call, stages)
            else:
                kept = kept + attend_clustered(call, stages, slots[sample] if slots else Slot(), config.sparsity)
    return Result(output, kept, total)


def budgets(query: Tensor, layouts: Sequence[Layout], config: SparseConfig, route: Route) -> list[Budget]:
    """One for each sample."""
    return [
        make_budget(layout, _query_layout(query, layout).packed_tokens, config, route.block_shape, route.unit_size)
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


def _attend_all(
    query: Tensor, key: Tensor, value: Tensor, output: Tensor, layout: Layout, backend: DenseKernel, scale: float
) -> None:
    query_layout = _query_layout(query, layout)
    packed = backend.dense(pack(query, query_layout)[None], pack(key, layout)[None], pack(value, layout)[None], scale)
    unpack(packed[0], 0, query_layout, output)


def _query_layout(query: Tensor, layout: Layout) -> Layout:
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
