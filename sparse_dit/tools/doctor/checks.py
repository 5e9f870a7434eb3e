"""Which back ends work on this machine: each is checked against masked attention, then timed against dense."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparse_dit import backends
from sparse_dit.api.attention import SparseAttention
from sparse_dit.backends import verification
from sparse_dit.backends.ascend import runtime
from sparse_dit.config import METHODS, SparseConfig
from sparse_dit.core.backend import Backend, error_line
from sparse_dit.core.layout import Layout
from sparse_dit.core.operator import BlockShape
from sparse_dit.runtime.route import resolve
from sparse_dit.tools.kernels.runs import BRANCHES, run_layer
from sparse_dit.tools.loading.devices import default_dtype
from sparse_dit.tools.measuring.dense import fastest_dense
from sparse_dit.tools.measuring.timing import measure
from sparse_dit.tools.output.environment import environment

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
SPARSITY = 0.7
OK, WRONG, ERROR, UNAVAILABLE = "ok", "wrong", "error", "unavailable"
_SEGMENTS = 16
_SEGMENT_LOGIT = 11.0
"""How far a query's logits in its own segment stand above the others: they then hold 99.9% of its attention."""
_METHOD_TOLERANCE = 0.05


@dataclass(frozen=True)
class Workload:
    """What to check and time. A `dtype` or `block_shape` of None is chosen for each back end."""

    device: torch.device
    tokens: int
    heads: int
    head_dim: int
    dtype: torch.dtype | None = None
    block_shape: BlockShape | None = None

    @property
    def steps(self) -> int:
        """Of the guided run that each method is timed over."""
        return 3 if self.device.type in ("cpu", "mps") else 50


@dataclass
class Finding:
    """One back end's entry in the report. Times are medians, and only a correct back end has any."""

    backend: str
    state: str
    reason: str | None = None
    dtype: str | None = None
    block_shape: BlockShape | None = None
    output_error: float | None = None
    lse_error: float | None = None
    dense_kernel: str | None = None
    latency_ms: dict[str, float] = field(default_factory=dict)
    """Of "dense", of "kernel" (attention over given blocks), and of a mean sparse call of a run by each method."""


@torch.no_grad()
def diagnose(workload: Workload, named: Sequence[str] = ()) -> dict[str, Any]:
    """The report, in plain values. It covers every back end, or those `named`, which must then be available."""
    record = environment(workload.device)
    names = list(dict.fromkeys(named or backends.TABLE))
    # Packages register their kernels on import, so all are imported before anything runs.
    absent = {name: _why_absent(name, workload.device) for name in names}
    if workload.device.type == "npu":
        record["chip"] = runtime.chip()
        record["versions"]["cann"] = getattr(torch.version, "cann", None)

    bench = _Bench(workload)
    findings = [Finding(name, UNAVAILABLE, why) if why else bench.examine(name) for name, why in absent.items()]
    failing = (WRONG, ERROR, UNAVAILABLE) if named else (WRONG, ERROR)
    return {
        "format_version": FORMAT_VERSION,
        "passed": not any(finding.state in failing for finding in findings),
        "environment": record,
        "workload": {name: getattr(workload, name) for name in ("tokens", "heads", "head_dim", "steps")}
        | {"sparsity": SPARSITY},
        "auto": None if named else bench.auto_choice(),
        "backends": [asdict(finding) for finding in findings],
    }


def _why_absent(name: str, device: torch.device) -> str | None:
    if name == "triton" and device.type != "cuda":
        # Triton's interpreter would run it, but for hours.
        return f"it needs an NVIDIA GPU, and the device is {device}"
    return backends.load(name).missing()


