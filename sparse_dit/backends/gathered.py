"""Dense attention of a chunk of rows over the key blocks that each one keeps, gathered into buffers.

The buffers are made once for all the chunks, since fresh pages cost a CPU more than the copy.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

SAFE_ROW_SUMS = 1e-20, 1e20
"""Within these, float32 holds a row's weights with no shift, and loses none that matters."""


class ChunkAttention(ABC):
    dtype: torch.dtype
    """Of the keys, values and bias that it takes."""

    def start_head(self) -> None:  # noqa: B027
        """Called before each head's first chunk."""

    @abstractmethod
    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, columns: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Output and log-sum-exp of [rows, queries, dim] over `columns` of [blocks, size, dim]; NaN for no key."""


class FusedKernel(ChunkAttention):
    """By the CPU's kernel behind SDPA, its only fast way in half precision. A bias covers all of a row's keys."""

    def __init__(self, query: Tensor, most_keys: int, scale: float) -> None:
        self.dtype, self._scale = query.dtype, scale
        self._buffers = query.new_empty(2, most_keys, query.shape[-1])

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, columns: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        # Called directly, it returns the log-sum-exp that SDPA throws away.
        output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query.contiguous()[None],
            _gather(keys, columns, self._buffers[0])[None],
            _gather(values, columns, self._buffers[1])[None],
            attn_mask=None if bias is None else bias[None],
            scale=self._scale,
        )
        return output[0], lse[0]


class PlainProducts(ChunkAttention):
    """By float32 matrix products, over as many of each row's keys at a time as fit. A bias covers a row's last keys."""

    dtype = torch.float32

    def __init__(self, query: Tensor, most_keys: int, query_size: int, scale: float) -> None:
        # Logits are in base 2: on an AMD CPU torch's exp takes four times as long as its exp2.
        self._scale = scale / math.log(2)
        self._gathered = query.new_empty(most_keys, query.shape[-1], dtype=self.dtype)
        self._logits = query.new_empty(most_keys * query_size, dtype=self.dtype)
        self._shifts = True

    def start_head(self) -> None:
        """A CPU reads a result for free, so it skips softmax's shift until a row of this head turns out to need it."""
        self._shifts = self._logits.device.type != "cpu"

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, columns: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        scaled, key_size = query.float() * self._scale, keys.shape[1]
        output, row_sum = torch.zeros_like(scaled), scaled.new_zeros(*query.shape[:2], 1)
        # Finite, so that a span with no key to see gives no NaN.
        shift = torch.full_like(row_sum, torch.finfo(self.dtype).min if self._shifts else 0.0)
        keys_left = columns.shape[1] * key_size
        for span in columns.split(len(self._gathered) // (len(columns) * key_size), 1):
            key = _gather(keys, span, self._gathered)
            logits = self._logits[: row_sum.numel() * key.shape[1]].view(*query.shape[:2], -1)
            torch.bmm(scaled, key.mT, out=logits)
            keys_left -= key.shape[1]
            if bias is not None and (biased := bias.shape[-1] - keys_left) > 0:
                logits[..., -biased:] += bias[..., :biased][..., -key.shape[1] :]
            if self._shifts:
                previous, shift = shift, torch.maximum(shift, logits.amax(-1, keepdim=True))
                decay = (previous - shift).exp2_()
                logits -= shift
                output *= decay
                row_sum *= decay
            row_sum += logits.exp2_().sum(-1, keepdim=True)
            # The values take the keys' place, which is still in the cache.
            output.baddbmm_(logits, _gather(values, span, self._gathered))
        if not self._shifts and not torch.equal(row_sum, row_sum.clamp(*SAFE_ROW_SUMS)):
            self._shifts = True
            return self.attend(query, keys, values, columns, bias)
        return output.div_(row_sum), row_sum.log_().add_(shift, alpha=math.log(2))[..., 0]


def _gather(blocks: Tensor, columns: Tensor, buffer: Tensor) -> Tensor:
    target = buffer[: columns.numel() * blocks.shape[1]].view(-1, *blocks.shape[1:])
    return torch.index_select(blocks, 0, columns.flatten(), out=target).view(len(columns), -1, blocks.shape[2])
