"""One request: its step, what it holds from one pass to the next, and its stats."""

import itertools
import warnings
from collections.abc import Callable, Hashable
from typing import Protocol

from torch import Tensor

from sparse_dit.config import SparseConfig
from sparse_dit.runtime import reasons
from sparse_dit.runtime.holdings import Holdings
from sparse_dit.runtime.route import Route, resolve
from sparse_dit.runtime.samples import Moment, Track
from sparse_dit.runtime.schedule import Schedule
from sparse_dit.runtime.stats import Stats, Tally

FAR_BELOW = 0.5
"""A run that achieves less than this share of the sparsity asked for gets a warning."""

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
        self, config: SparseConfig, warn: Callable[[str], None], holdings: Holdings | None = None, measures: bool = True
    ) -> None:
        self.config, self.warn, self.tally = config, warn, Tally()
        self.is_declared, self.holdings = holdings is None, holdings or Holdings()
        self.schedule, self.index, self.first_index = Schedule(config, None), 0, 0
        self.started_at = next(_TICKS)
        self.ended_at: int | None = None
        self.has_gone_back = False
        self.measures = measures
        """Whether to measure the error, which is of no use where nobody reads the stats."""
        self.unmarked: OpenPasses | None = None
        """Set where the host marks no passes, so that the end of a step must end one."""
        self._routes: dict[tuple[object, ...], Route] = {}
        self._passes = self._passes_before = 0
        self._layers_seen: dict[Hashable, int] = {}
        self._layer_counts: dict[Hashable, int] = {}
        self._explained = False

    @property
    def total(self) -> int | None:
        return self.schedule.total

    @property
    def moment(self) -> Moment:
        return Moment(self.started_at, self.index, self.total, self.holdings.turn, self.is_declared)

    def step(self, index: int, total: int) -> None:
        """Say which step the next passes belong to. Naming the current step again changes nothing."""
        if (index, total) == (self.index, self.total):
            return
        self._end_open_pass()
        if total == self.total:
            self.has_gone_back |= index < self.index
        else:
            if self.is_declared:
                self.holdings.clear()
            self.schedule, self.first_index, self._routes = Schedule(self.config, total), index, {}
        self.index, self.ended_at = index, None
        self._passes, self._passes_before = 0, self._passes or self._passes_before
        self._layer_counts |= self._layers_seen
        self.tally.mark_step()
        self.holdings.next_turn(self.schedule)
        if index >= self.schedule.sparse_steps.stop:
            self.holdings.drop_orders_if_alone()

    def next_chunk(self) -> None:
        """A long video's next chunk starts, with a schedule of its own and nothing held. The stats go on."""
        self._end_open_pass()
        self.holdings.clear()
        self.schedule = Schedule(self.config, None)

    def close(self) -> None:
        """Free what is held, and warn if the run skipped much less than the settings ask for."""
        self._end_open_pass()
        self.holdings.clear()
        self.unmarked = None
        self.conclude()

    def conclude(self) -> None:
        """Give the warnings of a run's end, and free nothing."""
        self._end_open_pass()
        self.ended_at = next(_TICKS) if self.ended_at is None else self.ended_at
        if not self._explained and (shortfall := self._shortfall()):
            self.explain(shortfall)

    def stats(self) -> Stats:
        return self.tally.summary(self.config.sparsity)

    def route(self, query: Tensor, tokens: int) -> Route:
        """For `tokens` keys. `query` is [batch, heads, any, head_dim], in the dtype that attention will run in."""
        kind = query.device, query.dtype, query.shape[1], query.shape[3], tokens
        if kind not in self._routes:
            example = query.new_empty(()).expand(*query.shape[:2], tokens, query.shape[3])
            route = self._routes[kind] = resolve(example, self.config, len(self.schedule.sparse_steps))
            if self.tally.step_timer.device is None and self.total is not None:
                self.tally.step_timer.device = query.device
                self.tally.mark_step()
            if route.precision_note:
                self.warn(route.precision_note)
                self.tally.add_note(route.precision_note)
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

    def _end_open_pass(self) -> None:
        if self.unmarked is not None:
            self.unmarked.end()

    def _shortfall(self) -> str | None:
        tally, config = self.tally, self.config
        if tally.sparse_calls:
            asked = min(config.sparsity, config.early_sparsity or 1)
            achieved = tally.sparsity_known_on_host()
            if achieved is None or achieved >= FAR_BELOW * asked:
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
        advice = " Dense attention is faster at this length; min_tokens=0 goes sparse regardless." * is_short
        return f"no call of the run was sparse: {unasked[0]}.{advice}"
