"""Block-sparse attention in plain Triton, for any GPU from Ampere on, and for float32.

The online softmax is FlashAttention's (arXiv 2205.14135). In 8 bits both products are INT8, as in INT-FlashAttention
(arXiv 2409.16997). Ampere has no FP8, and the RTX 40s and 50s run it at half the rate when it adds up in float32.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dit.backends.triton.device import interpreting
from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.tiles import (
    GROUP,
    INTEGER_OFFSET,
    LN_2,
    LOG2_E,
    ORIGIN_DEPTH,
    TILE,
    as_int8,
    precision,
    token_offsets,
    vector_strides,
)
from sparse_dit.core.blocks import count_blocks

_OFFSET_BITS = tl.constexpr(0x4B400000)
"""Those of `INTEGER_OFFSET`."""
_LOG2_127 = tl.constexpr(math.log2(127))


@triton.jit
def _load_tokens(pointer, positions, token_stride, HEAD_DIM: tl.constexpr):
    if pointer.dtype.element_ty == tl.int8:
        return tl.load(pointer + positions[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :])
    else:
        return tl.load(pointer + (positions * token_stride * 8)[:, None] + tl.arange(0, HEAD_DIM)[None, :])


@triton.jit
def _listed_key(entries_ptr, place, is_listed, IN_GROUPS: tl.constexpr):
    """The position of the key that lies `place` keys into a row's list."""
    place = tl.cast(place, tl.int32)
    if IN_GROUPS:
        return tl.load(entries_ptr + place // GROUP) * GROUP + place % GROUP
    else:
        tile = tl.where(is_listed, tl.load(entries_ptr + place // TILE, mask=is_listed), place // TILE)
        return tile * TILE + place % TILE


@triton.jit
def _int8_values(pointer, columns, HEAD_DIM: tl.constexpr, WINDOW: tl.constexpr):
    """[keys, head_dim], from windows that are stored transposed."""
    starts = tl.max_contiguous(tl.multiple_of(columns // WINDOW * (WINDOW * HEAD_DIM) + columns % WINDOW, 32), 32)
    return tl.load(pointer + starts[:, None] + tl.arange(0, HEAD_DIM)[None, :] * WINDOW)


@triton.jit
def _offset_product(left, right):
    """An INT8 product plus `INTEGER_OFFSET`, as float32. It needs no conversion, which is slow on an A100."""
    start = tl.full([left.shape[0], right.shape[1]], _OFFSET_BITS, tl.int32)
    return tl.dot(left, right, start, out_dtype=tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _absorb(logits, value, acc, origin, PRECISION: tl.constexpr):
    """One step of the online softmax, in base 2. Weights are measured from an `origin`: here, the largest logit so far.

    Also returns the factor that takes older weights to the new origin, and the new weights' sum.
    """
    new_origin = tl.maximum(origin, tl.max(logits, 1))
    weights, rescale = tl.exp2(logits - new_origin[:, None]), tl.exp2(origin - new_origin)
    acc = tl.dot(weights.to(value.dtype), value, acc * rescale[:, None], input_precision=PRECISION)
    return acc, new_origin, rescale, tl.sum(weights, 1)


@triton.jit
def _absorb_in_int8(products, offset, factor, value, value_scale, acc, origin, row_max):
    """As `_absorb`, for the logits `(products - offset) * factor`.

    The origin follows each step's own largest logit, which weighs 127, so that every step uses all of INT8's range.
    """
    largest = tl.maximum(tl.max(products, 1), -1e30)
    peak = (largest - offset) * factor
    row_max = tl.maximum(row_max, peak)
    new_origin = tl.maximum(peak, row_max - ORIGIN_DEPTH)
    # Subtracted before they are scaled, so that no rounding of a huge logit takes a weight past 127.
    lift = tl.where(peak < new_origin, peak - new_origin, 0.0) + _LOG2_127
    weights = tl.exp2((products - largest[:, None]) * factor[:, None] + lift[:, None])
    rescale = tl.exp2(origin - new_origin)
    # The keys are renumbered as the values are stored: see `quantise.to_value_bytes`.
    QUERIES: tl.constexpr = products.shape[0]
    KEYS: tl.constexpr = products.shape[1]
    rounded = as_int8(weights).reshape(QUERIES, KEYS // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(QUERIES, KEYS)
    added = _offset_product(rounded, value) * value_scale - value_scale * INTEGER_OFFSET
    return acc * rescale[:, None] + added, new_origin, rescale, tl.sum(weights, 1), row_max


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
        query_scale = tl.load(scales.query + flat_head * query_tiles * TILE + positions)
        WINDOW: tl.constexpr = GROUP if IN_GROUPS else TILE
        first_window = key_head * (tl.cdiv(key_tokens, TILE) + stand_in_tiles) * (TILE // WINDOW)

    acc = tl.zeros([QUERIES, HEAD_DIM], tl.float32)
    # Finite, so that a step whose keys are all masked gives zeros rather than NaN.
    origin = tl.full([QUERIES], -1e30, tl.float32)
    row_max = origin
    row_sum, skipped_sum = tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES], tl.float32)
    last_visible = tl.where(causal != 0, tl.minimum(positions, key_tokens - 1), key_tokens - 1)
    count = tl.load(lists.counts + row)
    is_listed = count < tl.cdiv(key_tokens, TILE)
    # Three stretches of the list: all but the last kept tile; that one, which alone needs a mask; the stand-ins.
    bounds = 0, tl.maximum(count - 1, 0) * TILE, count * TILE, (count + stand_in_tiles) * TILE
    for STRETCH in tl.static_range(3 if IN_GROUPS else 2):
        for place in range(bounds[STRETCH], bounds[STRETCH + 1], KEYS):
            first_key = _listed_key(lists.entries + row * width, place, is_listed, IN_GROUPS)
            columns = first_key + tl.arange(0, KEYS)
            loaded = tl.minimum(columns, key_tokens - 1) if STRETCH == 1 else columns
            key = _load_tokens(key_ptr, loaded, key_token_stride, HEAD_DIM)
            if scales is None:
                value = _load_tokens(value_ptr, loaded, value_token_stride, HEAD_DIM)
                logits = tl.dot(query, tl.trans(key), input_precision=PRECISION) * (scale * LOG2_E)
            else:
                value = _int8_values(value_ptr, columns, HEAD_DIM, WINDOW)
                window = first_window + first_key // WINDOW
                value_scale = tl.load(scales.value + window * HEAD_DIM + channels[None, :])
                key_scale = tl.load(scales.key + (row * width + place // GROUP if IN_GROUPS else window))
                logits = _offset_product(query, tl.trans(key))
                offset, factor = INTEGER_OFFSET, key_scale * (query_scale * (scale * LOG2_E))
                if STRETCH == 2:
                    logits, offset, factor = (
                        (logits - offset) * factor[:, None],
                        0.0,
                        tl.full([QUERIES], 1.0, tl.float32),
                    )
            if STRETCH == 1:
                logits = tl.where(columns[None, :] <= last_visible[:, None], logits, -float("inf"))
            if STRETCH == 2:
                bias = tl.load(stand_ins.bias + (row * stand_in_tiles - count) * TILE + place + tl.arange(0, KEYS))
                logits += bias[None, :] * LOG2_E
            if scales is None:
                acc, origin, rescale, added = _absorb(logits, value, acc, origin, PRECISION)
            else:
                acc, origin, rescale, added, row_max = _absorb_in_int8(
                    logits, offset, factor, value, value_scale, acc, origin, row_max
                )
            row_sum = row_sum * rescale + added
            if STRETCH == 2:
                skipped_sum = skipped_sum * rescale + added

    output = acc / tl.where(count > 0, row_sum, 1.0)[:, None]
    of_head = key_head * HEAD_DIM + channels[None, :]
    if scales is not None:
        output = output + tl.load(scales.value_mean + of_head)
    real = positions < query_tokens
    if IN_GROUPS:
        slope_rows = (tl.cdiv(key_tokens, TILE) + stand_in_tiles) * TILE + channels
        slope = tl.trans(_load_tokens(key_ptr, slope_rows, key_token_stride, HEAD_DIM))
        if scales is None:
            first_order = tl.dot(query, slope, input_precision=PRECISION)
        else:
            slope_scale = tl.load(scales.key + row * width + (bounds[3] + channels) // GROUP)[None, :]
            first_order = tl.dot(query, slope).to(tl.float32) * slope_scale * query_scale[:, None]
        damping = tl.load(stand_ins.damping + flat_head * query_tokens + positions, mask=real, other=0.0)
        output += first_order * (skipped_sum / row_sum * damping)[:, None]
        positions = tl.load(index_ptr + head * index_stride + positions, mask=real, other=0)
    else:
        lse = (origin + tl.log2(tl.maximum(row_sum, 1e-30)) - (0 if scales is None else _LOG2_127)) * LN_2
        tl.store(lse_ptr + flat_head * query_tokens + positions, tl.where(count > 0, lse, -float("inf")), mask=real)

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
    # With fewer queries than channels, Triton shares the keys out among the warps, and the softmax crosses them.
    return {"QUERIES": 128, "KEYS": 64, "num_warps": 8, "num_stages": 5 if query.dtype == torch.int8 else 3}
