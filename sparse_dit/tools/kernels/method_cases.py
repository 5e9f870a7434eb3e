"""The two methods with everything in them, each checked against masked attention before it is timed."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch

from sparse_dit.api.attention import SparseAttention
from sparse_dit.config import SparseConfig
from sparse_dit.core import compensation
from sparse_dit.core.blocks import GROUP_SIZE, count_blocks, from_bits, split_blocks
from sparse_dit.core.budget import make_budget
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import OutlierLimits
from sparse_dit.core.operator import BlockShape
from sparse_dit.core.packing import pack, source_index, take
from sparse_dit.core.selection import with_pins
from sparse_dit.core.stages import Stages, select_pooled
from sparse_dit.methods.clustered import current_order
from sparse_dit.methods.selecting import make_selection
from sparse_dit.methods.slot import Slot
from sparse_dit.runtime.route import resolve
from sparse_dit.tools.kernels.bench import Bench, Row, worst_error
from sparse_dit.tools.kernels.runs import run_layer
from sparse_dit.tools.kernels.stage_cases import move_rows, stage_rows


def method_rows(bench: Bench, block_shape: BlockShape | None, sparsity: float) -> Iterator[Row]:
    sweep, layout = bench.sweep, bench.shape.layout
    config = SparseConfig(sparsity=sparsity, block_shape=block_shape, backend=sweep.backend)
    config = config.replace(dense_frame_rows=sweep.border, precision=sweep.precision)
    try:
        route = resolve(bench.query, config, len(config.sparse_steps(sweep.steps)))
    except ValueError as refusal:
        yield replace(bench.row("clustered", sweep.backend, block_shape or (128, 128), sparsity), note=str(refusal))
        return
    budget = make_budget(layout, layout.tokens, config, route.block_shape, route.unit_size)
    achieved = 1 - budget.kept_pairs / layout.tokens**2
    base = bench.row(route.method, route.backend.name, route.block_shape, sparsity)
    base = replace(base, precision=route.backend.precision)
    if budget.skips_nothing:
        yield replace(base, note="no block is skipped, so the call is the dense one")
        return

    query, key, value = bench.query[0], bench.key[0], bench.value[0]
    output = torch.empty(query.shape, dtype=query.dtype, device=query.device)
    call = Call(query, key, value, output, layout, layout, budget, route.backend, bench.shape.head_dim**-0.5)
    stages = route.backend.stages(query)
    if "methods" in sweep.parts:
        for method in dict.fromkeys((route.method, "pooled")):
            least = route.min_tokens if method == route.method else route.backend.break_even(bench.query, None)
            note = f"by default, dense below {least} tokens" if layout.tokens < least else ""
            error = (_pooled_error if method == "pooled" else _clustered_error)(bench, _last_head(call), stages)
            row = replace(base, name=method, achieved_sparsity=achieved, error=error, note=note)
            yield _whole_call(bench, row, config.replace(method=method, min_tokens=0, dense_layers=0))
    if "stages" in sweep.parts and route.method == "clustered":
        forms = {"fused": stages, "plain": Stages()} if route.backend.name == "triton" else {"plain": stages}
        for form, chosen in forms.items():
            # The plain stages give whole blocks to an operator that takes no units.
            whole = replace(call, budget=replace(budget, unit_size=None)) if chosen is not stages else call
            error = _clustered_error(bench, _last_head(whole), chosen)
            yield from stage_rows(
                bench, replace(base, implementation=f"{route.backend.name}, {form}", error=error), whole, chosen
            )
        yield from move_rows(bench, base, call, stages)


def _whole_call(bench: Bench, row: Row, config: SparseConfig) -> Row:
    """The mean over one layer's sparse calls in a run, with one call a step: guidance would halve the ordering."""
    total, inputs = bench.sweep.steps, (bench.query, bench.key, bench.value)
    steps = config.sparse_steps(total)[: 1 if config.method == "pooled" else None]
    run = functools.partial(run_layer, SparseAttention(config), inputs, bench.shape.layout, steps, total, 1)
    if not row.wrong:
        run()
    return bench.timed(row, run, calls_within=len(steps))


def _last_head(call: Call) -> Call:
    return list(call.head_chunks(1))[-1][1]


def _pooled_error(bench: Bench, call: Call, stages: Stages) -> float:
    free = call.budget.free_queries
    query, key, value = (pack(x, call.key_layout) for x in (call.query, call.key, call.value))
    mask = select_pooled(query, key, call)
    probes, expected, _ = bench.masked(query[:, free], key, value, mask, call.budget.block_shape)
    stages.pooled(call)
    return worst_error(pack(call.output, call.query_layout)[:, free], probes, expected)


def _clustered_error(bench: Bench, call: Call, stages: Stages) -> float:
    """Against masked attention on the blocks that the call chose, with its stand-ins merged in float32."""
    budget, order = call.budget, current_order(call, stages, Slot())
    selection = make_selection(call, stages, order)
    stages.attend(call, order, selection)
    query_index = source_index(order.query, call.query_layout)[:, budget.free_queries]
    key_index, row_size = source_index(order.key, call.key_layout), budget.block_shape[0]
    query = take(call.query, query_index).cpu().float()
    key, value = (take(tokens, key_index).cpu().float() for tokens in (call.key, call.value))
    keys, values = (compensation.in_groups(tokens, budget.free_keys) for tokens in (key, value))
    kept = from_bits(selection.bits.cpu(), keys.mean.shape[1])
    pins = budget.free_keys.start // GROUP_SIZE, count_blocks(budget.key_tokens - budget.free_keys.stop, GROUP_SIZE)
    probes, exact, exact_lse = bench.masked(query, key, value, with_pins(kept, *pins), (row_size, GROUP_SIZE))

    limits = OutlierLimits(*(part.cpu() for part in selection.limits))
    stand_ins = compensation.summarise(
        split_blocks(query, row_size), query.shape[1], keys, values, kept, limits, call.scale
    )
    stand_ins = stand_ins._replace(
        bias=stand_ins.bias[:, probes // row_size], damping=stand_ins.damping[:, probes], row_size=1
    )
    skipped, skipped_lse = compensation.attend_stand_ins(query[:, probes], stand_ins, call.scale)
    skipped = compensation.add_first_order(skipped, query[:, probes], stand_ins)
    expected = compensation.merge(exact, exact_lse, skipped, skipped_lse, compensation.find_value_range(value))
    return worst_error(take(call.output, query_index), probes, expected)