class _Bench:
    """The inputs and the dense times that the back ends share."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self._inputs: dict[torch.dtype, list[Tensor]] = {}
        self._dense: dict[torch.dtype, tuple[float, str]] = {}
        usual = getattr(torch, default_dtype(workload.device))
        # A back end that refuses a CPU's float32 is tried in half precision.
        tried = tuple(dict.fromkeys([usual, torch.bfloat16 if usual == torch.float32 else usual]))
        self._dtypes = (workload.dtype,) if workload.dtype else tried

    def auto_choice(self) -> dict[str, Any]:
        try:
            route = resolve(self._example(self._dtypes[0]), SparseConfig(block_shape=self.workload.block_shape))
        except RuntimeError as error:
            # After a kernel's fault the card refuses all work, and the findings so far are still worth having.
            return {"backend": None, "notes": [error_line(error)]}
        dense = [f"attention runs dense, because {route.dense_reason}"] if route.dense_reason else []
        return {"backend": route.backend.name, "notes": [*route.notes, *dense]}

    def examine(self, name: str) -> Finding:
        backend, workload = backends.load(name), self.workload
        finding = Finding(name, OK, block_shape=workload.block_shape or backend.block_shape)
        try:
            for dtype in self._dtypes:
                if (refusal := backend.refusal(self._example(dtype), workload.block_shape)) is None:
                    break
            else:
                return Finding(name, UNAVAILABLE, refusal)
            logger.info("checking %s", name)
            finding.dtype = str(dtype).removeprefix("torch.")
            if problem := self._check_and_time(backend, dtype, finding):
                finding.state, finding.reason, finding.latency_ms = WRONG, problem, {}
        except Exception as error:  # noqa: BLE001 (whatever a kernel or its compiler raises is the finding)
            finding.state, finding.reason, finding.latency_ms = ERROR, error_line(error), {}
        return finding

    def _example(self, dtype: torch.dtype) -> Tensor:
        workload = self.workload
        one = torch.zeros(workload.head_dim, dtype=dtype, device=workload.device)
        return one.expand(1, workload.heads, workload.tokens, -1)

    def _check_and_time(self, backend: Backend, dtype: torch.dtype, finding: Finding) -> str | None:
        """Fill in `finding`, and return what is wrong, if anything."""
        workload, block_shape = self.workload, self.workload.block_shape or backend.block_shape
        trial = verification.Trial(workload.device, dtype, workload.head_dim, block_shape, tokens=workload.tokens)
        verdict = verification.verify(backend, trial)
        # JSON has no infinity.
        finding.output_error, finding.lse_error = (
            error if error is not None and math.isfinite(error) else None for error in verdict[:2]
        )
        if problem := verdict.problem or verification.verify_dense(backend, trial).problem:
            return problem
        has_lse = backend.has_lse and verdict.lse_problem is None
        if verdict.lse_problem:
            # It still serves `pooled`, but a result that is wrong is a fault all the same.
            if verdict.lse_error is not None:
                return verdict.lse_problem
            finding.reason = f"{verdict.lse_problem}, so it serves only pooled"
        elif not has_lse:
            finding.reason = "it returns no log-sum-exp, so it serves only pooled"
        if has_lse and (problem := verification.verify_stand_ins(backend, trial)):
            return f"{problem}. Leave backend at auto, which then computes them in plain torch"

        if dtype not in self._inputs:
            self._inputs[dtype] = [x.to(workload.device, dtype) for x in _segmented_inputs(workload)]
        query, key, value = self._inputs[dtype]
        attend = self._kernel(backend, dtype, block_shape)
        finding.latency_ms["dense"], finding.dense_kernel = self._dense_time(dtype)
        if backend.name == "reference":
            # It skips no work, and is there only to be compared with.
            finding.latency_ms["kernel"] = measure(attend, query.device, warmup=0, repeats=1).median_s * 1000
            return None
        finding.latency_ms["kernel"] = self._time_ms(attend)
        if problem := self._check_eight_bits(backend, trial, finding):
            return f"in 8 bits, {problem}"

        layout, inputs = Layout(workload.tokens), (query, key, value)
        for method in METHODS if has_lse else ("pooled",):
            settings: dict[str, Any] = {"method": method, "block_shape": workload.block_shape, "backend": backend.name}
            attention = SparseAttention(sparsity=SPARSITY, dense_layers=0, min_tokens=0, **settings)
            steps = attention.config.sparse_steps(workload.steps)
            run = partial(run_layer, attention, inputs, layout, steps, workload.steps, BRANCHES)
            error = _method_error(run_layer(attention, inputs, layout, steps[:1], workload.steps, 1), *inputs)
            if not error <= _METHOD_TOLERANCE:
                return f"its kernel is right, but a whole {method} call is off dense attention by {error:.2g}"
            finding.reason = "; ".join(filter(None, (finding.reason, *attention.stats().notes))) or None
            run_s = measure(run, workload.device, warmup=0, repeats=1).median_s
            finding.latency_ms[method] = 1000 * run_s / (BRANCHES * len(steps))
        return None

    def _check_eight_bits(self, backend: Backend, trial: verification.Trial, finding: Finding) -> str | None:
        """What is wrong with the back end's 8-bit form, if it has one here. Otherwise its time joins the finding."""
        example, block_shape = self._example(trial.dtype), self.workload.block_shape
        form = backend.eight_bit(example)
        if isinstance(form, str) or form.refusal(example, block_shape):
            return None
        trial = replace(trial, block_shape=block_shape or form.block_shape)
        verdict = verification.verify(form, trial)
        if problem := verdict.problem or verdict.lse_problem:
            return problem
        speedup = finding.latency_ms["dense"] / self._time_ms(self._kernel(form, trial.dtype, trial.block_shape))
        passed = f"8 bits pass, with an output error of {verdict.output_error:.1e} and a kernel at {speedup:.2f}x"
        finding.reason = "; ".join(filter(None, (finding.reason, passed)))
        return None

    def _kernel(self, backend: Backend, dtype: torch.dtype, block_shape: BlockShape) -> Callable[[], object]:
        """Attention over random blocks."""
        query, key, value = self._inputs[dtype]
        mask = verification.random_mask(query, key, block_shape, SPARSITY)
        width, scale = int(mask[0, 0, 0].sum()), self.workload.head_dim**-0.5
        return partial(backend.attend, query, key, value, mask.to(query.device), block_shape, scale, width=width)

    def _dense_time(self, dtype: torch.dtype) -> tuple[float, str]:
        if dtype not in self._dense:
            query, key, value = self._inputs[dtype]
            name, kernel = fastest_dense(query, key, value)
            self._dense[dtype] = self._time_ms(kernel), name
        return self._dense[dtype]

    def _time_ms(self, function: Callable[[], object]) -> float:
        on_cpu = self.workload.device.type == "cpu"
        timing = measure(function, self.workload.device, warmup=0 if on_cpu else 2, repeats=3 if on_cpu else 7)
        return timing.median_s * 1000


