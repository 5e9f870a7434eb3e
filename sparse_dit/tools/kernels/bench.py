"""One shape's inputs and dense baseline, and how anything is checked and timed against them."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sparse_dit.backends.verification import Trial, expected_attention, relative_errors
from sparse_dit.core.operator import BlockShape
from sparse_dit.tools.kernels.shapes import Shape, Sweep
from sparse_dit.tools.measuring.dense import ranked_dense
from sparse_dit.tools.measuring.timing import Timing, measure, peak_memory

SAMPLE_S = 0.25
"""A GPU runs a short burst faster than it can sustain, so each sample keeps it busy this long."""
ALWAYS_SHOWN = ("cudnn", "triton")
"""Dense kernels that get a row even if another is faster: the stock model's, and our own."""
CHECKED_QUERIES = 96
TOLERANCES = {"native": 0.02, "8bit": 0.1}
"""Of each checked query's relative error. Rounding to bf16 gives about 0.004, and to 8 bits 0.04."""


@dataclass(frozen=True)
class Row:
    """One line of the results. A case that was not timed has a note and no figures."""

    shape: str
    causal: bool
    name: str
    implementation: str = ""
    block_shape: str = ""
    sparsity: float | None = None
    achieved_sparsity: float | None = None
    latency_ms: float | None = None
    spread: float | None = None
    speedup: float | None = None
    tflops: float | None = None
    """Of the query-key pairs computed exactly."""
    peak_mb: float | None = None
    """Beyond the inputs."""
    error: float | None = None
    """Against masked attention on the same blocks. It checks the kernel, and says nothing of what sparsity costs."""
    note: str = ""
    precision: str = "native"
    setting: str = ""
    dense_error: float | None = None
    """The relative L2 error against exact attention over all keys."""

    @property
    def wrong(self) -> bool:
        return self.error is not None and not self.error <= TOLERANCES[self.precision]


def random_inputs(shape: Shape, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Query, key and value. They are token-major, as a model's projections leave them."""
    generator, size = torch.Generator(device).manual_seed(0), (1, shape.tokens, shape.heads, shape.head_dim)
    return [torch.randn(size, generator=generator, device=device, dtype=dtype).transpose(1, 2) for _ in range(3)]


class Bench:
    def __init__(self, shape: Shape, causal: bool, sweep: Sweep, inputs: Sequence[Tensor]) -> None:
        self.shape, self.causal, self.sweep = shape, causal, sweep
        self.query, self.key, self.value = inputs
        self.device = self.query.device
        ranked = ranked_dense(self.query, self.key, self.value, causal)
        self.dense_kernels = {name: ranked[name] for name in (next(iter(ranked)), *ALWAYS_SHOWN) if name in ranked}
        fastest, *others = sorted(map(self._dense_row, self.dense_kernels), key=lambda row: row.latency_ms or 0)
        self.dense: Row = replace(fastest, speedup=1.0)
        self.dense_rows = [self.dense, *(self._with_speedup(replace(row, name="slower dense")) for row in others)]

    def _dense_row(self, name: str) -> Row:
        row = Row(str(self.shape), self.causal, "dense", name, achieved_sparsity=0.0)
        self.dense_kernels[name]()
        return self.timed(row, self.dense_kernels[name], whole=False)

    def row(self, name: str, implementation: str, block_shape: BlockShape, sparsity: float) -> Row:
        return Row(str(self.shape), self.causal, name, implementation, "{}x{}".format(*block_shape), sparsity)

    def timed(self, row: Row, function: Callable[[], object], calls_within: int = 1, whole: bool = True) -> Row:
        """The row with its figures, unless it failed its check. The caller has warmed `function` up.

        A `whole` attention call gets a speed-up. A CPU's pace drifts, so there its samples alternate with dense ones.
        On a GPU that would flatter it: the clocks take a while to settle after each switch.
        """
        if row.wrong:
            return replace(row, note="WRONG: differs from masked attention, so it was not timed")
        with peak_memory(self.device) as memory:
            once_s = measure(function, self.device, warmup=0, repeats=1).median_s
        samples_ms, speedups = [], []
        for repeat in range(self.sweep.repeats):
            long_enough = repeat == 0 and once_s >= SAMPLE_S
            samples_ms.append((1000 * once_s if long_enough else self._sample_ms(function, once_s)) / calls_within)
            if whole and self.dense.latency_ms and self.device.type == "cpu":
                dense = self.dense_kernels[self.dense.implementation]
                speedups.append(self._sample_ms(dense, self.dense.latency_ms / 1000) / samples_ms[-1])
        latency_ms, peak_mb = statistics.median(samples_ms), (memory.peak_bytes - memory.start_bytes) / 1e6
        row = replace(row, latency_ms=latency_ms, spread=Timing(tuple(samples_ms)).spread, peak_mb=peak_mb)
        if row.achieved_sparsity is not None:
            pairs = self.shape.heads * self.shape.tokens**2 * (1 - row.achieved_sparsity) / (2 if self.causal else 1)
            row = replace(row, tflops=4 * pairs * self.shape.head_dim / latency_ms / 1e9)
        if speedups:
            return replace(row, speedup=statistics.median(speedups))
        return self._with_speedup(row) if whole else row

    def _with_speedup(self, row: Row) -> Row:
        return replace(row, speedup=self.dense.latency_ms and row.latency_ms and self.dense.latency_ms / row.latency_ms)

    def _sample_ms(self, function: Callable[[], object], once_s: float) -> float:
        calls = min(math.ceil(SAMPLE_S / once_s), 1000)
        return 1000 * measure(function, self.device, warmup=0, repeats=1, calls=calls).median_s

    def probes(self, count: int, tokens: int | None = None) -> Tensor:
        """So many positions, spread over the shape's tokens or over `tokens`."""
        return torch.linspace(0, (tokens or self.shape.tokens) - 1, count).long()

    def masked(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, block_shape: BlockShape
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Queries spread over [heads, tokens, head_dim], and their float32 output and log-sum-exp on the CPU."""
        probes = self.probes(CHECKED_QUERIES, query.shape[1])
        trial = Trial(self.device, query.dtype, self.shape.head_dim, block_shape, self.causal)
        query, key, value, mask = (x[None].cpu() for x in (query, key, value, mask))
        output, lse = expected_attention(query, key, value, probes, mask, trial)
        return probes, output[0], lse[0]


def worst_error(output: Tensor, probes: Tensor, expected: Tensor) -> float:
    return relative_errors(output[None], probes, expected[None]).max().item()


def exact_attention(inputs: Sequence[Tensor], probes: Tensor) -> Tensor:
    """Float32 [heads, probes, head_dim]: those queries over all keys."""
    heads, scale = zip(*(tokens[0] for tokens in inputs), strict=True), inputs[0].shape[-1] ** -0.5
    return torch.stack([(q[probes].float() * scale @ k.float().T).softmax(-1) @ v.float() for q, k, v in heads])
