"""Block-sparse attention in plain Triton, for any GPU from Ampere on, and for float32.

The online softmax is FlashAttention's (arXiv 2205.14135).
"""

import triton
import triton.language as tl

from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.tiles import LN_2, LOG2_E, TILE, token_offsets


@triton.jit
def absorb(logits, value, acc, row_max, row_sum, PRECISION: tl.constexpr):
    """One step of the online softmax, in base 2. Also returns how the old weights shrank, and the new weights' sum."""
    new_max = tl.maximum(row_max, tl.max(logits, 1))
    weights = tl.exp2(logits - new_max[:, None])
    rescale, added = tl.exp2(row_max - new_max), tl.sum(weights, 1)
    acc = tl.dot(weights.to(value.dtype), value, acc * rescale[:, None], input_precision=PRECISION)
    return acc, new_max, row_sum * rescale + added, rescale, added


@kernel
def flash_attention(
    query_ptr,
    key_ptr,
    value_ptr,
    query_batch_stride: tl.int64,
    query_head_stride: tl.int64,
    query_token_stride: tl.int64,
    key_batch_stride: tl.int64,
    key_head_stride: tl.int64,
    key_token_stride: tl.int64,
    value_batch_stride: tl.int64,
    value_head_stride: tl.int64,
    value_token_stride: tl.int64,
    stand_in_keys_ptr,
    stand_in_values_ptr,
    bias_ptr,
    shift_ptr,
    stand_in_tiles: tl.int32,
    output_ptr,
    lse_ptr,
    index_ptr,
    index_stride: tl.int64,
    output_batch_stride: tl.int64,
    output_head_stride: tl.int64,
    output_token_stride: tl.int64,
    tiles_ptr,
    counts_ptr,
    width: tl.int32,
    row_size: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    query_tokens: tl.int32,
    key_tokens: tl.int32,
    causal: tl.int32,
    scale,
    HEAD_DIM: tl.constexpr,
    STAND_INS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    programs_per_head = tl.cdiv(query_tokens, QUERIES)
    flat_head = (tl.program_id(0) // programs_per_head).to(tl.int64)
    first_query = tl.program_id(0) % programs_per_head * QUERIES
    batch, head = flat_head // heads, flat_head % heads
    row = flat_head * tl.cdiv(query_tokens, row_size) + first_query // row_size
    positions = first_query + tl.arange(0, QUERIES)
    real = positions < query_tokens
    key_ptr += batch * key_batch_stride * 8
    value_ptr += batch * value_batch_stride * 8
    query_ptr += batch * query_batch_stride * 8
    query_offsets = token_offsets(head, query_head_stride, positions, query_token_stride, HEAD_DIM)
    query = tl.load(query_ptr + query_offsets, mask=real[:, None], other=0.0)

    acc = tl.zeros([QUERIES, HEAD_DIM], tl.float32)
    # Finite, so that a step whose keys are all masked gives zeros rather than NaN.
    row_max = tl.full([QUERIES], -1e30, tl.float32)
    row_sum = tl.zeros([QUERIES], tl.float32)
    last_visible = tl.where(causal != 0, tl.minimum(positions, key_tokens - 1), key_tokens - 1)
    count = tl.load(counts_ptr + row)
    listed = count < tl.cdiv(key_tokens, TILE)
    STEPS: tl.constexpr = TILE.value // KEYS
    # Only a row's last tile can be ragged or cross the diagonal, so only that one pays for a mask.
    for LAST in tl.static_range(2):
        before_last = tl.maximum(count - 1, 0) * STEPS
        for step in range(before_last if LAST else 0, count * STEPS if LAST else before_last):
            tile = tl.where(listed, tl.load(tiles_ptr + row * width + step // STEPS, mask=listed), step // STEPS)
            columns = tile * TILE + step % STEPS * KEYS + tl.arange(0, KEYS)
            loaded = tl.minimum(columns, key_tokens - 1) if LAST else columns
            key = tl.load(key_ptr + token_offsets(head // group, key_head_stride, loaded, key_token_stride, HEAD_DIM))
            value = tl.load(
                value_ptr + token_offsets(head // group, value_head_stride, loaded, value_token_stride, HEAD_DIM)
            )
            logits = tl.dot(query, tl.trans(key), input_precision=PRECISION) * (scale * LOG2_E)
            if LAST:
                logits = tl.where(columns[None, :] <= last_visible[:, None], logits, -float("inf"))
            acc, row_max, row_sum, _, _ = absorb(logits, value, acc, row_max, row_sum, PRECISION)

    channels = tl.arange(0, HEAD_DIM)
    if STAND_INS:
        groups = stand_in_tiles * TILE
        stand_in_keys_ptr += flat_head * (groups + TILE) * HEAD_DIM
        stand_in_values_ptr += flat_head * groups * HEAD_DIM
        skipped_sum = tl.zeros([QUERIES], tl.float32)
        for start in range(0, groups, KEYS):
            members = start + tl.arange(0, KEYS)
            offsets = members[:, None] * HEAD_DIM + channels[None, :]
            scores = tl.dot(query, tl.trans(tl.load(stand_in_keys_ptr + offsets)), input_precision=PRECISION)
            scores = (scores * scale + tl.load(bias_ptr + row * groups + members)[None, :]) * LOG2_E
            means = tl.load(stand_in_values_ptr + offsets)
            acc, row_max, row_sum, rescale, added = absorb(scores, means, acc, row_max, row_sum, PRECISION)
            skipped_sum = skipped_sum * rescale + added
        slope = tl.load(stand_in_keys_ptr + (groups + channels[None, :]) * HEAD_DIM + channels[:, None])
        first_order = tl.dot(query, slope, input_precision=PRECISION)
        acc += skipped_sum[:, None] * (first_order + tl.load(shift_ptr + row * HEAD_DIM + channels)[None, :])
        positions = tl.load(index_ptr + head * index_stride + positions, mask=real, other=0)
    else:
        lse = tl.where(count > 0, (row_max + tl.log2(tl.maximum(row_sum, 1e-30))) * LN_2, -float("inf"))
        tl.store(lse_ptr + flat_head * query_tokens + positions, lse, mask=real)

    output = acc / tl.where(count > 0, row_sum, 1.0)[:, None]
    if STAND_INS and output_ptr.dtype.element_ty == tl.float16:
        output = tl.clamp(output, -65504.0, 65504.0, propagate_nan=tl.PropagateNan.ALL)
    output_ptr += batch * output_batch_stride * 8
    output_offsets = token_offsets(head, output_head_stride, positions, output_token_stride, HEAD_DIM)
    tl.store(output_ptr + output_offsets, output.to(output_ptr.dtype.element_ty), mask=real[:, None])
