"""Reaches the whole sequence under diffusers' context parallelism.

A processor sees only its rank's shard. The whole sequence, with a share of the heads, exists only at the SDPA call
that the `native` back end makes between its two all-to-all exchanges.
"""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn
from torch import Tensor
from torch.overrides import TorchFunctionMode

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor | None]
"""Takes query, key, value and mask as SDPA does. None leaves the call to SDPA."""


def ranks(parallel_config: Any) -> int:
    """How many ranks share the sequence."""
    context = getattr(parallel_config, "context_parallel_config", None)
    if context is None:
        return 1
    if context.ring_degree > 1:
        degree = context.ring_degree * context.ulysses_degree
        raise ValueError(
            f"ring attention (ring_degree={context.ring_degree}) shows no rank the whole sequence, so blocks cannot be "
            f"selected. Use Ulysses: ContextParallelConfig(ulysses_degree={degree})"
        )
    return context.ulysses_degree


def exchange(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    parallel_config: Any,
    text: int,
    attend: Attend,
) -> Tensor:
    """Run `attend` on the whole sequence in its natural order. Shards in and out are [batch, heads, tokens, head_dim].

    `text` is the number of leading tokens that were sharded apart from the rest.
    """
    shards = (x.transpose(1, 2) for x in (query, key, value))
    with _AtSdpa(attend, text, ranks(parallel_config)):
        output = dispatch_attention_fn(
            *shards, attn_mask=mask, scale=scale, backend=AttentionBackendName.NATIVE, parallel_config=parallel_config
        )
    return output.transpose(1, 2)


class _AtSdpa(TorchFunctionMode):
    def __init__(self, attend: Attend, text: int, ranks: int) -> None:
        super().__init__()
        self._attend, self._text, self._ranks = attend, text, ranks

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not torch.nn.functional.scaled_dot_product_attention:
            return func(*args, **kwargs)
        given = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | kwargs
        output = self._in_order(given["query"], given["key"], given["value"], given.get("attn_mask"))
        return func(*args, **kwargs) if output is None else output

    def _in_order(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor | None:
        if self._text == 0:
            return self._attend(query, key, value, mask)
        text, image = self._shard_sizes(self._text), self._shard_sizes(query.shape[2] - self._text)
        arrived = [size for pair in zip(text, image, strict=True) for size in pair]

        def restore(tensor: Tensor, dim: int) -> Tensor:
            pieces = tensor.split(arrived, dim)
            return torch.cat(pieces[::2] + pieces[1::2], dim)

        mask = None if mask is None else restore(mask, -1)
        output = self._attend(restore(query, 2), restore(key, 2), restore(value, 2), mask)
        if output is None:
            return None
        pieces = output.split(text + image, 2)
        return torch.cat([piece for rank in range(self._ranks) for piece in pieces[rank :: self._ranks]], 2)

    def _shard_sizes(self, tokens: int) -> list[int]:
        return [tokens // self._ranks + (rank < tokens % self._ranks) for rank in range(self._ranks)]
