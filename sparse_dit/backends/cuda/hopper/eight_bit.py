"""A worker's way through a row in 8 bits.

Each tile's weights are measured from an *origin* of its own, its largest logit, so that a long tail of small weights
is not lost below FP8's range. The sums so far move to that origin while the next tile's logits are being multiplied.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from sparse_dit.backends.cuda.hopper import fp8_weights as fp8
from sparse_dit.backends.cuda.hopper.loader import HALF, place_of, visited
from sparse_dit.backends.cuda.hopper.rings import acquire, release
from sparse_dit.backends.cuda.hopper.steps import Attended, blank, masked, per_column, per_row
from sparse_dit.backends.triton.tiles import GROUPS_PER_TILE, LOG2_E, ORIGIN_DEPTH, TILE

CHAINED_TILES = gl.constexpr(32)
"""FP8 products add up in about 14 bits, and drift low over a long row. So this often their sum moves to float32."""


class State(NamedTuple):
    """A row so far. The newest weights are not yet in the sums."""

    acc: Any
    sums: Any
    """[queries, lane]: each thread sums its own weights, and the threads' sums meet at the end."""
    origin: Any
    """That of `acc` and `sums`."""
    packed_weights: Any
    weights_origin: Any
    row_max: Any
    key_scale: Any
    """The next tile's, which is loaded a step ahead."""
    key_turn: Any
    value_turn: Any


@gluon.jit
def _key_scale(query, scales, lists, sizes, row, step, IN_GROUPS: gl.constexpr):
    """That of a row's `step`, or of its last one if it has no more."""
    step = gl.minimum(step, gl.maximum(row.count + sizes.stand_in_tiles - 1, 0))
    if IN_GROUPS:
        first = scales.key + row.number * sizes.width + place_of(step, row.count) * GROUPS_PER_TILE
        return fp8.load_group_scales(gl.multiple_of(first, 8), blank(query, TILE))
    else:
        first = scales.key + row.flat_head // sizes.heads_per_key * gl.cdiv(sizes.key_tokens, TILE)
        return gl.load(first + visited(lists, sizes, row.number, row.count, step, False)[0])


@gluon.jit
def _prefetch(pointer, count):
    """Start fetching up to 1,024 of so many floats, which no other row reads."""
    places = gl.minimum(gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])) * 8, count - 1)
    fetch: gl.constexpr = "prefetch.global.L1 [$1]; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(fetch, "=r,l", [(pointer + places).to(gl.int64)], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _origin(peak, row_max):
    """For a tile whose largest logit is `peak`. Also the new row maximum."""
    row_max = fp8.larger(row_max, peak)
    origin = fp8.larger(peak, row_max - ORIGIN_DEPTH)
    # Raised by more than the rounding of a huge logit, which could take its code past the last.
    return origin + gl.abs(origin) * 2**-22, row_max


@gluon.jit
def _settled(state):
    """`acc` from the newest weights' origin, and `sums` with those weights."""
    rescale = gl.exp2(state.origin - state.weights_origin)
    sums = state.sums * per_row(rescale, state.sums) + fp8.lane_sums(state.packed_weights)
    return state.acc * per_row(rescale, state.acc), sums


@gluon.jit
def _row_sum(state):
    return gl.convert_layout(gl.sum(_settled(state)[1], 1), state.origin.type.layout, assert_trivial=True)


@gluon.jit
def _first_tile(query, rings, factor, next_scale, last_visible, key_turn, value_turn):
    products = warpgroup_mma(query, acquire(rings.key, key_turn).permute((1, 0)), blank(query, TILE), use_acc=False)
    release(rings.key, key_turn)
    logits = masked(fp8.logits_of(products, factor), last_visible)
    lowest = gl.full([HALF], -1e30, gl.float32, last_visible.type.layout)
    origin, row_max = _origin(gl.reduce(logits, 1, fp8.larger), lowest)
    acc = blank(query, query.shape[1]).to(gl.float32)
    packed = fp8.pack_codes(fp8.codes_of(logits * 8, origin), acc)
    sums = gl.zeros_like(fp8.lane_sums(packed))
    return State(acc, sums, origin, packed, origin, row_max, next_scale, key_turn + 1, value_turn)


