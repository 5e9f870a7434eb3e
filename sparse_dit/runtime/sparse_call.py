"""An attention call that its step, its layer and its layout all allow to be sparse."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from sparse_dit.config import SparseConfig
from sparse_dit.core.budget import Budget
from sparse_dit.core.layout import Layout
from sparse_dit.methods.slot import Slot
from sparse_dit.runtime import engine
from sparse_dit.runtime.orders import Key, spans_of
from sparse_dit.runtime.route import Route


class Outcome(NamedTuple):
    result: engine.Result | None
    """None if every sample must be dense to meet `max_error`."""
    slots: Sequence[Slot] | None


class SparseCall(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    layouts: Sequence[Layout]
    settings: SparseConfig
    route: Route
    scale: float | None
    budgets: Sequence[Budget]

    def attend(self, slots: Sequence[Slot] | None) -> Outcome:
        if slots and self.settings.max_error is not None and engine.must_be_dense(*self[:7], slots):
            return Outcome(None, slots)
        return Outcome(engine.attend(*self[:7], slots), slots)

    def keys(self, transformer: Hashable, place: Hashable, turn: int, row: int | None, samples: list[int]) -> list[Key]:
        """A key for each row of the call. Calls at one place, as for groups of heads, differ by their `turn`.

        `samples` has one for each row of the pass. `row` is the first of this call, if it has only some of them.
        """
        batch = len(self.query)
        which: list[Hashable] = [(place, turn)] * batch
        if row is not None:
            samples, which = [samples[(row + each) % len(samples)] for each in range(batch)], [place] * batch
        elif samples[:batch] * (len(samples) // batch) != samples:
            # The layer has regrouped the batch. Fewer whole branches, as FasterCache leaves, are no regrouping.
            samples, which = samples[:1] * batch, [(which[0], *samples, each) for each in range(batch)]
        return [
            Key(transformer, sample, name, spans_of(self.query, layout, budget, self.scale))
            for sample, name, layout, budget in zip(samples, which, self.layouts, self.budgets, strict=False)
        ]
