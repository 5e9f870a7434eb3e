"""The stages of a sparse call, fused. Queries, keys and values are each gathered once, and the result lands in place."""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from sparse_dit.backends.cuda import centroids, choosing, clusters, launch, summaries
from sparse_dit.backends.cuda.launch import StandInTiles, multiprocessors, on_device
from sparse_dit.backends.cuda.tiles import TILE, TileLists, precision, vector_strides
from sparse_dit.blocks import count_blocks
from sparse_dit.budget import Budget
from sparse_dit.compensation import GROUP_SIZE
from sparse_dit.methods.call import Call
from sparse_dit.methods.stages import Stages
from sparse_dit.ordering import Order
from sparse_dit.packing import pack, source_index, unpack
from sparse_dit.selection import count_pairs, pooled_log_mass, pooled_scores

TUNE = {
    "keys": dict(num_warps=8, num_stages=2),
    "keys_per_sm": 2,
    "score": dict(ROWS=64, num_warps=4, num_stages=3),
    "shift": dict(ROWS=128, num_warps=8, num_stages=3),
    "shift_per_sm": 2,
    "queries": dict(num_warps=4),
}


class FusedPlan(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor
    lists: TileLists
    stand_ins: StandInTiles


class FusedStages(Stages):
    chunk_tokens = 1 << 20

    def pooled(self, call: Call) -> Tensor | int:
        budget, layout = call.budget, call.query_layout
        packed = pack(call.query, layout), pack(call.key, call.key_layout), pack(call.value, call.key_layout)
        query, key, value, scale = launch.kernel_inputs(*packed, call.scale)
        in_place = len(layout.spans()) == 1 and query.dtype == call.output.dtype
        output = pack(call.output, layout) if in_place else query.new_empty(query.shape)
        with on_device(query):
            scores = pooled_log_mass(pooled_scores(query, key, budget.block_shape, scale), budget)
            mask, lists = _choose(scores, 1, budget, budget.free_rows)
            launch.attend_tiles(query[None], key[None], value[None], output[None], lists, scale)
        if not in_place:
            unpack(output, 0, layout, call.output)
        return _count_pairs(mask, budget)

    def cluster(self, tokens: Tensor, metric: Tensor, block_size: int, leaf_size: int) -> Tensor:
        with on_device(tokens):
            return clusters.cluster_order(launch.computable(tokens), metric, block_size, leaf_size)

    def clustered(self, call: Call, order: Order) -> Tensor | int:
        indices = source_index(order.query, call.query_layout), source_index(order.key, call.key_layout)
        with on_device(call.query):
            inner = _for_kernels(call)
            plan = make_plan(inner, *indices, call.budget.free_rows)
            output = call.output if call.output.dtype == inner.query.dtype else call.output.float()
            run_plan(plan, output, inner.scale)
        if output is not call.output:
            call.output.copy_(output)
        return _count_pairs(plan.mask, call.budget)

    def probe(self, call: Call, query_index: Tensor, key_index: Tensor, probes: Tensor) -> Tensor:
        # The tensor cores do a probe's whole row in less time than plain torch takes over the probe alone.
        with on_device(call.query):
            call = _for_kernels(call)
            plan = make_plan(call, query_index, key_index, range(len(probes)))
            output = call.query.new_empty(call.query.shape)
            run_plan(plan, output, call.scale)
        return output.index_select(1, probes)


def _for_kernels(call: Call) -> Call:
    query, key, value, scale = launch.kernel_inputs(call.query, call.key, call.value, call.scale)
    return replace(call, query=query, key=key, value=value, scale=scale)


def _count_pairs(mask: Tensor, budget: Budget) -> Tensor | int:
    return count_pairs(mask[:, budget.free_rows.start : budget.free_rows.stop], budget)


def run_plan(plan: FusedPlan, output: Tensor, scale: float) -> None:
    tokens = (x[None] for x in (plan.query, plan.key, plan.value, output))
    launch.attend_tiles(*tokens, plan.lists, scale, stand_ins=plan.stand_ins)


def make_plan(call: Call, query_index: Tensor, key_index: Tensor, free_rows: range) -> FusedPlan:
    """`compensation.select_and_summarise` for the rows of `query_index`. Those outside `free_rows` keep every block."""
    budget, scale = call.budget, call.scale
    query, centroid, spread = _gather_queries(call, query_index)
    key, value, mean_key, mean_value, variance = _gather_keys(call, key_index)

    (heads, rows, head_dim), tokens, groups = centroid.shape, key.shape[1], mean_value.shape[1]
    sizes = {"HEAD_DIM": head_dim, "GROUP": GROUP_SIZE, "PRECISION": precision(key.dtype)}
    log_mass, scores, bias = key.new_empty((3, heads, rows, groups), dtype=torch.float32)
    options = _options("score", key)
    centroids.score_groups[count_blocks(rows, options["ROWS"]), groups // centroids.GROUPS_A_PROGRAM.value, heads](
        centroid,
        spread,
        key,
        mean_key,
        variance,
        log_mass,
        scores,
        bias,
        rows,
        tokens,
        groups,
        scale,
        **sizes,
        **options,
    )
    groups_a_block = budget.block_shape[1] // GROUP_SIZE
    mask, lists = _choose(scores, groups_a_block, budget, free_rows)
    share = scores
    choosing.share_skipped[(heads * rows,)](
        mask.view(torch.uint8), log_mass, bias, share, budget.columns, groups_a_block, groups, num_warps=2
    )

    options = _options("shift", key)
    row_tiles = count_blocks(rows, options["ROWS"])
    parts = max(TUNE["shift_per_sm"] * multiprocessors(key.device) // (heads * row_tiles), 1)
    missed = key.new_empty((heads, parts, rows, head_dim), dtype=torch.float32)
    centroids.shift_rows[row_tiles, parts, heads](
        centroid,
        key,
        value,
        share,
        log_mass,
        missed,
        rows,
        tokens,
        groups,
        *_free_groups(budget),
        scale,
        **sizes,
        **options,
    )
    slope = mean_key[:, groups : groups + head_dim].float().mT
    shift = missed.sum(1).baddbmm_(centroid.float(), slope, alpha=-1)
    return FusedPlan(query, key, value, mask, lists, StandInTiles(mean_key, mean_value, bias, shift, query_index))


def _options(name: str, tokens: Tensor) -> dict[str, int]:
    return {"ROWS": 32, "num_stages": 1} if tokens.dtype == torch.float32 else TUNE[name]


def _free_groups(budget: Budget) -> tuple[int, int]:
    return budget.free_keys.start // GROUP_SIZE, budget.free_keys.stop // GROUP_SIZE


def _moment_dtype(tokens: Tensor) -> torch.dtype:
    """Squares of fp16 numbers need a wider range."""
    return torch.bfloat16 if tokens.dtype == torch.bfloat16 else torch.float32


def _gather_queries(call: Call, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (heads, tokens), head_dim, row_size = index.shape, call.query.shape[-1], call.budget.block_shape[0]
    ordered = call.query.new_empty(heads, tokens, head_dim)
    centroid = call.query.new_empty(heads, count_blocks(tokens, row_size), head_dim)
    spread = torch.empty_like(centroid, dtype=_moment_dtype(centroid))
    summaries.gather_queries[centroid.shape[1], heads](
        *(call.query, *vector_strides(call.query), index, index.stride(0)),
        *(ordered, centroid, spread, tokens, row_size, call.scale),
        HEAD_DIM=head_dim,
        **TUNE["queries"],
    )
    return ordered, centroid, spread


def _gather_keys(call: Call, index: Tensor) -> tuple[Tensor, ...]:
    """Ordered keys and values, `StandInTiles`' key and value, and the groups' key variances."""
    (heads, tokens), head_dim, tile = index.shape, call.key.shape[-1], TILE.value
    groups = count_blocks(tokens, GROUP_SIZE * tile) * tile
    key, value = call.key.new_empty(2, heads, tokens, head_dim)
    mean_key, mean_value = key.new_zeros(heads, groups + tile, head_dim), key.new_zeros(heads, groups, head_dim)
    variance = torch.empty_like(mean_value, dtype=_moment_dtype(key))
    parts = max(TUNE["keys_per_sm"] * multiprocessors(key.device) // heads, 1)
    slopes = key.new_empty((heads, parts, head_dim, head_dim), dtype=torch.float32)
    summaries.gather_keys[parts, heads](
        *(call.key, *vector_strides(call.key), call.value, *vector_strides(call.value), index, index.stride(0)),
        *(key, value, mean_key, mean_value, variance, slopes, tokens, groups, *_free_groups(call.budget)),
        HEAD_DIM=head_dim,
        GROUP=GROUP_SIZE,
        PRECISION=precision(key.dtype),
        **({"num_warps": 8, "num_stages": 1} if key.dtype == torch.float32 else TUNE["keys"]),
    )
    free, largest = call.budget.free_keys, torch.finfo(key.dtype).max
    slope = slopes.sum(1).mul_(call.scale / (free.stop - free.start))
    mean_key[:, groups : groups + head_dim] = slope.clamp_(-largest, largest)
    return key, value, mean_key, mean_value, variance


def _choose(scores: Tensor, scores_a_block: int, budget: Budget, free_rows: range) -> tuple[Tensor, TileLists]:
    heads, rows, _ = scores.shape
    tiles_a_block = budget.block_shape[1] // TILE.value
    mask = scores.new_empty((heads, rows, budget.columns), dtype=torch.bool)
    tiles = scores.new_empty((heads, rows, budget.width * tiles_a_block), dtype=torch.int32)
    counts = scores.new_empty((heads, rows), dtype=torch.int32)
    choosing.choose_blocks[(heads * rows,)](
        *(scores, scores.stride(1), scores_a_block, mask.view(torch.uint8), tiles, counts, tiles.shape[-1]),
        *(rows, free_rows.start, free_rows.stop, budget.columns, budget.border.left, budget.border.right),
        *(budget.keep, float(budget.top_p or 1), tiles_a_block, count_blocks(budget.key_tokens, TILE.value)),
        # One size serves every length up to 262,144 tokens.
        COLUMNS=max(2048, triton.next_power_of_2(budget.columns)),
        num_warps=4,
    )
    return mask, TileLists(tiles, counts, budget.block_shape[0])
