"""One call of a transformer, and the one place that decides whether an attention call in it is dense or sparse."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dit import backends
from sparse_dit.config import SparseConfig
from sparse_dit.core.backend import Backend
from sparse_dit.core.inputs import autocast_example, autocast_inputs
from sparse_dit.core.layout import Layout
from sparse_dit.runtime import engine, reasons
from sparse_dit.runtime.error import Series
from sparse_dit.runtime.forecaster import Branch
from sparse_dit.runtime.measuring import measure_dense, measure_sparse
from sparse_dit.runtime.orders import Key
from sparse_dit.runtime.padding import is_weighed
from sparse_dit.runtime.route import Route, skips_blocks
from sparse_dit.runtime.run import TWICE_A_STEP, Run
from sparse_dit.runtime.samples import Rows, Track
from sparse_dit.runtime.sparse_call import Outcome, SparseCall

LEAST_NOISE = 0.02
"""Latents that drift this much further in the first step than a flow would take them have been given fresh noise."""

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor | None]
"""Takes query, key, value and mask as SDPA does. None leaves the call to the host's own kernel."""


class Place(NamedTuple):
    """Where in a transformer a call is made."""

    layer: int
    """The block's number, from 0."""
    module: Hashable = None
    """Tells apart the attention modules of one block."""
    layer_count: int | None = None


class Shards(NamedTuple):
    """Under context parallelism a rank has a piece of the sequence, and must trade heads for the rest."""

    ranks: int
    """How many pieces the call's sequence is one of."""
    on_whole: Callable[[Attend], Tensor | None]
    """Makes the trade, calls its argument on the whole sequence, and trades back."""


class Details(NamedTuple):
    """What a host says of an attention call, beside its tensors and its place."""

    layouts: Callable[[int, int, Tensor | None], Sequence[Layout] | str]
    """From the batch, the number of keys and the mask: a layout for each row, or the reason that there is none."""
    mask: Tensor | None = None
    scale: float | None = None
    has_kernel: bool = False
    """The user has chosen a dense kernel, which then takes the dense calls even on an NPU."""
    row: int | None = None
    """Where a layer calls attention once for each batch row: which row this is."""
    shards: Shards | None = None


