"""Attention over random blocks: the operator, FlexAttention beside it, and the portable back end's tile sizes."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from sparse_dit import backends
from sparse_dit.api.functions import block_sparse_attention
from sparse_dit.backends.portable import PortableBackend
from sparse_dit.config import SparseConfig
from sparse_dit.core.backend import error_line
from sparse_dit.core.blocks import block_lengths, count_blocks, to_sabi
from sparse_dit.core.layout import Border
from sparse_dit.core.operator import BlockShape
from sparse_dit.tools.kernels.bench import Bench, Row, worst_error

TILE_KEYS = (4096, 16_384, 65_536)
NAIVE_ELEMENTS = 1 << 29


def operator_rows(bench: Bench, block_shape: BlockShape | None, sparsity: float) -> Iterator[Row]:
    sweep, inputs = bench.sweep, (bench.query, bench.key, bench.value)
    if sweep.backend == "auto":
        backend, _ = backends.choose("auto", bench.query, block_shape, bench.causal)
    else:
        backend = backends.load(sweep.backend)
    block_shape = block_shape or backend.block_shape
    base = bench.row("operator", backend.name, block_shape, sparsity)
    if reason := backend.refusal(bench.query, block_shape, bench.causal):
        yield replace(base, note=f"refused: {reason}")
        return

    precision = backends.at_precision(backend, bench.query, sweep.precision)[0].precision
    pairs, pinned = _block_grid(bench, block_shape)
    most = 1 - (pairs * pinned).sum().item() / pairs.sum().item()
    if sparsity > most + 1e-6:
        yield replace(
            base, note=f"impossible: the {'border' if sweep.border else 'diagonal'} allows at most {most:.3f}"
        )
        return
    mask = _random_mask(pairs, pinned, sparsity, bench.shape.heads)
    base = replace(base, achieved_sparsity=1 - (mask.float().mean(0) * pairs).sum().item() / pairs.sum().item())
    probes, expected, _ = bench.masked(
        bench.query[0, -1:], bench.key[0, -1:], bench.value[0, -1:], mask[-1:], block_shape
    )
    mask = mask[None].to(bench.device)

    def checked(row: Row, attend: Callable[[], Tensor]) -> Row:
        return bench.timed(replace(row, error=worst_error(attend()[0, -1:], probes, expected)), attend)

    if "operator" in sweep.parts:
        options = {"causal": bench.causal, "backend": backend.name, "precision": sweep.precision}
        yield checked(
            replace(base, precision=precision),
            functools.partial(block_sparse_attention, *inputs, mask, block_shape, **options),
        )
    if "flex" in sweep.parts:
        flex = replace(base, name="flex", implementation="FlexAttention")
        try:
            yield checked(flex, _flex(bench, mask, block_shape))
        except (RuntimeError, ValueError, NotImplementedError) as error:
            yield replace(flex, achieved_sparsity=None, note=f"cannot run: {error_line(error)}")
    if "tiles" in sweep.parts:
        scale = bench.shape.head_dim**-0.5
        for keys in TILE_KEYS:
            attend = functools.partial(PortableBackend(keys).attend, *inputs, mask, block_shape, scale, bench.causal)
            yield checked(replace(base, name=f"tiles of {keys} keys", implementation="torch"), _first(attend))


def naive_row(bench: Bench) -> Row:
    """Dense attention that holds each head's whole matrix of logits."""
    row = Row(str(bench.shape), bench.causal, "naive", "torch", achieved_sparsity=0.0)
    if bench.shape.tokens**2 > NAIVE_ELEMENTS:
        return replace(row, note="skipped: its logits would take over 2 GB a head")

    def attend() -> None:
        for query, key, value in zip(bench.query[0], bench.key[0], bench.value[0], strict=True):
            logits = query * bench.shape.head_dim**-0.5 @ key.mT
            if bench.causal:
                logits.masked_fill_(torch.ones_like(logits, dtype=torch.bool).triu_(1), -math.inf)
            torch.mm(logits.softmax(-1), value)

    attend()
    return bench.timed(row, attend)


def _first(attend: Callable[[], tuple[Tensor, Tensor | None]]) -> Callable[[], Tensor]:
    return lambda: attend()[0]


def _block_grid(bench: Bench, block_shape: BlockShape) -> tuple[Tensor, Tensor]:
    """Each block's query-key pairs (0 if causal and in the future), and whether it has to be kept."""
    tokens, cpu = bench.shape.tokens, torch.device("cpu")
    pairs = torch.outer(block_lengths(tokens, block_shape[0], cpu), block_lengths(tokens, block_shape[1], cpu))
    rows, columns = torch.arange(len(pairs))[:, None], torch.arange(pairs.shape[1])
    border = Border()
    if bench.sweep.border:
        border = bench.shape.layout.border(SparseConfig(dense_frame_rows=True), block_shape)
    pinned = (columns < border.left) | (columns >= len(columns) - border.right)
    pinned = pinned | (rows < border.top) | (rows >= len(rows) - border.bottom)
    if bench.causal:
        pairs = pairs * (columns * block_shape[1] < (rows + 1) * block_shape[0])
        pinned = pinned | (columns == rows * block_shape[0] // block_shape[1])
    return pairs, pinned & (pairs > 0)


def _random_mask(pairs: Tensor, pinned: Tensor, sparsity: float, heads: int) -> Tensor:
    """The pins, and in each row the same share of its other blocks, to the nearest one."""
    free = (pairs > 0) & ~pinned
    share = ((1 - sparsity) * pairs.sum() - pairs[pinned].sum()) / pairs[free].sum().clamp(min=1)
    keep = (share * free.sum(-1, keepdim=True)).round().long()
    keep = torch.where(pinned.any(-1, keepdim=True), keep, keep.clamp(min=1))
    draw = torch.rand(heads, *pairs.shape, generator=torch.Generator().manual_seed(0)) + 2 * ~free
    return pinned | (free & (draw.argsort(-1).argsort(-1) < keep))


def _flex(bench: Bench, mask: Tensor, block_shape: BlockShape) -> Callable[[], Tensor]:
    """Its block mask is built beforehand, which favours it: the operator's time includes listing the blocks."""
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    tokens = bench.shape.tokens
    partial = torch.zeros_like(mask)
    if bench.causal:
        rows = torch.arange(count_blocks(tokens, block_shape[0]), device=mask.device)[:, None]
        column_stops = torch.arange(1, mask.shape[-1] + 1, device=mask.device) * block_shape[1]
        partial = mask & (column_stops > rows * block_shape[0])
    lists = [(kept.sum(-1, dtype=torch.int32), to_sabi(kept).clamp(min=0)) for kept in (partial, mask & ~partial)]
    blocks = BlockMask.from_kv_blocks(
        *lists[0], *lists[1], block_shape, _causal if bench.causal else None, seq_lengths=(tokens, tokens)
    )
    # Past its limit of recompilations, torch would quietly run the unfused form.
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return functools.partial(compiled, bench.query, bench.key, bench.value, block_mask=blocks)


def _causal(batch: Tensor, head: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
    return query_index >= key_index
