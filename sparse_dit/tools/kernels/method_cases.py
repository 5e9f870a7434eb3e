"""The two methods with everything in them, and the default one stage by stage."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from sparse_dit.config import SparseConfig
from sparse_dit.core.budget import make_budget
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import StandIns, merge
from sparse_dit.core.operator import BlockShape
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.packing import pack, source_index, take
from sparse_dit.core.stages import Plan, Stages, select_pooled
from sparse_dit.methods.clustered import current_order
from sparse_dit.methods.slot import Slot
from sparse_dit.runtime import engine
from sparse_dit.runtime.route import Route, resolve
from sparse_dit.tools.kernels.bench import Bench, Row, worst_error


def method_rows(bench: Bench, block_shape: BlockShape | None, sparsity: float) -> Iterator[Row]:
    sweep, layout = bench.sweep, bench.shape.layout
    config = SparseConfig(sparsity=sparsity, block_shape=block_shape, backend=sweep.backend)
    config = config.replace(dense_frame_rows=sweep.border)
    try:
        route = resolve(bench.query, config, len(config.sparse_steps(sweep.steps)))
    except ValueError as refusal:
        yield replace(bench.row("clustered", sweep.backend, block_shape or (128, 128), sparsity), note=str(refusal))
        return
    budget = make_budget(layout, layout.tokens, config, route.block_shape)
    achieved = 1 - budget.kept_pairs / layout.tokens**2
    base = bench.row(route.method, route.backend.name, route.block_shape, sparsity)
    if budget.overdrawn:
        yield replace(base, note=f"impossible: the pins allow at most {achieved:.3f}")
        return
    if budget.skips_nothing:
        yield replace(base, note="no block is skipped, so the call is the dense one")
        return

    query, key, value = bench.query[0], bench.key[0], bench.value[0]
    output = torch.empty(query.shape, dtype=query.dtype, device=query.device)
    call = Call(query, key, value, output, layout, layout, budget, route.backend, bench.shape.head_dim**-0.5)
    stages = route.backend.stages()
    if "methods" in sweep.parts:
        for method in dict.fromkeys((route.method, "pooled")):
            least = route.min_tokens if method == route.method else route.backend.break_even(bench.query, None)
            note = f"by default, dense below {least} tokens" if layout.tokens < least else ""
            error = (_pooled_error if method == "pooled" else _clustered_error)(bench, _last_head(call), stages)
            row = replace(base, name=method, achieved_sparsity=achieved, error=error, note=note)
            yield _whole_call(bench, row, config, route._replace(method=method))
    if "stages" in sweep.parts and route.method == "clustered":
        forms = {"plain": Stages()} if type(stages) is Stages else {"fused": stages, "plain": Stages()}
        for form, chosen in forms.items():
            row = replace(base, implementation=f"{route.backend.name}, {form}")
            yield from _stage_rows(
                bench, replace(row, error=_clustered_error(bench, _last_head(call), chosen)), call, chosen
            )


def _whole_call(bench: Bench, row: Row, config: SparseConfig, route: Route) -> Row:
    """The mean over one layer's sparse calls in a run, with one call a step: guidance would halve the ordering."""
    total, layouts = bench.sweep.steps, [bench.shape.layout]
    steps = config.sparse_steps(total)
    steps = steps[:1] if route.method == "pooled" else steps

    def run() -> None:
        slot = Slot()
        for step in steps:
            slot.advance(step, total)
            engine.attend(bench.query, bench.key, bench.value, layouts, config, route, slots=[slot])

    return bench.timed(row, run, calls_within=len(steps))


def _stage_rows(bench: Bench, row: Row, call: Call, stages: Stages) -> Iterator[Row]:
    slot = Slot()
    order = current_order(call, stages, slot)
    parts = [(part, order.of_heads(heads)) for heads, part in call.head_chunks(stages.chunk_tokens)]
    plans = [stages.plan(*part) for part in parts]

    def renew() -> None:
        slot.stale = True
        current_order(call, stages, slot)

    def each(stage: Callable[[Call, Order, Plan], object]) -> None:
        for (part, part_order), plan in zip(parts, plans, strict=True):
            stage(part, part_order, plan)

    def kernel(part: Call, _: Order, plan: Plan) -> None:
        part.attend_blocks(plan.query, plan.key, plan.value, plan.mask, lse=True)

    def timed(name: str, function: Callable[[], object]) -> Row:
        return bench.timed(replace(row, name=f"stage: {name}"), function, whole=False)

    yield timed("first order", lambda: current_order(call, stages, Slot()))
    yield timed("renewed order", renew)
    yield timed("selection", functools.partial(each, lambda part, part_order, _: stages.plan(part, part_order)))
    exact = timed("kernel", functools.partial(each, kernel))
    together = timed("kernel + compensation", functools.partial(each, stages.execute))
    yield from (exact, together)
    if exact.latency_ms is not None and together.latency_ms is not None:
        extra_ms = together.latency_ms - exact.latency_ms
        yield replace(row, name="stage: compensation", latency_ms=extra_ms, note="the difference of the two above")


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
    order = current_order(call, stages, Slot())
    plan = stages.plan(call, order)
    stages.execute(call, order, plan)
    output = take(call.output, source_index(order.query, call.query_layout))
    if plan.query.shape != output.shape:
        output = output[:, call.budget.free_queries]
    probes, exact, lse = bench.masked(plan.query, plan.key, plan.value, plan.mask, call.budget.block_shape)
    rows = probes // call.budget.block_shape[0]
    key, value, bias, shift, slope = (x.cpu() for x in plan.stand_ins)
    stand_ins = StandIns(key, value, bias[:, rows], shift[:, rows], slope)
    return worst_error(output, probes, merge(plan.query.cpu()[:, probes].float(), exact, lse, stand_ins, 1, call.scale))
