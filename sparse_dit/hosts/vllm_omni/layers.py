"""Takes a layer's calls where its attention back end would: after Ulysses has traded heads for the whole sequence."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparse_dit.hosts.vllm_omni.requests import Request


class Place(NamedTuple):
    """As `SparseAttention` takes them."""

    transformer: str
    module: str
    layer: int
    layer_count: int


def find_layers(name: str, transformer: nn.Module, patterns: Sequence[str]) -> Iterator[tuple[Place, Any]]:
    """Each of vLLM-Omni's `Attention` modules that a pattern names. A pipeline-parallel rank has only some."""
    modules = dict(transformer.named_modules())
    count = len(list(modules["blocks"].children()))
    for pattern in patterns:
        for number in range(count):
            if (module := modules.get(pattern.replace("*", str(number)))) is not None:
                yield Place(name, pattern, number, count), module


class SparseLayer:
    """Stands in for the `forward` of the back end that the user chose, which still takes the dense calls."""

    def __init__(self, module: Any, place: Place, current: Callable[[], Request | None]) -> None:
        self._stock, self._scale = module.attention.forward, module.softmax_scale
        self._place, self._current = place, current

    # Traced, the layer's number and its back end would be constants, and each block would need a graph of its own.
    @torch.compiler.disable
    def forward(self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: Any = None) -> Tensor:
        """The tensors are [batch, tokens, heads, head_dim]."""
        if (request := self._current()) is None:
            return self._stock(query, key, value, attn_metadata)
        start, grid, used = _read_layout(attn_metadata.video_layout)
        # Unless asked to mask it, Wan attends to the padding of sequence parallelism. It is then left as exact tokens.
        is_masked = attn_metadata.attn_mask is not None or "valid_kv_length" in attn_metadata.extra
        return request.attention()(
            query,
            key,
            value,
            **self._place._asdict(),
            grid=grid,
            video_start=start,
            samples=range(len(query)),
            layout="bshd",
            scale=self._scale,
            mask=_tail_mask(used, key.shape[1]) if is_masked and used < key.shape[1] else None,
            dense=lambda *inputs: self._stock(*inputs, attn_metadata),
        )


def _read_layout(layout: Any) -> tuple[int, tuple[int, int, int], int]:
    """The first token and the grid of the video being made, and how many tokens come before the padding."""
    start, grid = layout.prefix_len, layout.latent_grid
    for span in layout.video_spans:
        if span.role == "target":
            start, grid = span.start, span.latent_grid
    return start, grid, layout.used_len or start + math.prod(grid)


@functools.lru_cache(maxsize=1)
def _tail_mask(used: int, tokens: int) -> Tensor:
    """Only read, never applied, so it stays on the CPU.

    With `lengths` in its place, dense calls would get trimmed tensors, which the server's metadata no longer fits.
    """
    return (torch.arange(tokens, device="cpu") < used)[None, None, None]
