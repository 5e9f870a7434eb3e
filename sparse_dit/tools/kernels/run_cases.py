"""The speed-up of each named config over a whole guided run."""

import functools
from collections.abc import Iterator

from sparse_dit.api.attention import SparseAttention
from sparse_dit.tools.kernels.bench import Bench, Row, exact_attention
from sparse_dit.tools.kernels.runs import BRANCHES, flat_to_sharp, run_layer

ERROR_QUERIES = 32


def run_rows(bench: Bench) -> Iterator[Row]:
    shape, steps = bench.shape, bench.sweep.steps
    inputs = flat_to_sharp(shape, bench.device, bench.query.dtype)
    probes = bench.probes(ERROR_QUERIES)
    dense = exact_attention(inputs, probes)
    for name in bench.sweep.configs:
        attention = SparseAttention(name, dense_layers=0, backend=bench.sweep.backend)
        run = functools.partial(run_layer, attention, inputs, shape.layout, range(steps), steps, BRANCHES)
        error = (run()[0][:, probes].float() - dense).norm() / dense.norm()
        stats = attention.stats()
        row = Row(
            str(shape),
            False,
            f"run: {name}",
            stats.backend or "dense",
            sparsity=stats.requested_sparsity,
            achieved_sparsity=stats.run_sparsity,
            note=f"a call's mean over {steps} guided steps, and the last call's error",
            precision=stats.precision,
            dense_error=float(error),
        )
        yield bench.timed(row, run, calls_within=steps * BRANCHES)
