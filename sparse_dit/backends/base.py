"""What a back end provides. Tensors are [batch, heads, tokens, head_dim] throughout."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from sparse_dit.methods.stages import Stages

BlockShape = tuple[int, int]


class Backend(ABC):
    """One implementation of block-sparse attention. The caller has validated every argument."""

    name: str
    block_shape: BlockShape = (128, 128)
    """The (query, key) block sizes it is fastest at."""
    min_tokens: int = 0
    has_lse: bool = True
    """Whether it returns the log-sum-exp, which `clustered` needs."""

    def missing(self) -> str | None:
        """Why it cannot run on this machine at all, with the way to install it; None if it can."""
        return None

    def refusal(
        self, query: Tensor, block_shape: BlockShape | None, causal: bool = False, return_lse: bool = False
    ) -> str | None:
        """Why it cannot serve this call, judged by the query's device, dtype and shape; None if it can."""
        return None

    def break_even(self, query: Tensor, ordered_calls: int | None) -> int:
        """The length below which dense attention beats a sparse call on such heads, at the default sparsity.

        `ordered_calls` is how many calls share the cost of a first token order, or None where no order is made.
        No number of calls may give a lower length than None does.
        """
        return self.min_tokens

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

    def stages(self) -> "Stages | None":
        """Its own, fused form of the stages of a sparse call; None takes the plain ones, which call `attend`."""
        return None

    def dense(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Unmasked attention, by the fastest kernel that goes with this back end."""
        if query.device.type == "npu":
            from sparse_dit.backends.ascend.dense import fused_attention

            if (output := fused_attention(query, key, value, scale)) is not None:
                return output
        grouped = query.shape[1] != key.shape[1]
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, scale=scale, enable_gqa=grouped)


def error_line(error: Exception) -> str:
    """An error as a reason for a report. Those of CANN and of compilers run to pages."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"
