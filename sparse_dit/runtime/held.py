"""What a run holds between steps: a slot for each transformer, sample and layer."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple

from sparse_dit.methods.slot import Slot, renewal_interval


class Holder(NamedTuple):
    transformer: Hashable
    sample: Hashable


class Held:
    def __init__(self) -> None:
        self._slots: dict[Holder, defaultdict[Hashable, Slot]] = {}
        self._last_step: dict[Holder, int] = {}

    def slot(self, holder: Holder, layer: Hashable, step: int, total: int) -> Slot:
        """The slot, ready for this step. A sample's guidance branches get the same one."""
        self._last_step[holder] = step
        slot = self._slots.setdefault(holder, defaultdict(Slot))[layer]
        slot.advance(step, total)
        return slot

    def drop(self, unwanted: Callable[[Holder], bool]) -> None:
        for holder in list(filter(unwanted, self._slots)):
            del self._slots[holder], self._last_step[holder]

    def drop_expired(self, step: int, total: int) -> None:
        """Free what has gone unused for so long that it would have to be renewed anyway."""
        self.drop(lambda holder: step - self._last_step[holder] > renewal_interval(total))

    def clear(self) -> None:
        self.drop(lambda _: True)
