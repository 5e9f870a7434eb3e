"""`Stages.probe_errors` on the GPU: one plan for all the candidate orders, and one kernel for all the probes."""

import torch
import triton.language as tl
from torch import Tensor

from sparse_dit.backends.cuda.flash import absorb
from sparse_dit.backends.cuda.launch import multiprocessors
from sparse_dit.backends.cuda.planning import make_plan, row_tiling
from sparse_dit.backends.triton.centroids import ABSENT
from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.tiles import LN_2, LOG2_E, TILE, token_offsets, vector_strides
from sparse_dit.core.blocks import count_blocks
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import GROUP_SIZE


@kernel
def _attend_probes(
    query_ptr,
    head_stride: tl.int64,
    token_stride: tl.int64,
    probe_index_ptr,
    probes: tl.int32,
    heads: tl.int32,
    key_ptr,
    value_ptr,
    tokens: tl.int32,
    mask_ptr,
    columns: tl.int32,
    groups_per_block: tl.int32,
    mean_key_ptr,
    mean_value_ptr,
    bias_ptr,
    shift_ptr,
    stand_in_tiles: tl.int32,
    output_ptr,
    lse_ptr,
    scale,
    HEAD_DIM: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """One part of the probes' attention, each under its own row's plan: a stretch of the keys, or the stand-ins.

    The grid's last axis has each candidate's heads, and then the heads once more, attending densely.
    """
    part, key_parts, plans = tl.program_id(1), tl.num_programs(1) - 1, tl.num_programs(2) - heads
    dense, plan = tl.program_id(2) >= plans, (tl.program_id(2) % plans).to(tl.int64)
    probe = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row = plan * probes + tl.minimum(probe, probes - 1)
    index = tl.load(probe_index_ptr + tl.minimum(probe, probes - 1))
    query = tl.load(query_ptr + token_offsets(plan % heads, head_stride, index, token_stride, HEAD_DIM))
    members, channels = tl.arange(0, GROUP), tl.arange(0, HEAD_DIM)
    acc = tl.zeros([ROWS, HEAD_DIM], tl.float32)
    row_max, row_sum = tl.full([ROWS], ABSENT, tl.float32), tl.zeros([ROWS], tl.float32)

    groups = tl.cdiv(tokens, GROUP)
    span = tl.cdiv(groups, key_parts)
    for group in range(part * span, tl.minimum(part * span + span, groups)):
        keys = group * GROUP + members
        offsets = (plan * tokens + tl.minimum(keys, tokens - 1))[:, None] * HEAD_DIM + channels[None, :]
        logits = tl.dot(query, tl.trans(tl.load(key_ptr + offsets)), input_precision=PRECISION) * (scale * LOG2_E)
        kept = (tl.load(mask_ptr + row * columns + group // groups_per_block) != 0) | dense
        logits = tl.where(kept[:, None] & (keys < tokens)[None, :], logits, -float("inf"))
        acc, row_max, row_sum, _, _ = absorb(logits, tl.load(value_ptr + offsets), acc, row_max, row_sum, PRECISION)

    stands_in = (part == key_parts) & (tl.program_id(2) < plans)
    padded_groups = stand_in_tiles * TILE
    mean_key_ptr += plan * (padded_groups + TILE) * HEAD_DIM
    mean_value_ptr += plan * padded_groups * HEAD_DIM
    for first in tl.range(0, tl.where(stands_in, padded_groups, 0), GROUP, num_stages=1):
        places = (first + members)[:, None] * HEAD_DIM + channels[None, :]
        scores = tl.dot(query, tl.trans(tl.load(mean_key_ptr + places)), input_precision=PRECISION) * scale
        scores += tl.load(bias_ptr + row[:, None] * padded_groups + (first + members)[None, :])
        acc, row_max, row_sum, _, _ = absorb(
            scores * LOG2_E, tl.load(mean_value_ptr + places), acc, row_max, row_sum, PRECISION
        )
    row_sum = tl.maximum(row_sum, 1e-30)
    output = acc / row_sum[:, None]
    if stands_in:
        slope = tl.load(mean_key_ptr + (padded_groups + channels[:, None]) * HEAD_DIM + channels[None, :])
        output = tl.dot(query, tl.trans(slope), output, input_precision=PRECISION)
        output += tl.load(shift_ptr + row[:, None] * HEAD_DIM + channels[None, :])

    target = (tl.program_id(2).to(tl.int64) * tl.num_programs(1) + part) * probes + probe
    tl.store(output_ptr + target[:, None] * HEAD_DIM + channels[None, :], output, mask=(probe < probes)[:, None])
    tl.store(lse_ptr + target, (row_max + tl.log2(row_sum)) * LN_2, mask=probe < probes)


def probe_errors(call: Call, query_index: Tensor, key_index: Tensor, probes: Tensor) -> Tensor:
    (heads, _, head_dim), plans, count = call.query.shape, len(key_index), len(probes)
    plan = make_plan(call, query_index, key_index, range(count))
    stand_ins, (rows, constants) = plan.stand_in_tiles, row_tiling(call.key)
    row_tiles = count_blocks(count, rows)
    parts = 1 + max(2 * multiprocessors(call.key.device) // (row_tiles * (plans + heads)), 1)
    outputs = call.query.new_empty(plans + heads, parts, count, head_dim, dtype=torch.float32)
    lse = outputs.new_empty(plans + heads, parts, count, 1)
    _attend_probes[row_tiles, parts, plans + heads](
        *(call.query, *vector_strides(call.query), probes, count, heads, plan.key, plan.value, key_index.shape[1]),
        *(plan.mask.view(torch.uint8), call.budget.columns, call.budget.block_shape[1] // GROUP_SIZE),
        *(stand_ins.key, stand_ins.value, stand_ins.bias, stand_ins.shift, stand_ins.value.shape[1] // TILE.value),
        *(outputs, lse, call.scale),
        **constants,
        ROWS=rows,
    )
    merged = outputs.mul_(lse.softmax(1)).sum(1).view(-1, heads, count * head_dim)
    return (merged[:-1] - merged[-1]).square_().sum(-1)
