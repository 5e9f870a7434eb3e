"""The stages of a sparse call, fused. Each input is gathered once, and the result lands in place."""

from dataclasses import replace

import torch
from torch import Tensor

from sparse_dit.backends.cuda import clustered, launch
from sparse_dit.backends.cuda.blocks import attend_listed
from sparse_dit.backends.cuda.precompile import precompile
from sparse_dit.backends.devices import on_device
from sparse_dit.backends.triton import keeping, ordering, scoring, selection, windows
from sparse_dit.backends.triton.ladder import ladder_errors
from sparse_dit.backends.triton.limits import find_outlier_limits
from sparse_dit.backends.triton.quantise import in_order
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import OutlierLimits
from sparse_dit.core.ladder import Ladder
from sparse_dit.core.ordering.clusters import Side
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.packing import pack, source_index, unpack
from sparse_dit.core.scoring import ScoredRows
from sparse_dit.core.selection import Gains, Ranking, Selection, count_pairs, pooled_log_mass
from sparse_dit.core.stages import Stages


class FusedStages(Stages):
    attention_chunk_tokens = 1 << 20

    def __init__(self, eight_bit: bool) -> None:
        self.eight_bit = eight_bit

    def pooled(self, call: Call) -> Tensor | int:
        return sum(self._pooled(part) for _, part in call.head_chunks())

    def _pooled(self, call: Call) -> Tensor | int:
        budget, layout = call.budget, call.query_layout
        packed = pack(call.query, layout), pack(call.key, call.key_layout), pack(call.value, call.key_layout)
        query, key, value, scale = launch.kernel_inputs(*packed, call.scale)
        in_place = len(layout.spans()) == 1 and query.dtype == call.output.dtype
        output = pack(call.output, layout) if in_place else query.new_empty(query.shape)
        with on_device(query):
            mean_query = query.new_empty(len(query), budget.rows, query.shape[2], dtype=torch.float32)
            index = in_order(*query.shape[:2], query.device)
            windows.gather_windows(query, index, budget.block_shape[0], None, mean_query, as_finite=True)
            mask, lists = selection.select(pooled_log_mass(mean_query, key, budget.block_shape[1], scale), budget)
            options = budget.block_shape[0], False, False, self.eight_bit
            attend_listed(query[None], key[None], value[None], lists, output[None], scale, *options)
        if not in_place:
            unpack(output, 0, layout, call.output)
        return count_pairs(mask[:, budget.free_rows.start : budget.free_rows.stop], budget)

    def cluster(self, query: Side, key: Side) -> tuple[Tensor, Tensor]:
        with on_device(key.tokens):
            precompile(key.tokens.device, key.tokens.dtype, key.tokens.shape[-1], self.eight_bit)
            return ordering.cluster_orders(
                *(side._replace(tokens=launch.computable(side.tokens)) for side in (query, key))
            )

    def score(self, call: Call, query_index: Tensor, key_order: Tensor) -> ScoredRows:
        with on_device(call.key):
            return scoring.score(_computable(call), query_index, key_order)

    def share_blocks(self, gains: Gains, keep: Tensor, rows: int) -> Tensor:
        with on_device(keep):
            return keeping.share_blocks(gains, keep, rows)

    def keep_groups(self, ranking: Ranking, counts: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        with on_device(share):
            return keeping.keep_groups(ranking, counts, share)

    def find_outlier_limits(self, skipped_share: Tensor, key_variance: Tensor, value_squares: Tensor) -> OutlierLimits:
        with on_device(key_variance):
            return find_outlier_limits(skipped_share, key_variance, value_squares)

    def ladder_errors(self, call: Call, order: Order, ladder: Ladder) -> Tensor:
        indices = source_index(order.query, call.query_layout), source_index(order.key, call.key_layout)
        with on_device(call.key):
            return ladder_errors(_computable(call), *indices, ladder)

    def attend(self, call: Call, order: Order, selection: Selection) -> None:
        indices = source_index(order.query, call.query_layout), source_index(order.key, call.key_layout)
        query, key, value, scale = launch.kernel_inputs(call.query, call.key, call.value, call.scale)
        computed = replace(call, query=query, key=key, value=value, scale=scale, output=call.output.to(query.dtype))
        with on_device(query):
            clustered.attend(computed, *indices, selection, self.eight_bit)
        if computed.output is not call.output:
            call.output.copy_(computed.output)


def _computable(call: Call) -> Call:
    query, key, value = map(launch.computable, (call.query, call.key, call.value))
    return replace(call, query=query, key=key, value=value)
