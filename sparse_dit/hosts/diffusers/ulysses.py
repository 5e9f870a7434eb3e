"""Reaches the whole sequence under context parallelism, diffusers' or cache-dit's.

A processor sees only its rank's shard. The whole sequence, with a share of the heads, exists only at the SDPA call
that the `native` back end makes between its two all-to-all exchanges.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparse_dit.core.operator import torch_sdpa
from sparse_dit.runtime.passes import Attend
from sparse_dit.text.errors import InputError

PARALLEL_KEYWORDS = ("parallel_config", "cp_config")
"""The dispatchers' names for the config: diffusers', then cache-dit's. A processor keeps it with a leading `_`."""


def ranks(parallel_config: Any) -> int:
    """How many ranks share the sequence."""
    context = getattr(parallel_config, "context_parallel_config", None)
    if context is None:
        return 1
    if context.ring_degree > 1:
        degree = context.ring_degree * context.ulysses_degree
        raise InputError(
            f"ring attention (ring_degree={context.ring_degree}) shows no rank the whole sequence, so blocks cannot be "
            f"selected. Use Ulysses: ContextParallelConfig(ulysses_degree={degree})"
        )
    return context.ulysses_degree


def ranks_of(model: nn.Module, processor: object) -> int:
    configs = [
        vars(model).get("_parallel_config"),
        *(getattr(processor, f"_{name}", None) for name in PARALLEL_KEYWORDS),
    ]
    return max(map(ranks, configs))


def exchange(
    dispatcher: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    parallel: dict[str, Any],
    attend: Attend,
) -> Tensor:
    """Run `attend` on the whole sequence. Shards in and out are [batch, heads, tokens, head_dim]."""
    shards = (x.transpose(1, 2) for x in (query, key, value))
    with _AtSdpa(attend):
        output = dispatcher(*shards, attn_mask=mask, scale=scale, backend="native", **parallel)
    return output.transpose(1, 2)


def in_natural_order(attend: Attend, leading: int, ranks: int) -> Attend:
    """`attend` for a sequence whose first `leading` tokens were sharded apart from the rest.

    The ranks' pieces then arrive interleaved: each rank's share of the leading tokens, then its share of the rest.
    """

    def shard_sizes(tokens: int) -> list[int]:
        return [tokens // ranks + (rank < tokens % ranks) for rank in range(ranks)]

    def attend_in_order(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor | None:
        if not 0 < leading < query.shape[2]:
            return attend(query, key, value, mask)
        first, rest = shard_sizes(leading), shard_sizes(query.shape[2] - leading)
        arrived = [size for pair in zip(first, rest, strict=True) for size in pair]

        def restore(tensor: Tensor, dim: int) -> Tensor:
            pieces = tensor.split(arrived, dim)
            return torch.cat(pieces[::2] + pieces[1::2], dim)

        output = attend(
            restore(query, 2), restore(key, 2), restore(value, 2), None if mask is None else restore(mask, -1)
        )
        if output is None:
            return None
        pieces = output.split(first + rest, 2)
        return torch.cat([piece for rank in range(ranks) for piece in pieces[rank::ranks]], 2)

    return attend_in_order


class _AtSdpa(TorchFunctionMode):
    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self._attend = attend

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not torch_sdpa:
            return func(*args, **kwargs)
        given = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | kwargs
        output = self._attend(given["query"], given["key"], given["value"], given.get("attn_mask"))
        return func(*args, **kwargs) if output is None else output
