"""The speed-up of each named config over a whole guided run."""

import functools
from collections.abc import Iterator

from sparse_dit.api.attention import SparseAttention
from sparse_dit.backends.verification import expected_attention
from sparse_dit.tools.kernels.bench import Bench, Row
from sparse_dit.tools.kernels.runs import BRANCHES, flat_to_sharp, run_layer

ERROR_QUERIES = 32


def run_rows(bench: Bench) -> Iterator[Row]:
    shape, steps = bench.shape, bench.sweep.steps
    inputs = flat_to_sharp(shape, bench.device, bench.query.dtype)
    probes = bench.probes(ERROR_QUERIES)
    dense = expected_attention(inputs[0][:, :, probes].cpu(), inputs[1].cpu(), inputs[2].cpu(), probes.argsort())[0]
    for name in bench.sweep.configs:
        attention = SparseAttention(name, dense_layers=0, backend=bench.sweep.backend)
        run = functools.partial(run_layer, attention, inputs, shape.layout, range(steps), steps, BRANCHES)
        error = (run()[:, :, probes].cpu().float() - dense).norm() / dense.norm()
        stats = attention.stats()
        row = Row(
            str(shape),
            False,
            f"run: {name}",
            stats.backend or "dense",
            sparsity=stats.requested_sparsity,
            achieved_sparsity=stats.run_sparsity,
            note=f"a call's mean over {steps} guided steps; the last is {error:.3f} off dense",
            precision=stats.precision,
        )
        yield bench.timed(row, run, calls_within=steps * BRANCHES)
