"""The orders and selections that a run holds between steps, each under everything that it depends on."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from sparse_dit.core.budget import Budget
from sparse_dit.core.layout import Layout
from sparse_dit.methods.slot import Slot
from sparse_dit.runtime.schedule import Schedule


class Key(NamedTuple):
    transformer: Hashable
    sample: int
    call: Hashable
    """Which attention call of a pass it serves."""
    spans: Hashable
    """See `spans_of`."""


@dataclass
class Entry:
    slot: Slot
    made_at: int | None = None
    used_at: int = 0


def spans_of(query: Tensor, layout: Layout, budget: Budget, scale: float | None) -> Hashable:
    """What two calls must agree on to share an order. The length of the text is no part of it."""
    queries, keys = budget.free_queries, budget.free_keys
    tokens = layout.grid, layout.video_tokens, queries.start, queries.stop, keys.start, keys.stop
    return query.device, query.dtype, query.shape[1], query.shape[3], scale, budget.block_shape, budget.unit, tokens


class OrderCache:
    def __init__(self) -> None:
        self._entries: dict[Key, Entry] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def slot(self, key: Key, index: int, schedule: Schedule) -> Slot:
        """The slot, marked stale if step `index` is to renew it."""
        entry = self._entries.get(key) or self._entries.setdefault(key, Entry(Slot()))
        entry.used_at = index
        if schedule.is_due(entry.made_at, index):
            entry.made_at, entry.slot.stale = index, True
        return entry.slot

    def save(self, keys: Iterable[Key]) -> dict[Key, Entry | None]:
        """The entries as they are now, for `restore`. No tensor is copied: a slot's tensors are never changed."""
        found = {key: self._entries.get(key) for key in keys}
        return {
            key: entry and Entry(Slot(**vars(entry.slot)), entry.made_at, entry.used_at) for key, entry in found.items()
        }

    def restore(self, saved: dict[Key, Entry | None]) -> None:
        for key, entry in saved.items():
            self._entries.pop(key, None)
            if entry is not None:
                self._entries[key] = entry

    def drop(self, unwanted: Callable[[Key, Entry], bool]) -> None:
        self._entries = {key: entry for key, entry in self._entries.items() if not unwanted(key, entry)}