@gluon.jit
def _next_tile(query, state, rings, query_scale, of_row, step, bias_ptr):
    """This tile's weights, and the last tile's product with its values."""
    key = acquire(rings.key, state.key_turn).permute((1, 0))
    products = warpgroup_mma(query, key, blank(query, TILE), use_acc=False, is_async=True)
    # The assembler moves nothing across this wait, so the product above is under way before the rescaling starts.
    values = acquire(rings.value, state.value_turn).permute((1, 0))
    next_scale = _key_scale(*of_row, step + 1, len(state.key_scale.shape) != 0)
    acc, sums = _settled(state)
    acc = warpgroup_mma(fp8.unpack_codes(state.packed_weights), values, acc, is_async=True)
    products = warpgroup_mma_wait(1, deps=[products])
    release(rings.key, state.key_turn)
    if bias_ptr is None:
        peak = fp8.largest_logit(products, (query_scale, state.key_scale))
        eighths = fp8.logits_of(products, (query_scale * 8, state.key_scale))
    else:
        logits = fp8.logits_of(products, (query_scale, state.key_scale)) + per_column(bias_ptr, products) * LOG2_E
        peak, eighths = gl.reduce(logits, 1, fp8.larger), logits * 8
    origin, row_max = _origin(peak, state.row_max)
    acc = warpgroup_mma_wait(0, deps=[acc])
    release(rings.value, state.value_turn)
    packed, turns = fp8.pack_codes(fp8.codes_of(eighths, origin), acc), (state.key_turn + 1, state.value_turn + 1)
    return State(acc, sums, state.weights_origin, packed, origin, row_max, next_scale, *turns)


@gluon.jit
def _with_total(acc, origin, total, total_origin):
    """`acc` plus the float32 total in shared memory, which has an older origin."""
    return acc + total.load(acc.type.layout) * per_row(gl.exp2(total_origin - origin), acc)


@gluon.jit
def attend_row(query, rings, total, sizes, lists, stand_ins, scales, row, query_scale, key_turn, value_turn):
    """`query_scale` includes the logits' own, in base 2."""
    IN_GROUPS: gl.constexpr = stand_ins is not None
    if IN_GROUPS:
        bias_ptr = stand_ins.bias + row.number * sizes.stand_in_tiles * TILE
        _prefetch(scales.key + row.number * sizes.width, (row.count + sizes.stand_in_tiles + 1) * GROUPS_PER_TILE)
        _prefetch(bias_ptr, sizes.stand_in_tiles * TILE)
    of_row = query, scales, lists, sizes, row
    factor, next_scale = (query_scale, _key_scale(*of_row, 0, IN_GROUPS)), _key_scale(*of_row, 1, IN_GROUPS)
    state = _first_tile(query, rings, factor, next_scale, row.last_visible, key_turn, value_turn)
    # Any origin serves for zeros. Were it `state.origin`, Triton would not see that the loop changes it.
    total_origin = state.origin - 1
    total.store(state.acc)
    for first in range(1, row.count, CHAINED_TILES):
        if first > 1:
            total.store(_with_total(state.acc, state.origin, total, total_origin))
            total_origin = state.origin
            state = State(gl.zeros_like(state.acc), *state[1:])
        for step in range(first, gl.minimum(first + CHAINED_TILES, row.count)):
            state = _next_tile(query, state, rings, query_scale, of_row, step, None)
    kept_sum, kept_origin = _row_sum(state), state.weights_origin
    if IN_GROUPS:
        for tile in range(sizes.stand_in_tiles):
            state = _next_tile(query, state, rings, query_scale, of_row, row.count + tile, bias_ptr + tile * TILE)
    else:
        release(rings.query, 0)

    origin, row_sum = state.weights_origin, _row_sum(state)
    values = acquire(rings.value, state.value_turn).permute((1, 0))
    acc = warpgroup_mma(fp8.unpack_codes(state.packed_weights), values, _settled(state)[0])
    release(rings.value, state.value_turn)
    result = _with_total(acc, origin, total, total_origin) * per_row(1 / row_sum, acc)
    of_head = row.flat_head // sizes.heads_per_key * acc.shape[1]
    result = result * per_column(scales.value + of_head, acc) + per_column(scales.value_mean + of_head, acc)
    skipped_share = 1 - kept_sum * gl.exp2(kept_origin - origin) / row_sum
    log_sum = origin + gl.log2(row_sum) - fp8.HEADROOM
    return Attended(result, log_sum, skipped_share, state.key_turn, state.value_turn + 1)
