"""From a tile's INT8 products to its FP8 weights, with no exponential.

At the 8-bit rate an exponential for each logit takes as long as both products. But the bits of a float, read as an
integer, are nearly its logarithm (Schraudolph, Neural Computation 11(4), 1999). E4M3 has 8 codes to each doubling, so
a weight's code is 8 times its logit in base 2, rounded. That is off by 3.2% (RMS), where the nearest E4M3 is off by
2.7%. The softmax divides by the sum of these same weights, so their error cancels wherever values are alike.

The products' *factor* turns them into logits. It is a pair: one for each query, and one for the tile's keys or for
each of its two groups.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sparse_dit.backends.triton.tiles import GROUPS_PER_TILE, TILE

HEADROOM = gl.constexpr(8.0)
"""A logit at the origin weighs this power of 2, which is near the top of E4M3's range."""
_ORIGIN_CODE = gl.constexpr(8 * (HEADROOM.value + 7) - 0.42)
"""7 is E4M3's exponent bias. Codes between two powers of 2 stand for 4% too much on average, which the 0.42 removes."""


@gluon.jit
def _by_group(products):
    """[queries, group, 8, lane, 2]. A thread holds one lane's share of every group, so groups cost no shuffles."""
    return products.reshape([products.shape[0], GROUPS_PER_TILE, 8, 4, 2])


@gluon.jit
def _group_maxima(products):
    """[queries, group, lane]"""
    return gl.max(_by_group(products).permute((0, 1, 3, 2, 4)).reshape([products.shape[0], GROUPS_PER_TILE, 4, 16]), 3)


@gluon.jit
def load_group_scales(pointer, products):
    """Two scales, laid out to multiply the groups of such `products`."""
    MAXIMA: gl.constexpr = _group_maxima(products).type.layout
    return gl.load(pointer + gl.arange(0, GROUPS_PER_TILE, gl.SliceLayout(0, gl.SliceLayout(2, MAXIMA))))


@gluon.jit
def _group_factors(factor):
    """[queries, group, 1]"""
    query_scale, key_scale = factor
    PAIRS: gl.constexpr = key_scale.type.layout.parent
    query_scale = gl.convert_layout(query_scale, gl.SliceLayout(1, PAIRS), assert_trivial=True)
    return (query_scale[:, None] * key_scale[None, :])[:, :, None]


@gluon.jit
def logits_of(products, factor):
    if len(factor[1].shape) == 0:
        return products.to(gl.float32) * (factor[0] * factor[1])[:, None]
    else:
        grouped = _by_group(products).to(gl.float32)
        SPREAD: gl.constexpr = gl.SliceLayout(2, gl.SliceLayout(4, grouped.type.layout))
        factors = gl.convert_layout(_group_factors(factor), SPREAD, assert_trivial=True)
        logits = (grouped * factors[:, :, None, :][:, :, :, :, None]).reshape(products.shape)
        return gl.convert_layout(logits, products.type.layout, assert_trivial=True)


@gluon.jit
def larger(first, second):
    """Codes cannot carry a NaN, so the origin has to."""
    return gl.maximum(first, second, tl.PropagateNan.ALL)


@gluon.jit
def largest_logit(products, factor):
    """Each query's. Factors are positive, so they can be applied after the maximum."""
    if len(factor[1].shape) == 0:
        return gl.max(products, 1).to(gl.float32) * (factor[0] * factor[1])
    else:
        peaks = _group_maxima(products).to(gl.float32) * _group_factors(factor)
        peak = gl.reduce(gl.reduce(peaks, 1, larger), 1, larger)
        return gl.convert_layout(peak, factor[0].type.layout, assert_trivial=True)


@gluon.jit
def codes_of(eighths, origin):
    """Not yet rounded. `eighths` are logits counted in eighths of a doubling."""
    return eighths + (_ORIGIN_CODE - 8 * origin)[:, None]


@gluon.jit
def pack_codes(codes, acc):
    """Rounded, and at least 0. Every fourth element holds four weights: LLVM would take bytes apart round a loop."""
    # The columns are renumbered to be where an 8-bit operand wants them, and the values are stored to match.
    codes = codes.reshape([codes.shape[0], TILE // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4)).reshape(codes.shape)
    codes = gl.convert_layout(codes, gl.DotOperandLayout(0, acc.type.layout, 4), assert_trivial=True)
    # The assembler makes two instructions of these.
    rounding: gl.constexpr = """{
        .reg .s32 a, b, c, d;
        cvt.rni.s32.f32 a, $4; cvt.rni.s32.f32 b, $5; cvt.rni.s32.f32 c, $6; cvt.rni.s32.f32 d, $7;
        cvt.pack.sat.u8.s32.b32 c, d, c, 0; cvt.pack.sat.u8.s32.b32 $0, b, a, c;
        mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;
    }"""
    return gl.inline_asm_elementwise(rounding, "=r,=r,=r,=r,f,f,f,f", [codes], gl.int32, is_pure=True, pack=4)


@gluon.jit
def unpack_codes(packed):
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [packed], gl.float8e4nv, is_pure=True, pack=4)


@gluon.jit
def _add_halves(first, second):
    return gl.inline_asm_elementwise("add.f16x2 $0, $1, $2;", "=r,r,r", [first, second], gl.int32, is_pure=True, pack=1)


@gluon.jit
def lane_sums(packed):
    """[queries, lane]: the part of each query's sum that one thread holds. It adds two float16 at a time."""
    fours = gl.split(gl.split(packed.reshape([packed.shape[0], TILE // 16, 4, 2, 2]))[0])[0]
    widening: gl.constexpr = """{
        .reg .b16 a, b; .reg .b32 c, d;
        mov.b32 {a, b}, $1; cvt.rn.f16x2.e4m3x2 c, a; cvt.rn.f16x2.e4m3x2 d, b; add.f16x2 $0, c, d;
    }"""
    pairs = gl.reduce(gl.inline_asm_elementwise(widening, "=r,r", [fours], gl.int32, True, 1), 1, _add_halves)
    adding: gl.constexpr = "{ .reg .b16 a, b; mov.b32 {a, b}, $1; add.f16 a, a, b; cvt.f32.f16 $0, a; }"
    return gl.inline_asm_elementwise(adding, "=f,r", [pairs], gl.float32, is_pure=True, pack=1)
