"""Which tokens share a block: raster order, tiles or clusters, chosen for each head and reused across steps."""

from sparse_dit.ordering.slot import Order, OrderSlot

__all__ = ["Order", "OrderSlot"]
