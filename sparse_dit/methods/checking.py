"""How far a back end's output is from the definition of the same call, under the same selection.

A hard layer is far from dense attention, but as close to the definition as any other. Only a wrong kernel is not.
"""

from dataclasses import replace

import torch
from torch import Tensor

from sparse_dit.core.blocks import GROUP_SIZE, from_bits, stretch
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import find_value_range
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.packing import pack, source_index, take
from sparse_dit.core.sampled_rows import Probes, SampledRows, pick_probes, probe_places
from sparse_dit.core.selection import Selection, with_pins
from sparse_dit.core.stages import select_pooled
from sparse_dit.core.windows import finite, gather_windows
from sparse_dit.methods.clustered import raster_order

PROBES = 64
ROUNDING = {"native": (0.02, 0.01), "8bit": (0.08, 0.03)}
"""The relative gap that rounding can explain: a fixed part, and a part for each unit of the logits' size."""


def two_heads(call: Call, turn: int) -> tuple[slice, Call]:
    """The last head, where a wrong offset shows most, and one other that changes with `turn`."""
    last = len(call.query) - 1
    first = turn % max(last, 1)
    heads = slice(first, None, max(last - first, 1))
    return heads, replace(call, **{name: getattr(call, name)[heads] for name in ("query", "key", "value", "output")})


def check_clustered(call: Call, order: Order, selection: Selection, precision: str) -> Tensor:
    """Float32 [heads, 2]: the relative gap that a quarter of the probes exceed, and what rounding can explain."""
    budget, free = call.budget, call.budget.free_groups
    probes, places, rows = _sample(call, order)
    index = source_index(order.query, call.query_layout)[:, budget.free_queries]
    _, mean, variance = gather_windows(finite(call.query), index, budget.block_shape[0])
    rows.add_stand_ins((variance + mean.square()).index_select(1, probes.row), selection.limits)
    kept = from_bits(selection.bits, free.stop - free.start).index_select(1, probes.row)
    expected = _outputs(rows, with_pins(kept, free.start, rows.groups - free.stop))
    low, high = find_value_range(rows.value.tokens)
    return _gaps(call, places, expected.clamp(low[:, None], high[:, None]), precision)


def check_pooled(call: Call, precision: str) -> Tensor:
    """As `check_clustered`."""
    probes, places, rows = _sample(call, raster_order(call))
    mask = select_pooled(pack(call.query, call.query_layout), pack(call.key, call.key_layout), call)
    kept = stretch(mask.index_select(1, probes.row), call.budget.block_shape[1] // GROUP_SIZE)
    return _gaps(call, places, _outputs(rows, kept[..., : rows.groups]), precision)


def check_dense(call: Call, precision: str) -> Tensor:
    """As `check_clustered`."""
    _, places, rows = _sample(call, raster_order(call))
    kept = places.new_ones(*places.shape, rows.groups, dtype=torch.bool)
    return _gaps(call, places, _outputs(rows, kept), precision)


def _sample(call: Call, order: Order) -> tuple[Probes, Tensor, SampledRows]:
    """In float32 and plain torch, which share nothing with the back end. The places are the probes' in the sequence."""
    places = probe_places(call, order, probes := pick_probes(call, PROBES))
    return probes, places, SampledRows(call, gather_windows, take(call.query, places).float(), order.key)


def _outputs(rows: SampledRows, kept: Tensor) -> Tensor:
    """[heads, probes, head_dim] under the one selection [heads, probes, groups]."""
    return rows.outputs(kept.transpose(0, 1)[:, :, None])[:, :, 0].transpose(0, 1)


def _gaps(call: Call, places: Tensor, expected: Tensor, precision: str) -> Tensor:
    # Where the definition itself is not finite, the inputs are to blame.
    sizes, gaps = expected.norm(dim=-1), (take(call.output, places) - expected).norm(dim=-1)
    typical = finite(sizes).mean(1, keepdim=True).clamp(min=1e-30)
    gaps = torch.where(sizes < torch.inf, (gaps / torch.maximum(sizes, typical)).nan_to_num(torch.inf, torch.inf), 0.0)

    key = pack(call.key, call.key_layout)
    query_squares, key_squares = (
        finite(each).float().square().mean(1) for each in (take(call.query, places), key[:, :: key.shape[1] // 256 | 1])
    )
    logit_size = (query_squares * key_squares).sum(-1).sqrt() * abs(call.scale)
    fixed, per_unit = ROUNDING[precision]
    return torch.stack([gaps.sort(1).values[:, gaps.shape[1] * 3 // 4], fixed + per_unit * logit_size], dim=1)
