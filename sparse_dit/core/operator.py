"""The two attention kernels that the stages call. Tensors are [batch, heads, tokens, head_dim]."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

BlockShape = tuple[int, int]

torch_sdpa = torch._C._nn.scaled_dot_product_attention
"""torch's own SDPA. The name in `torch.nn.functional` may hold another kernel, or one of our functions."""


class Operator(ABC):
    """One implementation of block-sparse attention. The caller has validated every argument."""

    @abstractmethod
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
        """Attention over the kept blocks, and its float32 log-sum-exp [batch, heads, tokens] if asked for.

        `mask` is bool [batch, heads, query_blocks, key_blocks], True to keep. A row may keep nothing: it gives zeros
        and -inf. `width`, where the caller knows it, bounds the blocks that any row keeps, so that a back end can size
        its work without reading the mask on the host. Inputs may be strided, and keys may have fewer heads.
        """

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
        """As `attend`, for a mask that a method chose: every row keeps something."""
        return self.attend(query, key, value, mask, block_shape, scale, return_lse=return_lse, width=width)

    def native(self) -> "Operator":
        """The same operator in the model's own precision."""
        return self

    def dense(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Unmasked attention, by the fastest kernel that goes with this back end."""
        grouped = query.shape[1] != key.shape[1]
        return torch_sdpa(query, key, value, scale=scale, enable_gqa=grouped)
