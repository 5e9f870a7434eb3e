"""What a run did: its sparse and dense calls, why the dense ones were dense, and the sparsity achieved."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from sparse_dit.runtime.engine import Result
from sparse_dit.runtime.route import Route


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
    """Why `auto` passed over other back ends, or the method is not the usual one."""

    def to_dict(self) -> dict[str, Any]:
        """Every field, in types that JSON can hold."""
        return {**asdict(self), "notes": list(self.notes)}

    def __str__(self) -> str:
        rows = [
            ("backend", self.backend or "-"),
            ("method", self.method or "-"),
            ("requested sparsity", f"{self.requested_sparsity:.3f}"),
            ("achieved sparsity", f"{self.achieved_sparsity:.3f}" if self.sparse_calls else "-"),
            ("sparse calls", str(self.sparse_calls)),
            ("dense calls", str(self.dense_calls)),
            *(("", f"{count}: {reason}") for reason, count in self.dense_reasons.items()),
            *(("note", note) for note in self.notes),
        ]
        width = max(len(label) for label, _ in rows)
        return "\n".join(f"{label:{width}}  {text}" for label, text in rows)


class Tally:
    """The running counts. Those that the device computes stay there until `summary` reads them."""

    def __init__(self) -> None:
        self.sparse_calls = 0
        self.dense_reasons: Counter[str] = Counter()
        self._total_pairs = 0
        self._kept_pairs: dict[torch.device | None, Tensor | int] = {}
        self._routes: dict[tuple[str, str, tuple[str, ...]], None] = {}

    def add_work(self, route: Route, result: Result) -> None:
        # A model split over several cards has a count on each.
        device = result.kept_pairs.device if isinstance(result.kept_pairs, Tensor) else None
        self._kept_pairs[device] = self._kept_pairs.get(device, 0) + result.kept_pairs
        self._total_pairs += result.total_pairs
        self._routes[route.backend.name, route.method, route.notes] = None

    def summary(self, requested_sparsity: float) -> Stats:
        kept = sum(int(pairs) for pairs in self._kept_pairs.values())
        return Stats(
            sparse_calls=self.sparse_calls,
            dense_calls=self.dense_reasons.total(),
            dense_reasons=dict(self.dense_reasons),
            requested_sparsity=requested_sparsity,
            achieved_sparsity=1 - kept / self._total_pairs if self._total_pairs else 0.0,
            backend=", ".join(dict.fromkeys(backend for backend, _, _ in self._routes)) or None,
            method=", ".join(dict.fromkeys(method for _, method, _ in self._routes)) or None,
            notes=tuple(dict.fromkeys(note for _, _, notes in self._routes for note in notes)),
        )
