"""The `npu` back end: the block-sparse operator that comes with torch_npu."""

import torch
from torch import Tensor

from sparse_dit.backends.ascend import runtime
from sparse_dit.backends.ascend.adapter import AscendBackend
from sparse_dit.core.operator import BlockShape


class StockBackend(AscendBackend):
    name = "npu"
    chips = ("A2", "A3", "A5")
    source = "torch_npu", "npu_block_sparse_attention"
    installation = "Install CANN 9.0.0 or later, then the torch-npu that matches it and your torch"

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
            # 0 is the float32 softmax, which bf16 requires. A5 has only mode 4.
            inner_precise=4 if runtime.chip() == "A5" else 0,
            softmax_lse_flag=int(return_lse),
        )
        return output, lse[..., 0] if return_lse else None
