"""`core.scoring.mean_shares` in one kernel, which never stores the queries' logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.tiles import GROUP, LOG2_E, precision
from sparse_dit.core.blocks import count_blocks
from sparse_dit.core.scoring import OwnKeys


@triton.jit
def _load_groups(mean_key_ptr, lift_ptr, group, groups, HEAD_DIM: tl.constexpr):
    """Their mean keys, and their lifts in base 2."""
    offsets = tl.minimum(group, groups - 1)[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    return tl.load(mean_key_ptr + offsets), tl.load(lift_ptr + group, mask=group < groups, other=-float("inf")) * LOG2_E


@kernel
def _mean_shares(
    query_ptr,
    queries: tl.int32,
    mean_key_ptr,
    lift_ptr,
    groups: tl.int32,
    own,
    share_ptr,
    scale,
    HEAD_DIM: tl.constexpr,
    GROUPS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    window, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    positions = window * GROUP + tl.arange(0, GROUP)
    rows = head * queries + tl.minimum(positions, queries - 1)
    query = tl.load(query_ptr + rows[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :])
    own_group, own_logit = tl.load(own.group + rows).to(tl.int32), tl.load(own.logit + rows) * LOG2_E
    mean_key_ptr += head * groups * HEAD_DIM
    line = (head * tl.num_programs(0) + window) * groups

    row_max, row_sum = tl.full([GROUP], -1e30, tl.float32), tl.zeros([GROUP], tl.float32)
    for first in range(0, groups, GROUPS):
        group = first + tl.arange(0, GROUPS)
        mean_key, lift = _load_groups(mean_key_ptr, lift_ptr + line, group, groups, HEAD_DIM)
        logits = tl.dot(query, tl.trans(mean_key), input_precision=PRECISION) * (scale * LOG2_E) + lift[None, :]
        logits = tl.where(group[None, :] == own_group[:, None], tl.maximum(logits, own_logit[:, None]), logits)
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        row_sum = row_sum * tl.exp2(row_max - new_max) + tl.sum(tl.exp2(logits - new_max[:, None]), 1)
        row_max = new_max

    # The second pass has the groups as rows, so that the sum over queries stays within each warp.
    origin = row_max + tl.log2(row_sum * tl.minimum(queries - window * GROUP, GROUP))
    origin = tl.where(positions < queries, origin, float("inf"))
    for first in range(0, groups, GROUPS):
        group = first + tl.arange(0, GROUPS)
        mean_key, lift = _load_groups(mean_key_ptr, lift_ptr + line, group, groups, HEAD_DIM)
        logits = tl.dot(mean_key, tl.trans(query), input_precision=PRECISION) * (scale * LOG2_E) + lift[:, None]
        logits = tl.where(group[:, None] == own_group[None, :], tl.maximum(logits, own_logit[None, :]), logits)
        shares = tl.exp2(tl.minimum(logits - origin[None, :], 0.0))
        tl.store(share_ptr + line + group, tl.sum(shares, 1), mask=group < groups)


def mean_shares(query: Tensor, mean_key: Tensor, lift: Tensor, own: OwnKeys, scale: float) -> Tensor:
    (heads, queries, head_dim), shares = query.shape, torch.empty_like(lift)
    is_wide = query.dtype == torch.float32
    _mean_shares[count_blocks(queries, GROUP.value), heads](
        query_ptr=query.contiguous(),
        queries=queries,
        mean_key_ptr=mean_key.to(query.dtype),
        lift_ptr=lift,
        groups=lift.shape[2],
        own=OwnKeys(own.group.contiguous(), own.logit.contiguous()),
        share_ptr=shares,
        scale=scale,
        HEAD_DIM=head_dim,
        GROUPS=32 if is_wide else 64,
        PRECISION=precision(query.dtype),
        num_warps=4,
        num_stages=1 if is_wide else 3,
    )
    return shares
