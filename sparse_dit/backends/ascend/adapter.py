"""What the three Ascend back ends share: their refusals, empty rows, and dense calls."""

import copy
import functools
from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from sparse_dit.backends.ascend import runtime
from sparse_dit.backends.ascend.dense import fused_attention
from sparse_dit.backends.ascend.stages import AscendStages, TritonAscendStages, TritonMoves, why_not_triton
from sparse_dit.backends.devices import on_device
from sparse_dit.core.backend import Backend
from sparse_dit.core.blocks import stretch
from sparse_dit.core.operator import BlockShape
from sparse_dit.core.stages import Stages
from sparse_dit.text.errors import InputError


class AscendBackend(Backend):
    """An operator that takes contiguous half-precision inputs, and must never see a row that keeps nothing."""

    # Not measured by us. In Blitz's published times, sparsity 0.7 loses at 4,096 tokens and wins at 10,000.
    min_tokens = 8192
    unit_size = None
    fused_stand_ins = True
    """Whether the stand-ins go through `npu_fusion_attention`, or through plain torch."""
    chips: tuple[str, ...] = ("A2", "A3")
    source: tuple[str, str]
    """The module that brings the operator, and the operator's name."""
    installation: str

    def break_even(self, query: Tensor, ordered_calls: int | None) -> int:
        # Fitted to `scripts/ascend_cost_model.py`: a first order takes about as long as dense attention at 40,000.
        return self.min_tokens + (40_000 // ordered_calls if ordered_calls else 0)

    def operator(self) -> Any:
        """The operator as it is now, or None."""
        return runtime.function(*self.source)

    def missing(self) -> str | None:
        return f"{runtime.why_absent(*self.source)}. {self.installation}" if self.operator() is None else None

    def refusal(
        self, query: Tensor, block_shape: BlockShape | None, causal: bool = False, return_lse: bool = False
    ) -> str | None:
        if reason := runtime.misplaced(query):
            return reason
        if (chip := runtime.chip()) not in (None, *self.chips):
            return f"it runs on {', '.join(self.chips)} chips, and this one is {chip}"
        if query.dtype not in (torch.bfloat16, torch.float16):
            return f"it takes bfloat16 or float16, not {query.dtype} (load the model with torch_dtype=torch.bfloat16)"
        return self.limit(query, block_shape or self.block_shape, causal, return_lse)

    def best_form(self, passes: Callable[["AscendBackend", BlockShape | None], bool]) -> "AscendBackend":
        """Itself, with what better options this release of the operator has. `passes` tries a form on the card."""
        return self

    @abstractmethod
    def limit(self, query: Tensor, block_shape: BlockShape, causal: bool, return_lse: bool) -> str | None:
        """The limit of this operator that the call exceeds, if any."""

    @abstractmethod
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
        """As `attend`, for a mask in which every row keeps a block."""

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        block_shape: BlockShape,
        scale: float,
        causal: bool = False,
        return_lse: bool = False,
        width: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        # An empty row is left unwritten, and can fault the card later. Looking for one would wait for the device, so
        # any there may be is given the first block, and its result is thrown away.
        row_kept = mask.any(-1, keepdim=True)
        mask = torch.cat([mask[..., :1].logical_or(row_kept.logical_not()), mask[..., 1:]], dim=-1)
        with self._on_card(query):
            output, lse = self.launch(query, key, value, mask, block_shape, scale, causal, return_lse)
        kept = stretch(row_kept[..., 0], block_shape[0])[..., : query.shape[2]]
        return torch.where(kept[..., None], output, 0.0), None if lse is None else torch.where(kept, lse, -torch.inf)

    def attend_selected(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        block_shape: BlockShape,
        scale: float,
        return_lse: bool,
        width: int | None,
    ) -> tuple[Tensor, Tensor | None]:
        with self._on_card(query):
            return self.launch(query, key, value, mask, block_shape, scale, False, return_lse)

    def _on_card(self, query: Tensor) -> AbstractContextManager[object]:
        """Only torch_npu's own operators find their tensors' card by themselves."""
        return nullcontext() if self.source[0] == "torch_npu" else on_device(query)

    def stages(self, query: Tensor) -> Stages:
        reason = why_not_triton(self, query.device, query.dtype, query.shape[-1])
        in_torch, in_triton = (AscendStages, TritonAscendStages) if self.fused_stand_ins else (Stages, TritonMoves)
        stages = in_torch() if reason else in_triton()
        stages.note = "tokens are gathered and merged by " + (f"torch: {reason}" if reason else "Triton kernels")
        return stages

    def dense(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if reason := runtime.misplaced(query):
            raise InputError(f"backend {self.name!r} cannot serve this call: {reason}. Move the model to the card")
        output = fused_attention(query, key, value, scale)
        return super().dense(query, key, value, scale) if output is None else output


@functools.cache
def variant(backend: AscendBackend, **attributes: object) -> AscendBackend:
    """A copy with other attributes. It is made once, so that what is known of it can be cached."""
    changed = copy.copy(backend)
    vars(changed).update(attributes)
    return changed
