"""A back end against masked attention on the CPU: the check behind `auto` and `sparse-dit doctor`."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit.core.backend import Backend, error_line
from sparse_dit.core.blocks import count_blocks
from sparse_dit.core.compensation import ABSENT, StandIns, attend_stand_ins
from sparse_dit.core.memory import is_out_of_memory
from sparse_dit.core.operator import BlockShape
from sparse_dit.core.packing import repeat_heads

MIN_TOKENS = 8192
"""Blitz routes shorter calls differently, so they cannot show whether it honours a sabi."""
DEFAULT_TOKENS = MIN_TOKENS + 77
"""Ragged at every block size."""
OUTPUT_TOLERANCE = 0.02
"""Of each query's relative error. Rounding to bf16 gives about 0.004, and one wrong block in a hundred 0.1."""
LSE_TOLERANCE = 0.02
EIGHT_BIT_TOLERANCE = 0.1
"""In place of both. Rounding to E4M3 gives about 0.05, and one wrong block of the ten that a row keeps 0.4."""
STAND_IN_COUNTS = (77, 484, 1122)
"""CANN has one kernel for up to 128 keys, one for up to 1,024 and one for more. Wan has 484 groups at 480p."""
OPERATOR_ERRORS = (RuntimeError, TypeError, ValueError, IndexError)
_ORACLE_QUERIES = 256


@dataclass(frozen=True)
class Trial:
    """The kind of call to check."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    block_shape: BlockShape
    causal: bool = False
    tokens: int = DEFAULT_TOKENS


class Verdict(NamedTuple):
    output_error: float
    """The largest relative error of a query's output; infinite if any output is not finite."""
    lse_error: float | None
    """The largest absolute error of the log-sum-exp, if the back end has one."""
    problem: str | None
    lse_problem: str | None = None
    """What is wrong only when the log-sum-exp is asked for. Such an operator still serves `pooled`."""


def verify(backend: Backend, trial: Trial) -> Verdict:
    """Check a plain square call, then one with a batch, grouped heads, fewer queries and an empty row."""
    verdicts = []
    for awkward in (False, True):
        query, key, value = _inputs(trial, awkward)
        mask = random_mask(query, key, trial.block_shape, 0.7)
        if backend.precision == "8bit":
            # Unless the blocks differ in size, an operator could take one block's scale for another's.
            query, key, value = (
                x * torch.linspace(0.2, 1, x.shape[2], device="cpu").to(x)[:, None] for x in (query, key, value)
            )
        if awkward:
            mask[0, 0, 0] = False
        verdicts.append(_verify_call(backend, trial, query, key, value, mask))
    lse_errors = [verdict.lse_error for verdict in verdicts if verdict.lse_error is not None]

    def first(plain: str | None, awkward: str | None) -> str | None:
        return plain or (awkward and f"with a batch, grouped heads and an empty row, {awkward}")

    return Verdict(
        max(verdict.output_error for verdict in verdicts),
        max(lse_errors, default=None),
        first(*(verdict.problem for verdict in verdicts)),
        first(*(verdict.lse_problem for verdict in verdicts)),
    )


def verify_stand_ins(backend: Backend, trial: Trial) -> str | None:
    """What is wrong with the back end's attention over stand-ins, if anything."""
    try:
        return next(filter(None, (_stand_ins_problem(backend, trial, count) for count in STAND_IN_COUNTS)), None)
    except OPERATOR_ERRORS as error:
        raise_if_out_of_memory(error)
        return f"its attention over stand-ins raised {error_line(error)}"


def _stand_ins_problem(backend: Backend, trial: Trial, count: int) -> str | None:
    generator, row_size = torch.Generator().manual_seed(0), trial.block_shape[0]
    with torch.device("cpu"):
        query = torch.randn(2, 2 * row_size + 45, trial.head_dim, generator=generator).to(trial.dtype)
        key, value = torch.randn(2, 2, count, trial.head_dim, generator=generator).to(trial.dtype)
        bias = torch.randn(2, 3, count, generator=generator) + 4
        bias[torch.rand(bias.shape, generator=generator) < 0.3] = ABSENT
    scale, unused = trial.head_dim**-0.5, key[:, :0]
    expected, expected_lse = attend_stand_ins(query, StandIns(key, value, bias, unused, unused, row_size), scale)
    query, key, value, bias = (x.to(trial.device) for x in (query, key, value, bias))
    stand_ins = StandIns(key, value, bias, unused, unused, row_size)
    output, lse = backend.stages(query).attend_stand_ins(query, stand_ins, scale)
    error = ((output.cpu() - expected).norm() / expected.norm() + (lse.cpu() - expected_lse).abs().mean()).item()
    return None if error <= OUTPUT_TOLERANCE else f"its attention over {count} stand-ins is off by {error:.2g}"


def verify_dense(backend: Backend, trial: Trial) -> Verdict:
    """Check the kernel that takes the back end's dense calls and exact rows."""
    query, key, value = _inputs(trial, awkward=True)
    output = backend.dense(query.to(trial.device), key.to(trial.device), value.to(trial.device), trial.head_dim**-0.5)
    probes = probe_queries(query.shape[2])
    error = _output_error(output, probes, expected_attention(query, key, value, probes)[0])
    return Verdict(error, None, None if error <= OUTPUT_TOLERANCE else f"its dense output is off by {error:.2g}")


