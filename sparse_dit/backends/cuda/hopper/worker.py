"""A warp group that attends for 64 queries of each item."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma

from sparse_dit.backends.cuda.hopper import eight_bit, native
from sparse_dit.backends.cuda.hopper.loader import HALF, locate, visited
from sparse_dit.backends.cuda.hopper.rings import acquire, release
from sparse_dit.backends.cuda.hopper.steps import Row, blank, per_row
from sparse_dit.backends.triton.tiles import GROUP, GROUPS_PER_TILE, LN_2, LOG2_E, TILE


class Output(NamedTuple):
    pointer: Any
    batch_stride: Any
    head_stride: Any
    token_stride: Any
    lse: Any
    targets: Any
    targets_stride: Any


@gluon.jit
def _next_item(rings, served):
    mbarrier.wait(rings.query.full.index(0), served & 1)
    return gl.max(rings.mailbox.load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def _clamped(halves, low, high):
    """Two numbers at a time, where Triton would widen each to float32. A NaN stays."""
    if halves.dtype == gl.bfloat16:
        clamp: gl.constexpr = "{ .reg .b32 t; max.NaN.bf16x2 t, $1, $2; min.NaN.bf16x2 $0, t, $3; }"
    else:
        clamp: gl.constexpr = "{ .reg .b32 t; max.NaN.f16x2 t, $1, $2; min.NaN.f16x2 $0, t, $3; }"
    return gl.inline_asm_elementwise(clamp, "=r,r,r,r", [halves, low, high], halves.dtype, is_pure=True, pack=2)


@gluon.jit
def _store(output, result, value_range, sizes, flat_head, first_query, count, SCATTER: gl.constexpr):
    HEAD_DIM: gl.constexpr = result.shape[1]
    STORED: gl.constexpr = gl.BlockedLayout([1, 8], [256 // HEAD_DIM, HEAD_DIM // 8], [4, 1], [1, 0])
    tokens = first_query + gl.arange(0, HALF, gl.SliceLayout(1, STORED))
    real = tokens < sizes.query_tokens
    if SCATTER:
        tokens = gl.load(output.targets + flat_head * output.targets_stride + tokens, mask=real, other=0)
    head_start = flat_head // sizes.heads * output.batch_stride + flat_head % sizes.heads * output.head_stride
    starts = (head_start + tokens * output.token_stride) * 8
    channels = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, STORED))
    if value_range is None and output.pointer.dtype.element_ty == gl.float16:
        result = gl.where(result > 65504.0, 65504.0, gl.where(result < -65504.0, -65504.0, result))
    stored = gl.convert_layout(result.to(output.pointer.dtype.element_ty), STORED)
    if value_range is not None:
        # In this layout a thread has 8 channels, so each bound is one load.
        of_head = flat_head // sizes.heads_per_key * HEAD_DIM + channels
        low, high = gl.load(value_range.low + of_head), gl.load(value_range.high + of_head)
        # A row that keeps nothing stays zero.
        low, high = gl.where(count > 0, low, gl.zeros_like(low)), gl.where(count > 0, high, gl.zeros_like(high))
        stored = _clamped(stored, low[None, :], high[None, :])
    gl.store(output.pointer + (starts[:, None] + channels[None, :]), stored, mask=real[:, None])


@gluon.jit
def _slope_scale(scales, sizes, row, like):
    """For each channel. The slope's groups come last in a row's list."""
    channels = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))
    first = scales.key + row.number * sizes.width + (row.count + sizes.stand_in_tiles) * GROUPS_PER_TILE
    slope_scale = gl.zeros_like(channels).to(gl.float32)
    for group in gl.static_range(like.shape[1] // GROUP):
        slope_scale = gl.where(channels >= group * GROUP, gl.load(first + group), slope_scale)
    return slope_scale[None, :]


@gluon.jit
def worker(rings, totals, sizes, lists, stand_ins, scales, value_range, output, scale, PART: gl.constexpr):
    IN_GROUPS: gl.constexpr = stand_ins is not None
    HEAD_DIM: gl.constexpr = rings.query.tiles.shape[2]
    padded_queries = gl.cdiv(sizes.query_tokens, TILE) * TILE

    served, key_turn, value_turn = 0, 0, 0
    item = _next_item(rings, served)
    while item < sizes.items:
        query = rings.query.tiles.index(PART)
        flat_head, first_query, number = locate(item, sizes)
        first_query += PART * HALF
        count = gl.load(lists.counts + number)
        positions = first_query + gl.arange(0, HALF, gl.SliceLayout(1, blank(query, TILE).type.layout))
        last_visible = gl.where(sizes.causal != 0, gl.minimum(positions, sizes.key_tokens - 1), sizes.key_tokens - 1)
        last_visible -= visited(lists, sizes, number, count, 0, IN_GROUPS)[0] * (GROUP if IN_GROUPS else TILE)
        row, turns = Row(flat_head, number, count, last_visible), (key_turn, value_turn)
        if scales is None:
            attended = native.attend_row(query, rings, sizes, stand_ins, row, scale * LOG2_E, *turns)
        else:
            query_scale = gl.load(scales.query + flat_head.to(gl.int64) * padded_queries + positions)
            attended = eight_bit.attend_row(
                query,
                rings,
                totals.index(PART),
                sizes,
                lists,
                stand_ins,
                scales,
                row,
                query_scale * (scale * LOG2_E),
                *turns,
            )
        result, key_turn, value_turn = attended.result, attended.key_turn + IN_GROUPS, attended.value_turn

        of_queries, is_real = flat_head.to(gl.int64) * sizes.query_tokens + positions, positions < sizes.query_tokens
        if IN_GROUPS:
            share = attended.skipped_share * gl.load(stand_ins.damping + of_queries, mask=is_real, other=0.0)
            slope = acquire(rings.key, attended.key_turn).slice(0, HEAD_DIM).permute((1, 0))
            first_order = warpgroup_mma(query, slope, blank(query, HEAD_DIM), use_acc=False).to(gl.float32)
            release(rings.key, attended.key_turn)
            release(rings.query, 0)
            if scales is not None:
                first_order *= _slope_scale(scales, sizes, row, first_order)
                share *= query_scale
            result += first_order * per_row(share, result)
        else:
            gl.store(output.lse + of_queries, gl.where(count > 0, attended.log_sum * LN_2, -float("inf")), mask=is_real)
            result = gl.where(count > 0, result, 0.0)
        _store(output, result, value_range, sizes, flat_head, first_query, count, IN_GROUPS)
        served += 1
        item = _next_item(rings, served)
