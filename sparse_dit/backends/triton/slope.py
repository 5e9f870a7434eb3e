"""`core.compensation.find_slope` in one kernel."""

import torch
import triton.language as tl
from torch import Tensor

from sparse_dit.backends.triton.device import interpreting
from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.tiles import GROUP, precision, token_offsets, vector_strides
from sparse_dit.core.call import Call

PARTS = 32
"""Fixed, so that a head's result does not depend on how many heads there are."""


@kernel
def _sum_slopes(
    key_ptr,
    key_head_stride: tl.int64,
    key_token_stride: tl.int64,
    value_ptr,
    value_head_stride: tl.int64,
    value_token_stride: tl.int64,
    index_ptr,
    index_stride: tl.int64,
    groups: tl.int32,
    mean_key_ptr,
    mean_stride: tl.int64,
    weights_ptr,
    slope_ptr,
    scale,
    HEAD_DIM: tl.constexpr,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """This program's part of the transposed slope."""
    head, channels = tl.program_id(1).to(tl.int64), tl.arange(0, HEAD_DIM)
    slope = tl.zeros([HEAD_DIM, HEAD_DIM], tl.float32)
    for group in range(tl.program_id(0), groups, tl.num_programs(0)):
        index = tl.load(index_ptr + head * index_stride + group * GROUP + tl.arange(0, GROUP))
        key = tl.load(key_ptr + token_offsets(head, key_head_stride, index, key_token_stride, HEAD_DIM))
        value = tl.load(value_ptr + token_offsets(head, value_head_stride, index, value_token_stride, HEAD_DIM))
        mean_key = tl.load(mean_key_ptr + head * mean_stride * 8 + group * HEAD_DIM + channels)
        residual, value = key.to(tl.float32) - mean_key.to(tl.float32)[None, :], value.to(tl.float32)
        size = tl.sqrt(tl.sum(residual * residual)) * tl.sqrt(tl.sum(value * value)) / GROUP
        own_weights = weights_ptr + (head * groups + group) * 2
        weight = tl.minimum(tl.load(own_weights), tl.load(own_weights + 1) / tl.maximum(size, 1e-30))
        slope = tl.dot(tl.trans(value.to(OPERAND)), (residual * weight).to(OPERAND), slope, input_precision=PRECISION)
    part = head * tl.num_programs(0) + tl.program_id(0)
    tl.store(slope_ptr + (part * HEAD_DIM + channels[:, None]) * HEAD_DIM + channels[None, :], slope * (scale / GROUP))


def find_slope(call: Call, key_index: Tensor, mean_key: Tensor, weights: Tensor, target: Tensor) -> None:
    """Write the slope, transposed, to `target`. The keys and values are read from the call, by their index."""
    (heads, _, head_dim), free_index = call.key.shape, key_index[:, call.budget.free_keys]
    parts = call.key.new_empty(heads, PARTS, head_dim, head_dim, dtype=torch.float32)
    _sum_slopes[PARTS, heads](
        call.key,
        *vector_strides(call.key),
        call.value,
        *vector_strides(call.value),
        index_ptr=free_index,
        index_stride=free_index.stride(0),
        groups=weights.shape[1],
        mean_key_ptr=mean_key,
        mean_stride=vector_strides(mean_key)[0],
        weights_ptr=weights,
        slope_ptr=parts,
        scale=call.scale,
        HEAD_DIM=head_dim,
        # Weighted differences can be too large or too small for fp16, and the interpreter has no bf16.
        OPERAND=tl.float32 if call.key.dtype == torch.float32 or interpreting() else tl.bfloat16,
        PRECISION=precision(call.key.dtype),
        num_warps=8,
        num_stages=1 if call.key.dtype == torch.float32 else 3,
    )
    slope = parts.sum(1)
    target.copy_(slope.clamp_(-65504, 65504) if target.dtype == torch.float16 else slope)
