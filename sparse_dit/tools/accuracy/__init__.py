"""The comparison of sparse clips with dense ones, behind `sparse-dit accuracy`."""