class Pass:
    """A host makes one, hands it the calls, and ends it. `describe` is asked of the batch only if anything is held."""

    def __init__(
        self,
        run: Run,
        transformer: Hashable,
        describe: Callable[[], Rows],
        needs_past: bool = False,
    ) -> None:
        """`needs_past` follows the rows through dense steps too, as rows without names need: see `samples`."""
        self.run, self.transformer = run, transformer
        self.describe, self._needs_past = describe, needs_past
        self.visits: Counter[Place] = Counter()
        self.all_dense: tuple[str, int] | None = None
        """If the first call went to the host's kernel, as every call no longer than it will: why, and its pairs."""
        self._rows: Rows | None = None
        self._tracks: list[Track] | None = None

    def end(self, failed: bool = False) -> None:
        if not failed and self._rows is not None:
            self._samples()
        self.run.end_pass(self._tracks, failed)

    def forecast(self, can_skip: bool = True) -> Any:
        """The pass's output, if its step is skipped. None if it is to be computed, and then given to `record`."""
        run = self.run
        if run.schedule.skipped:
            tracks, levels = self._identified(), run.schedule.noise_levels
            if any(track.repeats for track in tracks):
                run.compute_every_step(TWICE_A_STEP)
            # A flow moves its latents about as far as its noise level falls. Later steps may change them more.
            elif run.index == 1 and any(
                LEAST_NOISE + 4 * (levels[0] - levels[1]) ** 2 < track.drift < math.inf for track in tracks
            ):
                run.compute_every_step("the sampler adds noise in each step, which a forecast cannot follow")
        output = run.forecast(self._branch()) if can_skip else None
        if output is None:
            run.count_pass()
        return output

    def record(self, output: Any) -> Any:
        """What to use for the `output` of the computed pass: itself, unless skipped steps have left a debt."""
        return self.run.record(self._branch(), output)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, place: Place, details: Details) -> Tensor | None:
        """The output of a call on [batch, heads, tokens, head_dim], or None to leave it to the host's own kernel."""
        _refuse_graph_capture(query)
        is_first = not self.visits
        self.visits[place] += 1
        ranks = details.shards.ranks if details.shards else 1
        example, tokens = autocast_example(query), key.shape[2] * ranks
        reason = self._dense_reason(example, tokens, place)
        dense_backend = self._dense_backend(example, tokens, details.has_kernel)
        if is_first and (reason in (None, reasons.DENSE_LAYER) or (reason == reasons.DENSE_STEP and self._needs_past)):
            self._start_sketch(self.run.route(example, tokens))
        if reason is not None:
            pairs = _pairs(query, key) * ranks
            self.run.count_dense(reason, pairs, counted=not details.row)
            if dense_backend is None:
                if is_first and reason != reasons.DENSE_LAYER:
                    self.all_dense = reason, pairs
                return None

        def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor | None:
            inputs, whole, backend = autocast_inputs(query, key, value), details._replace(mask=mask), dense_backend
            if reason is None:
                if isinstance(output := self._attend_sparse(*inputs, place, whole, is_first), Tensor):
                    return output
                self.run.count_dense(output, _pairs(query, key), counted=not details.row)
                if output == reasons.OVER_MAX_ERROR:
                    backend = self._native_backend(example, details.has_kernel)
            return None if backend is None else self._attend_dense(inputs, place, whole, backend)

        return details.shards.on_whole(attend) if details.shards else attend(query, key, value, details.mask)

    def _dense_reason(self, query: Tensor, tokens: int, place: Place) -> str | None:
        """Why a call on `tokens` keys runs dense whatever its layout, or None if it may be sparse."""
        run, config = self.run, self.run.config
        layer_count = place.layer_count or run.count_layers(self.transformer, place.layer)
        if not skips_blocks(config):
            return reasons.NO_SPARSITY
        route = run.route(query, tokens)
        if route.dense_reason or tokens < route.min_tokens:
            return route.dense_reason or reasons.too_short(route.min_tokens)
        if run.index not in run.schedule.sparse_steps:
            return reasons.UNKNOWN_STEP if run.total is None else reasons.DENSE_STEP
        if layer_count is None and config.counts_layers_from_the_end:
            return reasons.UNKNOWN_LAYER_COUNT
        return reasons.DENSE_LAYER if config.is_dense_layer(place.layer, layer_count or 0) else None

    def _dense_backend(self, query: Tensor, tokens: int, has_kernel: bool) -> Backend | None:
        """What takes a dense call, or None to leave it to the host."""
        config = self.run.config
        if config.precision != "native":
            route = self.run.route(query, tokens)
            if route.backend.precision == config.precision and tokens >= route.min_tokens:
                self.run.tally.precision = route.backend.precision
                return route.backend
        return self._native_backend(query, has_kernel)

    def _native_backend(self, query: Tensor, has_kernel: bool) -> Backend | None:
        return None if has_kernel else backends.dense_backend(self.run.config.backend, query)

    def _attend_dense(
        self, inputs: tuple[Tensor, Tensor, Tensor], place: Place, details: Details, backend: Backend
    ) -> Tensor | None:
        """None if the call has a mask that only the host's kernel can apply."""
        batch, _, tokens, _ = inputs[1].shape
        layouts = details.layouts(batch, tokens, details.mask)
        if isinstance(layouts, str) and details.mask is None:
            layouts = [Layout(tokens)] * batch
        if isinstance(layouts, str) or is_weighed(layouts):
            return None
        output = engine.attend_dense(*inputs, layouts, backend, details.scale)
        if backend.precision != "native":
            series = Series(self.transformer, place.layer, place.module, 0.0)
            measure_dense(self.run, series, inputs, output, layouts, backend, details.scale)
        return output

    def _attend_sparse(
        self, query: Tensor, key: Tensor, value: Tensor, place: Place, details: Details, is_first: bool
    ) -> Tensor | str:
        """The output, or the reason that the call is dense after all."""
        run, settings = self.run, self.run.schedule.settings(self.run.index)
        assert settings is not None
        route, layouts = run.route(query, key.shape[2]), details.layouts(len(query), key.shape[2], details.mask)
        if isinstance(layouts, str):
            return layouts
        if is_weighed(layouts):
            # Such padding joins through the plain stages, which need a log-sum-exp and choose whole blocks.
            route = route._replace(backend=backends.load(route.backend.name), unit_size=None)
            if not route.backend.has_lse:
                return reasons.UNSUPPORTED_MASK
        budgets = engine.budgets(query, layouts, settings, route)
        if all(budget.skips_nothing for budget in budgets):
            return reasons.NOTHING_SKIPPED
        call = SparseCall(query, key, value, layouts, settings, route, details.scale, budgets)
        if route.method != "clustered":
            result, slots = call.attend(None)
        else:
            guessed = self._attend_on_a_guess(call, place, details.row) if is_first else None
            result, slots = guessed or self._attend_with(call, self._keys(call, place, details.row, self._samples()))
        if result is None:
            return reasons.OVER_MAX_ERROR
        run.tally.add_sparse(route, result, _pairs(query, key), counted=not details.row)
        series = Series(self.transformer, place.layer, place.module, settings.sparsity)
        measure_sparse(run, series, call, result.output, slots)
        return result.output

    def _attend_on_a_guess(self, call: SparseCall, place: Place, row: int | None) -> Outcome | None:
        """Waiting for the sketch first would leave the device idle. So attend as the likely samples, then check."""
        rows, holdings = self._rows, self.run.holdings
        if self._tracks is not None or rows is None or rows.sketch is None or rows.sketch.has_arrived:
            return None
        if (guess := holdings.samples.likely(rows, self.run.moment)) is None:
            return None
        keys = self._keys(call, place, row, guess)
        saved = holdings.orders.save(keys)
        outcome = self._attend_with(call, keys)
        if self._samples() == guess:
            return outcome
        holdings.orders.restore(saved)
        return None

    def _attend_with(self, call: SparseCall, keys: list[Key]) -> Outcome:
        run = self.run
        return call.attend([run.holdings.orders.slot(key, run.index, run.schedule) for key in keys])

    def _keys(self, call: SparseCall, place: Place, row: int | None, samples: list[int]) -> list[Key]:
        return call.keys(self.transformer, place, self.visits[place], row, samples)

    def _start_sketch(self, route: Route) -> None:
        """In the first call, so that the copy has arrived by the time that a sparse layer needs it."""
        if route.method == "clustered" and self._rows is None and self.run.schedule.sparse_steps:
            self._rows = self.describe()

    def _branch(self) -> Branch:
        return Branch(self.transformer, tuple(track.number for track in self._tracks or ()))

    def _samples(self) -> list[int]:
        return [track.sample for track in self._identified()]

    def _identified(self) -> list[Track]:
        if self._tracks is None:
            self._rows = self._rows or self.describe()
            self._tracks = self.run.holdings.identify(self._rows, self.run.moment)
        return self._tracks


def short_below(config: SparseConfig, query: Tensor) -> int:
    """The length below which every call on such heads is sure to go to the host's own kernel; 0 if none is."""
    return backends.least_break_even(query) if config.min_tokens is None and config.backend == "auto" else 0


def _pairs(query: Tensor, key: Tensor) -> int:
    return query.shape[0] * query.shape[1] * query.shape[2] * key.shape[2]


def _refuse_graph_capture(query: Tensor) -> None:
    if query.device.type in ("cuda", "npu") and torch.get_device_module(query.device).is_current_stream_capturing():
        raise RuntimeError(
            "sparse attention cannot be captured in a CUDA graph or an NPU graph, because it changes from step to "
            "step. Run the transformer outside the capture, or compile with "
            "mode='max-autotune-no-cudagraphs' or the default mode"
        )
