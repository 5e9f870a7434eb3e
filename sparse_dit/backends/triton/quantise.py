"""Gathering tokens into 8 bits: INT8 queries and keys, and FP8 or INT8 values.

The recipe is SageAttention2's (arXiv 2411.10958). Keys and values lose a centre, which softmax ignores or gives back.
Queries and keys are turned by a Hadamard matrix, which changes no logit and spreads a large channel over all of them.
A query has its own scale, and a group or a tile of keys has one, so an outlier coarsens only its neighbours. FP8
values have one for each channel, since FP8 keeps its precision 10,000 times below the largest value. INT8 does not, so
INT8 values have one for each channel of each group or tile.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dit.backends.hadamard import hadamard
from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.replay import scratch
from sparse_dit.backends.triton.tiles import TILE, as_int8, precision, token_offsets, vector_strides
from sparse_dit.backends.triton.windows import Moments
from sparse_dit.core.blocks import count_blocks

FP8_MAX = tl.constexpr(448.0)
TOKENS_PER_PROGRAM, LEAST_PROGRAMS = 1024, 16
"""For each head. A program loads the Hadamard matrix once, but one alone would be slow to go through the summaries."""


class Centres(NamedTuple):
    """Each is float32 [heads, head_dim]."""

    key: Tensor
    value: Tensor
    value_scale: Tensor
    """For FP8."""


@triton.jit
def _narrowed(bounds, mean, slack):
    """To the centres that are no further from a group's mean than zero is, give or take the slack."""
    return tl.maximum(bounds[0], mean - tl.abs(mean) - slack), tl.minimum(bounds[1], mean + tl.abs(mean) + slack)


@triton.jit
def _centre(moments, mean_stride, head, groups, channels, HEAD_DIM: tl.constexpr):
    """The mean, unless taking it away would make some group much larger; and how far a token can be from it."""
    STEP: tl.constexpr = 128
    total = tl.zeros([STEP, channels.shape[0]], tl.float32)
    # Each pair is a floor and a ceiling: of the centres that harm no group much, or at all, and of the tokens.
    loose = (total - float("inf"), total + float("inf"))
    tight = loose
    least, greatest = loose[1], loose[0]
    for first in range(0, groups, STEP):
        group = first + tl.arange(0, STEP)
        places = tl.minimum(group, groups - 1)[:, None] * HEAD_DIM + channels[None, :]
        mean = tl.load(moments.mean + head * mean_stride * 8 + places).to(tl.float32)
        deviation = tl.sqrt(tl.load(moments.variance + head * groups * HEAD_DIM + places))
        total += tl.where((group < groups)[:, None], mean, 0.0)
        loose, tight = _narrowed(loose, mean, 3 * deviation), _narrowed(tight, mean, deviation / 2)
        # None of 64 numbers is more than 8 deviations from their mean, and that mean has been rounded.
        bound = 8 * deviation + tl.abs(mean) / 128
        least, greatest = tl.minimum(least, mean - bound), tl.maximum(greatest, mean + bound)
    centre = tl.sum(total, 0) / groups
    is_harmless = (centre >= tl.max(loose[0], 0)) & (centre <= tl.min(loose[1], 0))
    centre = tl.where(is_harmless, centre, tl.minimum(tl.maximum(centre, tl.max(tight[0], 0)), tl.min(tight[1], 0)))
    return centre, tl.maximum(tl.max(greatest, 0) - centre, centre - tl.min(least, 0))


@kernel
def _find_centres(
    keys, values, mean_stride: tl.int64, groups: tl.int32, centres, HEAD_DIM: tl.constexpr, CHANNELS: tl.constexpr
):
    head, channels = tl.program_id(1).to(tl.int64), tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    key, _ = _centre(keys, mean_stride, head, groups, channels, HEAD_DIM)
    value, largest = _centre(values, mean_stride, head, groups, channels, HEAD_DIM)
    tl.store(centres.key + head * HEAD_DIM + channels, key)
    tl.store(centres.value + head * HEAD_DIM + channels, value)
    tl.store(centres.value_scale + head * HEAD_DIM + channels, tl.maximum(largest / FP8_MAX, 1e-30))


