"""`block_sparse_attention`: attention over blocks that the caller chose."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, overload

import torch
from torch import Tensor

from sparse_dit import backends
from sparse_dit.blocks import count_blocks, to_mask
from sparse_dit.config import parse_block_shape

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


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


def autocast_inputs(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs in the dtype that SDPA would use under the autocast in force."""
    if not _autocasting(query):
        return query, key, value
    dtype = torch.get_autocast_dtype(query.device.type)
    query, key, value = (x.to(dtype) if x.dtype in DTYPES else x for x in (query, key, value))
    return query, key, value


def no_autocast(query: Tensor) -> AbstractContextManager[object]:
    """Autocast would round the float32 scores and statistics that the inner code asks for."""
    return torch.autocast(query.device.type, enabled=False) if _autocasting(query) else nullcontext()


def _autocasting(query: Tensor) -> bool:
    return torch.amp.is_autocast_available(query.device.type) and torch.is_autocast_enabled(query.device.type)


def checked_scale(scale: float | None, query: Tensor) -> float:
    if scale is None:
        return query.shape[-1] ** -0.5
    if isinstance(scale, bool) or not math.isfinite(scale):
        raise ValueError(f"scale is {scale!r}: pass a finite number, or None for 1 / sqrt(head_dim)")
    return float(scale)


def checked_inputs(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs after autocast, or an error that says what is wrong with them."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}: pass a tensor")
        if tensor.ndim != 4 or tensor.numel() == 0:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}: pass a non-empty [batch, heads, tokens, head_dim]"
            )
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} needs gradients, but sparse attention has no backward pass: use torch.no_grad()")
    query, key, value = autocast_inputs(query, key, value)
    if not query.dtype == key.dtype == value.dtype or query.dtype not in DTYPES:
        raise ValueError(
            f"query, key and value are {query.dtype}, {key.dtype} and {value.dtype}: "
            "cast all three to one of bfloat16, float16 and float32"
        )
    if not query.device == key.device == value.device:
        raise ValueError(f"query, key and value are on {query.device}, {key.device} and {value.device}: use one device")
    if key.shape != value.shape or query.shape[0] != key.shape[0] or query.shape[3] != key.shape[3]:
        raise ValueError(
            f"query, key and value have shapes {list(query.shape)}, {list(key.shape)} and {list(value.shape)}: "
            "key and value must match, and share the query's batch and head_dim in [batch, heads, tokens, head_dim]"
        )
    if query.shape[1] % key.shape[1]:
        raise ValueError(
            f"{query.shape[1]} query heads cannot share {key.shape[1]} key heads: the second must divide the first. "
            "Is the layout [batch, heads, tokens, head_dim]?"
        )
    return query, key, value
