"""A warp group that attends for 64 queries of each item."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma

from sparse_dit.backends.cuda.hopper.loader import HALF, locate, place_of, visited
from sparse_dit.backends.cuda.hopper.rings import acquire, release
from sparse_dit.backends.cuda.hopper.softmax import FP8_HEADROOM, load_group_scales, unpack
from sparse_dit.backends.cuda.hopper.steps import (
    State,
    attend_first_tile,
    attend_from_fixed_origin,
    attend_tile,
    blank,
    per_row,
    values_of,
)
from sparse_dit.backends.triton.tiles import GROUP, GROUPS_PER_TILE, LN_2, LOG2_E, TILE

CHAINED_TILES = gl.constexpr(32)
"""FP8 products add up in about 14 bits, and drift low over a long row. So this often their sum moves to float32."""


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
def _factor(query, query_scale, scales, lists, sizes, flat_head, row, count, step, IN_GROUPS: gl.constexpr):
    """What turns the products of a row's `step` into logits in base 2: see `softmax.py`."""
    if scales is None:
        return query_scale
    elif IN_GROUPS:
        first = scales.key + row * sizes.width + place_of(step, count) * GROUPS_PER_TILE
        return query_scale, load_group_scales(gl.multiple_of(first, 8), blank(query, TILE))
    else:
        first = scales.key + flat_head // sizes.heads_per_key * gl.cdiv(sizes.key_tokens, TILE)
        return query_scale, gl.load(first + visited(lists, sizes, row, count, step, False)[0])


@gluon.jit
def _with_total(acc, row_max, total, total_max):
    """`acc` plus the float32 total in shared memory, which was made under an older maximum."""
    return acc + total.load(acc.type.layout) * per_row(gl.exp2(total_max - row_max), acc)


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
def worker(rings, totals, sizes, lists, stand_ins, scales, value_range, output, scale, PART: gl.constexpr):
    IN_GROUPS: gl.constexpr = stand_ins is not None
    query = rings.query.tiles.index(PART)
    HEAD_DIM: gl.constexpr = query.shape[1]
    LOGITS: gl.constexpr = blank(query, TILE).type.layout
    OUTPUT: gl.constexpr = blank(query, HEAD_DIM).type.layout
    channels = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, OUTPUT))
    padded_queries = gl.cdiv(sizes.query_tokens, TILE) * TILE

    served, key_turn, value_turn = 0, 0, 0
    item = _next_item(rings, served)
    while item < sizes.items:
        flat_head, first_query, row = locate(item, sizes)
        first_query += PART * HALF
        count = gl.load(lists.counts + row)
        positions = first_query + gl.arange(0, HALF, gl.SliceLayout(1, LOGITS))
        query_scale = scale * LOG2_E
        if scales is not None:
            query_scale *= gl.load(scales.query + flat_head.to(gl.int64) * padded_queries + positions)
        of_row = (query, query_scale, scales, lists, sizes, flat_head, row, count)

        last_visible = gl.where(sizes.causal != 0, gl.minimum(positions, sizes.key_tokens - 1), sizes.key_tokens - 1)
        last_visible -= visited(lists, sizes, row, count, 0, IN_GROUPS)[0] * (GROUP if IN_GROUPS else TILE)
        bound = None
        if IN_GROUPS and query.dtype == gl.bfloat16:
            bound = gl.load(stand_ins.bounds + row) * query_scale
        factor = _factor(*of_row, 0, IN_GROUPS)
        state, is_fixed = attend_first_tile(query, rings, factor, last_visible, bound, key_turn, value_turn)
        if scales is None:
            done = 1
            if bound is not None:
                done = gl.where(is_fixed, count, 1)
                state = attend_from_fixed_origin(query, state, rings, query_scale, done - 1)
            for _number in range(done, count):
                state = attend_tile(query, state, rings, query_scale, None)[0]
        else:
            total, total_max = totals.index(PART), state.row_max
            total.store(state.acc)
            for first in range(1, count, CHAINED_TILES):
                for step in range(first, gl.minimum(first + CHAINED_TILES, count)):
                    state = attend_tile(query, state, rings, _factor(*of_row, step, IN_GROUPS), None)[0]
                total.store(_with_total(state.acc, state.row_max, total, total_max))
                total_max = state.row_max
                state = State(gl.zeros_like(state.acc), *state[1:])

        if IN_GROUPS:
            bias_ptr = stand_ins.bias + row * sizes.stand_in_tiles * TILE
            skipped_sum = gl.zeros_like(state.row_sum)
            for tile in range(sizes.stand_in_tiles):
                factor = _factor(*of_row, count + tile, True)
                state, rescale, added = attend_tile(query, state, rings, factor, bias_ptr + tile * TILE)
                skipped_sum = skipped_sum * rescale + added
        else:
            mbarrier.arrive(rings.query.empty.index(0))

        weights = unpack(state.packed_weights, rings.value.tiles, state.acc)
        acc = warpgroup_mma(weights, values_of(rings.value, state.value_turn), state.acc)
        release(rings.value, state.value_turn)
        key_turn, value_turn = state.key_turn + IN_GROUPS, state.value_turn + 1

        result = acc * per_row(1 / state.row_sum, acc)
        if scales is not None:
            of_head = flat_head // sizes.heads_per_key * HEAD_DIM + channels
            result = _with_total(acc, state.row_max, total, total_max) * per_row(1 / state.row_sum, acc)
            result = result * gl.load(scales.value + of_head)[None, :] + gl.load(scales.value_mean + of_head)[None, :]
        if IN_GROUPS:
            of_queries = flat_head.to(gl.int64) * sizes.query_tokens + positions
            damping = gl.load(stand_ins.damping + of_queries, mask=positions < sizes.query_tokens, other=0.0)
            slope = acquire(rings.key, state.key_turn).slice(0, HEAD_DIM).permute((1, 0))
            first_order = warpgroup_mma(query, slope, blank(query, HEAD_DIM), use_acc=False).to(gl.float32)
            release(rings.key, state.key_turn)
            mbarrier.arrive(rings.query.empty.index(0))
            share = skipped_sum / state.row_sum * damping
            if scales is not None:
                slope_scales = scales.key + row * sizes.width + (count + sizes.stand_in_tiles) * GROUPS_PER_TILE
                slope_scale = gl.full([HEAD_DIM], 0.0, gl.float32, gl.SliceLayout(0, OUTPUT))
                for group in gl.static_range(HEAD_DIM // GROUP):
                    slope_scale = gl.where(channels >= group * GROUP, gl.load(slope_scales + group), slope_scale)
                first_order *= slope_scale[None, :]
                first_order *= per_row(query_scale / (scale * LOG2_E), acc)
            result += first_order * per_row(share, acc)
        else:
            lse = (state.row_max + gl.log2(state.row_sum) - (0 if scales is None else FP8_HEADROOM)) * LN_2
            lse_ptr = output.lse + flat_head.to(gl.int64) * sizes.query_tokens + positions
            gl.store(lse_ptr, gl.where(count > 0, lse, -float("inf")), mask=positions < sizes.query_tokens)
            result = gl.where(count > 0, result, 0.0)
        _store(output, result, value_range, sizes, flat_head, first_query, count, IN_GROUPS)
        served += 1
        item = _next_item(rings, served)
