"""A worker's way through a row in bf16 or fp16, one tile of keys at a time.

An online softmax follows each query's largest logit, and rescales the output whenever that rises. This is a third of
a worker's instructions, on a card whose clock is limited by its power. But a softmax can measure from any *origin* that
keeps the weights within their type's range, and bf16 has the range of float32. So where a row's logits are known to be
bounded, the origin stays fixed, as in FlashDecoding++ (arXiv 2311.01282). The result is the same but for rounding.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from sparse_dit.backends.cuda.hopper.loader import HALF
from sparse_dit.backends.cuda.hopper.rings import acquire, release
from sparse_dit.backends.cuda.hopper.steps import Attended, blank, masked, per_column, per_row
from sparse_dit.backends.triton.tiles import LOG2_E, TILE

REACH = gl.constexpr(64.0)
"""How far, in base 2, a query's largest logit may lie from a fixed origin. That leaves half of float32's exponents for
the values and the sum, which is as large a value as the stand-ins can square."""


class State(NamedTuple):
    """The online softmax of a row so far. The newest weights still wait for their values."""

    acc: Any
    packed_weights: Any
    row_max: Any
    """The origin of the weights, which is the largest logit unless it is fixed."""
    row_sum: Any
    key_turn: Any
    value_turn: Any


@gluon.jit
def _softmax(logits, factor, row_max):
    """The weights, the new row maximum, and the factor by which the older weights shrink."""
    # The factor is positive, so it can be applied after the maximum.
    new_max = gl.maximum(row_max, gl.max(logits, 1) * factor)
    return gl.exp2(logits * factor - new_max[:, None]), new_max, gl.exp2(row_max - new_max)


@gluon.jit
def _lane_sums(weights):
    """[queries, lane]: the part of each query's sum that one thread holds."""
    return gl.sum(gl.sum(weights.reshape([weights.shape[0], TILE // 8, 4, 2]), 3), 1)


@gluon.jit
def _pack(weights, query):
    """The weights, rounded and packed into whole registers. LLVM would take them apart to carry them round a loop."""
    moves: gl.constexpr = "mov.b32 $0, $2; mov.b32 $1, 0;"
    return gl.inline_asm_elementwise(moves, "=r,=r,r", [weights.to(query.dtype)], gl.int32, is_pure=True, pack=2)


@gluon.jit
def _unpack(state, query):
    packed = [state.packed_weights]
    weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", packed, query.dtype, is_pure=True, pack=2)
    return gl.convert_layout(weights, gl.DotOperandLayout(0, state.acc.type.layout, 2))


@gluon.jit
def _first_tile(query, rings, factor, last_visible, bound, key_turn, value_turn):
    """`bound`, if given, is one that no logit of the row exceeds. Also returns whether the origin is fixed."""
    logits = warpgroup_mma(query, acquire(rings.key, key_turn).permute((1, 0)), blank(query, TILE), use_acc=False)
    release(rings.key, key_turn)
    logits = masked(logits * factor, last_visible)
    origin, is_fixed = gl.full([HALF], -1e30, gl.float32, last_visible.type.layout), False
    if bound is not None:
        # A query's largest logit lies between this tile's and the bound. A NaN in either fails the test.
        is_fixed = gl.min((bound - gl.max(logits, 1) <= 2 * REACH).to(gl.int32), 0) != 0
        origin = gl.where(is_fixed, bound - REACH, origin)
    fresh, row_max, _ = _softmax(logits, 1.0, origin)
    acc = blank(query, query.shape[1])
    return State(acc, _pack(fresh, query), row_max, gl.sum(fresh, 1), key_turn + 1, value_turn), is_fixed


@gluon.jit
def _start_products(query, state, rings):
    """This tile's logits. Also the product of the last tile's weights with its values, and those weights, in flight."""
    weights = _unpack(state, query)
    key = acquire(rings.key, state.key_turn)
    logits = warpgroup_mma(query, key.permute((1, 0)), blank(query, TILE), use_acc=False, is_async=True)
    acc = warpgroup_mma(weights, acquire(rings.value, state.value_turn), state.acc, is_async=True)
    logits = warpgroup_mma_wait(1, deps=[logits])
    release(rings.key, state.key_turn)
    return logits, acc, weights


@gluon.jit
def _finish_products(acc, weights, state, rings):
    acc, weights = warpgroup_mma_wait(0, deps=[acc, weights])
    release(rings.value, state.value_turn)
    return acc


@gluon.jit
def _next_tile(query, state, rings, factor, bias_ptr):
    """The next state under an online softmax. Also the factor by which the older weights shrank, and the sum added."""
    if bias_ptr is not None:
        bias = per_column(bias_ptr, blank(query, TILE))
    logits, acc, weights = _start_products(query, state, rings)
    if bias_ptr is None:
        fresh, row_max, rescale = _softmax(logits, factor, state.row_max)
    else:
        fresh, row_max, rescale = _softmax(logits * factor + bias * LOG2_E, 1.0, state.row_max)
    added = gl.sum(fresh, 1)
    acc = _finish_products(acc, weights, state, rings)
    packed, row_sum = _pack(fresh, query), state.row_sum * rescale + added
    following = State(acc * per_row(rescale, acc), packed, row_max, row_sum, state.key_turn + 1, state.value_turn + 1)
    return following, rescale, added


@gluon.jit
def _from_fixed_origin(query, state, rings, factor, tiles):
    """The state after so many `tiles`. Each thread sums its own weights, and the threads' sums meet at the end."""
    sums = _lane_sums(blank(query, TILE))
    for _number in range(tiles):
        logits, acc, weights = _start_products(query, state, rings)
        fresh = gl.exp2(logits * factor - state.row_max[:, None])
        sums += _lane_sums(fresh)
        acc = _finish_products(acc, weights, state, rings)
        state = State(acc, _pack(fresh, query), *state[2:4], state.key_turn + 1, state.value_turn + 1)
    added = gl.convert_layout(gl.sum(sums, 1), state.row_sum.type.layout, assert_trivial=True)
    return State(*state[:3], state.row_sum + added, *state[4:])


@gluon.jit
def attend_row(query, rings, sizes, stand_ins, row, factor, key_turn, value_turn):
    """`factor` turns products into logits."""
    bound, done = None, 1
    if stand_ins is not None and query.dtype == gl.bfloat16:
        bound = gl.load(stand_ins.bounds + row.number) * factor
    state, is_fixed = _first_tile(query, rings, factor, row.last_visible, bound, key_turn, value_turn)
    if bound is not None:
        done = gl.where(is_fixed, row.count, 1)
        state = _from_fixed_origin(query, state, rings, factor, done - 1)
    for _number in range(done, row.count):
        state = _next_tile(query, state, rings, factor, None)[0]
    skipped_sum = gl.zeros_like(state.row_sum)
    if stand_ins is not None:
        bias_ptr = stand_ins.bias + row.number * sizes.stand_in_tiles * TILE
        for tile in range(sizes.stand_in_tiles):
            state, rescale, added = _next_tile(query, state, rings, factor, bias_ptr + tile * TILE)
            skipped_sum = skipped_sum * rescale + added
    else:
        release(rings.query, 0)

    acc = warpgroup_mma(_unpack(state, query), acquire(rings.value, state.value_turn), state.acc)
    release(rings.value, state.value_turn)
    result, log_sum = acc * per_row(1 / state.row_sum, acc), state.row_max + gl.log2(state.row_sum)
    return Attended(result, log_sum, skipped_sum / state.row_sum, state.key_turn, state.value_turn + 1)
