"""The order in which a sweep's cases run."""

import itertools
from collections.abc import Iterator

import torch

from sparse_dit.tools.kernels.bench import Bench, Row, random_inputs
from sparse_dit.tools.kernels.method_cases import method_rows
from sparse_dit.tools.kernels.operator_cases import naive_row, operator_rows
from sparse_dit.tools.kernels.run_cases import run_rows
from sparse_dit.tools.kernels.shapes import Sweep


@torch.no_grad()
def run_sweep(sweep: Sweep, device: torch.device, dtype: torch.dtype) -> Iterator[Row]:
    # Peers are for video, which is never causal. They come last, since a fault in one can leave the device unusable.
    if set(sweep.parts) != {"peers"}:
        for shape, causal in itertools.product(sweep.shapes, sweep.causal):
            yield from _own_rows(Bench(shape, causal, sweep, random_inputs(shape, device, dtype)))
    if "peers" in sweep.parts and False in sweep.causal:
        # No other part needs diffusers, which is slow to import.
        from sparse_dit.tools.kernels.peer_cases import peer_rows

        for shape in sweep.shapes:
            yield from peer_rows(shape, sweep, device, dtype)


def _own_rows(bench: Bench) -> Iterator[Row]:
    sweep = bench.sweep
    yield from bench.dense_rows
    if "runs" in sweep.parts and not bench.causal:
        yield from run_rows(bench)
    if "tiles" in sweep.parts:
        yield naive_row(bench)
    for block_shape, sparsity in itertools.product(sweep.block_shapes, sweep.sparsities):
        if {"operator", "flex", "tiles"} & set(sweep.parts):
            yield from operator_rows(bench, block_shape, sparsity)
        # Selection is for video, which is never causal.
        if {"methods", "stages"} & set(sweep.parts) and not bench.causal:
            yield from method_rows(bench, block_shape, sparsity)
