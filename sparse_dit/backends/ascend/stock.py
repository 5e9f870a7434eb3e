"""The `npu` back end: the block-sparse operator that comes with torch_npu."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from sparse_dit.backends.ascend import runtime
from sparse_dit.backends.ascend.adapter import AscendBackend, variant
from sparse_dit.backends.ascend.fp8 import Fp8Backend
from sparse_dit.core.backend import Backend
from sparse_dit.core.blocks import GROUP_SIZE
from sparse_dit.core.operator import BlockShape


class StockBackend(AscendBackend):
    name = "npu"
    chips = ("A2", "A3", "A5")
    source = "torch_npu", "npu_block_sparse_attention"
    installation = "Install CANN 9.0.0 or later, then the torch-npu that matches it and your torch"
    has_float32_softmax_on_a5 = False
    """Older releases have only a softmax in half precision there."""

    def best_form(self, passes: Callable[[AscendBackend, BlockShape | None], bool]) -> AscendBackend:
        if runtime.chip() != "A5":
            return self
        precise = variant(self, has_float32_softmax_on_a5=True)
        form = precise if passes(precise, None) else self
        return variant(form, unit_size=GROUP_SIZE) if passes(form, (self.block_shape[0], GROUP_SIZE)) else form

    def eight_bit(self, query: Tensor) -> Backend | str:
        if runtime.chip() != "A5":
            return "of the Ascend chips, only the 950 has 8-bit attention"
        return _in_fp8(self).missing() or _in_fp8(self)

    def limit(self, query: Tensor, block_shape: BlockShape, causal: bool, return_lse: bool) -> str | None:
        if query.shape[3] not in (64, 128):
            return f"it takes a head size of 64 or 128, not {query.shape[3]}"
        return "it has no causal mask" if causal else None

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
        output, lse = self.operator()(
            query.contiguous(),
            key.contiguous(),
            value.contiguous(),
            mask.to(torch.int8).contiguous(),
            list(block_shape),
            q_input_layout="BNSD",
            kv_input_layout="BNSD",
            num_key_value_heads=key.shape[1],
            scale_value=scale,
            # 0 is the float32 softmax, and 4 the one in half precision.
            inner_precise=4 if runtime.chip() == "A5" and not self.has_float32_softmax_on_a5 else 0,
            softmax_lse_flag=int(return_lse),
        )
        return output, lse[..., 0] if return_lse else None


_in_fp8 = functools.cache(Fp8Backend)
