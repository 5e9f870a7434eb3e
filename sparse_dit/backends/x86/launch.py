"""Runs the kernel on as many threads as torch uses."""

import itertools
import math
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from sparse_dit.backends.x86.flash import ROW_QUERIES, TILE_KEYS, compiled, scratch_floats
from sparse_dit.core.blocks import count_blocks, stretch
from sparse_dit.core.compensation import StandIns
from sparse_dit.core.operator import BlockShape

CHUNK_TOKENS = 1 << 18
"""Heads x tokens for each start of the threads. It bounds the copies of strided inputs, and the wait after Ctrl-C."""


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    block_shape: BlockShape,
    scale: float,
    causal: bool = False,
    stand_ins: StandIns | None = None,
) -> tuple[Tensor, Tensor]:
    """As `Operator.attend`, for float32 on a CPU. `stand_ins`, of a single sample, join in the softmax."""
    batch, heads, queries, head_dim = query.shape
    keys, group = key.shape[2], heads // key.shape[1]
    kernel = compiled(torch.backends.cpu.get_cpu_capability(), head_dim, causal, stand_ins is not None)
    output, (row_max, row_sum) = query.new_empty(query.shape), query.new_empty(2, batch, heads, queries)
    rows, tiles = count_blocks(queries, ROW_QUERIES), count_blocks(keys, TILE_KEYS)
    base_2_scale, groups = scale / math.log(2), 0 if stand_ins is None else stand_ins.key.shape[1]

    def tensors_of(sample: int, head: int) -> list[Tensor]:
        inputs = query[sample, head], key[sample, head // group], value[sample, head // group]
        results = output[sample, head], row_max[sample, head], row_sum[sample, head]
        kept = stretch(stretch(mask[sample, head], block_shape[0] // ROW_QUERIES, 0), block_shape[1] // TILE_KEYS)
        skipped = [query.new_empty(0)] * 4 if stand_ins is None else _stand_ins_of(stand_ins, head, base_2_scale)
        return [tensor.contiguous() for tensor in (*inputs, *results, *skipped, *_work_lists(kept[:rows, :tiles]))]

    every_head, step = list(itertools.product(range(batch), range(heads))), max(CHUNK_TOKENS // max(queries, keys), 1)
    for start in range(0, len(every_head), step):
        chunk = [tensors_of(*each) for each in every_head[start : start + step]]
        scratch = query.new_empty(min(torch.get_num_threads(), rows * len(chunk)), scratch_floats(head_dim))
        _run(kernel, scratch, chunk, (rows, queries, keys, groups, base_2_scale))
    return output, row_sum.log().add_(row_max, alpha=math.log(2))


def _stand_ins_of(stand_ins: StandIns, head: int, base_2_scale: float) -> list[Tensor]:
    """The kernel's `mean_key`, `mean_value`, `bias` and `slope`. At a scale of zero the slope is zero too."""
    key, value, bias, slope = (tensor[head].float() for tensor in stand_ins[:4])
    return [key, value, stretch(bias / math.log(2), stand_ins.row_size // ROW_QUERIES, 0), slope / (base_2_scale or 1)]


def _work_lists(kept: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The kernel's `counter`, `order`, `starts` and `tiles`. Long rows go first, so that the threads end together."""
    counts = kept.sum(1)
    starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    return counts.new_zeros(1), counts.argsort(descending=True), starts, kept.nonzero()[:, 1]


def _run(kernel: Callable[..., None], scratch: Tensor, heads: list[list[Tensor]], numbers: tuple[float, ...]) -> None:
    """One thread for each row of `scratch`, this one included. Each takes what rows are left of every head in turn."""

    def work(own_scratch: Tensor) -> None:
        # Each thread holds the tensors, so they outlive it even if the caller is interrupted.
        for tensors in heads:
            kernel(own_scratch.data_ptr(), *(tensor.data_ptr() for tensor in tensors), *numbers)

    helpers = [threading.Thread(target=work, args=(own,)) for own in scratch[1:]]
    for helper in helpers:
        helper.start()
    work(scratch[0])
    for helper in helpers:
        helper.join()
