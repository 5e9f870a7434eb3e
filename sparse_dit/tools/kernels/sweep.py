"""The order in which a sweep's cases run."""

import itertools
from collections.abc import Iterator

import torch

from sparse_dit.tools.kernels.bench import Bench, Row
from sparse_dit.tools.kernels.method_cases import method_rows
from sparse_dit.tools.kernels.operator_cases import naive_row, operator_rows, sage_rows
from sparse_dit.tools.kernels.run_cases import run_rows
from sparse_dit.tools.kernels.shapes import Sweep


@torch.no_grad()
def run_sweep(sweep: Sweep, device: torch.device, dtype: torch.dtype) -> Iterator[Row]:
    for shape, causal in itertools.product(sweep.shapes, sweep.causal):
        bench = Bench(shape, causal, sweep, device, dtype)
        yield bench.dense
        yield from sage_rows(bench)
        if "runs" in sweep.parts and not causal:
            yield from run_rows(bench)
        if "tiles" in sweep.parts:
            yield naive_row(bench)
        for block_shape, sparsity in itertools.product(sweep.block_shapes, sweep.sparsities):
            if {"operator", "flex", "tiles"} & set(sweep.parts):
                yield from operator_rows(bench, block_shape, sparsity)
            # Selection is for video, which is never causal.
            if {"methods", "stages"} & set(sweep.parts) and not causal:
                yield from method_rows(bench, block_shape, sparsity)
