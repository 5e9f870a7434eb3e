"""`sparse_attention`: choose the blocks and attend, with no model around it."""

import math
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dit import engine
from sparse_dit.config import SparseConfig
from sparse_dit.layout import Grid, Layout
from sparse_dit.operator import checked_inputs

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
    route = engine.resolve(query, config)
    too_short, skips = tokens < route.min_tokens, engine.skips_blocks(config)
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
