"""A cost model of the Ascend 910B2: trace a call on meta tensors, and charge every operation.

Ordinary operations pay for their bytes at 1.3 TB/s, with one more copy of each strided input, since CANN makes inputs
contiguous first. Products run at 70 TFLOP/s, and nothing takes under 10 us. The attention operators are scaled from
their published times. Sorts pay only for their bytes, so they are too cheap. Nothing here was measured on a card.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sparse_dit.backends.ascend.stages import AscendStages
from sparse_dit.backends.ascend.stock import StockBackend
from sparse_dit.config import SparseConfig
from sparse_dit.core.operator import BlockShape
from sparse_dit.core.stages import Stages
from sparse_dit.methods.slot import Slot
from sparse_dit.runtime import engine
from sparse_dit.runtime.route import Route
from sparse_dit.runtime.schedule import Schedule
from sparse_dit.tools.kernels.runs import BRANCHES
from sparse_dit.tools.kernels.shapes import Shape

BYTES_PER_S, FLOPS_PER_S, LEAST_S = 1.3e12, 70e12, 10e-6
DENSE_S_PER_PRODUCT = 0.160 / (3 * 118_806**2 * 128)
"""For each query, key and channel: dense attention over 3 x 118,806 x 128 takes 160 ms."""
SPARSE_EFFICIENCY = 0.3 * 160 / 46.1
"""At sparsity 0.7 the stock operator takes 46.1 ms for the same."""
_PRODUCTS = ("mm", "bmm", "baddbmm", "baddbmm_")
_FREE = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view")


class Ledger(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seconds, self.bytes, self.operations = 0.0, 0, 0

    def charge(self, moved: int, compute_s: float = 0.0) -> None:
        self.seconds += max(moved / BYTES_PER_S, compute_s, LEAST_S)
        self.bytes += moved
        self.operations += 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        given, made = ([x for x in tree_leaves(tree) if torch.is_tensor(x) and x.is_meta] for tree in (args, result))
        if func.is_view or name in _FREE or not made:
            return result
        if name == "index_select" and given[0].is_contiguous():
            # It reads only what it selects.
            given = [made[0], *given[1:]]
        # A product takes a transposed operand as it is, and a copy is itself what makes a tensor contiguous.
        as_is = [
            x.is_contiguous() or name in ("copy_", "clone") or (name in _PRODUCTS and x.mT.is_contiguous())
            for x in given
        ]
        read = [_size(x) * (1 if direct else 3) for x, direct in zip(given, as_is, strict=True)]
        flops = 2 * made[0].numel() * given[-1].shape[-2] if name in _PRODUCTS else 0
        self.charge(sum(read[name == "copy_" :]) + sum(map(_size, made)), flops / FLOPS_PER_S)
        return result


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


class _PricedStages(AscendStages):
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger

    def attend_with_bias(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        moved = sum(map(_size, (query, key, value, bias, query)))
        self.ledger.charge(moved, query.numel() * key.shape[2] * DENSE_S_PER_PRODUCT)
        return torch.empty_like(query), query.new_empty(query.shape[:3], dtype=torch.float32)


class _PricedBackend(StockBackend):
    """The stock back end, with a charge in place of each of Huawei's operators."""

    def __init__(self, ledger: Ledger, sparsity: float) -> None:
        self.ledger, self.density = ledger, 1 - sparsity

    def launch(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        block_shape: BlockShape,
        scale: float,
        causal: bool,
        return_lse: bool,
    ) -> tuple[Tensor, Tensor | None]:
        output = self._charged(query, key, value, self.density / SPARSE_EFFICIENCY, mask.to(torch.int8))
        return output, output.new_empty(query.shape[:3], dtype=torch.float32)

    def dense(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        return self._charged(query, key, value, 1.0)

    def stages(self, query: Tensor) -> Stages:
        return _PricedStages(self.ledger)

    def _charged(self, query: Tensor, key: Tensor, value: Tensor, share: float, *others: Tensor) -> Tensor:
        inputs = [tensor.contiguous() for tensor in (query, key, value, *others)]
        self.ledger.charge(
            sum(map(_size, (*inputs, query))), share * query.numel() * key.shape[2] * DENSE_S_PER_PRODUCT
        )
        return torch.empty_like(inputs[0])


def trace_calls(shape: Shape, config: SparseConfig) -> dict[str, Ledger]:
    """The ledgers of a run's "first" sparse call, of a "renewal", and of a "steady" call between renewals."""
    tokens = torch.empty(1, shape.tokens, shape.heads, shape.head_dim, dtype=torch.bfloat16, device="meta")
    inputs, slot, ledgers = tokens.transpose(1, 2), Slot(), {}
    for kind in ("first", "renewal", "steady"):
        slot.stale = kind == "renewal"
        with Ledger() as ledgers[kind]:
            route = Route(
                _PricedBackend(ledgers[kind], config.sparsity), config.method or "clustered", (128, 128), 0, ()
            )
            engine.attend(inputs, inputs, inputs, [shape.layout], config, route, slots=[slot])
    return ledgers


def speedup(shape: Shape, config: SparseConfig, ledgers: dict[str, Ledger], steps: int) -> float:
    """Over dense, on average over the sparse calls of a guided run."""
    schedule = Schedule(config, steps)
    calls, orders = BRANCHES * len(schedule.sparse_steps), len(schedule.renewals())
    counts = {"first": 1, "renewal": orders - 1, "steady": calls - orders}
    dense_s = shape.heads * shape.tokens**2 * shape.head_dim * DENSE_S_PER_PRODUCT
    return calls * dense_s / sum(count * ledgers[kind].seconds for kind, count in counts.items())
