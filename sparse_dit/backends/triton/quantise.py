"""Gathering tokens into 8 bits: INT8 queries and keys, and FP8 values.

The recipe is SageAttention2's (arXiv 2411.10958). Keys and values lose a centre, which softmax ignores or gives back.
Queries and keys are turned by a Hadamard matrix, which changes no logit and spreads a large channel over all of them.
A query has its own scale, and a unit or a tile of keys has one, so an outlier coarsens only its neighbours. Values
have one for each channel: FP8 is a floating format, and keeps its precision 10,000 times below the largest value.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.tiles import GROUP, TILE, as_fp8, precision, token_offsets, vector_strides
from sparse_dit.core.blocks import count_blocks

PARTS = tl.constexpr(32)
FP8_MAX = tl.constexpr(448.0)


class Centres(NamedTuple):
    """Each is float32 [heads, head_dim]."""

    key: Tensor
    turned_key: Tensor
    value: Tensor
    value_scale: Tensor


class Means(NamedTuple):
    """Where a gather leaves the mean of each 64 tokens, from the group `first` on."""

    target: Tensor
    first: int


@kernel
def _survey(
    key_ptr,
    key_head_stride: tl.int64,
    key_token_stride: tl.int64,
    value_ptr,
    value_head_stride: tl.int64,
    value_token_stride: tl.int64,
    index_ptr,
    index_stride: tl.int64,
    count: tl.int32,
    survey_ptr,
    HEAD_DIM: tl.constexpr,
):
    """One part's mean, least and greatest in each channel: of a sample of its keys, and of all its values."""
    part, head, STEP = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, 32)
    span = tl.cdiv(count, PARTS)
    first = tl.minimum(part * span, count - span)
    index_ptr += head * index_stride + first
    sampled = tl.load(index_ptr + STEP * span // 32)
    key = tl.load(key_ptr + token_offsets(head, key_head_stride, sampled, key_token_stride, HEAD_DIM)).to(tl.float32)
    value = tl.load(value_ptr + token_offsets(head, value_head_stride, sampled, value_token_stride, HEAD_DIM))
    least = value.to(tl.float32)
    greatest, value_mean = least, tl.sum(least, 0) / 32
    for start in tl.range(0, span, 32, loop_unroll_factor=2):
        index = tl.load(index_ptr + tl.minimum(start + STEP, span - 1))
        value = tl.load(value_ptr + token_offsets(head, value_head_stride, index, value_token_stride, HEAD_DIM))
        least, greatest = tl.minimum(least, value.to(tl.float32)), tl.maximum(greatest, value.to(tl.float32))
    figures = tl.sum(key, 0) / 32, tl.min(key, 0), tl.max(key, 0), value_mean, tl.min(least, 0), tl.max(greatest, 0)
    for i in tl.static_range(6):
        tl.store(survey_ptr + ((head * 6 + i) * PARTS + part) * HEAD_DIM + tl.arange(0, HEAD_DIM), figures[i])


@triton.jit
def _centre(survey_ptr, HEAD_DIM: tl.constexpr):
    """The mean, held back so far that taking it away makes no part much larger. Also the largest distance from it."""
    places = tl.arange(0, PARTS)[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    mean = tl.load(survey_ptr + places)
    least, greatest = tl.load(survey_ptr + PARTS * HEAD_DIM + places), tl.load(survey_ptr + 2 * PARTS * HEAD_DIM + places)
    reach = tl.abs(mean) + (greatest - least) / 4
    centre = tl.minimum(tl.maximum(tl.sum(mean, 0) / PARTS, tl.max(mean - reach, 0)), tl.min(mean + reach, 0))
    return centre, tl.maximum(tl.max(greatest, 0) - centre, centre - tl.min(least, 0))


@kernel
def _find_centres(survey_ptr, turn_ptr, centres, HEAD_DIM: tl.constexpr):
    head, channels = tl.program_id(0).to(tl.int64), tl.arange(0, HEAD_DIM)
    key, _ = _centre(survey_ptr + head * 6 * PARTS * HEAD_DIM, HEAD_DIM)
    value, largest = _centre(survey_ptr + (head * 6 + 3) * PARTS * HEAD_DIM, HEAD_DIM)
    turn = tl.load(turn_ptr + channels[:, None] * HEAD_DIM + channels[None, :]).to(tl.float32)
    tl.store(centres.key + head * HEAD_DIM + channels, key)
    tl.store(centres.turned_key + head * HEAD_DIM + channels, tl.sum(key[:, None] * turn, 0))
    tl.store(centres.value + head * HEAD_DIM + channels, value)
    tl.store(centres.value_scale + head * HEAD_DIM + channels, tl.maximum(largest / FP8_MAX, 1e-30))


@triton.jit
def _store_means(tokens, positions, count, mean_ptr, first_group, groups):
    """Of a tile's two groups. Past `count` the last token repeats, and counts only in a group that has no other."""
    HEAD_DIM: tl.constexpr = tokens.shape[1]
    counted = ((positions < count) | (positions // GROUP * GROUP >= count)).to(tl.float32)
    totals = tl.sum((tokens.to(tl.float32) * counted[:, None]).reshape(2, GROUP, HEAD_DIM), 1)
    group = tl.program_id(0) * 2 + tl.arange(0, 2)
    lengths = tl.where(group * GROUP < count, tl.minimum(count - group * GROUP, GROUP), GROUP)
    place = (group - first_group)[:, None]
    means = (totals / lengths[:, None]).to(mean_ptr.dtype.element_ty)
    tl.store(mean_ptr + place * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :], means, mask=(place >= 0) & (place < groups))


@kernel
def _to_int8(
    tokens_ptr,
    head_stride: tl.int64,
    token_stride: tl.int64,
    index_ptr,
    index_stride: tl.int64,
    count: tl.int32,
    mean_ptr,
    mean_stride: tl.int64,
    first_group: tl.int32,
    groups: tl.int32,
    turn_ptr,
    centre_ptr,
    centred_tiles: tl.int32,
    target_ptr,
    scale_ptr,
    target_tiles: tl.int32,
    first_tile: tl.int32,
    HEAD_DIM: tl.constexpr,
    RUN: tl.constexpr,
    PRECISION: tl.constexpr,
):
    tile, head, channels = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, HEAD_DIM)
    positions = tile * TILE + tl.arange(0, TILE)
    index = tl.load(index_ptr + head * index_stride + tl.minimum(positions, count - 1))
    tokens = tl.load(tokens_ptr + token_offsets(head, head_stride, index, token_stride, HEAD_DIM))
    if mean_ptr is not None:
        _store_means(tokens, positions, count, mean_ptr + head * mean_stride * 8, first_group, groups)
    if tile * TILE < count:
        turn = tl.load(turn_ptr + channels[:, None] * HEAD_DIM + channels[None, :])
        turned = tl.dot(tokens, turn, input_precision=PRECISION)
        turned -= tl.where(tile < centred_tiles, tl.load(centre_ptr + head * HEAD_DIM + channels), 0.0)[None, :]
        # A NaN reaches every channel of its token, and so its scale, but integers cannot carry it.
        largest = tl.max(tl.abs(turned), 1)
        largest = tl.max(tl.where(largest == largest, largest, float("inf")).reshape(TILE // RUN, RUN), 1)
        largest = tl.maximum(largest, 1e-15)
        factor = tl.broadcast_to((127 / largest)[:, None], (TILE // RUN, RUN)).reshape(TILE)
        # Adding 1.5 x 2^23 rounds to the nearest integer, and leaves that in the low bits.
        rounded = (turned * factor[:, None] + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
        target = head * target_tiles + first_tile + tile
        tl.store(target_ptr + (target * TILE + tl.arange(0, TILE))[:, None] * HEAD_DIM + channels[None, :], rounded)
        tl.store(scale_ptr + target * (TILE // RUN) + tl.arange(0, TILE // RUN), largest * (HEAD_DIM**-0.5 / 127))


@kernel
def _to_fp8(
    tokens_ptr,
    head_stride: tl.int64,
    token_stride: tl.int64,
    index_ptr,
    index_stride: tl.int64,
    count: tl.int32,
    mean_ptr,
    mean_stride: tl.int64,
    first_group: tl.int32,
    groups: tl.int32,
    centres,
    target_ptr,
    target_tiles: tl.int32,
    first_tile: tl.int32,
    HEAD_DIM: tl.constexpr,
    RUN: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):
    tile, head, channels = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, HEAD_DIM)
    places = tl.arange(0, TILE)
    positions = tile * TILE + places
    if INTERLEAVED:
        positions = positions // 16 * 16 + (places & 2) * 4 + (places & 12) // 2 + (places & 1)
    index = tl.load(index_ptr + head * index_stride + tl.minimum(positions, count - 1))
    tokens = tl.load(tokens_ptr + token_offsets(head, head_stride, index, token_stride, HEAD_DIM))
    if mean_ptr is not None:
        _store_means(tokens, positions, count, mean_ptr + head * mean_stride * 8, first_group, groups)
    if tile * TILE < count:
        centred = tokens.to(tl.float32) - tl.load(centres.value + head * HEAD_DIM + channels)[None, :]
        scaled = centred * (1 / tl.load(centres.value_scale + head * HEAD_DIM + channels))[None, :]
        scaled = tl.clamp(scaled, -FP8_MAX, FP8_MAX, propagate_nan=tl.PropagateNan.ALL)
        target_ptr += (head * target_tiles + first_tile + tile) * TILE * HEAD_DIM
        offsets = (places // RUN * RUN * HEAD_DIM + places % RUN)[:, None] + channels[None, :] * RUN
        tl.store(target_ptr + offsets, as_fp8(scaled))


def find_centres(key: Tensor, value: Tensor, index: Tensor) -> Centres:
    """Of the tokens that `index` lists. Tokens are [heads, tokens, head_dim] throughout."""
    heads, _, head_dim = key.shape
    survey = key.new_empty(heads, 6, PARTS.value, head_dim, dtype=torch.float32)
    centres = Centres(*survey.new_empty(4, heads, head_dim))
    sources = key, *vector_strides(key), value, *vector_strides(value)
    _survey[PARTS.value, heads](*sources, index, index.stride(0), index.shape[1], survey, HEAD_DIM=head_dim, num_warps=8)
    _find_centres[(heads,)](survey, _turn(head_dim, key.dtype, key.device), centres, HEAD_DIM=head_dim)
    return centres


def to_int8(
    tokens: Tensor,
    index: Tensor,
    centres: Centres,
    centred_tiles: int,
    target: Tensor,
    scales: Tensor,
    first_tile: int = 0,
    means: Means | None = None,
) -> None:
    """Fill `target` and its `scales` from the tile `first_tile` on. The first `centred_tiles` lose the keys' centre."""
    _to_int8[_tiles(index, means), len(tokens)](
        **_source(tokens, index, means),
        turn_ptr=_turn(tokens.shape[2], tokens.dtype, tokens.device),
        centre_ptr=centres.turned_key,
        centred_tiles=centred_tiles,
        target_ptr=target,
        scale_ptr=scales,
        target_tiles=target.shape[1] // TILE.value,
        first_tile=first_tile,
        RUN=target.shape[1] // scales.shape[1],
        PRECISION=precision(tokens.dtype),
        num_warps=8,
    )


def to_fp8(
    tokens: Tensor,
    index: Tensor,
    centres: Centres,
    target: Tensor,
    interleaved: bool,
    first_tile: int = 0,
    means: Means | None = None,
) -> None:
    """Fill `target`, [heads, runs x head_dim, run], which holds each run of values transposed.

    Hopper wants each 16 tokens `interleaved`, as 0 1 8 9 2 3 10 11 and so on: see `hopper.softmax.pack`.
    """
    _to_fp8[_tiles(index, means), len(tokens)](
        **_source(tokens, index, means),
        centres=centres,
        target_ptr=target,
        target_tiles=target[0].numel() // (TILE.value * tokens.shape[2]),
        first_tile=first_tile,
        RUN=target.shape[2],
        INTERLEAVED=interleaved,
        num_warps=8,
    )


@functools.lru_cache(maxsize=16)
def in_order(heads: int, tokens: int, device: torch.device) -> Tensor:
    """The index that moves nothing."""
    return torch.arange(tokens, dtype=torch.int32, device=device).expand(heads, tokens)


def _tiles(index: Tensor, means: Means | None) -> int:
    groups = 0 if means is None else means.first + means.target.shape[1]
    return count_blocks(max(index.shape[1], groups * GROUP.value), TILE.value)


def _source(tokens: Tensor, index: Tensor, means: Means | None) -> dict[str, object]:
    head_stride, token_stride = vector_strides(tokens)
    return {
        "tokens_ptr": tokens,
        "head_stride": head_stride,
        "token_stride": token_stride,
        "index_ptr": index,
        "index_stride": index.stride(0),
        "count": index.shape[1],
        "mean_ptr": means and means.target,
        "mean_stride": vector_strides(means.target)[0] if means else 0,
        "first_group": means.first if means else 0,
        "groups": means.target.shape[1] if means else 0,
        "HEAD_DIM": tokens.shape[2],
    }


@functools.cache
def _turn(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A Hadamard matrix whose rows have scrambled signs, so that no simple pattern lands in a single channel."""
    signs = [[(-1) ** ((row & column).bit_count() + (row * row * 157 >> 6)) for column in range(size)] for row in range(size)]
    return torch.tensor(signs, dtype=dtype, device="cpu").to(device, non_blocking=True)
