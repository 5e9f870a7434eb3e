"""The public attention functions, which need no model around them."""

import warnings
from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from sparse_dit import backends
from sparse_dit.api.arguments import Arguments, Lengths, heads_first
from sparse_dit.api.calls import attend_in_run
from sparse_dit.config import SparseConfig, parse_block_shape
from sparse_dit.core.blocks import count_blocks, to_mask
from sparse_dit.core.inputs import checked_inputs, checked_scale, no_autocast
from sparse_dit.core.operator import torch_sdpa
from sparse_dit.runtime import reasons
from sparse_dit.runtime.route import skips_blocks
from sparse_dit.runtime.run import Run

RUN_SETTINGS = ("dense_steps", "dense_last_steps", "dense_layers", "early_sparsity", "skip_steps", "min_computed_steps")
FRAME_SETTINGS = ("sink_frames", "recent_frames", "dense_frame_rows")


def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    grid: Sequence[int] | None = None,
    *,
    video_start: int = 0,
    lengths: Lengths | None = None,
    layout: str = "bhsd",
    scale: float | None = None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    enable_gqa: bool = False,
    **settings: Any,
) -> Tensor:
    """Attention that skips the share `sparsity` of its query-key pairs. Inference only.

    Each call orders its tokens afresh. Inside a model, `SparseAttention` is faster: it reuses the order.

    Args:
        query: [batch, heads, query_tokens, head_dim], in bf16, fp16 or fp32, with any strides.
        key: [batch, key_heads, key_tokens, head_dim], where `key_heads` divides `heads`.
        value: Shaped as `key`.
        grid: (frames, height, width) of the video's tokens, in raster order. Without it no frame is pinned.
        video_start: The video's first token. Tokens before and after the video stay exact.
        lengths: Real tokens in each batch row. The rest is padding: never attended to, and its output is zero.
        layout: "bhsd", or "bshd" for [batch, tokens, heads, head_dim], for the inputs and the output.
        scale: Multiplies the logits; 1 / sqrt(head_dim) by default.
        attn_mask, dropout_p, is_causal, enable_gqa: As in torch's SDPA, whose place this function can take. A call
            that is causal, has dropout, or has a mask that is more than padding runs dense, with a warning.
        **settings: Those of `SparseConfig` that concern one call: sparsity, method, top_p, sink_frames,
            recent_frames, dense_frame_rows, block_shape, min_tokens, backend, budget, precision and max_error.

    Returns:
        The output, shaped as `query`.
    """
    if torch.compiler.is_compiling():
        where: dict[str, Any] = {"video_start": video_start, "lengths": lengths, "layout": layout}
        where |= {"attn_mask": attn_mask, "dropout_p": dropout_p, "is_causal": is_causal}
        return torch.compiler.disable(sparse_attention)(query, key, value, grid, scale=scale, **where, **settings)
    config = _config(settings, grid)
    query, key, value = heads_first(query, key, value, layout)
    given = Arguments(grid=grid, video_start=video_start, lengths=lengths, layout=layout, scale=scale, mask=attn_mask)
    notes: list[str] = []
    run = Run(config, notes.append, measures=False)
    if is_causal or dropout_p:
        if lengths is not None:
            raise ValueError("lengths cannot go with is_causal or dropout_p: pass the padding as attn_mask")
        run.count_dense(reasons.NOT_PLAIN)
        grouped = query.shape[1] != key.shape[1]
        output = torch_sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=grouped)
        output = output.transpose(1, 2) if layout == "bshd" else output
    else:
        output = attend_in_run(run, query, key, value, given)
    for note in dict.fromkeys([*notes, *_why_dense(run, query, key.shape[2])]):
        warnings.warn(note, stacklevel=2)
    return output


def _why_dense(run: Run, query: Tensor, tokens: int) -> list[str]:
    """What a whole run would say only at its end."""
    if run.tally.sparse_calls or not skips_blocks(run.config):
        return []
    route = run.route(query, tokens)
    if reasons.OVER_MAX_ERROR in run.tally.dense_reasons:
        return [f"attention runs dense, because {reasons.OVER_MAX_ERROR}"]
    if route.dense_reason:
        return [f"attention runs dense, because {route.dense_reason}"]
    if tokens >= route.min_tokens or run.config.min_tokens is not None:
        return []
    return [
        f"{tokens} tokens run dense: one {route.method} call on {route.backend.name} gains nothing below "
        f"{route.min_tokens}. Pass min_tokens=0 to go sparse regardless"
    ]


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
    precision: str = ...,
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
    precision: str = ...,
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
    precision: str = "native",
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
        precision: "native", or "8bit" for 8-bit logits and values. A back end without them warns, and stays native.

    Returns:
        The output, shaped as `query`. A query that sees no key gives zeros, and a log-sum-exp of -inf.
    """
    if torch.compiler.is_compiling():
        # The choice of back end and its launches are host code, which there is nothing to gain by tracing.
        eager = torch.compiler.disable(block_sparse_attention)
        options: dict[str, Any] = {"return_lse": return_lse, "backend": backend, "precision": precision}
        return eager(query, key, value, blocks, block_shape, scale, causal, **options)
    query, key, value = checked_inputs(query, key, value)
    shape = parse_block_shape(block_shape)
    if shape is None:
        raise ValueError("block_shape is None: pass the (query, key) block sizes that `blocks` was made for")
    if not isinstance(blocks, Tensor):
        raise TypeError(f"blocks is a {type(blocks).__name__}: pass a tensor, either a bool mask or a sabi")
    grid = (count_blocks(query.shape[2], shape[0]), count_blocks(key.shape[2], shape[1]))
    mask = to_mask(blocks, (query.shape[0], query.shape[1], *grid)).to(query.device)
    chosen, _ = backends.choose(backend, query, shape, causal, return_lse)
    if precision != "native":
        chosen, note = backends.at_precision(chosen, query, SparseConfig(precision=precision).precision, shape)
        if note:
            warnings.warn(note, stacklevel=2)
    with no_autocast(query):
        output, lse = chosen.attend(query, key, value, mask, shape, checked_scale(scale, query), causal, return_lse)
    return output if lse is None else (output, lse)


def _config(settings: dict[str, Any], grid: Sequence[int] | None) -> SparseConfig:
    for name in RUN_SETTINGS:
        if name in settings:
            raise ValueError(f"{name} concerns a whole run: give it to SparseAttnProcessor or SparseAttention")
    config = SparseConfig().replace(**settings, dense_steps=0, dense_layers=0)
    for name in FRAME_SETTINGS:
        if grid is None and name in settings and getattr(config, name):
            raise ValueError(f"{name} needs to know the frames: pass grid=(frames, height, width)")
    return config
