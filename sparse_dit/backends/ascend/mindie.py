"""The `mindie` back end: MindIE-SD's operator, which takes a block mask and each row's count of kept blocks."""

from typing import Any

import torch
from torch import Tensor

from sparse_dit.backends.ascend import runtime
from sparse_dit.backends.ascend.adapter import AscendBackend
from sparse_dit.core.operator import BlockShape
from sparse_dit.core.packing import repeat_heads
from sparse_dit.text.errors import InputError

BLOCK_SIZE = 128
COLUMN_ALIGNMENT = 32
MOST_TOKENS = 1024 * BLOCK_SIZE
"""Its kernel has room for 1,024 blocks a side, and nothing checks that."""
NO_WINDOW = 214_748_647
"""The operator's own default for `pre_tokens`. That of `next_tokens` is 0."""


class MindieBackend(AscendBackend):
    name = "mindie"
    has_lse = False
    source = "mindiesd", "ada_block_sparse_attention"
    installation = "With CANN and torch-npu in place, run `pip install mindiesd`"

    def operator(self) -> Any:
        package, name = self.source
        if not hasattr(torch.ops.mindiesd, name):
            # Importing the package is what registers its operators.
            runtime.module(package)
        return getattr(torch.ops.mindiesd, name, None)

    def limit(self, query: Tensor, block_shape: BlockShape, causal: bool, return_lse: bool) -> str | None:
        if query.shape[3] not in (64, 128):
            return f"its limits are undocumented, so it is given only a head size of 64 or 128, not {query.shape[3]}"
        if query.shape[2] > MOST_TOKENS:
            return f"it takes at most {MOST_TOKENS} tokens, not {query.shape[2]}"
        if block_shape != (BLOCK_SIZE, BLOCK_SIZE):
            return "it takes only 128x128 blocks, not {}x{}".format(*block_shape)
        return "it returns no log-sum-exp (LSE), which return_lse and method='clustered' need" if return_lse else None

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
        if causal:
            # The operator masks only a row's last block, and only if that is the one on the diagonal.
            rows, columns = (torch.arange(count, device=mask.device, dtype=torch.int32) for count in mask.shape[2:])
            mask = mask.logical_and(columns <= rows[:, None])
        return super().attend(query, key, value, mask, block_shape, scale, causal, return_lse)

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
        heads, longest = query.shape[1], max(query.shape[2], key.shape[2])
        if longest > MOST_TOKENS:
            raise InputError(f"backend 'mindie' takes at most {MOST_TOKENS} tokens, not {longest}. Use backend='npu'")
        filler = mask.new_zeros(*mask.shape[:3], -mask.shape[3] % COLUMN_ALIGNMENT)
        output = self.operator()(
            query.contiguous(),
            # MindIE-SD itself never gives the operator grouped heads.
            repeat_heads(key, heads).contiguous(),
            repeat_heads(value, heads).contiguous(),
            torch.cat([mask, filler], dim=-1).to(torch.int8).contiguous(),
            mask.sum(-1).to(torch.int32).contiguous(),
            input_layout="BNSD",
            sparse_size=BLOCK_SIZE,
            num_heads=heads,
            num_key_value_heads=heads,
            scale_value=scale,
            causal=causal,
            next_tokens=NO_WINDOW,
        )
        return output, None
