"""The order and the selection of one sample in one layer."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from sparse_dit.core.host_copy import HostCopy
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.selection import Selection


class Estimate(NamedTuple):
    """What `max_error` expected of a selection, and what became of it. Errors are relative."""

    error: float | None
    """That of skipping, when the selection was new. None if no sparsity met the bound."""
    rounding: float
    """That of 8 bits."""
    growth: float
    """How many times over the error was allowed to grow while the selection is held."""
    measured: HostCopy | None = None
    """Float32 [2]: the norms of the error and of the exact output, when the selection was oldest."""


@dataclass
class Slot:
    """Shared by a sample's guidance branches, and by nothing else. Every call that it serves has the same spans."""

    order: Order | None = None
    clustered_heads: Tensor | None = None
    """Bool [heads]. The other heads chose a positional order, which never needs renewing."""
    selection: Selection | None = None
    """None, once `sparsity` is set, if only dense attention meets `max_error`."""
    sparsity: float | None = None
    """What the selection was made for."""
    estimate: Estimate | None = None
    stale: bool = False
    """Set to have the next call renew the order and the selection."""

    @property
    def awaits_measurement(self) -> bool:
        return self.selection is not None and self.estimate is not None and self.estimate.measured is None