def random_mask(query: Tensor, key: Tensor, block_shape: BlockShape, sparsity: float) -> Tensor:
    """A mask on the CPU whose rows each keep the same number of blocks, one at least."""
    rows, columns = count_blocks(query.shape[2], block_shape[0]), count_blocks(key.shape[2], block_shape[1])
    generator = torch.Generator().manual_seed(0)
    draw = torch.rand(*query.shape[:2], rows, columns, generator=generator, device="cpu", dtype=torch.float32)
    return draw.argsort(-1) < max(round(columns * (1 - sparsity)), 1)


def probe_queries(tokens: int) -> Tensor:
    """The last query, and some of every 64, at an odd stride so that they fall on every lane of a tile."""
    return torch.arange(tokens - 1, -1, -min(max(tokens // 600, 13) | 1, 61), device="cpu")


def expected_attention(
    query: Tensor, key: Tensor, value: Tensor, probes: Tensor, mask: Tensor | None = None, trial: Trial | None = None
) -> tuple[Tensor, Tensor]:
    """Float32 output and log-sum-exp of the queries `probes`, from CPU tensors. Keys may have fewer heads."""
    key, value = (repeat_heads(tokens.float(), query.shape[1]) for tokens in (key, value))
    key_index = torch.arange(key.shape[2], device="cpu")
    outputs, lses = [], []
    with torch.autocast("cpu", enabled=False):
        for rows in probes.split(_ORACLE_QUERIES):
            logits = query[:, :, rows].float() * query.shape[3] ** -0.5 @ key.mT
            if mask is not None and trial is not None:
                allowed = mask[:, :, rows // trial.block_shape[0]][..., key_index // trial.block_shape[1]]
                if trial.causal:
                    allowed &= key_index <= rows[:, None]
                logits.masked_fill_(~allowed, -math.inf)
            outputs.append(logits.softmax(-1).nan_to_num_() @ value)
            lses.append(logits.logsumexp(-1))
    return torch.cat(outputs, dim=2), torch.cat(lses, dim=2)


def relative_errors(output: Tensor, probes: Tensor, expected: Tensor) -> Tensor:
    """For each probe. All are infinite if any of the output, probed or not, is not finite."""
    output = output.cpu()
    errors = (output[:, :, probes].float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)
    return errors if output.isfinite().all() else torch.full_like(errors, math.inf)


def _output_error(output: Tensor, probes: Tensor, expected: Tensor) -> float:
    return relative_errors(output, probes, expected).max().item()


def _inputs(trial: Trial, awkward: bool) -> list[Tensor]:
    # Only with several key heads does it show which query heads share one.
    batch, heads, queries = (2, 4, 2 * trial.block_shape[0] + 45) if awkward else (1, 2, trial.tokens)
    shapes = (batch, heads, queries), (batch, 2, trial.tokens), (batch, 2, trial.tokens)
    # Our own generator: a check in the middle of a run must not disturb the user's seed.
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(*shape, trial.head_dim, generator=generator, device="cpu", dtype=torch.float32).to(trial.dtype)
        for shape in shapes
    ]


def _verify_call(backend: Backend, trial: Trial, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Verdict:
    probes, in_eight_bits = probe_queries(query.shape[2]), backend.precision == "8bit"
    tolerance, lse_tolerance = [EIGHT_BIT_TOLERANCE] * 2 if in_eight_bits else (OUTPUT_TOLERANCE, LSE_TOLERANCE)
    expected, expected_lse = expected_attention(query, key, value, probes, mask, trial)
    on_query, on_key, on_value, on_mask = (x.to(trial.device) for x in (query, key, value, mask))

    def attend(return_lse: bool) -> tuple[Tensor, Tensor | None]:
        options = trial.block_shape, trial.head_dim**-0.5, trial.causal, return_lse
        return backend.attend(on_query, on_key, on_value, on_mask, *options)

    def output_problem(output: Tensor) -> str | None:
        if (error := _output_error(output, probes, expected)) <= tolerance:
            return None
        dense, _ = expected_attention(query, key, value, probes, torch.ones_like(mask), trial)
        is_dense = relative_errors(output, probes, dense).median() <= tolerance
        cause = ": it ignored the block selection (sabi) and attended to every key" if is_dense else ""
        return f"its output is off masked attention by {error:.2g}{cause}"

    output = attend(return_lse=False)[0]
    verdict = Verdict(_output_error(output, probes, expected), None, output_problem(output))
    if verdict.problem or not backend.has_lse:
        return verdict
    # Asking for the log-sum-exp can send an operator down another path, or be refused on some chips.
    try:
        output, lse = attend(return_lse=True)
    except OPERATOR_ERRORS as error:
        raise_if_out_of_memory(error)
        return verdict._replace(lse_problem=f"it refuses to give a log-sum-exp ({error_line(error)})")
    if lse is None or lse.shape != query.shape[:3]:
        return verdict._replace(lse_problem="it gave no log-sum-exp for each query")
    lse = lse.cpu()[:, :, probes]
    gap = torch.where(lse == expected_lse, 0.0, (lse - expected_lse).abs()).nan_to_num(math.inf, math.inf).max().item()
    problem = f"its log-sum-exp is off masked attention's by {gap:.2g}" if gap > lse_tolerance else None
    return verdict._replace(lse_error=gap, lse_problem=output_problem(output) or problem)


def raise_if_out_of_memory(error: Exception) -> None:
    """A full card says nothing about an operator, and must not be remembered against it."""
    if is_out_of_memory(error):
        raise error
