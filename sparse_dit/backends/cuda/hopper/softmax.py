"""A worker's softmax over one tile, in base 2, and the weights' way into the product with the values.

Native logits are floats, and their factor is a number. 8-bit logits are integers, and their factor is a pair: one for
each query, and one for the tile's keys or for each of its two groups.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sparse_dit.backends.triton.tiles import GROUPS_PER_TILE, TILE

FP8_HEADROOM = gl.constexpr(8.0)
"""FP8 weights are this power of 2 too large, which puts the largest near the top of E4M3's range."""


@gluon.jit
def _by_group(logits):
    """[queries, group, 8, lane, 2]. A thread holds one lane's share of every group, so groups cost no shuffles."""
    return logits.reshape([logits.shape[0], GROUPS_PER_TILE, 8, 4, 2])


@gluon.jit
def _group_maxima(logits):
    return gl.max(gl.max(_by_group(logits), 4), 2)


@gluon.jit
def lane_sums(weights):
    """[queries, lane]: the part of each query's sum that one thread holds."""
    return gl.sum(gl.sum(weights.reshape([weights.shape[0], TILE // 8, 4, 2]), 3), 1)


@gluon.jit
def load_group_scales(pointer, logits):
    """Two scales, laid out to multiply the groups of such `logits`."""
    MAXIMA: gl.constexpr = _group_maxima(logits).type.layout
    return gl.load(pointer + gl.arange(0, GROUPS_PER_TILE, gl.SliceLayout(0, gl.SliceLayout(2, MAXIMA))))


@gluon.jit
def _group_factors(factor):
    """[queries, group, 1]"""
    query_scale, key_scale = factor
    PAIRS: gl.constexpr = key_scale.type.layout.parent
    query_scale = gl.convert_layout(query_scale, gl.SliceLayout(1, PAIRS), assert_trivial=True)
    return (query_scale[:, None] * key_scale[None, :])[:, :, None]


@gluon.jit
def scaled(logits, factor):
    """The logits times their factor, as float32."""
    if logits.dtype == gl.float32:
        return logits * factor
    elif len(factor[1].shape) == 0:
        return logits.to(gl.float32) * (factor[0] * factor[1])[:, None]
    else:
        product = _by_group(logits).to(gl.float32) * _group_factors(factor)[:, :, None, :][:, :, :, :, None]
        return gl.convert_layout(product.reshape(logits.shape), logits.type.layout, assert_trivial=True)


@gluon.jit
def scaled_max(logits, factor):
    """Each query's largest scaled logit. Factors are positive, so they can be applied after the maximum."""
    if logits.dtype == gl.float32:
        return gl.max(logits, 1) * factor
    elif len(factor[1].shape) == 0:
        return gl.max(logits, 1).to(gl.float32) * (factor[0] * factor[1])
    else:
        peak = gl.max(gl.max(_group_maxima(logits).to(gl.float32) * _group_factors(factor), 1), 1)
        return gl.convert_layout(peak, factor[0].type.layout, assert_trivial=True)


@gluon.jit
def softmax(logits, factor, row_max, EIGHT_BIT: gl.constexpr):
    """The weights, the new row maximum, and the factor by which the older weights shrink."""
    new_max = gl.maximum(row_max, scaled_max(logits, factor))
    origin = new_max - FP8_HEADROOM if EIGHT_BIT else new_max
    return gl.exp2(scaled(logits, factor) - origin[:, None]), new_max, gl.exp2(row_max - new_max)


@gluon.jit
def pack(weights, values, acc):
    """The weights, rounded and packed into whole registers. LLVM would take them apart to carry them round a loop."""
    if values.dtype == gl.float8e4nv:
        # The columns are renumbered to be where an 8-bit operand wants them, and the values are stored to match.
        weights = weights.reshape([weights.shape[0], TILE // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4))
        weights = weights.reshape([weights.shape[0], TILE])
        rounded = gl.convert_layout(weights, gl.DotOperandLayout(0, acc.type.layout, 4), assert_trivial=True).to(
            values.dtype
        )
        moves: gl.constexpr = "mov.b32 $0, $4; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;"
        return gl.inline_asm_elementwise(moves, "=r,=r,=r,=r,r", [rounded], gl.int32, is_pure=True, pack=4)
    else:
        moves: gl.constexpr = "mov.b32 $0, $2; mov.b32 $1, 0;"
        return gl.inline_asm_elementwise(moves, "=r,=r,r", [weights.to(values.dtype)], gl.int32, is_pure=True, pack=2)


@gluon.jit
def unpack(packed, values, acc):
    if values.dtype == gl.float8e4nv:
        return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [packed], values.dtype, is_pure=True, pack=4)
    else:
        weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [packed], values.dtype, is_pure=True, pack=2)
        return gl.convert_layout(weights, gl.DotOperandLayout(0, acc.type.layout, 2))
