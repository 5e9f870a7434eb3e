"""`compensation.select_and_summarise` on the GPU: the launches, and the buffers that pass between them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit.backends.cuda.launch import StandInTiles, attend_tiles, multiprocessors
from sparse_dit.backends.triton import centroids, selection, summaries
from sparse_dit.backends.triton.tiles import TILE, TileLists, precision, vector_strides
from sparse_dit.core.blocks import count_blocks
from sparse_dit.core.budget import Budget
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import GROUP_SIZE, StandIns
from sparse_dit.core.stages import Plan


class Runs(NamedTuple):
    """Tokens in order, and the mean and variance of each run's channels."""

    tokens: Tensor
    mean: Tensor
    variance: Tensor


@dataclass(frozen=True)
class FusedPlan(Plan):
    """A plan with the same mask and stand-ins in the form that the attention kernels read."""

    lists: TileLists
    stand_in_tiles: StandInTiles
    scale: float

    def run(self, output: Tensor) -> None:
        query, key, value = self.query[None], self.key[None], self.value[None]
        attend_tiles(query, key, value, output[None], self.lists, self.scale, stand_ins=self.stand_in_tiles)


def make_plan(call: Call, query_index: Tensor, key_index: Tensor, free_rows: range) -> FusedPlan:
    """The plan for the rows that `query_index` lists. Those outside `free_rows` keep every block.

    The indices may list the call's heads several times over, and the plan then has as many heads as they do.
    """
    budget, scale, processors = call.budget, call.scale, multiprocessors(call.key.device)
    (heads, tokens), head_dim = key_index.shape, call.key.shape[-1]
    rows = count_blocks(query_index.shape[1], budget.block_shape[0])
    groups = count_blocks(tokens, GROUP_SIZE * TILE.value) * TILE.value
    queries, keys, values = _gather(call, query_index, key_index, rows, groups)
    tile_rows, constants = row_tiling(call.key)
    row_tiles, free_keys = count_blocks(rows, tile_rows), budget.free_keys
    free_groups = free_keys.start // GROUP_SIZE, free_keys.stop // GROUP_SIZE

    def buffer(*shape: int) -> Tensor:
        return call.key.new_empty(heads, *shape, dtype=torch.float32)

    slopes = buffer(max(2 * processors // heads, 1), head_dim, head_dim)
    summaries.sum_slopes[slopes.shape[1], heads](
        *(keys.tokens, values.tokens, keys.mean, groups + TILE.value, slopes, tokens, *free_groups),
        **constants,
        num_warps=8,
    )
    log_mass, scores, bias = (buffer(rows, groups) for _ in range(3))
    centroids.score_groups[row_tiles, groups // centroids.GROUPS_PER_PROGRAM.value, heads](
        *(queries.mean, queries.variance, keys.tokens, keys.mean, keys.variance, values.variance),
        *(log_mass, scores, bias, rows, tokens, groups, scale),
        **constants,
        ROWS=tile_rows,
    )
    mask, lists = choose(scores, log_mass, budget, free_rows, bias)
    shares = scores

    parts = max(4 * processors // (heads * row_tiles), 1)
    missed = buffer(parts, rows, head_dim)
    centroids.shift_rows[row_tiles, parts, heads](
        *(queries.mean, keys.tokens, values.tokens, shares, log_mass, slopes.sum(1), keys.mean, missed),
        *(rows, tokens, groups, *free_groups, scale),
        **constants,
        ROWS=tile_rows,
    )
    shift = missed.sum(1)
    stand_ins = StandIns(keys.mean[:, :groups], values.mean, bias, shift, keys.mean[:, groups : groups + head_dim].mT)
    tiles = StandInTiles(keys.mean, values.mean, bias, shift, query_index)
    return FusedPlan(queries.tokens, keys.tokens, values.tokens, mask, stand_ins, lists, tiles, scale)


def row_tiling(key: Tensor) -> tuple[int, dict[str, object]]:
    """For kernels that take a few queries past every group of keys: how many at a time, and their constants."""
    # Float32 tiles are twice the size, and must fit the same shared memory.
    rows, stages = (16, 1) if key.dtype == torch.float32 else (64, 3)
    return rows, {
        "HEAD_DIM": key.shape[-1],
        "GROUP": GROUP_SIZE,
        "PRECISION": precision(key.dtype),
        "num_stages": stages,
    }


def _gather(call: Call, query_index: Tensor, key_index: Tensor, rows: int, groups: int) -> tuple[Runs, Runs, Runs]:
    """Queries, keys and values. The mean keys are followed by a tile that is left for the slope."""
    (heads, queries), keys, head_dim = query_index.shape, key_index.shape[1], call.key.shape[-1]
    # Squares of fp16 numbers need a wider range.
    new, wide = call.key.new_empty, torch.float32 if call.key.dtype == torch.float16 else None

    def buffers(count: int, means: int, variances: int) -> Runs:
        return Runs(
            new(heads, count, head_dim), new(heads, means, head_dim), new(heads, variances, head_dim, dtype=wide)
        )

    real_groups = count_blocks(keys, GROUP_SIZE)
    query, key = buffers(queries, rows, rows), buffers(keys, groups + TILE.value, real_groups)
    value = buffers(keys, groups, real_groups)
    summaries.gather_runs[rows + 2 * groups, heads](
        *(part for tokens in (call.query, call.key, call.value) for part in (tokens, *vector_strides(tokens))),
        *(len(call.key), query_index, query_index.stride(0), queries, key_index, key_index.stride(0), keys),
        *(*query, *key, *value, call.budget.block_shape[0], groups),
        HEAD_DIM=head_dim,
        GROUP=GROUP_SIZE,
        STEP=32,
        num_warps=1,
    )
    return query, key, value


def choose(
    scores: Tensor, log_mass: Tensor, budget: Budget, free_rows: range, bias: Tensor | None = None
) -> tuple[Tensor, TileLists]:
    """The mask and tile lists, from contiguous [heads, rows, columns] scores and masses.

    With `bias`, all three have an entry for each group. The kept groups are then struck from it, and each score gives
    way to its group's share of the row's skipped mass.
    """
    heads, rows, row_stride = scores.shape
    parts = 1 if bias is None else budget.block_shape[1] // GROUP_SIZE
    tiles_per_block = budget.block_shape[1] // TILE.value
    mask = scores.new_empty((heads, rows, budget.columns), dtype=torch.bool)
    scratch = torch.empty_like(mask, dtype=torch.int32), torch.empty_like(mask, dtype=torch.float32)
    tiles = scores.new_empty((heads, rows, budget.width * tiles_per_block), dtype=torch.int32)
    counts = scores.new_empty((heads, rows), dtype=torch.int32)
    selection.choose_blocks[(heads * rows,)](
        *(scores, log_mass, bias, row_stride, parts, *scratch, mask.view(torch.uint8), tiles, counts, tiles.shape[-1]),
        *(rows, free_rows.start, free_rows.stop, budget.columns, budget.border.left, budget.border.right),
        *(budget.keep, float(budget.top_p or 1), tiles_per_block, count_blocks(budget.key_tokens, TILE.value)),
        num_warps=1,
    )
    return mask, TileLists(tiles, counts, budget.block_shape[0])
