"""One sample's sparse call, as the methods receive it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from sparse_dit.core.budget import Budget
from sparse_dit.core.layout import Layout
from sparse_dit.core.memory import head_slices
from sparse_dit.core.operator import Operator
from sparse_dit.core.packing import unpack

CPU_CHUNK_TOKENS = 1 << 14


@dataclass(frozen=True)
class Call:
    """Tensors are [heads, tokens, head_dim], in the model's own order, with a key head for each query head."""

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor
    query_layout: Layout
    key_layout: Layout
    budget: Budget
    backend: Operator
    scale: float

    def head_chunks(self, tokens: float = math.inf) -> Iterator[tuple[slice, "Call"]]:
        """The call a few heads at a time, which bounds the copies and float32 temporaries made of it."""
        tokens = min(tokens, CPU_CHUNK_TOKENS) if self.query.device.type == "cpu" else tokens
        chunks = head_slices(len(self.query), max(self.query.shape[1], self.key.shape[1]), self.query.device, tokens)
        if len(chunks) == 1:
            yield slice(None), self
            return
        for heads in chunks:
            parts = {name: getattr(self, name)[heads] for name in ("query", "key", "value", "output")}
            yield heads, replace(self, **parts)

    def attend_dense_rows(self, packed_query: Tensor, key: Tensor, value: Tensor) -> None:
        """Write the rows of the border, which see every key, in whatever order the keys are."""
        for span in self.budget.dense_queries:
            rows = self.backend.dense(packed_query[None, :, span], key[None], value[None], self.scale)[0]
            unpack(rows, span.start, self.query_layout, self.output)
