"""One request: its step, what it holds from one pass to the next, and its stats."""

import itertools
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

from torch import Tensor

from sparse_dit.config import SparseConfig
from sparse_dit.runtime import reasons
from sparse_dit.runtime.checks import KernelChecks, Kind
from sparse_dit.runtime.forecaster import Branch, why_not_forecast
from sparse_dit.runtime.holdings import Holdings
from sparse_dit.runtime.route import Route, resolve
from sparse_dit.runtime.samples import Moment, Track
from sparse_dit.runtime.schedule import Schedule
from sparse_dit.runtime.stats import Stats, Tally
from sparse_dit.runtime.steps import NamedStep

FAR_BELOW = 0.5
"""A run that achieves less than this share of the sparsity asked for gets a warning."""

NOTHING_FORECAST = (
    "skip_steps is set, but no pass was forecast. A branch must make one pass in every step, with one shape and one "
    "prompt; with SparseAttention, it must go through forecast()"
)
TWICE_A_STEP = "a guidance branch is evaluated more than once in a step, as second-order samplers do"

_TICKS = itertools.count()


class Warner:
    """Gives each warning once."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            warnings.warn(f"sparse_dit: {message}", stacklevel=2)


class OpenPasses(Protocol):
    def end(self) -> None: ...


class Run:
    """A host calls `step`, makes the step's passes, and at the end calls `close`.

    A run that is given `holdings` is a bare `set_step` loop, which nobody closes. It guesses its end, and checks that
    each pass continues the clip that it has orders for. Until `step` is called, nothing outlives a pass.
    """

    def __init__(
        self,
        config: SparseConfig,
        warn: Callable[[str], None],
        holdings: Holdings | None = None,
        measures: bool = True,
        passed: set[Kind] | None = None,
    ) -> None:
        self.config, self.warn, self.tally = config, warn, Tally()
        self.is_declared, self.holdings = holdings is None, holdings or Holdings()
        self.schedule, self.index, self.first_index = Schedule(config, None), 0, 0
        self.started_at = next(_TICKS)
        self.ended_at: int | None = None
        self.has_gone_back = False
        self.measures = measures
        """Whether to measure the error, which is of no use where nobody reads the stats."""
        self.checks = KernelChecks(set() if passed is None else passed)
        self.unmarked: OpenPasses | None = None
        """Set where the host marks no passes, so that the end of a step must end one."""
        self._routes: dict[tuple[object, ...], Route] = {}
        self._passes = self._passes_before = 0
        self._layers_seen: dict[Hashable, int] = {}
        self._layer_counts: dict[Hashable, int] = {}
        self._explained = self._in_own_pass = self._has_told_of_fault = False

    @property
    def total(self) -> int | None:
        return self.schedule.total

    @property
    def moment(self) -> Moment:
        return Moment(self.started_at, self.index, self.total, self.holdings.turn, self.is_declared)

    def step(self, named: NamedStep) -> None:
        """Say which step the next passes belong to. Naming the current step again changes nothing."""
        index, total, sigmas, handover = named
        if not self.config.skip_steps or (sigmas is None and total == self.total):
            sigmas = self.schedule.sigmas
        is_same_schedule = (total, sigmas, handover) == (self.total, self.schedule.sigmas, self.schedule.handover)
        if is_same_schedule and index == self.index:
            return
        self._end_open_pass()
        if total == self.total and index < self.index:
            self.has_gone_back = True
            if self.is_declared:
                self.compute_every_step("the sampler goes back to earlier steps")
        if not is_same_schedule:
            self._reschedule(Schedule(self.config, total, sigmas, handover, self.schedule.may_skip), index)
        self.index, self.ended_at = index, None
        self._passes, self._passes_before = 0, self._passes or self._passes_before
        self._layer_counts |= self._layers_seen
        self.tally.mark_step()
        self.holdings.next_turn(self.schedule)
        if index >= self.schedule.sparse_steps.stop or index == handover:
            self.holdings.drop_orders_if_alone()

    def next_chunk(self) -> None:
        """A long video's next chunk starts, with a schedule of its own and nothing held. The stats go on."""
        self._end_open_pass()
        self.holdings.clear()
        self.schedule = Schedule(self.config, None, may_skip=self.schedule.may_skip)

    def close(self) -> None:
        """Free what is held, and warn if the run skipped much less than the settings ask for."""
        self._end_open_pass()
        self.holdings.clear()
        self.unmarked = None
        self._tell_of_wrong_kernels(wait=True)
        self.conclude()

    def conclude(self) -> None:
        """Give the warnings of a run's end, and free nothing."""
        self._end_open_pass()
        self.ended_at = next(_TICKS) if self.ended_at is None else self.ended_at
        # A bare loop ends inside its last attention call, which must not wait.
        self._tell_of_wrong_kernels(wait=False)
        passed = [step for step in self.schedule.skipped if self.first_index + 2 <= step < self.index]
        if passed and not self.tally.forecast_passes:
            self._tell(NOTHING_FORECAST)
        if not self._explained and (shortfall := self._shortfall()):
            self.explain(shortfall)

    def stats(self) -> Stats:
        self._tell_of_wrong_kernels(wait=True)
        return self.tally.summary(self.config.sparsity)

    def forecast(self, branch: Branch) -> Any:
        """The output of a pass that is skipped. None if it is to be computed, and then given to `record`."""
        forecaster = self.holdings.forecaster
        if self.config.skip_steps and self.total is None:
            self.warn("no step is skipped, because the step is unknown. Call set_step(index, total) before each step.")
        elif forecaster.has_seen(branch, self.index):
            self.compute_every_step(TWICE_A_STEP)
        output = forecaster.forecast(branch, self.index, self.schedule) if self.index in self.schedule.skipped else None
        self.tally.forecast_passes += output is not None
        return output

    def record(self, branch: Branch, output: Any) -> Any:
        """What to use for the `output` of a computed pass: itself, unless skipped steps have left a debt."""
        if self.schedule.skipped and (reason := why_not_forecast(output)):
            self.compute_every_step(reason)
        if not self.schedule.skipped:
            return output
        return self.holdings.forecaster.record(branch, self.index, self.schedule, output)

    @contextmanager
    def own_pass(self) -> Iterator[None]:
        """Marks one computed pass, for a host whose attention calls otherwise say nothing of passes."""
        self._end_open_pass()
        self.count_pass()
        self._in_own_pass = True
        try:
            yield
        finally:
            self._in_own_pass = False
        self._end_open_pass()

    def count_pass(self) -> None:
        self.tally.computed_passes += not self._in_own_pass

    def compute_every_step(self, reason: str) -> None:
        """Give up skipping for the rest of the run, and say why."""
        if self.config.skip_steps and self.schedule.may_skip:
            self.schedule = replace(self.schedule, may_skip=False)
            if self.is_declared:
                self.holdings.forecaster.drop(lambda _: True)
            self._tell(f"every step is computed, because {reason}")

    def route(self, query: Tensor, tokens: int) -> Route:
        """For `tokens` keys. `query` is [batch, heads, any, head_dim], in the dtype that attention will run in."""
        kind = query.device, query.dtype, query.shape[1], query.shape[3], tokens
        if kind not in self._routes:
            example = query.new_empty(()).expand(*query.shape[:2], tokens, query.shape[3])
            route = self._routes[kind] = resolve(example, self.config, len(self.schedule.computed_sparse_steps))
            if self.tally.step_timer.device is None and self.total is not None:
                self.tally.step_timer.device = query.device
                self.tally.mark_step()
            if route.precision_note:
                self._tell(route.precision_note)
        return self._routes[kind]

    def count_layers(self, transformer: Hashable, layer: int) -> int | None:
        """Note that the transformer has this layer. Returns how many it showed in earlier steps, if there were any."""
        self._layers_seen[transformer] = max(self._layers_seen.get(transformer, 0), layer + 1)
        return self._layer_counts.get(transformer)

    def count_dense(self, reason: str, pairs: int | None = None, counted: bool = True, times: int = 1) -> None:
        """`pairs` is a call's batch x heads x queries x keys, where known. Only a `counted` one adds to the calls."""
        self.tally.add_dense(reason, pairs, counted, times)
        if reason in reasons.ADVICE:
            self.explain(f"attention runs dense, because {reason}. {reasons.ADVICE[reason]}".strip())
        elif reason == reasons.DENSE_STEP and not self.schedule.sparse_steps and self.config.dense_steps != "100%":
            config = self.config
            self.explain(
                f"no step of this {self.total}-step run is sparse, because dense_steps={config.dense_steps} and "
                f"dense_last_steps={config.dense_last_steps} cover them all. Lower those. If it is one stage of "
                "several, count the steps across them all"
            )

    def explain(self, message: str) -> None:
        """Warn of something that keeps calls dense. The end of the run then has nothing to add."""
        self._explained = True
        self.warn(message)

    def end_pass(self, tracks: list[Track] | None, failed: bool) -> None:
        """`tracks` are the pass's rows, if it got as far as identifying them."""
        self._passes += 1
        if self.total is None or (failed and tracks is None):
            self.holdings.clear()
        elif failed and tracks is not None:
            samples = {track.sample for track in tracks}
            self.holdings.forget(lambda track: track.sample in samples)
        elif not self.is_declared and self.index + 1 == self.total:
            self.holdings.forget_if_complete(tracks or [])
            if 0 < self._passes_before <= self._passes:
                self.conclude()

    def _reschedule(self, schedule: Schedule, index: int) -> None:
        if schedule.total != self.total:
            self.first_index = index
            if self.is_declared:
                self.holdings.clear()
        self.holdings.forget_named_branches()
        self.schedule, self._routes = schedule, {}
        asked, skipped = self.config.steps_to_skip(schedule.total or 0), len(schedule.skipped)
        if schedule.may_skip and skipped < asked:
            why = "the first two and the last run"
            if not isinstance(self.config.skip_steps, tuple):
                why = f"min_computed_steps is {self.config.min_computed_steps}, and {why}"
            message = f"{skipped} of {schedule.total} steps are skipped, not {asked}: {why}"
            self.tally.add_note(message)
            if not skipped:
                self.warn(f"the run is too short to gain by skip_steps. {message}")

    def _tell(self, message: str) -> None:
        self.tally.add_note(message)
        self.warn(message)

    def _tell_of_wrong_kernels(self, wait: bool) -> None:
        if not self._has_told_of_fault and (fault := self.checks.fault(wait)):
            self._has_told_of_fault = True
            self._tell(fault)

    def _end_open_pass(self) -> None:
        if self.unmarked is not None:
            self.unmarked.end()

    def _shortfall(self) -> str | None:
        tally, config = self.tally, self.config
        if tally.sparse_calls:
            asked = min(config.sparsity, config.early_sparsity or 1)
            achieved = tally.sparsity_known_on_host()
            if achieved is None or config.max_error is not None or achieved >= FAR_BELOW * asked:
                return None
            return (
                f"the run achieved a sparsity of {achieved:.2f} where {asked:g} was asked for, because pinned frames "
                "and exact tokens are much of the sequence, or it has few blocks. Try fewer pinned frames, or a "
                "smaller block_shape"
            )
        asked_for = [reasons.NO_SPARSITY, reasons.DENSE_STEP, reasons.DENSE_LAYER]
        asked_for += [] if config.min_tokens is None else [reasons.too_short(config.min_tokens)]
        unasked = [reason for reason in tally.dense_reasons if reason not in asked_for]
        if not unasked:
            return None
        is_short = unasked[0].startswith(reasons.TOO_SHORT)
        advice = " Dense attention is faster at this length; min_tokens=0 goes sparse regardless." if is_short else ""
        return f"no call of the run was sparse: {unasked[0]}.{advice}"
