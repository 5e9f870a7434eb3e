"""Which tokens share a block: raster order, boxes or clusters."""
