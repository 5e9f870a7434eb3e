"""The stages of a sparse call that an x86 CPU has a faster way to do. Tensors are [heads, tokens, head_dim]."""

import torch
from torch import Tensor

from sparse_dit.backends.x86.flash import TILE_KEYS
from sparse_dit.backends.x86.launch import attend
from sparse_dit.core.blocks import count_blocks
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import StandIns, merge
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.packing import source_index
from sparse_dit.core.stages import Stages


class X86Stages(Stages):
    def attend_stand_ins(self, query: Tensor, stand_ins: StandIns, scale: float) -> tuple[Tensor, Tensor]:
        heads, rows, groups = stand_ins.bias.shape
        every_tile = query.new_ones(1, heads, rows, count_blocks(groups, TILE_KEYS), dtype=torch.bool)
        inputs = query[None], stand_ins.key[None], stand_ins.value[None], every_tile
        output, lse = attend(*inputs, (stand_ins.row_size, TILE_KEYS), scale, bias=stand_ins.bias[None])
        return output[0], lse[0]

    def merge_and_scatter(
        self, call: Call, order: Order, exact: Tensor, exact_lse: Tensor, skipped: Tensor, skipped_lse: Tensor
    ) -> None:
        places = source_index(order.query, call.query_layout)[:, call.budget.free_queries].long()
        for output, index, merged in zip(
            call.output, places, merge(exact, exact_lse, skipped, skipped_lse), strict=True
        ):
            output.index_copy_(0, index, merged)
