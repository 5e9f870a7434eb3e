"""The stages of a sparse call, fused. Each input is gathered once, and the result lands in place."""

from dataclasses import replace

from torch import Tensor

from sparse_dit.backends.cuda import launch
from sparse_dit.backends.cuda.launch import on_device
from sparse_dit.backends.cuda.planning import FusedPlan, choose, make_plan
from sparse_dit.backends.cuda.precompile import precompile
from sparse_dit.backends.cuda.probes import probe_errors
from sparse_dit.backends.triton import ordering
from sparse_dit.core.budget import Budget
from sparse_dit.core.call import Call
from sparse_dit.core.ordering.clusters import Side
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.packing import pack, source_index, unpack
from sparse_dit.core.selection import count_pairs, pooled_log_mass
from sparse_dit.core.stages import Plan, Stages


class FusedStages(Stages):
    chunk_tokens = 1 << 20

    def pooled(self, call: Call) -> Tensor | int:
        budget, layout = call.budget, call.query_layout
        packed = pack(call.query, layout), pack(call.key, call.key_layout), pack(call.value, call.key_layout)
        query, key, value, scale = launch.kernel_inputs(*packed, call.scale)
        in_place = len(layout.spans()) == 1 and query.dtype == call.output.dtype
        output = pack(call.output, layout) if in_place else query.new_empty(query.shape)
        with on_device(query):
            log_mass = pooled_log_mass(query, key, budget.block_shape, scale)
            mask, lists = choose(log_mass, log_mass, budget, budget.free_rows)
            launch.attend_tiles(query[None], key[None], value[None], output[None], lists, scale)
        if not in_place:
            unpack(output, 0, layout, call.output)
        return _count_pairs(mask, budget)

    def cluster(self, query: Side, key: Side) -> tuple[Tensor, Tensor]:
        with on_device(key.tokens):
            precompile(key.tokens.device, key.tokens.dtype, key.tokens.shape[-1])
            return ordering.cluster_orders(
                *(side._replace(tokens=launch.computable(side.tokens)) for side in (query, key))
            )

    def probe_errors(self, call: Call, query_index: Tensor, key_index: Tensor, probes: Tensor) -> Tensor:
        with on_device(call.query):
            return probe_errors(_for_kernels(call), query_index, key_index, probes)

    def plan(self, call: Call, order: Order) -> FusedPlan:
        """Unlike the plain plan, this has the rows of the border too: alone, they would leave most of the GPU idle."""
        indices = source_index(order.query, call.query_layout), source_index(order.key, call.key_layout)
        with on_device(call.query):
            return make_plan(_for_kernels(call), *indices, call.budget.free_rows)

    def execute(self, call: Call, order: Order, plan: Plan) -> Tensor | int:
        assert isinstance(plan, FusedPlan)
        output = call.output.to(plan.query.dtype)
        with on_device(output):
            plan.run(output)
        if output is not call.output:
            call.output.copy_(output)
        return _count_pairs(plan.mask, call.budget)


def _for_kernels(call: Call) -> Call:
    query, key, value, scale = launch.kernel_inputs(call.query, call.key, call.value, call.scale)
    return replace(call, query=query, key=key, value=value, scale=scale)


def _count_pairs(mask: Tensor, budget: Budget) -> Tensor | int:
    return count_pairs(mask[:, budget.free_rows.start : budget.free_rows.stop], budget)
