"""Working on a few heads at a time, and on fewer when the device's memory runs out."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from sparse_dit.core.blocks import count_blocks

logger = logging.getLogger("sparse_dit")

PATIENCE_S = 60.0
"""How long chunks stay small. A failed allocation is too slow to repeat in every call, but memory may come free."""

Result = TypeVar("Result")


class _Limit(NamedTuple):
    tokens: int
    """Heads x tokens in a chunk."""
    until: float


_limits: dict[torch.device, _Limit] = {}


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA has a class of error for it."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error).lower()


def head_slices(heads: int, tokens_per_head: int, device: torch.device, most_tokens: float = math.inf) -> list[slice]:
    """Chunks of at most so many heads x tokens, or of one head.

    They are of nearly equal size: a small last one would leave most of a device idle.
    """
    most = max(int(min(most_tokens, _limit(device), heads * tokens_per_head)) // tokens_per_head, 1)
    step = count_blocks(heads, count_blocks(heads, most))
    return [slice(first, first + step) for first in range(0, heads, step)]


def joined(chunks: Sequence[Tensor]) -> Tensor:
    """Chunks of heads as one tensor. A single chunk is not copied."""
    return chunks[0] if len(chunks) == 1 else torch.cat(list(chunks))


def within_memory(work: Callable[[], Result], query: Tensor, key: Tensor) -> Result:
    """Do `work`, which takes its chunks from `head_slices`. If memory runs out, halve them and do it again.

    `query` and `key` are its [heads, tokens, head_dim] inputs.
    """
    tokens_per_head = max(query.shape[1], key.shape[1])
    while True:
        try:
            return work()
        except RuntimeError as error:
            heads = int(min(_limit(query.device), len(query) * tokens_per_head)) // tokens_per_head
            if heads <= 1 or not is_out_of_memory(error):
                raise
        # Only out here has the error let go of the tensors that the failed attempt made.
        level = logging.INFO if query.device in _limits else logging.WARNING
        logger.log(level, "%s is short of memory, so attention takes fewer heads at a time", query.device)
        _limits[query.device] = _Limit(heads // 2 * tokens_per_head, time.monotonic() + PATIENCE_S)


def _limit(device: torch.device) -> float:
    limit = _limits.get(device)
    return limit.tokens if limit is not None and time.monotonic() < limit.until else math.inf
