"""Kernels that gather tokens into their order and summarise them on the way, so that each is read once."""

import triton.language as tl

from sparse_dit.backends.cuda.tiles import TILE, kernel, token_offsets


@kernel
def gather_queries(
    query_ptr,
    head_stride: tl.int64,
    token_stride: tl.int64,
    index_ptr,
    index_stride: tl.int64,
    ordered_ptr,
    centroid_ptr,
    spread_ptr,
    tokens: tl.int32,
    row_size: tl.int32,
    scale,
    HEAD_DIM: tl.constexpr,
):
    """For each row: its queries in order, their centroid, and the variance of their scaled channels."""
    row, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    first = row * row_size
    stop = tl.minimum(first + row_size, tokens)
    index_ptr += head * index_stride
    # Moments about one of the row's own queries do not cancel, however far the row lies from zero.
    origin_index = tl.load(index_ptr + first + tl.arange(0, 1))
    origin = tl.load(query_ptr + token_offsets(head, head_stride, origin_index, token_stride, HEAD_DIM)).to(tl.float32)
    channels = tl.arange(0, HEAD_DIM)
    total, squares = tl.zeros([32, HEAD_DIM], tl.float32), tl.zeros([32, HEAD_DIM], tl.float32)
    for start in range(first, stop, TILE):
        for part in tl.static_range(TILE // 32):
            positions = start + part * 32 + tl.arange(0, 32)
            real = positions < stop
            index = tl.load(index_ptr + positions, mask=real, other=0)
            query = tl.load(query_ptr + token_offsets(head, head_stride, index, token_stride, HEAD_DIM))
            offsets = (head * tokens + positions)[:, None] * HEAD_DIM + channels[None, :]
            tl.store(ordered_ptr + offsets, query, mask=real[:, None])
            deviation = tl.where(real[:, None], query.to(tl.float32) - origin, 0.0)
            total += deviation
            squares += deviation * deviation
    mean = tl.sum(total, 0) / (stop - first)
    spread = (tl.sum(squares, 0) / (stop - first) - mean * mean) * (scale * scale)
    offsets = (head * tl.num_programs(0) + row) * HEAD_DIM + channels
    tl.store(centroid_ptr + offsets, (mean + tl.sum(origin, 0)).to(centroid_ptr.dtype.element_ty))
    tl.store(spread_ptr + offsets, spread.to(spread_ptr.dtype.element_ty))


@kernel
def gather_keys(
    key_ptr,
    key_head_stride: tl.int64,
    key_token_stride: tl.int64,
    value_ptr,
    value_head_stride: tl.int64,
    value_token_stride: tl.int64,
    index_ptr,
    index_stride: tl.int64,
    ordered_key_ptr,
    ordered_value_ptr,
    mean_key_ptr,
    mean_value_ptr,
    variance_ptr,
    slope_ptr,
    tokens: tl.int32,
    padded_groups: tl.int32,
    first_free_group: tl.int32,
    stop_free_group: tl.int32,
    HEAD_DIM: tl.constexpr,
    GROUP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Keys and values in order; each free group's means and key variance; and this program's part of the slope."""
    head = tl.program_id(1).to(tl.int64)
    channels = tl.arange(0, HEAD_DIM)
    slope = tl.zeros([HEAD_DIM, HEAD_DIM], tl.float32)  # Transposed: [value channel, key channel].
    for group in range(tl.program_id(0), tl.cdiv(tokens, GROUP), tl.num_programs(0)):
        positions = group * GROUP + tl.arange(0, GROUP)
        real = positions < tokens
        index = tl.load(index_ptr + head * index_stride + tl.minimum(positions, tokens - 1))
        key = tl.load(key_ptr + token_offsets(head, key_head_stride, index, key_token_stride, HEAD_DIM))
        value = tl.load(value_ptr + token_offsets(head, value_head_stride, index, value_token_stride, HEAD_DIM))
        offsets = (head * tokens + positions)[:, None] * HEAD_DIM + channels[None, :]
        tl.store(ordered_key_ptr + offsets, key, mask=real[:, None])
        tl.store(ordered_value_ptr + offsets, value, mask=real[:, None])

        mean_key = tl.sum(key.to(tl.float32), 0) / GROUP
        mean_value = tl.sum(value.to(tl.float32), 0) / GROUP
        is_free = (group >= first_free_group) & (group < stop_free_group)
        residual = tl.where(is_free, key.to(tl.float32) - mean_key[None, :], 0.0)
        variance = tl.sum(residual * residual, 0) / GROUP
        # Halved, since the difference of two fp16 numbers may not fit in one.
        slope = tl.dot(tl.trans(value), (residual * 0.5).to(key.dtype), slope, input_precision=PRECISION)
        summary = (head * padded_groups + group) * HEAD_DIM + channels
        tl.store(mean_key_ptr + head * TILE * HEAD_DIM + summary, mean_key.to(key.dtype))
        tl.store(mean_value_ptr + summary, mean_value.to(key.dtype))
        tl.store(variance_ptr + summary, variance.to(variance_ptr.dtype.element_ty))
    part = head * tl.num_programs(0) + tl.program_id(0)
    tl.store(slope_ptr + (part * HEAD_DIM + channels[:, None]) * HEAD_DIM + channels[None, :], slope * 2)
