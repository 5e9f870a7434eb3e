"""Which of a run's calls have their error measured and their kernel checked. The others cost a dictionary look-up."""

from collections.abc import Sequence

from torch import Tensor

from sparse_dit.core.backend import Backend
from sparse_dit.core.budget import Budget
from sparse_dit.core.call import Call
from sparse_dit.core.host_copy import HostCopy
from sparse_dit.core.inputs import no_autocast
from sparse_dit.core.layout import Border, Layout
from sparse_dit.methods import checking
from sparse_dit.methods.slot import Slot
from sparse_dit.runtime import engine
from sparse_dit.runtime.checks import Kind
from sparse_dit.runtime.error import Series, error_norms
from sparse_dit.runtime.run import Run
from sparse_dit.runtime.sparse_call import SparseCall


def measure_sparse(run: Run, series: Series, call: SparseCall, output: Tensor, slots: Sequence[Slot] | None) -> None:
    is_oldest, probe = run.index in run.schedule.oldest_steps, run.tally.probe
    is_wanted = _is_wanted(run, series, is_oldest)
    # What `max_error` learns of a sample must not depend on which calls the stats happen to want. It serves the next
    # selection that is held, and there is none after the last two steps.
    learns = (
        is_oldest and call.settings.max_error is not None and run.index not in run.schedule.computed_sparse_steps[-2:]
    )
    if not is_wanted and not (learns and any(slot.awaits_measurement for slot in slots or ())):
        return
    backend = call.route.backend
    with run.tally.step_timer.aside(), no_autocast(output):
        norms = error_norms(call[:3], output, call.layouts, call.scale, backend.native(), run.index)
        for slot, own in zip(slots or (), norms, strict=False):
            if learns and slot.awaits_measurement and slot.estimate is not None:
                slot.estimate = slot.estimate._replace(measured=HostCopy(own))
        if is_wanted:
            probe.add(series, run.index, norms)
        if is_wanted and run.checks.wants(kind := _kind(series, output)):
            last = list(engine.calls(*call[:3], output, call.layouts, call.budgets, backend, call.scale))[-1]
            if (gaps := _check_sparse(last, slots[-1] if slots else None, series.layer, backend.precision)) is not None:
                run.checks.add(kind, backend, gaps)


def measure_dense(
    run: Run,
    series: Series,
    inputs: tuple[Tensor, Tensor, Tensor],
    output: Tensor,
    layouts: Sequence[Layout],
    backend: Backend,
    scale: float | None,
) -> None:
    """Of a dense call in 8 bits."""
    if not _is_wanted(run, series, is_oldest=False):
        return
    with run.tally.step_timer.aside(), no_autocast(output):
        run.tally.probe.add(series, run.index, error_norms(inputs, output, layouts, scale, backend.native(), run.index))
        if run.checks.wants(kind := _kind(series, output)):
            budgets = [
                Budget(engine.query_layout(output, each).packed_tokens, each.packed_tokens, (128, 128), Border(), 0)
                for each in layouts
            ]
            _, part = checking.two_heads(
                list(engine.calls(*inputs, output, layouts, budgets, backend, scale))[-1], series.layer
            )
            run.checks.add(kind, backend, checking.check_dense(part, backend.precision))


def _is_wanted(run: Run, series: Series, is_oldest: bool) -> bool:
    return run.measures and run.tally.probe.wants(series, None if run.total is None else run.index, is_oldest)


def _kind(series: Series, output: Tensor) -> Kind:
    return Kind(series, output.shape, output.dtype, output.device)


def _check_sparse(call: Call, slot: Slot | None, layer: int, precision: str) -> Tensor | None:
    """None for a sample that skipped nothing, or whose padding is weighed, which the definition leaves out."""
    if call.budget.skips_nothing or call.key_layout.padding_bias is not None:
        return None
    heads, part = checking.two_heads(call, layer)
    if slot is None:
        return checking.check_pooled(part, precision)
    if slot.order is None or slot.selection is None:
        return None
    return checking.check_clustered(part, slot.order.of_heads(heads), slot.selection.of_heads(heads), precision)
