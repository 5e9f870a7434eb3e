"""Launching the attention kernel that suits the device."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit.backends.cuda.flash import flash_attention
from sparse_dit.backends.triton.device import capability, interpreting
from sparse_dit.backends.triton.tiles import TILE, TileLists, list_tiles, precision, vector_strides, vectorised
from sparse_dit.core.blocks import count_blocks


class StandInTiles(NamedTuple):
    """`compensation.StandIns` as the kernels read them: groups padded to whole tiles, and everything contiguous."""

    key: Tensor
    """[heads, groups + 128, head_dim]. The last tile starts with the transposed slope."""
    value: Tensor
    bias: Tensor
    shift: Tensor
    targets: Tensor
    """Int32 [heads, queries]: the token of the output that each query's result goes to."""


def on_device(tensor: Tensor) -> AbstractContextManager[object]:
    """Triton launches on the current device, wherever the tensors are."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


def kernel_inputs(query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor, float]:
    """The same attention in the form that the kernels take: vectorised, and with a positive scale."""
    if scale <= 0:
        query, scale = (-query, -scale) if scale else (query * 0, 1.0)
    return computable(query), computable(key), computable(value), scale


def computable(tokens: Tensor) -> Tensor:
    # The interpreter computes with NumPy, which has no bfloat16.
    return vectorised(tokens.float() if interpreting() and tokens.dtype == torch.bfloat16 else tokens)


def attend_masked(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, block_shape: tuple[int, int], scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    dtype = query.dtype
    query, key, value, scale = kernel_inputs(query, key, value, scale)
    output = torch.empty(query.shape, dtype=query.dtype, device=query.device)
    with on_device(query):
        lists = list_tiles(mask, block_shape, query.shape[2], key.shape[2], causal)
        lse = attend_tiles(query, key, value, output, lists, scale, causal)
    return output.to(dtype), lse


def attend_tiles(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lists: TileLists,
    scale: float,
    causal: bool = False,
    stand_ins: StandInTiles | None = None,
) -> Tensor:
    """Fill `output` from `kernel_inputs`, all [batch, heads, tokens, head_dim].

    Returns the log-sum-exp; with stand-ins, which need a batch of one, an empty tensor in its place.
    """
    batch, heads, tokens, head_dim = query.shape
    lse = torch.empty((0,) if stand_ins else (batch, heads, tokens), dtype=torch.float32, device=query.device)
    # Without stand-ins the kernels never read these, but they still need arguments of the right types.
    extra = stand_ins or StandInTiles(key[0], value[0], lse, lse, lists.counts)
    shared = (
        *(extra.bias, extra.shift, extra.value.shape[1] // TILE.value),
        *(output, lse, extra.targets, extra.targets.stride(0), *vector_strides(output)),
        *(lists.tiles, lists.counts, lists.tiles.shape[-1], lists.row_size),
        *(heads, heads // key.shape[1], tokens, key.shape[2], int(causal), scale),
    )
    if _suits_hopper(query):
        from sparse_dit.backends.cuda.hopper import HALF, hopper_attention

        items = batch * heads * count_blocks(tokens, TILE.value)
        hopper_attention[(min(items, multiprocessors(query.device)),)](
            _descriptor(query, HALF.value),
            *(_descriptor(x, TILE.value) for x in (key, value, extra.key[None], extra.value[None])),
            torch.zeros(1, dtype=torch.int32, device=query.device),
            items,
            *shared,
            STAND_INS=stand_ins is not None,
            num_warps=4,
            # The 65,536 registers over 12 warps; the roles then share them out unevenly.
            maxnreg=168,
        )
        return lse

    options = _flash_options(query)
    flash_attention[(batch * heads * count_blocks(tokens, options["QUERIES"]),)](
        *(query, key, value, *vector_strides(query), *vector_strides(key), *vector_strides(value)),
        *(extra.key, extra.value, *shared),
        HEAD_DIM=head_dim,
        STAND_INS=stand_ins is not None,
        PRECISION=precision(query.dtype),
        **options,
    )
    return lse


def _suits_hopper(query: Tensor) -> bool:
    return not interpreting() and query.dtype != torch.float32 and capability(query.device) == (9, 0)


def _flash_options(query: Tensor) -> dict[str, int]:
    """Tiles that fit the 99 KB of shared memory that the smallest supported GPUs have."""
    if interpreting():
        return {"QUERIES": 128, "KEYS": 64}
    if query.dtype == torch.float32:
        return {"QUERIES": 32, "KEYS": 32, "num_warps": 4, "num_stages": 1}
    return {"QUERIES": 128, "KEYS": 64, "num_warps": 8, "num_stages": 3}


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return 2 if interpreting() else torch.cuda.get_device_properties(device).multi_processor_count


def _descriptor(tokens: Tensor, tile: int) -> object:
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    return TensorDescriptor.from_tensor(tokens, [1, 1, tile, tokens.shape[-1]], _shared_layout())


@functools.cache
def _shared_layout() -> object:
    from triton.experimental.gluon.language import NVMMASharedLayout

    return NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)
