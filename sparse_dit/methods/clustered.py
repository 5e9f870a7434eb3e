"""`clustered`: order the tokens so that blocks hold similar ones, and let stand-ins replace the skipped blocks."""

import functools

import torch
from torch import Tensor

from sparse_dit.config import SparseConfig
from sparse_dit.core.blocks import GROUP_SIZE
from sparse_dit.core.call import Call
from sparse_dit.core.memory import within_memory
from sparse_dit.core.ordering.boxes import box_order
from sparse_dit.core.ordering.clusters import Side
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.selection import Selection
from sparse_dit.core.stages import Stages
from sparse_dit.methods.bounding import bounded_selection
from sparse_dit.methods.probing import best_order
from sparse_dit.methods.selecting import make_selection
from sparse_dit.methods.slot import Slot


def attend_clustered(call: Call, stages: Stages, order: Order, selection: Selection) -> Tensor | int:
    """Fill `call.output`, and return the query-key pairs computed."""

    def attend() -> None:
        for heads, part in call.head_chunks(stages.attention_chunk_tokens):
            if part is call:
                stages.attend(call, order, selection)
            else:
                stages.attend(part, order.of_heads(heads), selection.of_heads(heads))

    within_memory(attend, call.query, call.key)
    return len(call.query) * call.budget.pinned_pairs + selection.free_pairs


def current_choice(call: Call, stages: Stages, slot: Slot, config: SparseConfig) -> tuple[Order, Selection] | None:
    """The slot's order and selection, or None if only dense attention meets `max_error`.

    The selection is made first if the order is new, or the run has moved on to another sparsity.
    """
    return within_memory(lambda: _choose(call, stages, slot, config), call.query, call.key)


def _choose(call: Call, stages: Stages, slot: Slot, config: SparseConfig) -> tuple[Order, Selection] | None:
    order = current_order(call, stages, slot)
    if slot.sparsity != config.sparsity:
        if config.max_error is None:
            slot.selection = make_selection(call, stages, order)
        else:
            slot.selection, slot.estimate = bounded_selection(call, stages, order, config.max_error, slot.estimate)
        slot.sparsity = config.sparsity
    return None if slot.selection is None else (order, slot.selection)


def current_order(call: Call, stages: Stages, slot: Slot) -> Order:
    """The slot's order, made or renewed first if need be. Each head chooses its kind of order once."""
    if slot.order is None or slot.clustered_heads is None:
        slot.order, slot.clustered_heads = best_order(call, stages, [_clusters(call, stages), *_positional(call)])
    elif slot.stale:
        slot.order = _clusters(call, stages).for_heads(slot.clustered_heads, otherwise=slot.order)
        slot.selection = slot.sparsity = None
    slot.stale = False
    return slot.order


def _sides(call: Call) -> tuple[tuple[slice, int, int], tuple[slice, int, int]]:
    """For queries, then keys: the tokens that may move, the block size and the leaf size."""
    budget = call.budget
    query_size, key_size = budget.block_shape
    return (budget.free_queries, query_size, query_size), (budget.free_keys, key_size, GROUP_SIZE)


def raster_order(call: Call) -> Order:
    return _raster(len(call.key), call.query_layout.video_tokens, call.key_layout.video_tokens, call.key.device)


@functools.lru_cache(maxsize=8)
def _raster(heads: int, queries: int, keys: int, device: torch.device) -> Order:
    return Order(*(torch.arange(n, device=device, dtype=torch.int32).expand(heads, n) for n in (queries, keys)))


def _positional(call: Call) -> list[Order]:
    grid = call.key_layout.grid
    if grid is None:
        return [raster_order(call)]
    boxes = (box_order(grid, free.start, free.stop, *sizes, call.key.device) for free, *sizes in _sides(call))
    return [Order(*(order.expand(len(call.key), -1) for order in boxes)), raster_order(call)]


def _clusters(call: Call, stages: Stages) -> Order:
    order = Order(*(side.clone(memory_format=torch.contiguous_format) for side in raster_order(call)))
    start, sides = call.key_layout.video_start, _sides(call)
    for heads, part in call.head_chunks(stages.chunk_tokens):
        movable = (
            Side(tokens[:, start + free.start : start + free.stop], *sizes)
            for tokens, (free, *sizes) in zip((part.query, part.key), sides, strict=True)
        )
        for side, clustered, (free, _, _) in zip(order, stages.cluster(*movable), sides, strict=True):
            torch.add(clustered, free.start, out=side[heads, free])
    return order
