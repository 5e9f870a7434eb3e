"""Hands the attention kernel its arguments, one head at a time. Tensors are float32, on a CPU."""

import math

import torch
from torch import Tensor

from sparse_dit.backends.x86 import threads
from sparse_dit.backends.x86.flash import ROW_QUERIES, TILE_KEYS, compiled, scratch_floats
from sparse_dit.backends.x86.passes import with_whole_tokens
from sparse_dit.core.blocks import count_blocks, stretch
from sparse_dit.core.compensation import StandIns, ValueRange
from sparse_dit.core.operator import BlockShape

CHUNK_TOKENS = 1 << 18
"""Heads x tokens for each start of the threads. It bounds the copies of strided inputs, and the wait after Ctrl-C."""


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, block_shape: BlockShape, scale: float, causal: bool = False
) -> tuple[Tensor, Tensor]:
    """As `Operator.attend`."""
    output, lse = query.new_empty(query.shape), query.new_empty(query.shape[:3])
    places = torch.arange(query.shape[2], device=query.device).expand(query.shape[1], -1)
    for sample in range(len(query)):
        tensors = query[sample], key[sample], value[sample], output[sample], mask[sample]
        lse[sample] = attend_at(places, *tensors, block_shape, scale, causal)
    return output, lse


def attend_at(
    places: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    mask: Tensor,
    block_shape: BlockShape,
    scale: float,
    causal: bool = False,
    stand_ins: StandIns | None = None,
    value_range: ValueRange | None = None,
) -> Tensor:
    """For one sample, attend with the queries at the [heads, queries] `places`, and write `output` at the same places.

    `stand_ins` join in the softmax, and need a `value_range` to hold the output to. The mask, their rows and the
    log-sum-exp returned are in the order of `places`.
    """
    (heads, queries), (key_heads, keys, head_dim) = places.shape, key.shape
    kernel = compiled(torch.backends.cpu.get_cpu_capability(), head_dim, causal, stand_ins is not None)
    query, (row_max, row_sum) = with_whole_tokens(query), query.new_empty(2, heads, queries)
    rows, tiles = count_blocks(queries, ROW_QUERIES), count_blocks(keys, TILE_KEYS)
    base_2_scale, groups = scale / math.log(2), 0 if stand_ins is None else stand_ins.key.shape[1]
    numbers = rows, queries, keys, groups, query.stride(1), output.stride(1), base_2_scale

    def arguments_of(head: int) -> threads.Arguments:
        key_head = head // (heads // key_heads)
        kept = stretch(stretch(mask[head], block_shape[0] // ROW_QUERIES, 0), block_shape[1] // TILE_KEYS)
        skipped = [query.new_empty(0)] * 7
        if stand_ins is not None:
            assert value_range is not None
            skipped = [*_stand_ins_of(stand_ins, head, base_2_scale), value_range.low[head], value_range.high[head]]
        lists = places[head].long(), *_work_lists(kept[:rows, :tiles])
        tables = key[key_head], value[key_head], row_max[head], row_sum[head], *skipped, *lists
        return query[head], output[head], *(table.contiguous() for table in tables), *numbers

    step = max(CHUNK_TOKENS // max(queries, keys), 1)
    for start in range(0, heads, step):
        calls = [arguments_of(head) for head in range(heads)[start : start + step]]
        threads.run(kernel, calls, scratch_floats(head_dim))
    return row_sum.log().add_(row_max, alpha=math.log(2))


def _stand_ins_of(stand_ins: StandIns, head: int, base_2_scale: float) -> list[Tensor]:
    """The kernel's `mean_key`, `mean_value`, `bias`, `slope` and `damping`. At scale zero the slope is zero too."""
    key, value, bias, slope, damping = (tensor[head].float() for tensor in stand_ins[:5])
    bias = stretch(bias / math.log(2), stand_ins.row_size // ROW_QUERIES, 0)
    return [key, value, bias, slope / (base_2_scale or 1), damping]


def _work_lists(kept: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The kernel's `order`, `starts` and `tiles`. Long rows go first, so that the threads end together."""
    counts = kept.sum(1)
    return counts.argsort(descending=True), torch.nn.functional.pad(counts.cumsum(0), (1, 0)), kept.nonzero()[:, 1]
