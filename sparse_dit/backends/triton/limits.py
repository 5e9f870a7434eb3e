"""`core.compensation.outlier_limit` and `find_outlier_limits` on the GPU, with no sort. All tensors are contiguous."""

import triton.language as tl
from torch import Tensor

from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.replay import replayed, scratch
from sparse_dit.backends.triton.tiles import finite
from sparse_dit.core.blocks import count_blocks
from sparse_dit.core.compensation import OUTLIER_KEYS, OUTLIER_VALUES, OutlierLimits

SIDE, CHUNK = tl.constexpr(32), tl.constexpr(256)


@kernel
def _find_limit(sizes_ptr, groups: tl.int32, times: tl.int32, limit_ptr):
    """Each size counts the smaller ones, by their bits, which also puts a NaN in some one place."""
    head, group = tl.program_id(1).to(tl.int64), tl.program_id(0) * SIDE + tl.arange(0, SIDE)
    size = tl.load(sizes_ptr + head * groups + group, group < groups, 0.0)
    own, smaller = size.to(tl.int32, bitcast=True)[:, None], tl.zeros([SIDE], tl.int32)
    for first in range(0, groups, CHUNK):
        other = first + tl.arange(0, CHUNK)[None, :]
        bits = tl.load(sizes_ptr + head * groups + other, other < groups, 0.0).to(tl.int32, bitcast=True)
        is_before = (bits < own) | ((bits == own) & (other < group[:, None]))
        smaller += tl.sum((is_before & (other < groups)).to(tl.int32), 1)
    is_percentile = (smaller == (groups - 1) * 9 // 10) & (group < groups)
    tl.store(limit_ptr + head + group * 0, tl.maximum(size * times, 1e-30), is_percentile)


@kernel
def _weigh_groups(share_ptr, spread_ptr, variance_ptr, groups: tl.int32, limits, HEAD_DIM: tl.constexpr):
    """The weights, and some channels of the keys' mean variance."""
    head, channels = tl.program_id(1).to(tl.int64), tl.program_id(0) * SIDE + tl.arange(0, SIDE)
    total, limit, mean = 0.0, tl.load(limits.key_limit + head), tl.zeros([SIDE], tl.float32)
    for first in range(0, groups, CHUNK):
        group = first + tl.arange(0, CHUNK)
        total += tl.sum(tl.load(share_ptr + head * groups + group, group < groups, 0.0))
    for first in range(0, groups, CHUNK):
        group = first + tl.arange(0, CHUNK)
        place, real = head * groups + group, group < groups
        weight = finite(tl.load(share_ptr + place, real, 0.0) / tl.where(total < 1e-30, 1e-30, total))
        if tl.program_id(0) == 0:
            tl.store(limits.weight + place, weight, real)
        weight *= limit / tl.maximum(tl.load(spread_ptr + place, real, 0.0), limit)
        variance = tl.load(variance_ptr + place[:, None] * HEAD_DIM + channels[None, :], real[:, None], 0.0)
        mean += tl.sum(variance * weight[:, None], 0)
    tl.store(limits.key_variance + head * HEAD_DIM + channels, mean)


def find_limit(sizes: Tensor, times: int, limit: Tensor) -> None:
    """Fill `limit`, which has a number for each head."""
    heads, groups = sizes.shape
    _find_limit[count_blocks(groups, SIDE.value), heads](sizes, groups, times, limit)


def find_outlier_limits(skipped_share: Tensor, key_variance: Tensor, value_squares: Tensor) -> OutlierLimits:
    return limits_from_spread(skipped_share, key_variance.sum(-1), key_variance, value_squares)


def limits_from_spread(share: Tensor, spread: Tensor, key_variance: Tensor, value_squares: Tensor) -> OutlierLimits:
    """`spread` is the variance summed over its channels. Given that, a `replayed` function can call this."""
    heads, groups, head_dim = key_variance.shape
    limits = OutlierLimits(*(scratch(spread, heads, width) for width in (groups, 1, 1, head_dim)))
    _fill_limits(share, spread, key_variance, value_squares, limits)
    return limits


@replayed
def _fill_limits(share: Tensor, spread: Tensor, variance: Tensor, value_squares: Tensor, limits: OutlierLimits) -> None:
    heads, groups, head_dim = variance.shape
    find_limit(spread, OUTLIER_KEYS, limits.key_limit)
    find_limit(value_squares, OUTLIER_VALUES, limits.value_limit)
    _weigh_groups[head_dim // SIDE.value, heads](share, spread, variance, groups, limits, HEAD_DIM=head_dim)
