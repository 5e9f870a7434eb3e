"""The order and the selection of one sample in one layer, and when they are renewed."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from torch import Tensor

from sparse_dit.core.ordering.order import Order
from sparse_dit.core.selection import Selection


def renewal_interval(total_steps: int) -> int:
    """Steps that an order serves. Tokens drift with the noise level, so a finer schedule renews no more often."""
    return max(4, total_steps // 5)


def ordering_steps(steps: range, total_steps: int) -> range:
    """Those of one transformer's consecutive sparse `steps` that make or renew its orders."""
    return steps[:: renewal_interval(total_steps)]


@dataclass
class Slot:
    """Shared by a sample's guidance branches, and by nothing else."""

    order: Order | None = None
    clustered_heads: Tensor | None = None
    """Bool [heads]. The other heads chose a positional order, which never needs renewing."""
    selections: dict[Hashable, Selection] = field(default_factory=dict)
    """By the free rows and keys that each covers. Branches whose texts differ in length still cover the same."""
    sparsity: float | None = None
    """What the selections were made for."""
    stale: bool = False
    made_at: int | None = None
    made_for: Hashable = None

    def advance(self, step: int, total: int) -> None:
        """Say which step the next calls belong to."""
        if self.made_at is None or not 0 <= step - self.made_at < renewal_interval(total):
            self.made_at, self.stale = step, True
