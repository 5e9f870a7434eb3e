"""Ascend NPUs: three block-sparse operators, and the fused dense ones. None of it has run on hardware."""

from sparse_dit.backends.ascend.blitz import BlitzBackend
from sparse_dit.backends.ascend.mindie import MindieBackend
from sparse_dit.backends.ascend.stock import StockBackend

__all__ = ["BlitzBackend", "MindieBackend", "StockBackend"]
