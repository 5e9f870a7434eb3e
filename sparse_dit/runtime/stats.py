"""What a run did: its sparse and dense calls, why the dense ones were dense, and the sparsity achieved."""

import statistics
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from sparse_dit.pickling import pickled_by_name
from sparse_dit.runtime.engine import Result
from sparse_dit.runtime.error import ErrorProbe, Measurement
from sparse_dit.runtime.route import Route
from sparse_dit.runtime.step_timer import StepTimer


@pickled_by_name
@dataclass(frozen=True)
class Stats:
    """The calls of the attached self-attention layers in one run."""

    sparse_calls: int
    dense_calls: int
    dense_reasons: dict[str, int]
    """The number of dense calls for each reason."""
    requested_sparsity: float
    achieved_sparsity: float
    """Share of token pairs not computed exactly, over the sparse calls, padding excluded. 0 if there were none."""
    backend: str | None
    """What ran the sparse calls; None if there were none. The same goes for `method`."""
    method: str | None
    notes: tuple[str, ...]
    """Why `auto` passed over other back ends, or the method or the precision is not the usual one; and any fault."""
    run_sparsity: float = 0.0
    """Share of the whole run's token pairs not computed exactly, dense calls included."""
    precision: str = "native"
    """What attention was computed in: "8bit" if any call was."""
    slower: str | None = field(default=None, compare=False)
    """Set if the sparse steps took longer than the dense ones, with the setting to change."""
    computed_passes: int = 0
    """Calls of a transformer that ran. The calls and sparsities above are theirs."""
    forecast_passes: int = 0
    error: float | None = None
    """The mean of `layer_errors`; None if every call was dense in the model's own precision."""
    worst_error: float | None = None
    layer_errors: dict[int, float] = field(default_factory=dict)
    """By the layer's number: the relative L2 error of its sparse and 8-bit calls, measured on a sample of them."""
    measurements: tuple[Measurement, ...] = field(default=(), repr=False, compare=False)
    """That sample, for the package's own tools."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "measurements"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Stats(**state)))

    def to_dict(self) -> dict[str, Any]:
        """The fields, in types that JSON can hold."""
        fields = asdict(replace(self, measurements=()))
        del fields["measurements"]
        return fields | {"notes": list(self.notes), "layer_errors": {str(n): e for n, e in self.layer_errors.items()}}

    def __str__(self) -> str:
        passes = f"{self.computed_passes} computed, {self.forecast_passes} forecast"
        rows = [
            ("backend", self.backend or "-"),
            ("method", self.method or "-"),
            ("requested sparsity", f"{self.requested_sparsity:.3f}"),
            ("achieved sparsity", f"{self.achieved_sparsity:.3f}" if self.sparse_calls else "-"),
            ("run sparsity", f"{self.run_sparsity:.3f}"),
            ("precision", self.precision),
            ("sparse calls", str(self.sparse_calls)),
            ("dense calls", str(self.dense_calls)),
            *(("", f"{count}: {reason}") for reason, count in self.dense_reasons.items()),
            *([("passes", passes)] if self.forecast_passes else []),
            *([("error", self._error_text())] if self.layer_errors else []),
            *(("note", note) for note in self.notes),
            *([("slower", self.slower)] if self.slower else []),
        ]
        width = max(len(label) for label, _ in rows)
        return "\n".join(f"{label:{width}}  {text}" for label, text in rows)

    def _error_text(self) -> str:
        worst = max(self.layer_errors, key=self.layer_errors.__getitem__)
        return f"{self.error:.3f}; at worst {self.worst_error:.3f}, in layer {worst}"


class Tally:
    """The running counts. Those that the device computes stay there until `summary` reads them."""

    def __init__(self) -> None:
        self.calls = self.sparse_calls = self.computed_passes = self.forecast_passes = 0
        self.dense_reasons: Counter[str] = Counter()
        self.precision = "native"
        self.step_timer, self.probe = StepTimer(), ErrorProbe()
        self._longest = self._total_pairs = 0
        self._kept_pairs: dict[torch.device | None, Tensor | int] = {}
        self._routes: dict[tuple[str, str], None] = {}
        self._notes: dict[str, None] = {}
        # These weigh the calls against one another. They count padding too, which a dense call never reads.
        self._sparse_size = self._dense_size = self._calls_of_unknown_size = 0

    def add_sparse(self, route: Route, result: Result, size: int, counted: bool) -> None:
        # A model split over several cards has a count on each.
        device = result.kept_pairs.device if isinstance(result.kept_pairs, Tensor) else None
        self._kept_pairs[device] = self._kept_pairs.get(device, 0) + result.kept_pairs
        self._total_pairs += result.total_pairs
        self._sparse_size += size
        self._longest = max(self._longest, result.output.shape[2])
        self.calls += counted
        self.sparse_calls += counted
        self.precision = route.backend.precision
        self._routes[route.backend.name, route.method] = None
        self._notes |= dict.fromkeys(route.notes)

    def add_dense(self, reason: str, size: int | None, counted: bool = True, times: int = 1) -> None:
        self._dense_size += (size or 0) * times
        if counted:
            self.calls += times
            self.dense_reasons[reason] += times
            self._calls_of_unknown_size += times if size is None else 0

    def mark_step(self) -> None:
        self.step_timer.mark(self.calls, self.sparse_calls)

    def add_note(self, note: str) -> None:
        self._notes[note] = None

    def sparsity_known_on_host(self) -> float | None:
        """The sparsity achieved, or None if reading it would wait for the device."""
        return self._achieved() if set(self._kept_pairs) == {None} else None

    def summary(self, requested_sparsity: float) -> Stats:
        achieved, sparse_share = self._achieved(), 0.0
        if self.sparse_calls:
            # A call of unknown size is taken to be as large as the others' mean.
            size = (self._sparse_size + self._dense_size) * self.calls / (self.calls - self._calls_of_unknown_size)
            sparse_share = self._sparse_size / size
        layer_errors, measurements, not_finite = self.probe.read()
        notes = [
            f"layer {layer} had a NaN or an infinity in a call, which its error leaves out" for layer in not_finite
        ]
        return Stats(
            sparse_calls=self.sparse_calls,
            dense_calls=self.dense_reasons.total(),
            dense_reasons=dict(self.dense_reasons),
            requested_sparsity=requested_sparsity,
            achieved_sparsity=achieved,
            backend=", ".join(dict.fromkeys(backend for backend, _ in self._routes)) or None,
            method=", ".join(dict.fromkeys(method for _, method in self._routes)) or None,
            notes=(*self._notes, *notes),
            run_sparsity=achieved * sparse_share,
            precision=self.precision,
            slower=self._slower(),
            computed_passes=self.computed_passes,
            forecast_passes=self.forecast_passes,
            error=statistics.fmean(layer_errors.values()) if layer_errors else None,
            worst_error=max(layer_errors.values(), default=None),
            layer_errors=layer_errors,
            measurements=tuple(measurements),
        )

    def _slower(self) -> str | None:
        if (slowdown := self.step_timer.slowdown()) is None:
            return None
        cheaper = ", or try method='pooled'" if any(method == "clustered" for _, method in self._routes) else ""
        return (
            f"the sparse steps took {slowdown:.2f} times as long as the dense ones. "
            f"Set min_tokens above {self._longest} to leave this size dense{cheaper}"
        )

    def _achieved(self) -> float:
        kept = sum(int(pairs) for pairs in self._kept_pairs.values())
        return 1 - kept / self._total_pairs if self._total_pairs else 0.0
