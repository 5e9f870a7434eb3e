"""One run of denoising steps: which calls are dense, what the sparse ones hold, and the count of both."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit import backends
from sparse_dit.config import SparseConfig
from sparse_dit.core.backend import Backend
from sparse_dit.core.layout import Layout
from sparse_dit.runtime import engine, reasons
from sparse_dit.runtime.held import Held, Holder
from sparse_dit.runtime.route import Route, resolve, skips_blocks
from sparse_dit.runtime.stats import Tally

FAR_BELOW = 0.5
"""A run that achieves less than this share of the sparsity asked for gets a warning."""


class Place(NamedTuple):
    """Where in a model a call is made."""

    transformer: Hashable
    layer: int
    """The block's number, from 0."""
    layer_count: int | None = None
    name: str = ""
    """Tells apart the attention modules of one block."""


class SparseCall(NamedTuple):
    """A finished sparse call, as an observer sees it. Tensors are [batch, heads, tokens, head_dim]."""

    place: Place
    step: int
    query: Tensor
    key: Tensor
    value: Tensor
    layouts: Sequence[Layout]
    scale: float | None
    output: Tensor


Observer = Callable[[SparseCall], None]


class Warner:
    """Gives each warning once."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def __call__(self, message: str, prefix: str = "sparse_dit: ") -> None:
        if message not in self._given:
            self._given.add(message)
            warnings.warn(prefix + message, stacklevel=2)


class Run:
    """`total` is None for calls whose step nobody has told us. They hold nothing from one to the next."""

    def __init__(self, config: SparseConfig, total: int | None, index: int, tally: Tally, warn: Warner) -> None:
        self.config, self.total, self.index, self.tally, self.warn = config, total, index, tally, warn
        self.held = Held()
        self.observer: Observer | None = None
        self._sparse_steps = config.sparse_steps(total or 1)
        self._early = config.replace(sparsity=config.early_sparsity, top_p=None) if config.early_sparsity else None
        self._routes: dict[tuple[object, ...], Route] = {}
        self._calls_before_step, self._most_calls = tally.calls, 0
        self._explained = False

    def seek(self, index: int) -> None:
        assert self.total is not None
        if index == self.index:
            return
        self._most_calls = max(self._most_calls, self.tally.calls - self._calls_before_step)
        self.index, self._calls_before_step = index, self.tally.calls
        self.tally.step_timer.mark(self.tally.calls, self.tally.sparse_calls)
        if self._step_config() is None:
            self.held.clear()
        self.held.drop_expired(index, self.total)

    def next_chunk(self, total: int, index: int) -> "Run":
        """The run of a long video's next chunk. It holds nothing of this one, and goes on with its stats."""
        run = Run(self.config, total, index, self.tally, self.warn)
        run.observer, run._explained = self.observer, self._explained
        return run

    @property
    def looks_finished(self) -> bool:
        """A host's own loop does not say when it ends: take the last step to make as many calls as the busiest."""
        return self.index + 1 == self.total and 0 < self._most_calls <= self.tally.calls - self._calls_before_step

    def finish(self) -> None:
        """Free what is held, and warn if the run skipped much less than the settings ask for."""
        self.held.clear()
        if not self._explained and self.index + 1 == self.total and (shortfall := self._shortfall()):
            self.warn(shortfall)

    def route(self, query: Tensor, tokens: int) -> Route:
        """For `tokens` keys. `query` is [batch, heads, any, head_dim], in the dtype that attention will run in."""
        kind = query.device, query.dtype, query.shape[1], query.shape[3], tokens
        if kind not in self._routes:
            steps = range(self._sparse_steps.stop) if self._early and self.total else self._sparse_steps
            example = query.new_empty(()).expand(*query.shape[:2], tokens, query.shape[3])
            route = self._routes[kind] = resolve(example, self.config, len(steps))
            if self.tally.step_timer.device is None and self.total is not None:
                self.tally.step_timer.device = query.device
                self.tally.step_timer.mark(self.tally.calls, self.tally.sparse_calls)
            if route.precision_note:
                self.warn(route.precision_note)
                self.tally.add_note(route.precision_note)
        return self._routes[kind]

    def dense_reason(self, query: Tensor, tokens: int, place: Place) -> str | None:
        """Why a call on `tokens` keys runs dense, or None if it may be sparse."""
        if not skips_blocks(self.config):
            return reasons.NO_SPARSITY
        route = self.route(query, tokens)
        if route.dense_reason or tokens < route.min_tokens:
            return route.dense_reason or reasons.too_short(route.min_tokens)
        if self._step_config() is None:
            return reasons.UNKNOWN_STEP if self.total is None else reasons.DENSE_STEP
        if place.layer_count is None and self.config.counts_layers_from_the_end:
            return reasons.UNKNOWN_LAYER_COUNT
        return reasons.DENSE_LAYER if self.config.is_dense_layer(place.layer, place.layer_count or 0) else None

    def dense_backend(self, query: Tensor, tokens: int, host_has_chosen: bool = False) -> Backend | None:
        """What takes a dense call, or None to leave it to the host's own attention."""
        if self.config.precision != "native":
            route = self.route(query, tokens)
            if route.backend.precision == self.config.precision and tokens >= route.min_tokens:
                self.tally.precision = route.backend.precision
                return route.backend
        return None if host_has_chosen else backends.dense_backend(self.config.backend, query)

    def count_dense(self, reason: str, pairs: int | None = None, counted: bool = True) -> None:
        """`pairs` is the call's batch x heads x queries x keys, where that is known. `counted` is as in `attend`."""
        self.tally.add_dense(reason, pairs, counted)
        if reason in reasons.ADVICE:
            self._explain(f"attention runs dense, because {reason}. {reasons.ADVICE[reason]}".strip())

    def skips_something(self, query: Tensor, layouts: Sequence[Layout]) -> bool:
        """Whether a call that may be sparse has any block to skip."""
        config = self._step_config()
        assert config is not None
        budgets = engine.budgets(query, layouts, config, self.route(query, layouts[0].tokens))
        return not all(budget.skips_nothing for budget in budgets)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layouts: Sequence[Layout],
        scale: float | None,
        place: Place,
        samples: Callable[[], Sequence[Hashable]],
        counted: bool = True,
    ) -> Tensor:
        """A sparse call. `samples` names each batch row's sample, and is asked only if the method holds anything.

        `counted` is False for the later parts of a call that a layer makes one sample at a time.
        """
        config, route, slots = self._step_config(), self.route(query, key.shape[2]), None
        assert config is not None
        if route.method == "clustered":
            holders = (Holder(place.transformer, sample) for sample in samples())
            slots = [
                self.held.slot(holder, (place.layer, place.name), self.index, self.total or 1) for holder in holders
            ]
        result = engine.attend(query, key, value, layouts, config, route, scale, slots)
        self.tally.add_sparse(route, result, pairs_in_call(query, key), counted)
        if self.observer is not None:
            self.observer(SparseCall(place, self.index, query, key, value, layouts, scale, result.output))
        return result.output

    def _step_config(self) -> SparseConfig | None:
        """The settings of this step's sparse calls, or None if it has none."""
        if self.index in self._sparse_steps:
            return self.config
        is_early = self.total is not None and self.index < min(self._sparse_steps.start, self._sparse_steps.stop)
        return self._early if is_early else None

    def _explain(self, message: str, prefix: str = "sparse_dit: ") -> None:
        self._explained = True
        self.warn(message, prefix)

    def _shortfall(self) -> str | None:
        tally, config = self.tally, self.config
        if tally.sparse_calls:
            asked = min(config.sparsity, config.early_sparsity or 1)
            achieved = tally.sparsity_known_on_host()
            if achieved is None or achieved >= FAR_BELOW * asked:
                return None
            return (
                f"the run achieved a sparsity of {achieved:.2f} where {asked:g} was asked for, because the sequence "
                "has too few blocks to choose among. Use a smaller block_shape, or fewer pinned frames"
            )
        asked_for = [reasons.NO_SPARSITY, reasons.DENSE_STEP, reasons.DENSE_LAYER]
        asked_for += [] if config.min_tokens is None else [reasons.too_short(config.min_tokens)]
        unasked = [reason for reason in tally.dense_reasons if reason not in asked_for]
        if not unasked:
            return None
        is_short = unasked[0].startswith(reasons.TOO_SHORT)
        advice = " Dense attention is faster at this length; min_tokens=0 goes sparse regardless." * is_short
        return f"no call of the run was sparse: {unasked[0]}.{advice}"


def pairs_in_call(query: Tensor, key: Tensor) -> int:
    """Batch x heads x queries x keys of [batch, heads, tokens, head_dim] inputs."""
    return query.shape[0] * query.shape[1] * query.shape[2] * key.shape[2]


def refuse_graph_capture(query: Tensor) -> None:
    if query.device.type in ("cuda", "npu") and torch.get_device_module(query.device).is_current_stream_capturing():
        raise RuntimeError(
            "sparse attention cannot be captured in a CUDA graph or an NPU graph, because it changes from step to "
            "step. Run the transformer outside the capture, or compile with "
            "mode='max-autotune-no-cudagraphs' or the default mode"
        )
