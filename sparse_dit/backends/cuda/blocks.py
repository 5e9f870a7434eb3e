"""Attention over whole tiles, with no stand-ins: the operator, `pooled`, and dense calls in 8 bits."""

import functools
import itertools

import torch
from torch import Tensor

from sparse_dit.backends.cuda.launch import Operands, Scales, attend_tiles, kernel_inputs, suits_hopper
from sparse_dit.backends.devices import on_device
from sparse_dit.backends.triton.quantise import empty_values, find_centres, in_order, to_int8, to_value_bytes
from sparse_dit.backends.triton.replay import replayed, scratch
from sparse_dit.backends.triton.tiles import TILE, TileLists, aligned, list_tiles
from sparse_dit.backends.triton.windows import gather_values, gather_windows
from sparse_dit.core.blocks import GROUP_SIZE, count_blocks
from sparse_dit.core.memory import head_slices, within_memory
from sparse_dit.core.operator import BlockShape
from sparse_dit.core.packing import repeat_heads


def attend_masked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    block_shape: BlockShape,
    scale: float,
    causal: bool,
    return_lse: bool,
    eight_bit: bool,
) -> tuple[Tensor, Tensor | None]:
    """As `Operator.attend`. Without a mask every block is kept."""
    dtype = query.dtype
    query, key, value, scale = kernel_inputs(query, key, value, scale)
    batch, heads, tokens, head_dim = query.shape
    if mask is None:
        # Token-major in memory, as the output projection that follows wants it.
        output = query.new_empty(batch, tokens, heads, head_dim).transpose(1, 2)
    else:
        output = query.new_empty(query.shape)
    with on_device(query):
        if mask is None:
            lists = _every_tile(batch * heads, tokens, key.shape[2], query.device)
        else:
            lists = list_tiles(mask, block_shape, tokens, key.shape[2], causal)
        lse = attend_listed(query, key, value, lists, output, scale, TILE.value, causal, return_lse, eight_bit)
    return output.to(dtype), lse


@functools.lru_cache(maxsize=16)
def _every_tile(heads: int, queries: int, keys: int, device: torch.device) -> TileLists:
    shape = heads, count_blocks(queries, TILE.value)
    counts = torch.full(shape, count_blocks(keys, TILE.value), dtype=torch.int32, device=device)
    return TileLists(counts[..., None], counts)


def attend_listed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lists: TileLists,
    output: Tensor,
    scale: float,
    row_size: int,
    causal: bool,
    return_lse: bool,
    eight_bit: bool,
) -> Tensor | None:
    """Fill `output` from `kernel_inputs`."""
    if not eight_bit:
        operands = Operands(query, key, value, query.shape[2], key.shape[2])
        lse = attend_tiles(operands, lists, output, scale, row_size, causal)
        return lse if return_lse else None
    heads, heads_per_key = query.shape[1], query.shape[1] // key.shape[1]
    lses = query.new_empty(query.shape[:3], dtype=torch.float32) if return_lse else None

    def attend_in_chunks() -> None:
        chunks = head_slices(key.shape[1], heads_per_key * max(query.shape[2], key.shape[2]), query.device)
        for sample, key_heads in itertools.product(range(len(query)), chunks):
            own = slice(key_heads.start * heads_per_key, key_heads.stop * heads_per_key)
            queries = query[sample, own]
            own_lists = TileLists(*(aligned(table[sample * heads : (sample + 1) * heads][own]) for table in lists))
            inputs = queries, key[sample, key_heads], value[sample, key_heads]
            arguments = *inputs, own_lists, output[sample, None, own], scale, row_size, causal, suits_hopper(value)
            if lses is None:
                _replay_in_eight_bits(*arguments)
                continue
            lse, key_centre = _attend_in_eight_bits(*arguments)
            centre = repeat_heads(key_centre[..., None], len(queries))
            lses[sample, own] = lse[0] + scale * (queries.float() @ centre)[..., 0]

    within_memory(attend_in_chunks, query[0], key[0])
    return lses


def _attend_in_eight_bits(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lists: TileLists,
    output: Tensor,
    scale: float,
    row_size: int,
    causal: bool,
    in_fp8: bool,
) -> tuple[Tensor, Tensor]:
    """For one sample. Returns the log-sum-exp of logits made without the keys' centre, and that centre."""
    (heads, queries, head_dim), (key_heads, keys, _), size = query.shape, key.shape, TILE.value
    query_tiles, key_tiles = count_blocks(queries, size), count_blocks(keys, size)
    key_index = in_order(key_heads, keys, key.device)
    means = scratch(key, 2, key_heads, count_blocks(keys, GROUP_SIZE), head_dim)
    value_moments, value_range = gather_values(value, key_index, None, means[1])
    centres = find_centres(gather_windows(key, key_index, GROUP_SIZE, None, means[0]), value_moments)
    query_scales = scratch(centres.key, heads, query_tiles * size)
    key_scales = scratch(centres.key, key_heads, key_tiles)
    small_query = scratch(query, heads, query_tiles * size, head_dim, dtype=torch.int8)
    small_key = scratch(key, key_heads, key_tiles * size, head_dim, dtype=torch.int8)
    small_value, value_scales = empty_values(centres, key_tiles * size, size, in_fp8)
    to_int8(query, in_order(heads, queries, key.device), centres, 0, small_query, query_scales)
    to_int8(key, key_index, centres, key_tiles, small_key, key_scales)
    to_value_bytes(value, key_index, centres, small_value, value_scales)
    scales = Scales(query_scales, key_scales, value_scales, centres.value)
    operands = Operands(small_query[None], small_key[None], small_value[None], queries, keys, scales, value_range)
    return attend_tiles(operands, lists, output, scale, row_size, causal), centres.key


_replay_in_eight_bits = replayed(_attend_in_eight_bits)
