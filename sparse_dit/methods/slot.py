"""The order and the selection of one sample in one layer."""

from dataclasses import dataclass

from torch import Tensor

from sparse_dit.core.ordering.order import Order
from sparse_dit.core.selection import Selection


@dataclass
class Slot:
    """Shared by a sample's guidance branches, and by nothing else. Every call that it serves has the same spans."""

    order: Order | None = None
    clustered_heads: Tensor | None = None
    """Bool [heads]. The other heads chose a positional order, which never needs renewing."""
    selection: Selection | None = None
    sparsity: float | None = None
    """What the selection was made for."""
    stale: bool = False
    """Set to have the next call renew the order and the selection."""
