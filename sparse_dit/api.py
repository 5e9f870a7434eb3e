"""The public attention functions, which need no model around them."""

import math
import operator
import warnings
from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from sparse_dit import backends
from sparse_dit.config import SparseConfig, parse_block_shape
from sparse_dit.core.blocks import count_blocks, to_mask
from sparse_dit.core.inputs import checked_inputs, checked_scale, no_autocast
from sparse_dit.core.layout import Grid, Layout
from sparse_dit.runtime import engine
from sparse_dit.runtime.route import resolve, skips_blocks

RUN_SETTINGS = ("dense_steps", "dense_last_steps", "dense_layers")
FRAME_SETTINGS = ("sink_frames", "recent_frames", "dense_frame_rows")


def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    grid: Sequence[int] | None = None,
    *,
    scale: float | None = None,
    **settings: Any,
) -> Tensor:
    """Attention that skips the share `sparsity` of its query-key pairs. Inference only.

    Each call orders its tokens afresh. Inside a model, `SparseAttnProcessor` is faster: it reuses the order.

    Args:
        query: [batch, heads, query_tokens, head_dim], in bf16, fp16 or fp32, with any strides.
        key: [batch, key_heads, key_tokens, head_dim], where `key_heads` divides `heads`.
        value: Shaped as `key`.
        grid: (frames, height, width) of the tokens, in raster order. Without it no frame is pinned.
        scale: Multiplies the logits; 1 / sqrt(head_dim) by default.
        **settings: Those of `SparseConfig` that concern one call: sparsity, method, top_p, sink_frames,
            recent_frames, dense_frame_rows, block_shape, min_tokens and backend.

    Returns:
        The output, shaped as `query`.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(sparse_attention)(query, key, value, grid, scale=scale, **settings)
    config = _config(settings, grid)
    query, key, value = checked_inputs(query, key, value)
    tokens = key.shape[2]
    layouts = [Layout(tokens, None if grid is None else _checked_grid(grid, query.shape[2], tokens))] * len(query)
    route = resolve(query, config)
    too_short, skips = tokens < route.min_tokens, skips_blocks(config)
    if too_short and skips and config.min_tokens is None:
        warnings.warn(
            f"{tokens} tokens run dense: one {route.method} call on {route.backend.name} gains nothing below "
            f"{route.min_tokens}. "
            "Pass min_tokens=0 to go sparse regardless",
            stacklevel=2,
        )
    if too_short or not skips:
        return engine.attend_dense(query, key, value, layouts, route.backend, scale)
    return engine.attend(query, key, value, layouts, config, route, scale).output


@overload
def block_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    blocks: Tensor,
    block_shape: Sequence[int] = ...,
    scale: float | None = ...,
    causal: bool = ...,
    return_lse: Literal[False] = ...,
    backend: str = ...,
) -> Tensor: ...


@overload
def block_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    blocks: Tensor,
    block_shape: Sequence[int] = ...,
    scale: float | None = ...,
    causal: bool = ...,
    *,
    return_lse: Literal[True],
    backend: str = ...,
) -> tuple[Tensor, Tensor]: ...


def block_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    blocks: Tensor,
    block_shape: Sequence[int] = (128, 128),
    scale: float | None = None,
    causal: bool = False,
    return_lse: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention in which each block of queries sees only its kept blocks of keys. Inference only.

    Args:
        query: [batch, heads, query_tokens, head_dim], in bf16, fp16 or fp32, with any strides.
        key: [batch, key_heads, key_tokens, head_dim], where `key_heads` divides `heads`.
        value: Shaped as `key`.
        blocks: A bool mask [batch, heads, query_blocks, key_blocks] (True keeps), or a sabi [batch, heads,
            query_blocks, width]: each row's kept key blocks in any order, then padding (-1, or 65535 in uint16).
            Checking a sabi's entries waits for the device; a mask needs no such wait.
        block_shape: (query, key) tokens in a block, each 128, 256, 512 or 1024. The last blocks may be ragged.
        scale: Multiplies the logits; 1 / sqrt(head_dim) by default.
        causal: Query i sees only keys 0 to i, as with SDPA's `is_causal`.
        return_lse: Also return the natural log-sum-exp of the logits, float32 [batch, heads, query_tokens].
        backend: A back end's name, or "auto".

    Returns:
        The output, shaped as `query`. A query that sees no key gives zeros, and a log-sum-exp of -inf.
    """
    if torch.compiler.is_compiling():
        # The choice of back end and its launches are host code, which there is nothing to gain by tracing.
        eager = torch.compiler.disable(block_sparse_attention)
        return eager(query, key, value, blocks, block_shape, scale, causal, return_lse=return_lse, backend=backend)
    query, key, value = checked_inputs(query, key, value)
    shape = parse_block_shape(block_shape)
    if shape is None:
        raise ValueError("block_shape is None: pass the (query, key) block sizes that `blocks` was made for")
    if not isinstance(blocks, Tensor):
        raise TypeError(f"blocks is a {type(blocks).__name__}: pass a tensor, either a bool mask or a sabi")
    grid = (count_blocks(query.shape[2], shape[0]), count_blocks(key.shape[2], shape[1]))
    mask = to_mask(blocks, (query.shape[0], query.shape[1], *grid)).to(query.device)
    chosen, _ = backends.choose(backend, query, shape, causal, return_lse)
    with no_autocast(query):
        output, lse = chosen.attend(query, key, value, mask, shape, checked_scale(scale, query), causal, return_lse)
    return output if lse is None else (output, lse)


def _config(settings: dict[str, Any], grid: Sequence[int] | None) -> SparseConfig:
    for name in RUN_SETTINGS:
        if name in settings:
            raise ValueError(f"{name} concerns a whole run, not one call: give it to SparseAttnProcessor")
    config = SparseConfig().replace(**settings)
    for name in FRAME_SETTINGS:
        if grid is None and name in settings and getattr(config, name):
            raise ValueError(f"{name} needs to know the frames: pass grid=(frames, height, width)")
    return config


def _checked_grid(grid: Sequence[int], query_tokens: int, key_tokens: int) -> Grid:
    try:
        frames, height, width = map(operator.index, grid)
    except (TypeError, ValueError):
        raise ValueError(f"grid is {grid!r}: pass three whole numbers, (frames, height, width)") from None
    if min(frames, height, width) < 1 or not math.prod(grid) == query_tokens == key_tokens:
        raise ValueError(
            f"grid {tuple(grid)} does not match the {query_tokens} queries and {key_tokens} keys: "
            "frames x height x width must equal both. Count in tokens, after patching"
        )
    return frames, height, width
