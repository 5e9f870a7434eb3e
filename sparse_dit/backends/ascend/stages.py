"""A `clustered` call on Ascend: the plain stages in half precision, with the stand-ins in a fused operator."""

import functools
import importlib.util

import torch
from torch import Tensor

from sparse_dit.backends.ascend import dense, runtime
from sparse_dit.backends.devices import on_device
from sparse_dit.core.backend import error_line
from sparse_dit.core.blocks import count_blocks, stretch
from sparse_dit.core.budget import Budget
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import Groups, StandIns, ValueRange
from sparse_dit.core.layout import Border, Layout
from sparse_dit.core.operator import Operator
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.stages import Stages

LEAST_BIAS = -30_000.0
"""As good as absent, and within fp16."""


class AscendStages(Stages):
    def attend_stand_ins(self, query: Tensor, stand_ins: StandIns, scale: float) -> tuple[Tensor, Tensor]:
        """The operator takes a bias for each of its heads. So each row is a head, and all share one head of keys."""
        (heads, tokens, head_dim), (_, rows, groups) = query.shape, stand_ins.bias.shape
        samples = count_blocks(rows, dense.MOST_HEADS)
        padded_rows = count_blocks(rows, samples) * samples
        # The bias goes in the query's type, which is most exact near zero.
        peak = stand_ins.bias.amax(-1, keepdim=True)
        bias = (stand_ins.bias - peak).to(query.dtype).clamp_(min=LEAST_BIAS)
        output, lse = self.attend_with_bias(
            _padded(query, padded_rows * stand_ins.row_size).view(heads * samples, -1, stand_ins.row_size, head_dim),
            stretch(stand_ins.key * scale, samples, 0)[:, None].contiguous(),
            stretch(stand_ins.value, samples, 0)[:, None].contiguous(),
            _padded(bias, padded_rows).view(heads * samples, -1, 1, groups),
        )
        lse = lse.reshape(heads, padded_rows, -1)[:, :rows] + peak
        return output.reshape(heads, -1, head_dim)[:, :tokens].contiguous(), lse.flatten(1)[:, :tokens]

    def attend_with_bias(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return dense.biased_attention(query, key, value, bias)


class TritonMoves(Stages):
    """The passes that only move memory, each in one Triton kernel."""

    def gather_groups(self, tokens: Tensor, index: Tensor, free: slice) -> Groups:
        from sparse_dit.backends.triton import moves

        with on_device(tokens):
            return moves.gather_groups(tokens, index, free, _programs(tokens.device))

    def merge_and_scatter(
        self,
        call: Call,
        order: Order,
        exact: Tensor,
        exact_lse: Tensor,
        skipped: Tensor,
        skipped_lse: Tensor,
        value_range: ValueRange,
    ) -> None:
        from sparse_dit.backends.triton import moves

        with on_device(exact):
            parts = exact, exact_lse, skipped, skipped_lse
            moves.merge_and_scatter(call, order, *parts, value_range, _programs(exact.device))


class TritonAscendStages(TritonMoves, AscendStages):
    pass


def _programs(device: torch.device) -> int:
    """An NPU wants one for each vector core, since every further one is a launch of its own. A GPU wants many."""
    return runtime.vector_cores(device) if device.type == "npu" else 32_768


def has_triton_ascend() -> bool:
    """It installs under the name `triton`, with a back end of its own. Looking for that imports `triton`."""
    return bool(importlib.util.find_spec("triton") and importlib.util.find_spec("triton.backends.ascend"))


@functools.cache
def why_not_triton(backend: Operator, device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
    """None if the Triton kernels give on this card what the torch form does. Each kind of input is tried once."""
    try:
        if not has_triton_ascend():
            return "triton-ascend is not installed"
    except Exception as error:  # noqa: BLE001 (a library that cannot load raises all kinds)
        return f"triton fails to import ({error_line(error)})"
    if head_dim & (head_dim - 1):
        return f"the Triton kernels need a head size that is a power of 2, not {head_dim}"
    expected = _moved(Stages(), backend, device, dtype, head_dim)
    try:
        found = _moved(TritonMoves(), backend, device, dtype, head_dim)
    except Exception as error:  # noqa: BLE001 (the compiler and the driver raise classes of their own)
        return f"the Triton kernels failed their check ({error_line(error)})"
    if all(torch.allclose(*pair, atol=0.05, rtol=0.02) for pair in zip(found, expected, strict=True)):
        return None
    return "the Triton kernels failed their check (their results differ from torch's)"


def _moved(stages: Stages, backend: Operator, device: torch.device, dtype: torch.dtype, head_dim: int) -> list[Tensor]:
    """What both passes make of a small ragged call with strided tokens, on the CPU."""
    generator, layout = torch.Generator().manual_seed(0), Layout(300)
    with torch.device("cpu"):
        tokens = torch.randn(300, 3, head_dim, generator=generator).to(dtype)
        lse, index = (
            torch.randn(2, 3, 300, generator=generator),
            torch.rand(3, 300, generator=generator).argsort().int(),
        )
    tokens, lse, index = tokens.to(device).transpose(0, 1), lse.to(device), index.to(device)
    budget = Budget(300, 300, (128, 128), Border(left=1, right=1), keep=1)
    call = Call(tokens, tokens, tokens, torch.zeros_like(tokens), layout, layout, budget, backend, 1.0)
    ordered, _, mean = stages.gather_groups(tokens, index, budget.free_keys)
    narrow = ValueRange(-tokens[:, 0].abs(), tokens[:, 1].abs())
    stages.merge_and_scatter(call, Order(index, index), ordered.clone(), lse[0], tokens.contiguous(), lse[1], narrow)
    return [result.cpu().float() for result in (ordered, mean, call.output)]


def _padded(tensor: Tensor, length: int) -> Tensor:
    return tensor if tensor.shape[1] == length else torch.nn.functional.pad(tensor, (0, 0, 0, length - tensor.shape[1]))
