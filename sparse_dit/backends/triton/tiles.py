"""The work list of the attention kernels: for each tile of 128 queries, the tiles of 128 keys that it visits."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dit.backends.triton.jit import kernel
from sparse_dit.core.blocks import GROUP_SIZE, count_blocks

TILE = tl.constexpr(128)
GROUP = tl.constexpr(GROUP_SIZE)
GROUPS_PER_TILE = tl.constexpr(128 // GROUP_SIZE)
INTEGER_OFFSET = tl.constexpr(1.5 * 2**23)
"""Float32 numbers within 2^22 of this are integers, and their low bits hold their distance from it."""
ORIGIN_DEPTH = tl.constexpr(24.0)
"""8-bit weights are measured from their own step's largest logit, unless that lies further than this, in base 2, below
the row's largest. The older weights grow as the origin falls, and must not overflow."""
LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


class TileLists(NamedTuple):
    entries: Tensor
    """Int32 [batch x heads, rows, width], ascending: tiles, or in a `clustered` call the groups that fill them.

    A row that visits every tile need not list them, but groups are always listed.
    """
    counts: Tensor
    """Int32 [batch x heads, rows]: the tiles that each row keeps."""


@triton.jit
def token_offsets(head, head_stride, tokens, token_stride, HEAD_DIM: tl.constexpr):
    """[tokens, head_dim] offsets in 64 bits. Strides count vectors of 8 elements, which proves the loads aligned."""
    starts = (head.to(tl.int64) * head_stride + tokens.to(tl.int64) * token_stride) * 8
    return starts[:, None] + tl.arange(0, HEAD_DIM)[None, :]


@triton.jit
def finite(numbers):
    """As `core.windows.finite`."""
    return tl.where(tl.abs(numbers) < float("inf"), numbers, 0.0)


@triton.jit
def as_int8(numbers):
    """Float32 numbers, rounded to the nearest integer by an addition, which is faster than a conversion."""
    return (numbers + INTEGER_OFFSET).to(tl.int32, bitcast=True).to(tl.int8)


@kernel
def _list_tiles(
    mask_ptr,
    tiles_ptr,
    counts_ptr,
    rows: tl.int32,
    mask_rows: tl.int32,
    mask_columns: tl.int32,
    key_tiles: tl.int32,
    rows_per_block: tl.int32,
    tiles_per_block: tl.int32,
    causal: tl.int32,
):
    row = tl.program_id(0).to(tl.int64)
    mask_ptr += (row // rows * mask_rows + row % rows // rows_per_block) * mask_columns
    stop = tl.where(causal != 0, tl.minimum(key_tiles, row % rows + 1), key_tiles).to(tl.int32)
    count = 0
    for start in range(0, stop, 256):
        tile = start + tl.arange(0, 256)
        kept = (tl.load(mask_ptr + tile // tiles_per_block, mask=tile < stop, other=0) != 0).to(tl.int32)
        tl.store(tiles_ptr + row * key_tiles + count + tl.cumsum(kept, 0) - 1, tile, mask=kept != 0)
        count += tl.sum(kept)
    tl.store(counts_ptr + row, count)


def list_tiles(
    mask: Tensor, block_shape: tuple[int, int], query_tokens: int, key_tokens: int, causal: bool
) -> TileLists:
    """The tiles of a bool block mask, less those past the last key and, if causal, wholly in the future."""
    size = TILE.value
    heads, rows, key_tiles = mask.shape[:2].numel(), count_blocks(query_tokens, size), count_blocks(key_tokens, size)
    tiles = torch.empty(heads, rows, key_tiles, dtype=torch.int32, device=mask.device)
    counts = torch.empty(heads, rows, dtype=torch.int32, device=mask.device)
    _list_tiles[(heads * rows,)](
        aligned(mask.contiguous().view(torch.uint8)),
        tiles,
        counts,
        rows,
        *mask.shape[2:],
        key_tiles,
        block_shape[0] // size,
        block_shape[1] // size,
        int(causal),
        num_warps=1,
    )
    return TileLists(tiles, counts)


def aligned(tensor: Tensor) -> Tensor:
    """Kernels are compiled for pointers on 16 bytes; another alignment would compile them again."""
    return tensor if tensor.data_ptr() % 16 == 0 else tensor.clone()


def vectorised(tokens: Tensor) -> Tensor:
    """[..., head_dim] with every token's channels contiguous and aligned: itself, as a rule, or else a copy."""
    *strides, channel_stride = tokens.stride()
    if channel_stride == 1 and min(strides) > 0 and math.gcd(*strides) % 8 == 0 and tokens.data_ptr() % 16 == 0:
        return tokens
    return torch.empty(tokens.shape, dtype=tokens.dtype, device=tokens.device).copy_(tokens)


def vector_strides(tokens: Tensor) -> list[int]:
    return [stride // 8 for stride in tokens.stride()[:-1]]


def precision(dtype: torch.dtype) -> str:
    """Triton's default for float32 is TF32, which keeps only 10 bits."""
    return "ieee" if dtype == torch.float32 else "tf32"
