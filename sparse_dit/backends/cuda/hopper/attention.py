"""The kernel, which shares out the roles, and its launch."""

import functools
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from sparse_dit.backends.cuda.hopper.loader import HALF, Sizes, loader
from sparse_dit.backends.cuda.hopper.rings import Rings, make_ring
from sparse_dit.backends.cuda.hopper.worker import Output, worker
from sparse_dit.backends.triton.device import multiprocessors
from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.replay import scratch
from sparse_dit.backends.triton.tiles import GROUP, TILE
from sparse_dit.core.blocks import count_blocks

SWIZZLE_BYTES = 128
"""The widest panel that shared memory is swizzled in."""


def _hopper_attention(
    query_desc,
    key_desc,
    value_desc,
    counter_ptr,
    items: gl.int32,
    lists,
    stand_ins,
    scales,
    value_range,
    output_ptr,
    output_batch_stride: gl.int64,
    output_head_stride: gl.int64,
    output_token_stride: gl.int64,
    lse_ptr,
    index_ptr,
    index_stride: gl.int64,
    heads: gl.int32,
    heads_per_key: gl.int32,
    query_tokens: gl.int32,
    key_tokens: gl.int32,
    row_size: gl.int32,
    width: gl.int32,
    stand_in_tiles: gl.int32,
    causal: gl.int32,
    scale,
):
    HEAD_DIM: gl.constexpr = query_desc.block_type.shape[3]
    SWIZZLE: gl.constexpr = query_desc.layout.swizzle_byte_width
    STAGES: gl.constexpr = 2 if scales is None else 4
    if scales is None:
        value_ring, totals = make_ring(value_desc, STAGES, STAGES, TILE, HEAD_DIM, SWIZZLE), None
    else:
        value_ring = make_ring(value_desc, STAGES, STAGES, HEAD_DIM, TILE, TILE if stand_ins is None else GROUP)
        totals = gl.allocate_shared_memory(gl.float32, [2, HALF, HEAD_DIM], gl.SwizzledSharedLayout(8, 1, 4, [1, 0]))
    rings = Rings(
        make_ring(query_desc, 2, 1, HALF, HEAD_DIM, SWIZZLE),
        make_ring(key_desc, STAGES, STAGES, TILE, HEAD_DIM, SWIZZLE),
        value_ring,
        gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
    sizes = Sizes(items, heads, heads_per_key, query_tokens, key_tokens, row_size, width, stand_in_tiles, causal)
    strides = output_batch_stride, output_head_stride, output_token_stride
    output = Output(output_ptr, *strides, lse_ptr, index_ptr, index_stride)
    gl.warp_specialize(
        [
            (worker, (rings, totals, sizes, lists, stand_ins, scales, value_range, output, scale, 0)),
            (worker, (rings, totals, sizes, lists, stand_ins, scales, value_range, output, scale, 1)),
            (loader, (query_desc, key_desc, value_desc, rings, counter_ptr, sizes, lists, stand_ins)),
        ],
        [4, 1],
        [232, 40] if scales is None else [240, 24],
    )


_kernel = kernel(_hopper_attention, gluon.jit)


@kernel
def _clear(counter_ptr):
    tl.store(counter_ptr, 0)


def hopper_attention(query: Tensor, key: Tensor, value: Tensor, **arguments: Any) -> None:
    """Takes what `launch.attend_tiles` gives either kernel."""
    head_dim, in_groups = query.shape[3], arguments["stand_ins"] is not None
    key_box = (GROUP.value, min(head_dim, SWIZZLE_BYTES // key.element_size())) if in_groups else (TILE.value, head_dim)
    value_box = key_box if arguments["scales"] is None else (head_dim, value.shape[3])
    items = len(query) * query.shape[1] * count_blocks(arguments["query_tokens"], TILE.value)
    counter = scratch(query, 1, dtype=torch.int32)
    _clear[(1,)](counter, num_warps=1)
    _kernel[(min(items, multiprocessors(query.device)),)](
        query_desc=_descriptor(query, HALF.value, head_dim),
        key_desc=_descriptor(key, *key_box),
        value_desc=_descriptor(value, *value_box),
        counter_ptr=counter,
        items=items,
        **arguments,
        num_warps=4,
        # The 65,536 registers over 12 warps; the roles then share them out unevenly.
        maxnreg=168,
    )


def _descriptor(tensor: Tensor, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor, [1, 1, rows, columns], _shared_layout(columns, tensor.element_size()))


@functools.cache
def _shared_layout(columns: int, element_size: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(columns * element_size, SWIZZLE_BYTES), 8 * element_size, rank=4)
