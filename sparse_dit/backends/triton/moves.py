"""The two passes of an unfused call that only move memory, as kernels that triton-ascend also compiles.

They are `Stages.gather_groups` and `Stages.merge_and_scatter`. An Ascend core has 192 KiB on chip and copies whole rows
best, so both go token by token, and so many `programs` share all the work.
"""

import torch
import triton.language as tl
from torch import Tensor

from sparse_dit.backends.triton.jit import kernel
from sparse_dit.core.blocks import GROUP_SIZE, count_blocks
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import Groups, ValueRange
from sparse_dit.core.ordering.order import Order


@kernel
def _gather_groups(
    tokens_ptr,
    head_stride: tl.int64,
    token_stride: tl.int64,
    index_ptr,
    index_stride: tl.int64,
    count: tl.int32,
    heads: tl.int32,
    ordered_ptr,
    mean_ptr,
    first_free_group: tl.int32,
    free_groups: tl.int32,
    HEAD_DIM: tl.constexpr,
    GROUP: tl.constexpr,
):
    channels, groups = tl.arange(0, HEAD_DIM), tl.cdiv(count, GROUP)
    for item in range(tl.program_id(0), heads * groups, tl.num_programs(0)):
        head, group = (item // groups).to(tl.int64), item % groups
        total = tl.zeros([HEAD_DIM], tl.float32)
        for position in range(group * GROUP, tl.minimum(group * GROUP + GROUP, count)):
            source = tl.load(index_ptr + head * index_stride + position)
            token = tl.load(tokens_ptr + head * head_stride + source * token_stride + channels)
            tl.store(ordered_ptr + (head * count + position) * HEAD_DIM + channels, token)
            total += token.to(tl.float32)
        place = group - first_free_group
        if (place >= 0) & (place < free_groups):
            mean = (total / GROUP).to(mean_ptr.dtype.element_ty)
            tl.store(mean_ptr + (head * free_groups + place) * HEAD_DIM + channels, mean)


@kernel
def _merge_and_scatter(
    exact_ptr,
    skipped_ptr,
    share_ptr,
    rows: tl.int32,
    low_ptr,
    high_ptr,
    index_ptr,
    index_stride: tl.int64,
    count: tl.int32,
    heads: tl.int32,
    output_ptr,
    head_stride: tl.int64,
    token_stride: tl.int64,
    HEAD_DIM: tl.constexpr,
    GROUP: tl.constexpr,
):
    channels, groups = tl.arange(0, HEAD_DIM), tl.cdiv(count, GROUP)
    for item in range(tl.program_id(0), heads * groups, tl.num_programs(0)):
        head, group = (item // groups).to(tl.int64), item % groups
        low = tl.load(low_ptr + head * HEAD_DIM + channels).to(tl.float32)
        high = tl.load(high_ptr + head * HEAD_DIM + channels).to(tl.float32)
        for position in range(group * GROUP, tl.minimum(group * GROUP + GROUP, count)):
            row = head * rows + position
            exact = tl.load(exact_ptr + row * HEAD_DIM + channels).to(tl.float32)
            skipped = tl.load(skipped_ptr + row * HEAD_DIM + channels).to(tl.float32)
            merged = exact + (skipped - exact) * tl.load(share_ptr + row)
            merged = tl.where(merged > high, high, tl.where(merged < low, low, merged))
            target = tl.load(index_ptr + head * index_stride + position)
            place = output_ptr + head * head_stride + target * token_stride + channels
            tl.store(place, merged.to(output_ptr.dtype.element_ty))


def gather_groups(tokens: Tensor, index: Tensor, free: slice, programs: int) -> Groups:
    tokens, (heads, count) = tokens if tokens.stride(2) == 1 else tokens.contiguous(), index.shape
    ordered = tokens.new_empty(heads, count, tokens.shape[2])
    mean = tokens.new_empty(heads, (free.stop - free.start) // GROUP_SIZE, tokens.shape[2])
    _gather_groups[_grid(heads, count, programs)](
        tokens_ptr=tokens,
        head_stride=tokens.stride(0),
        token_stride=tokens.stride(1),
        index_ptr=index,
        index_stride=index.stride(0),
        count=count,
        heads=heads,
        ordered_ptr=ordered,
        mean_ptr=mean,
        first_free_group=free.start // GROUP_SIZE,
        free_groups=mean.shape[1],
        HEAD_DIM=tokens.shape[2],
        GROUP=GROUP_SIZE,
    )
    return Groups(ordered, ordered[:, free].contiguous(), mean)


def merge_and_scatter(
    call: Call,
    order: Order,
    exact: Tensor,
    exact_lse: Tensor,
    skipped: Tensor,
    skipped_lse: Tensor,
    value_range: ValueRange,
    programs: int,
) -> None:
    index, output = order.query[:, call.budget.free_queries], call.output[:, call.query_layout.video_start :]
    _merge_and_scatter[_grid(len(index), index.shape[1], programs)](
        exact_ptr=exact.contiguous(),
        skipped_ptr=skipped.contiguous(),
        share_ptr=torch.sigmoid(skipped_lse - exact_lse).contiguous(),
        rows=exact.shape[1],
        low_ptr=value_range.low.contiguous(),
        high_ptr=value_range.high.contiguous(),
        index_ptr=index,
        index_stride=index.stride(0),
        count=index.shape[1],
        heads=len(index),
        output_ptr=output,
        head_stride=output.stride(0),
        token_stride=output.stride(1),
        HEAD_DIM=output.shape[2],
        GROUP=GROUP_SIZE,
    )


def _grid(heads: int, count: int, programs: int) -> tuple[int]:
    return (min(heads * count_blocks(count, GROUP_SIZE), programs),)
