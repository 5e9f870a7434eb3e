"""Padding that a mask weighs down rather than hides, as the mask of ones and zeros that Chroma adds to its logits does.

The padded keys join each row's softmax exactly, through its log-sum-exp. Only the plain stages can take them.
"""

from dataclasses import replace

import torch
from torch import Tensor

from sparse_dit.core.call import Call
from sparse_dit.core.compensation import ValueRange, find_value_range
from sparse_dit.core.layout import Layout
from sparse_dit.core.operator import BlockShape, Operator, torch_sdpa
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.packing import pack
from sparse_dit.core.selection import Selection
from sparse_dit.core.stages import Stages


class WeighedPaddingStages(Stages):
    def pooled(self, call: Call) -> Tensor | int:
        pairs: Tensor | int = 0
        for _, part in call.head_chunks(self.attention_chunk_tokens):
            pairs = pairs + super().pooled(_with_padded_keys(part))
            _attend_padded_queries(part)
        return pairs

    def attend(self, call: Call, order: Order, selection: Selection) -> None:
        super().attend(_with_padded_keys(call), order, selection)
        _attend_padded_queries(call)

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
        super().merge_and_scatter(call, order, exact, exact_lse, skipped, skipped_lse, find_value_range(call.value))


def attend_all(call: Call) -> None:
    """Dense attention under the same mask."""
    keys, values = pack(call.key, call.key_layout), pack(call.value, call.key_layout)
    call.output[:] = _with_padded_keys(call).backend.dense(call.query[None], keys[None], values[None], call.scale)[0]
    _attend_padded_queries(call)


class WithPaddedKeys(Operator):
    """An operator whose every row also sees the padding of the [heads, tokens, head_dim] `key` and `value`."""

    def __init__(self, inner: Operator, key: Tensor, value: Tensor, layout: Layout) -> None:
        assert layout.padding_bias is not None
        self._inner, self._bias = inner, layout.padding_bias
        self._key, self._value = _padding(key, layout)[None], _padding(value, layout)[None]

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
        output, lse = self._inner.attend_selected(query, key, value, mask, block_shape, scale, True, width)
        assert lse is not None
        logits = (query.float() @ self._key.float().mT).mul_(scale).add_(self._bias)
        total = torch.logaddexp(lse, logits.logsumexp(-1))
        padded = logits.sub_(total[..., None]).exp_() @ self._value.float()
        return padded.addcmul_(output, (lse - total).exp_()[..., None]).to(output.dtype), total

    def dense(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        bias = torch.cat([query.new_zeros(1, key.shape[2]), query.new_full((1, self._key.shape[2]), self._bias)], dim=1)
        key, value = torch.cat([key, self._key], dim=2), torch.cat([value, self._value], dim=2)
        return torch_sdpa(query, key, value, bias, scale=scale, enable_gqa=query.shape[1] != key.shape[1])


def _with_padded_keys(call: Call) -> Call:
    return replace(call, backend=WithPaddedKeys(call.backend, call.key, call.value, call.key_layout))


def _attend_padded_queries(call: Call) -> None:
    """Their rows of the mask are all zeros, so they see every key alike."""
    for start, stop in call.query_layout.padding:
        query = call.query[None, :, start:stop]
        call.output[:, start:stop] = call.backend.dense(query, call.key[None], call.value[None], call.scale)[0]


def _padding(tokens: Tensor, layout: Layout) -> Tensor:
    return torch.cat([tokens[:, start:stop] for start, stop in layout.padding], dim=1)
