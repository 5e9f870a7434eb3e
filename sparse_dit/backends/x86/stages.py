"""The stages of a sparse call that an x86 CPU has a faster way to do. Tensors are [heads, tokens, head_dim]."""

import torch
from torch import Tensor

from sparse_dit.backends.x86.launch import attend
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import StandIns
from sparse_dit.core.ordering.clusters import Side, cluster_orders
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.packing import source_index
from sparse_dit.core.stages import Stages, kept_units


class X86Stages(Stages):
    def cluster(self, query: Side, key: Side) -> tuple[Tensor, Tensor]:
        return cluster_orders(query, key, packed_argsort)

    def attend_free_rows(
        self,
        call: Call,
        order: Order,
        query: Tensor,
        rows: Tensor,
        key: Tensor,
        value: Tensor,
        kept: Tensor,
        stand_ins: StandIns,
    ) -> None:
        """The stand-ins and the kept keys share one softmax, so there is nothing to merge."""
        budget = call.budget
        places = source_index(order.query, call.query_layout)[:, budget.free_queries].long()
        inputs = query[None], key[None], value[None], kept_units(kept, budget)[None]
        output, _ = attend(*inputs, (budget.block_shape[0], budget.unit), call.scale, stand_ins=stand_ins)
        for target, index, result in zip(call.output, places, output[0], strict=True):
            target.index_copy_(0, index, result)


def packed_argsort(heights: Tensor) -> Tensor:
    """`stable_argsort` of float32 with no NaN, some five times as fast: NumPy sorts integers with vector instructions.

    Each integer holds a height's bits above its position, which breaks the ties.
    """
    # Adding zero makes -0 equal to 0. A negative float's other bits count the wrong way, so they are flipped.
    bits = (heights + 0.0).view(torch.int32)
    ascending = bits ^ (bits >> 31 & 0x7FFF_FFFF)
    packed = ascending.long() << 32 | torch.arange(heights.shape[-1], device=heights.device)
    packed.numpy().sort()
    return packed & 0xFFFF_FFFF
