"""The stages of a sparse call that an x86 CPU has a faster way to do. Tensors are [heads, tokens, head_dim]."""

from torch import Tensor

from sparse_dit.backends.x86.launch import attend
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import StandIns
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.packing import source_index
from sparse_dit.core.stages import Stages, kept_units


class X86Stages(Stages):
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