@kernel
def _to_int8(
    tokens_ptr,
    head_stride: tl.int64,
    token_stride: tl.int64,
    index_ptr,
    index_stride: tl.int64,
    count: tl.int32,
    turn_ptr,
    centre_ptr,
    centred_tiles: tl.int32,
    target_ptr,
    scale_ptr,
    target_tiles: tl.int32,
    first_tile: tl.int32,
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    head, channels = tl.program_id(1).to(tl.int64), tl.arange(0, HEAD_DIM)
    turn = tl.load(turn_ptr + channels[:, None] * HEAD_DIM + channels[None, :])
    centre = tl.load(centre_ptr + head * HEAD_DIM + channels)
    turned_centre = tl.sum(centre[:, None] * turn.to(tl.float32), 0)
    for first in range(tl.program_id(0) * STEP, tl.cdiv(count, TILE) * TILE, tl.num_programs(0) * STEP):
        positions = first + tl.arange(0, STEP)
        index = tl.load(index_ptr + head * index_stride + tl.minimum(positions, count - 1))
        tokens = tl.load(tokens_ptr + token_offsets(head, head_stride, index, token_stride, HEAD_DIM))
        turned = tl.dot(tokens, turn, input_precision=PRECISION)
        turned -= tl.where(first < centred_tiles * TILE, turned_centre, 0.0)[None, :]
        # A NaN reaches every channel of its token. Integers cannot carry it, so the scale does.
        largest = tl.max(tl.abs(turned), 1)
        largest = tl.where(largest == largest, tl.maximum(largest, 1e-15), float("inf"))
        start = (head * target_tiles + first_tile) * TILE + first
        if WINDOW > 1:
            largest = tl.max(largest.reshape(STEP // WINDOW, WINDOW), 1)
        tl.store(scale_ptr + start // WINDOW + tl.arange(0, STEP // WINDOW), largest * (HEAD_DIM**-0.5 / 127))
        factor = 127 / largest
        if WINDOW > 1:
            factor = tl.broadcast_to(factor[:, None], (STEP // WINDOW, WINDOW)).reshape(STEP)
        rounded = as_int8(turned * factor[:, None])
        tl.store(target_ptr + (start + tl.arange(0, STEP))[:, None] * HEAD_DIM + channels[None, :], rounded)


@kernel
def _to_value_bytes(
    tokens_ptr,
    head_stride: tl.int64,
    token_stride: tl.int64,
    index_ptr,
    index_stride: tl.int64,
    count: tl.int32,
    centre_ptr,
    target_ptr,
    scale_ptr,
    target_tiles: tl.int32,
    first_tile: tl.int32,
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
):
    tile, head, channels = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, HEAD_DIM)
    places = tl.arange(0, TILE)
    positions = tile * TILE + places // 16 * 16 + (places & 2) * 4 + (places & 12) // 2 + (places & 1)
    index = tl.load(index_ptr + head * index_stride + tl.minimum(positions, count - 1))
    tokens = tl.load(tokens_ptr + token_offsets(head, head_stride, index, token_stride, HEAD_DIM))
    centred = tokens.to(tl.float32) - tl.load(centre_ptr + head * HEAD_DIM + channels)[None, :]
    target_tile = head * target_tiles + first_tile + tile
    if target_ptr.dtype.element_ty == tl.int8:
        WINDOWS: tl.constexpr = TILE.value // WINDOW
        centred = centred.reshape(WINDOWS, WINDOW, HEAD_DIM)
        # As in `_to_int8`, the scale carries a NaN.
        largest = tl.max(tl.where(centred == centred, tl.abs(centred), float("inf")), 1)
        scale = tl.maximum(largest / 127, 1e-30)
        windows = target_tile * WINDOWS + tl.arange(0, WINDOWS)
        tl.store(scale_ptr + windows[:, None] * HEAD_DIM + channels[None, :], scale)
        rounded = as_int8(centred * (1 / scale)[:, None, :]).reshape(TILE, HEAD_DIM)
    else:
        rounded = (centred * (1 / tl.load(scale_ptr + head * HEAD_DIM + channels))[None, :]).to(tl.float8e4nv)
    offsets = (places // WINDOW * WINDOW * HEAD_DIM + places % WINDOW)[:, None] + channels[None, :] * WINDOW
    tl.store(target_ptr + target_tile * TILE * HEAD_DIM + offsets, rounded)


def find_centres(keys: Moments, values: Moments) -> Centres:
    """From the moments of every group. The means of both have the same strides."""
    heads, groups, head_dim = keys.mean.shape
    centres = Centres(*scratch(keys.variance, 3, heads, head_dim))
    _find_centres[head_dim // 16, heads](
        keys, values, keys.mean.stride(0) // 8, groups, centres, HEAD_DIM=head_dim, CHANNELS=16, num_warps=8
    )
    return centres


def to_int8(
    tokens: Tensor,
    index: Tensor,
    centres: Centres,
    centred_tiles: int,
    target: Tensor,
    scales: Tensor,
    first_tile: int = 0,
) -> None:
    """Fill `target` and its `scales` from the tile `first_tile` on. The first `centred_tiles` lose the keys' centre.

    Tokens are [heads, tokens, head_dim], and `index` lists those to take.
    """
    window = target.shape[1] // scales.shape[1]
    step, count = max(64, window), index.shape[1]
    programs = max(count_blocks(count, TOKENS_PER_PROGRAM), min(count_blocks(count, step), LEAST_PROGRAMS))
    _to_int8[programs, tokens.shape[0]](
        *_source(tokens, index),
        turn_ptr=hadamard(tokens.shape[2], tokens.dtype, tokens.device),
        centre_ptr=centres.key,
        centred_tiles=centred_tiles,
        target_ptr=target,
        scale_ptr=scales,
        target_tiles=target.shape[1] // TILE.value,
        first_tile=first_tile,
        HEAD_DIM=tokens.shape[2],
        WINDOW=window,
        STEP=step,
        PRECISION=precision(tokens.dtype),
        num_warps=step // 16,
        num_stages=3 if step == 64 else 2,
    )


def empty_values(centres: Centres, tokens: int, window: int, in_fp8: bool) -> tuple[Tensor, Tensor]:
    """A target for `to_value_bytes`, and its scales."""
    heads, head_dim = centres.value.shape
    dtype = torch.float8_e4m3fn if in_fp8 else torch.int8
    target = scratch(centres.value, heads, tokens // window * head_dim, window, dtype=dtype)
    return target, centres.value_scale if in_fp8 else scratch(centres.value, heads, tokens // window, head_dim)


def to_value_bytes(
    tokens: Tensor, index: Tensor, centres: Centres, target: Tensor, scales: Tensor, first_tile: int = 0
) -> None:
    """Fill `target`, [heads, windows x head_dim, window], which holds each window of values transposed.

    Each 16 tokens are interleaved, as 0 1 8 9 2 3 10 11 and so on. That is how a thread holds their weights after the
    first product, so the weights go into the second without moving between threads.
    """
    _to_value_bytes[count_blocks(index.shape[1], TILE.value), tokens.shape[0]](
        *_source(tokens, index),
        centre_ptr=centres.value,
        target_ptr=target,
        scale_ptr=scales,
        target_tiles=target.stride(0) // (TILE.value * tokens.shape[2]),
        first_tile=first_tile,
        HEAD_DIM=tokens.shape[2],
        WINDOW=target.shape[2],
        num_warps=8,
    )


@functools.lru_cache(maxsize=16)
def in_order(heads: int, tokens: int, device: torch.device) -> Tensor:
    """The index that moves nothing."""
    return torch.arange(tokens, dtype=torch.int32, device=device).expand(heads, tokens)


def _source(tokens: Tensor, index: Tensor) -> tuple[Tensor | int, ...]:
    return tokens, *vector_strides(tokens), index, index.stride(0), index.shape[1]
