"""A warp group that attends for 64 queries of each item."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from sparse_dit.backends.cuda.hopper.loader import HALF, locate, place_of, visited
from sparse_dit.backends.cuda.hopper.rings import acquire, release
from sparse_dit.backends.cuda.hopper.softmax import load_group_scales, pack, scaled, softmax, unpack
from sparse_dit.backends.triton.tiles import FP8_HEADROOM, GROUP, GROUPS_PER_TILE, LN_2, LOG2_E, TILE

CHAINED_TILES = gl.constexpr(32)
"""FP8 products add up in about 14 bits, and drift low over a long row. So this often their sum moves to float32."""


class State(NamedTuple):
    """The online softmax of a row so far. The newest weights still wait for their values."""

    acc: Any
    packed_weights: Any
    row_max: Any
    row_sum: Any
    key_turn: Any
    value_turn: Any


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
def _per_row(values, like):
    return gl.convert_layout(values, gl.SliceLayout(1, like.type.layout))[:, None]


@gluon.jit
def _blank(query, COLUMNS: gl.constexpr):
    """An accumulator for the product of the queries with `COLUMNS` keys."""
    layout: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, COLUMNS, 256 // query.dtype.primitive_bitwidth]
    )
    return gl.zeros([HALF, COLUMNS], gl.int32 if query.dtype == gl.int8 else gl.float32, layout)


@gluon.jit
def _values(ring, turn):
    """A tile of values as [keys, head_dim]. 8-bit ones are stored the other way round, as the tensor cores need."""
    tile = acquire(ring, turn)
    return tile.permute((1, 0)) if tile.dtype == gl.float8e4nv else tile


@gluon.jit
def _factor(query, query_scale, scales, lists, sizes, flat_head, row, count, step, IN_GROUPS: gl.constexpr):
    """What turns the products of a row's `step` into logits in base 2: see `softmax.py`."""
    if scales is None:
        return query_scale
    elif IN_GROUPS:
        first = scales.key + row * sizes.width + place_of(step, count) * GROUPS_PER_TILE
        return query_scale, load_group_scales(gl.multiple_of(first, 8), _blank(query, TILE))
    else:
        first = scales.key + flat_head // sizes.heads_per_key * gl.cdiv(sizes.key_tokens, TILE)
        return query_scale, gl.load(first + visited(lists, sizes, row, count, step, False)[0])


@gluon.jit
def _step(query, state, rings, factor, bias_ptr):
    """The softmax of one tile, and the product of the one before with its values. Also the rescale and added sum."""
    EIGHT_BIT: gl.constexpr = query.dtype == gl.int8
    weights = unpack(state.packed_weights, rings.value.tiles, state.acc)
    columns = gl.arange(0, TILE, gl.SliceLayout(0, state.row_max.type.layout.parent))
    if bias_ptr is not None and not EIGHT_BIT:
        bias = gl.load(bias_ptr + columns)
    key = acquire(rings.key, state.key_turn)
    logits = warpgroup_mma(query, key.permute((1, 0)), _blank(query, TILE), use_acc=False, is_async=True)
    acc = warpgroup_mma(weights, _values(rings.value, state.value_turn), state.acc, is_async=True)
    logits = warpgroup_mma_wait(1, deps=[logits])
    release(rings.key, state.key_turn)
    if bias_ptr is None:
        fresh, row_max, rescale = softmax(logits, factor, state.row_max, EIGHT_BIT)
    else:
        if EIGHT_BIT:
            # Loaded any sooner, the bias would take registers that the scales need.
            bias = gl.load(bias_ptr + columns)
        logits = scaled(logits, factor) + bias[None, :] * LOG2_E
        fresh, row_max, rescale = softmax(logits, 1.0, state.row_max, EIGHT_BIT)
    added = gl.sum(fresh, 1)
    if EIGHT_BIT:
        acc = warpgroup_mma_wait(0, deps=[acc])
    else:
        acc, weights = warpgroup_mma_wait(0, deps=[acc, weights])
    release(rings.value, state.value_turn)
    packed, row_sum = pack(fresh, rings.value.tiles, acc), state.row_sum * rescale + added
    following = State(acc * _per_row(rescale, acc), packed, row_max, row_sum, state.key_turn + 1, state.value_turn + 1)
    return following, rescale, added


@gluon.jit
def _first_step(query, rings, factor, last_visible, key_turn, value_turn):
    """A row starts with its last tile: the only one that can be ragged or cross the diagonal."""
    EIGHT_BIT: gl.constexpr = query.dtype == gl.int8
    logits = warpgroup_mma(query, acquire(rings.key, key_turn).permute((1, 0)), _blank(query, TILE), use_acc=False)
    release(rings.key, key_turn)
    columns = gl.arange(0, TILE, gl.SliceLayout(0, logits.type.layout))
    logits = gl.where(columns[None, :] <= last_visible[:, None], scaled(logits, factor), -float("inf"))
    fresh, row_max, _ = softmax(logits, 1.0, gl.full([HALF], -1e30, gl.float32, last_visible.type.layout), EIGHT_BIT)
    acc = _blank(query, query.shape[1]).to(gl.float32)
    packed = pack(fresh, rings.value.tiles, acc)
    return State(acc, packed, row_max, gl.sum(fresh, 1), key_turn + 1, value_turn)