def _segmented_inputs(workload: Workload) -> list[Tensor]:
    """Each stretch of the sequence attends to itself, so only a sound selection gives the dense output."""
    generator = torch.Generator().manual_seed(0)
    tokens, head_dim = workload.tokens, workload.head_dim
    query, key, value = torch.randn(3, 1, workload.heads, tokens, head_dim, generator=generator)
    segment = torch.arange(tokens) * _SEGMENTS // tokens
    # Opposite directions serve as well as perpendicular ones, and fit in a head of 8.
    centres = torch.cat([sign * torch.eye(_SEGMENTS // 2, head_dim) for sign in (1, -1)])
    centre = centres[segment] * math.sqrt(_SEGMENT_LOGIT * math.sqrt(head_dim))
    value += torch.randn(_SEGMENTS, head_dim, generator=generator)[segment]
    return [query.mul_(0.3).add_(centre), key.mul_(0.3).add_(centre), value]


def _method_error(output: Tensor, query: Tensor, key: Tensor, value: Tensor) -> float:
    """The last head's median relative error. A query at the edge of a block may rightly lose some of its keys."""
    output, query, key, value = (x[:, -1:].cpu() for x in (output, query, key, value))
    probes = verification.probe_queries(query.shape[2])
    expected, _ = verification.expected_attention(query, key, value, probes)
    return verification.relative_errors(output, probes, expected).median().item()
