"""`compensation.select_and_summarise` on the GPU: the launches, and the buffers that pass between them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit.backends.cuda import centroids, choosing, summaries
from sparse_dit.backends.cuda.launch import StandInTiles, attend_tiles, multiprocessors
from sparse_dit.backends.cuda.tiles import TILE, TileLists, precision, vector_strides
from sparse_dit.blocks import count_blocks
from sparse_dit.budget import Budget
from sparse_dit.compensation import GROUP_SIZE, StandIns
from sparse_dit.methods.call import Call
from sparse_dit.methods.stages import Plan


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
    """The plan for the rows that `query_index` lists. Those outside `free_rows` keep every block."""
    budget, scale, tile = call.budget, call.scale, TILE.value
    (heads, tokens), head_dim = key_index.shape, call.key.shape[-1]
    rows, groups = (
        count_blocks(query_index.shape[1], budget.block_shape[0]),
        count_blocks(tokens, GROUP_SIZE * tile) * tile,
    )
    queries = _gather(call.query, query_index, budget.block_shape[0], rows)
    keys = _gather(call.key, key_index, GROUP_SIZE, groups + tile)
    values = _gather(call.value, key_index, GROUP_SIZE, groups)
    sizes = {"HEAD_DIM": head_dim, "GROUP": GROUP_SIZE, "PRECISION": precision(call.key.dtype)}
    # Float32 tiles are twice the size, and must fit the same shared memory.
    tile_rows, sizes["num_stages"] = (16, 1) if call.key.dtype == torch.float32 else (64, 3)
    row_tiles = count_blocks(rows, tile_rows)
    free_groups = budget.free_keys.start // GROUP_SIZE, budget.free_keys.stop // GROUP_SIZE

    def buffer(*shape: int) -> Tensor:
        return torch.empty(heads, *shape, dtype=torch.float32, device=call.key.device)

    slopes = buffer(max(2 * multiprocessors(call.key.device) // heads, 1), head_dim, head_dim)
    summaries.sum_slopes[slopes.shape[1], heads](
        keys.tokens,
        values.tokens,
        keys.mean,
        groups + tile,
        slopes,
        tokens,
        *free_groups,
        **sizes,
        num_warps=8,
    )
    largest = torch.finfo(call.key.dtype).max
    slope = slopes.sum(1).mul_(scale / (budget.free_keys.stop - budget.free_keys.start)).clamp_(-largest, largest)
    slope_tile = keys.mean[:, groups : groups + head_dim].mT.copy_(slope)

    log_mass, scores, bias = (buffer(rows, groups) for _ in range(3))
    centroids.score_groups[row_tiles, groups // centroids.GROUPS_A_PROGRAM.value, heads](
        *(queries.mean, queries.variance, keys.tokens, keys.mean, keys.variance, values.variance),
        *(log_mass, scores, bias, rows, tokens, groups, scale),
        **sizes,
        ROWS=tile_rows,
    )
    groups_a_block = budget.block_shape[1] // GROUP_SIZE
    mask, lists = choose(scores, log_mass, groups_a_block, budget, free_rows)
    share = scores
    choosing.share_skipped[(heads * rows,)](
        mask.view(torch.uint8), log_mass, bias, share, budget.columns, groups_a_block, groups, num_warps=1
    )

    parts = max(4 * multiprocessors(call.key.device) // (heads * row_tiles), 1)
    missed = buffer(parts, rows, head_dim)
    centroids.shift_rows[row_tiles, parts, heads](
        *(queries.mean, keys.tokens, values.tokens, share, log_mass, missed, rows, tokens, groups, *free_groups, scale),
        **sizes,
        ROWS=tile_rows,
    )
    shift = missed.sum(1).baddbmm_(queries.mean.float(), slope_tile.float(), alpha=-1)
    stand_ins = StandIns(keys.mean[:, :groups], values.mean, bias, shift, slope_tile)
    tiles = StandInTiles(keys.mean, values.mean, bias, shift, query_index)
    return FusedPlan(queries.tokens, keys.tokens, values.tokens, mask, stand_ins, lists, tiles, scale)


def _gather(tokens: Tensor, index: Tensor, run_size: int, mean_rows: int) -> Runs:
    """The means are followed by zeros, up to `mean_rows`."""
    (heads, count), head_dim = index.shape, tokens.shape[-1]
    runs = count_blocks(count, run_size)
    ordered = tokens.new_empty(heads, count, head_dim)
    mean = (tokens.new_empty if mean_rows == runs else tokens.new_zeros)(heads, mean_rows, head_dim)
    # Squares of fp16 numbers need a wider range.
    variance = tokens.new_empty(heads, runs, head_dim, dtype=torch.float32 if tokens.dtype == torch.float16 else None)
    summaries.gather_runs[runs, heads](
        *(tokens, *vector_strides(tokens), index, index.stride(0), ordered, mean, mean_rows, variance, count, run_size),
        HEAD_DIM=head_dim,
        STEP=32,
        num_warps=1,
    )
    return Runs(ordered, mean, variance)


def choose(scores: Tensor, log_mass: Tensor, parts: int, budget: Budget, free_rows: range) -> tuple[Tensor, TileLists]:
    """The mask and tile lists, from contiguous [heads, rows, at least columns x parts] scores and masses."""
    heads, rows, row_stride = scores.shape
    tiles_a_block = budget.block_shape[1] // TILE.value
    mask = scores.new_empty((heads, rows, budget.columns), dtype=torch.bool)
    scratch = torch.empty_like(mask, dtype=torch.int32), torch.empty_like(mask, dtype=torch.float32)
    tiles = scores.new_empty((heads, rows, budget.width * tiles_a_block), dtype=torch.int32)
    counts = scores.new_empty((heads, rows), dtype=torch.int32)
    choosing.choose_blocks[(heads * rows,)](
        *(scores, log_mass, row_stride, parts, *scratch, mask.view(torch.uint8), tiles, counts, tiles.shape[-1]),
        *(rows, free_rows.start, free_rows.stop, budget.columns, budget.border.left, budget.border.right),
        *(budget.keep, float(budget.top_p or 1), tiles_a_block, count_blocks(budget.key_tokens, TILE.value)),
        num_warps=1,
    )
    return mask, TileLists(tiles, counts, budget.block_shape[0])
