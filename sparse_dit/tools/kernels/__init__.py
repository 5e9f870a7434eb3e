"""The benchmark behind `sparse-dit kernels`."""