@gluon.jit
def _with_total(acc, row_max, total, total_max):
    """`acc` plus the float32 total in shared memory, which was made under an older maximum."""
    return acc + total.load(acc.type.layout) * _per_row(gl.exp2(total_max - row_max), acc)


@gluon.jit
def _store(output, result, sizes, flat_head, first_query, SCATTER: gl.constexpr):
    HEAD_DIM: gl.constexpr = result.shape[1]
    STORED: gl.constexpr = gl.BlockedLayout([1, 8], [256 // HEAD_DIM, HEAD_DIM // 8], [4, 1], [1, 0])
    tokens = first_query + gl.arange(0, HALF, gl.SliceLayout(1, STORED))
    real = tokens < sizes.query_tokens
    if SCATTER:
        tokens = gl.load(output.targets + flat_head * output.targets_stride + tokens, mask=real, other=0)
    head_start = flat_head // sizes.heads * output.batch_stride + flat_head % sizes.heads * output.head_stride
    starts = (head_start + tokens * output.token_stride) * 8
    offsets = starts[:, None] + gl.arange(0, HEAD_DIM, gl.SliceLayout(0, STORED))[None, :]
    if output.pointer.dtype.element_ty == gl.float16:
        result = gl.where(result > 65504.0, 65504.0, gl.where(result < -65504.0, -65504.0, result))
    gl.store(
        output.pointer + offsets,
        gl.convert_layout(result.to(output.pointer.dtype.element_ty), STORED),
        mask=real[:, None],
    )


@gluon.jit
def worker(rings, totals, sizes, lists, stand_ins, scales, output, scale, PART: gl.constexpr):
    IN_GROUPS: gl.constexpr = stand_ins is not None
    query = rings.query.tiles.index(PART)
    HEAD_DIM: gl.constexpr = query.shape[1]
    LOGITS: gl.constexpr = _blank(query, TILE).type.layout
    OUTPUT: gl.constexpr = _blank(query, HEAD_DIM).type.layout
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
        state = _first_step(query, rings, _factor(*of_row, 0, IN_GROUPS), last_visible, key_turn, value_turn)
        if scales is None:
            for _number in range(1, count):
                state = _step(query, state, rings, query_scale, None)[0]
        else:
            total, total_max = totals.index(PART), state.row_max
            total.store(state.acc)
            for first in range(1, count, CHAINED_TILES):
                for step in range(first, gl.minimum(first + CHAINED_TILES, count)):
                    state = _step(query, state, rings, _factor(*of_row, step, IN_GROUPS), None)[0]
                total.store(_with_total(state.acc, state.row_max, total, total_max))
                total_max = state.row_max
                state = State(gl.zeros_like(state.acc), *state[1:])

        if IN_GROUPS:
            bias_ptr = stand_ins.bias + row * sizes.stand_in_tiles * TILE
            skipped_sum = gl.zeros_like(state.row_sum)
            for tile in range(sizes.stand_in_tiles):
                factor = _factor(*of_row, count + tile, True)
                state, rescale, added = _step(query, state, rings, factor, bias_ptr + tile * TILE)
                skipped_sum = skipped_sum * rescale + added
        else:
            mbarrier.arrive(rings.query.empty.index(0))

        weights = unpack(state.packed_weights, rings.value.tiles, state.acc)
        acc = warpgroup_mma(weights, _values(rings.value, state.value_turn), state.acc)
        release(rings.value, state.value_turn)
        key_turn, value_turn = state.key_turn + IN_GROUPS, state.value_turn + 1

        result = acc * _per_row(1 / state.row_sum, acc)
        if scales is not None:
            of_head = flat_head // sizes.heads_per_key * HEAD_DIM + channels
            result = _with_total(acc, state.row_max, total, total_max) * _per_row(1 / state.row_sum, acc)
            result = result * gl.load(scales.value + of_head)[None, :] + gl.load(scales.value_mean + of_head)[None, :]
        if IN_GROUPS:
            slope = acquire(rings.key, state.key_turn).slice(0, HEAD_DIM).permute((1, 0))
            first_order = warpgroup_mma(query, slope, _blank(query, HEAD_DIM), use_acc=False).to(gl.float32)
            release(rings.key, state.key_turn)
            mbarrier.arrive(rings.query.empty.index(0))
            share = skipped_sum / state.row_sum
            if scales is not None:
                slope_scales = scales.key + row * sizes.width + (count + sizes.stand_in_tiles) * GROUPS_PER_TILE
                slope_scale = gl.full([HEAD_DIM], 0.0, gl.float32, gl.SliceLayout(0, OUTPUT))
                for group in gl.static_range(HEAD_DIM // GROUP):
                    slope_scale = gl.where(channels >= group * GROUP, gl.load(slope_scales + group), slope_scale)
                first_order *= slope_scale[None, :]
                first_order *= _per_row(query_scale / (scale * LOG2_E), acc)
            result += first_order * _per_row(share, acc)
        else:
            lse = (state.row_max + gl.log2(state.row_sum) - (0 if scales is None else FP8_HEADROOM)) * LN_2
            lse_ptr = output.lse + flat_head.to(gl.int64) * sizes.query_tokens + positions
            gl.store(lse_ptr, gl.where(count > 0, lse, -float("inf")), mask=positions < sizes.query_tokens)
            result = gl.where(count > 0, result, 0.0)
        _store(output, result, sizes, flat_head, first_query, IN_GROUPS)
        served += 1
        item = _next_item(rings, served)
