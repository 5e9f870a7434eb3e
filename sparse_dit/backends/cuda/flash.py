"""Block-sparse attention in plain Triton, for any GPU from Ampere on, and for float32. 8 bits need Ada or later.

The online softmax is FlashAttention's (arXiv 2205.14135).
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dit.backends.triton.device import interpreting
from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.tiles import (
    FP8_HEADROOM,
    GROUP,
    LN_2,
    LOG2_E,
    TILE,
    as_fp8,
    precision,
    token_offsets,
    vector_strides,
)
from sparse_dit.core.blocks import count_blocks

_UNDO_HEADROOM = tl.constexpr(2**-FP8_HEADROOM.value)


@triton.jit
def _load_tokens(pointer, positions, token_stride, HEAD_DIM: tl.constexpr):
    if pointer.dtype.element_ty == tl.int8:
        return tl.load(pointer + positions[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :])
    else:
        return tl.load(pointer + (positions * token_stride * 8)[:, None] + tl.arange(0, HEAD_DIM)[None, :])


@triton.jit
def _listed_keys(entries_ptr, place, is_listed, IN_GROUPS: tl.constexpr, KEYS: tl.constexpr):
    """The positions of the `KEYS` keys that start `place` keys into a row's list."""
    within, place = tl.arange(0, KEYS), tl.cast(place, tl.int32)
    if IN_GROUPS:
        return tl.load(entries_ptr + place // GROUP) * GROUP + place % GROUP + within
    else:
        tile = tl.where(is_listed, tl.load(entries_ptr + place // TILE, mask=is_listed), place // TILE)
        return tile * TILE + place % TILE + within


@triton.jit
def _fp8_values(pointer, columns, HEAD_DIM: tl.constexpr, WINDOW: tl.constexpr):
    """[keys, head_dim], from windows that are stored transposed."""
    starts = tl.max_contiguous(tl.multiple_of(columns // WINDOW * (WINDOW * HEAD_DIM) + columns % WINDOW, 32), 32)
    return tl.load(pointer + starts[:, None] + tl.arange(0, HEAD_DIM)[None, :] * WINDOW)


@triton.jit
def _absorb(logits, value, acc, row_max, row_sum, PRECISION: tl.constexpr):
    """One step of the online softmax, in base 2. Also returns how the old weights shrank, and the new weights' sum."""
    new_max = tl.maximum(row_max, tl.max(logits, 1))
    rescale = tl.exp2(row_max - new_max)
    if value.dtype == tl.float8e4nv:
        weights = as_fp8(tl.exp2(logits - (new_max - FP8_HEADROOM)[:, None]))
        # FP8 products add up in about 14 bits, so each step starts from zero. The factor keeps the two sums apart.
        acc = acc * rescale[:, None] + tl.dot(weights, value) * _UNDO_HEADROOM
        added = tl.sum(weights.to(tl.float32), 1) * _UNDO_HEADROOM
    else:
        weights = tl.exp2(logits - new_max[:, None])
        acc = tl.dot(weights.to(value.dtype), value, acc * rescale[:, None], input_precision=PRECISION)
        added = tl.sum(weights, 1)
    return acc, new_max, row_sum * rescale + added, rescale, added


@kernel
def _flash_attention(
    query_ptr,
    query_batch_stride: tl.int64,
    query_head_stride: tl.int64,
    query_token_stride: tl.int64,
    key_ptr,
    key_batch_stride: tl.int64,
    key_head_stride: tl.int64,
    key_token_stride: tl.int64,
    value_ptr,
    value_batch_stride: tl.int64,
    value_head_stride: tl.int64,
    value_token_stride: tl.int64,
    lists,
    stand_ins,
    scales,
    value_range,
    output_ptr,
    output_batch_stride: tl.int64,
    output_head_stride: tl.int64,
    output_token_stride: tl.int64,
    lse_ptr,
    index_ptr,
    index_stride: tl.int64,
    heads: tl.int32,
    heads_per_key: tl.int32,
    query_tokens: tl.int32,
    key_tokens: tl.int32,
    row_size: tl.int32,
    width: tl.int32,
    stand_in_tiles: tl.int32,
    causal: tl.int32,
    scale,
    HEAD_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    IN_GROUPS: tl.constexpr = stand_ins is not None
    PER_TILE: tl.constexpr = TILE.value // QUERIES
    item, query_tiles = tl.program_id(0) // PER_TILE, tl.cdiv(query_tokens, TILE)
    if IN_GROUPS:
        item = tl.load(stand_ins.schedule + item)
    flat_head, first_query = (item // query_tiles).to(tl.int64), item % query_tiles * TILE
    batch, head, key_head = flat_head // heads, flat_head % heads, flat_head % heads // heads_per_key
    row = flat_head * tl.cdiv(query_tokens, row_size) + first_query // row_size
    first_query += tl.program_id(0) % PER_TILE * QUERIES
    positions, channels = first_query + tl.arange(0, QUERIES), tl.arange(0, HEAD_DIM)
    query_ptr = tl.multiple_of(query_ptr + (batch * query_batch_stride + head * query_head_stride) * 8, 16)
    key_ptr = tl.multiple_of(key_ptr + (batch * key_batch_stride + key_head * key_head_stride) * 8, 16)
    value_ptr = tl.multiple_of(value_ptr + (batch * value_batch_stride + key_head * value_head_stride) * 8, 16)
    query = _load_tokens(query_ptr, tl.minimum(positions, query_tokens - 1), query_token_stride, HEAD_DIM)
    if scales is not None:
        query_scale = tl.load(scales.query + flat_head * query_tiles * TILE + positions)[:, None]

    acc = tl.zeros([QUERIES, HEAD_DIM], tl.float32)
    # Finite, so that a step whose keys are all masked gives zeros rather than NaN.
    row_max = tl.full([QUERIES], -1e30, tl.float32)
    row_sum, skipped_sum = tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES], tl.float32)
    last_visible = tl.where(causal != 0, tl.minimum(positions, key_tokens - 1), key_tokens - 1)
    count = tl.load(lists.counts + row)
    is_listed = count < tl.cdiv(key_tokens, TILE)
    # Three stretches of the list: all but the last kept tile; that one, which alone needs a mask; the stand-ins.
    bounds = 0, tl.maximum(count - 1, 0) * TILE, count * TILE, (count + stand_in_tiles) * TILE
    for STRETCH in tl.static_range(3 if IN_GROUPS else 2):
        for place in range(bounds[STRETCH], bounds[STRETCH + 1], KEYS):
            columns = _listed_keys(lists.entries + row * width, place, is_listed, IN_GROUPS, KEYS)
            loaded = tl.minimum(columns, key_tokens - 1) if STRETCH == 1 else columns
            key = _load_tokens(key_ptr, loaded, key_token_stride, HEAD_DIM)
            if scales is None:
                value = _load_tokens(value_ptr, loaded, value_token_stride, HEAD_DIM)
                logits = tl.dot(query, tl.trans(key), input_precision=PRECISION) * (scale * LOG2_E)
            else:
                value = _fp8_values(value_ptr, columns, HEAD_DIM, GROUP if IN_GROUPS else TILE)
                if IN_GROUPS:
                    key_scale = tl.load(scales.key + row * width + place // GROUP)
                else:
                    key_scale = tl.load(scales.key + key_head * tl.cdiv(key_tokens, TILE) + tl.min(columns) // TILE)
                logits = tl.dot(query, tl.trans(key)).to(tl.float32) * key_scale * (query_scale * (scale * LOG2_E))
            if STRETCH == 1:
                logits = tl.where(columns[None, :] <= last_visible[:, None], logits, -float("inf"))
            if STRETCH == 2:
                bias = tl.load(stand_ins.bias + (row * stand_in_tiles - count) * TILE + place + tl.arange(0, KEYS))
                logits += bias[None, :] * LOG2_E
            acc, row_max, row_sum, rescale, added = _absorb(logits, value, acc, row_max, row_sum, PRECISION)
            if STRETCH == 2:
                skipped_sum = skipped_sum * rescale + added

    output = acc / tl.where(count > 0, row_sum, 1.0)[:, None]
    of_head = key_head * HEAD_DIM + channels[None, :]
    if scales is not None:
        output = output * tl.load(scales.value + of_head) + tl.load(scales.value_mean + of_head)
    real = positions < query_tokens
    if IN_GROUPS:
        slope_rows = (tl.cdiv(key_tokens, TILE) + stand_in_tiles) * TILE + channels
        slope = tl.trans(_load_tokens(key_ptr, slope_rows, key_token_stride, HEAD_DIM))
        if scales is None:
            first_order = tl.dot(query, slope, input_precision=PRECISION)
        else:
            slope_scale = tl.load(scales.key + row * width + (bounds[3] + channels) // GROUP)[None, :]
            first_order = tl.dot(query, slope).to(tl.float32) * slope_scale * query_scale
        damping = tl.load(stand_ins.damping + flat_head * query_tokens + positions, mask=real, other=0.0)
        output += first_order * (skipped_sum / row_sum * damping)[:, None]
        positions = tl.load(index_ptr + head * index_stride + positions, mask=real, other=0)
    else:
        lse = tl.where(count > 0, (row_max + tl.log2(tl.maximum(row_sum, 1e-30))) * LN_2, -float("inf"))
        tl.store(lse_ptr + flat_head * query_tokens + positions, lse, mask=real)

    if value_range is not None:
        low, high = (
            tl.load(value_range.low + of_head).to(tl.float32),
            tl.load(value_range.high + of_head).to(tl.float32),
        )
        output = tl.minimum(tl.maximum(output, low, tl.PropagateNan.ALL), high, tl.PropagateNan.ALL)
        if not IN_GROUPS:
            output = tl.where(count > 0, output, 0.0)
    elif output_ptr.dtype.element_ty == tl.float16:
        output = tl.clamp(output, -65504.0, 65504.0, propagate_nan=tl.PropagateNan.ALL)
    output_ptr += batch * output_batch_stride * 8
    output_offsets = token_offsets(head, output_head_stride, positions, output_token_stride, HEAD_DIM)
    tl.store(output_ptr + output_offsets, output.to(output_ptr.dtype.element_ty), mask=real[:, None])


def flash_attention(query: Tensor, key: Tensor, value: Tensor, **arguments: Any) -> None:
    """Takes what `launch.attend_tiles` gives either kernel."""
    options = _options(query)
    items = len(query) * query.shape[1] * count_blocks(arguments["query_tokens"], TILE.value)
    _flash_attention[(items * TILE.value // options["QUERIES"],)](
        *(part for tokens in (query, key, value) for part in (tokens, *vector_strides(tokens))),
        **arguments,
        HEAD_DIM=query.shape[3],
        PRECISION=precision(query.dtype),
        **options,
    )


def _options(query: Tensor) -> dict[str, int]:
    """Tiles that fit the 99 KB of shared memory that the smallest supported GPUs have."""
    if interpreting():
        return {"QUERIES": 128, "KEYS": 64}
    if query.dtype == torch.float32:
        return {"QUERIES": 32, "KEYS": 32, "num_warps": 4, "num_stages": 1}
    if query.dtype == torch.int8:
        return {"QUERIES": 64, "KEYS": 64, "num_warps": 4, "num_stages": 3}
    return {"QUERIES": 128, "KEYS": 64, "num_warps": 8, "num_stages": 3}
