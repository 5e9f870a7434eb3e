"""Launching the attention kernel that suits the device. Tensors are [batch, heads, tokens, head_dim]."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit.backends.cuda.flash import flash_attention
from sparse_dit.backends.triton.device import capability, interpreting
from sparse_dit.backends.triton.replay import scratch
from sparse_dit.backends.triton.tiles import TILE, TileLists, vector_strides, vectorised
from sparse_dit.core.compensation import ValueRange


class Scales(NamedTuple):
    """What turns 8-bit tokens back into numbers. All are float32, for a batch of one."""

    query: Tensor
    """[heads, queries], padded to whole tiles."""
    key: Tensor
    """[key heads, tiles]; or with stand-ins, one for each entry of the lists."""
    value: Tensor
    """[key heads, head_dim] for FP8, and [key heads, groups or tiles, head_dim] for INT8."""
    value_mean: Tensor
    """[key heads, head_dim]"""


class Operands(NamedTuple):
    """What the tensor cores multiply. For a `clustered` call the summaries lie behind the keys and values.

    Those are, in whole tiles: the mean keys and then the transposed slope; and the mean values.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    query_tokens: int
    key_tokens: int
    scales: Scales | None = None
    value_range: ValueRange | None = None
    """For a batch of one. The output is held to it, since the slope's term and 8-bit rounding can both overshoot."""


class StandInTables(NamedTuple):
    bias: Tensor
    """Float32 [heads, tiles of queries, groups], the groups padded to whole tiles."""
    damping: Tensor
    """Float32 [heads, queries]"""
    schedule: Tensor
    bounds: Tensor
    """For both, see `lists.GroupLists`."""


def kernel_inputs(query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor, float]:
    """The same attention in the form that the kernels take: vectorised, and with a positive scale."""
    if scale <= 0:
        query, scale = (-query, -scale) if scale else (query * 0, 1.0)
    return computable(query), computable(key), computable(value), scale


def computable(tokens: Tensor) -> Tensor:
    # The interpreter computes with NumPy, which has no bfloat16.
    return vectorised(tokens.float() if interpreting() and tokens.dtype == torch.bfloat16 else tokens)


def suits_hopper(tokens: Tensor) -> bool:
    return not interpreting() and tokens.dtype != torch.float32 and capability(tokens.device) == (9, 0)


def attend_tiles(
    operands: Operands,
    lists: TileLists,
    output: Tensor,
    scale: float,
    row_size: int = TILE.value,
    causal: bool = False,
    stand_ins: StandInTables | None = None,
    targets: Tensor | None = None,
) -> Tensor:
    """Fill `output`, and return the log-sum-exp. `row_size` queries share a row of the lists.

    With stand-ins, query i's result goes to the token `targets[head, i]`, and the log-sum-exp is left empty.
    """
    batch, heads = operands.query.shape[:2]
    lse = scratch(output, batch, heads, 0 if stand_ins else operands.query_tokens, dtype=torch.float32)
    batch_stride, head_stride, token_stride = vector_strides(output)
    attend = flash_attention
    if suits_hopper(output):
        from sparse_dit.backends.cuda.hopper.attention import hopper_attention as attend
    attend(
        operands.query,
        operands.key,
        operands.value,
        lists=lists,
        stand_ins=stand_ins,
        scales=operands.scales,
        value_range=operands.value_range,
        output_ptr=output,
        output_batch_stride=batch_stride,
        output_head_stride=head_stride,
        output_token_stride=token_stride,
        lse_ptr=lse,
        index_ptr=lists.counts if targets is None else targets,
        index_stride=0 if targets is None else targets.stride(0),
        heads=heads,
        heads_per_key=heads // operands.key.shape[1],
        query_tokens=operands.query_tokens,
        key_tokens=operands.key_tokens,
        row_size=row_size,
        width=lists.entries.shape[-1],
        stand_in_tiles=0 if stand_ins is None else stand_ins.bias.shape[2] // TILE.value,
        causal=int(causal),
        scale=scale,
    )
    return lse
