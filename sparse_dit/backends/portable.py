"""The `torch` back end: gather the kept key blocks of a few rows at a time, and attend to them densely."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from sparse_dit.backends.ascend.dense import fused_attention
from sparse_dit.core.backend import Backend
from sparse_dit.core.blocks import split_blocks, to_sabi
from sparse_dit.core.operator import BlockShape

# Gathered keys per chunk, and on a CPU per thread. A CPU wants them in its cache; an accelerator wants few launches.
CPU_CHUNK_KEYS = 6144
DEVICE_CHUNK_KEYS = 262_144
SHORTEST_IN_CHUNK = 0.9
"""A chunk's rows are padded to the longest, so one much shorter than that starts the next chunk."""
SAFE_ROW_SUMS = 1e-20, 1e20
"""Within these, float32 holds a row's weights with no shift, and loses none that matters."""


class PortableBackend(Backend):
    name = "torch"
    min_tokens = 4096

    def __init__(self, chunk_keys: int | None = None) -> None:
        self.chunk_keys = chunk_keys

    def break_even(self, query: Tensor, ordered_calls: int | None) -> int:
        # Measured on a CPU, where a first order takes as long as dense attention over some 5,000 tokens.
        return self.min_tokens + 5120 // ordered_calls if ordered_calls else self.min_tokens

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        block_shape: BlockShape,
        scale: float,
        causal: bool = False,
        return_lse: bool = False,
        width: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        batch, heads, tokens, head_dim = query.shape
        query_size, key_size = block_shape
        rows, key_blocks = mask.shape[2:]
        device, on_cpu = query.device, query.device.type == "cpu"
        if causal:
            row_stops = torch.arange(1, rows + 1, device=device) * query_size
            mask = mask & (torch.arange(key_blocks, device=device) * key_size < row_stops[:, None])
        counts = mask.sum(-1)
        # Only a CPU reads the counts for free. Elsewhere rows of a known width all take that width, and a bias.
        all_counts = counts.tolist() if on_cpu or width is None else None
        width = max(int(counts.max()), 1) if width is None else width
        sabi = to_sabi(mask, width).long()
        most_keys = max(self._chunk_keys(on_cpu) * 128 // query_size, width * key_size)
        chunks = ChunkAttention(query, most_keys * (torch.get_num_threads() if on_cpu else 1), query_size, scale)

        output = query.new_empty(batch, heads, rows, query_size, head_dim)
        lse = torch.empty(output.shape[:-1], dtype=torch.float32, device=device)
        ragged = key.shape[2] % key_size != 0
        for sample, head in itertools.product(range(batch), range(heads)):
            queries = split_blocks(query[sample, head], query_size)
            keys, values = (
                split_blocks(x[sample, head // (heads // key.shape[1])].to(chunks.dtype), key_size).contiguous()
                for x in (key, value)
            )
            chunks.start_head()
            kept = [width] * rows if all_counts is None else all_counts[sample][head]
            by_length = sorted(range(rows), key=kept.__getitem__, reverse=True)
            numbers = torch.tensor(by_length, device="cpu").to(device, non_blocking=True)
            lengths = [kept[row] for row in by_length]
            for chunk in self._chunks(lengths, most_keys // key_size, on_cpu):
                own, longest = numbers[chunk], lengths[chunk.start]
                columns = sabi[sample, head].index_select(0, own)[:, :longest]
                # Unless the counts are unknown, or the mask causal, every key of so many first blocks counts.
                whole = 0 if causal or all_counts is None else max(lengths[chunk.stop - 1] - ragged, 0)
                whole = 0 if chunks.fused and whole < longest else whole
                bias = None
                if whole < longest:
                    bias = _bias(columns[:, whole:], own, key.shape[2], block_shape, causal, chunks.dtype)
                results = chunks.attend(queries.index_select(0, own), keys, values, columns.clamp(min=0), bias)
                for target, result in zip((output, lse), results, strict=True):
                    target[sample, head].index_copy_(0, own, result.to(target.dtype))

        output, lse = output.flatten(2, 3)[:, :, :tokens], lse.flatten(2, 3)[:, :, :tokens]
        empty = counts == 0
        if causal or not on_cpu or empty.any():
            # Under a causal mask, a query sees nothing if it comes before its row's first kept key.
            first_key = torch.where(mask, torch.arange(key_blocks, device=device), key_blocks).amin(-1) * key_size
            position = torch.arange(tokens, device=device)
            row = position // query_size
            empty = empty[:, :, row] | (causal & (position < first_key[:, :, row]))
            output, lse = torch.where(empty[..., None], 0.0, output), torch.where(empty, -torch.inf, lse)
        return output, lse if return_lse else None

    def dense(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        output = fused_attention(query, key, value, scale) if query.device.type == "npu" else None
        return super().dense(query, key, value, scale) if output is None else output

    def _chunk_keys(self, on_cpu: bool) -> int:
        return self.chunk_keys or (CPU_CHUNK_KEYS if on_cpu else DEVICE_CHUNK_KEYS)

    def _chunks(self, lengths: list[int], most_blocks: int, on_cpu: bool) -> Iterator[slice]:
        """Stretches of rows of nearly equal length, from their descending `lengths`. Empty rows are left out."""
        # A CPU spreads a chunk's rows over its threads, so it needs as many for each.
        multiple, start = torch.get_num_threads() if on_cpu else 1, 0
        while start < len(lengths) and lengths[start]:
            stop = min(start + most_blocks // lengths[start] * multiple, len(lengths))
            while stop - start > multiple and lengths[stop - 1] < SHORTEST_IN_CHUNK * lengths[start]:
                stop = start + (stop - start - 1) // multiple * multiple
            yield slice(start, stop)
            start = stop


class ChunkAttention:
    """Dense attention for one chunk after another, in buffers made once: fresh pages cost a CPU more than the copy."""

    def __init__(self, query: Tensor, most_keys: int, query_size: int, scale: float) -> None:
        self._on_cpu = query.device.type == "cpu"
        # In half precision a CPU has only its fused kernel to be fast with. In float32 plain products beat it.
        self.fused = self._on_cpu and query.dtype != torch.float32
        self.dtype, self.scale = query.dtype if self.fused else torch.float32, scale
        self._gathered = query.new_empty((2 if self.fused else 1, most_keys, query.shape[-1]), dtype=self.dtype)
        self._logits = query.new_empty(0 if self.fused else most_keys * query_size, dtype=torch.float32)
        self._shifts = True

    def start_head(self) -> None:
        """A CPU reads a result for free, so it skips softmax's shift until a row of this head turns out to need it."""
        self._shifts = not self._on_cpu

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, columns: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Output and log-sum-exp of [rows, queries, dim] over `columns` of [blocks, size, dim]; NaN for no key.

        `bias` is added to the last of each row's logits, as many as it has.
        """
        key = self._gather(keys, columns, 0)
        if self.fused:
            # The kernel behind SDPA, which has the log-sum-exp that SDPA throws away.
            output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                query.contiguous()[None],
                key[None],
                self._gather(values, columns, 1)[None],
                attn_mask=None if bias is None else bias[None],
                scale=self.scale,
            )
            return output[0], lse[0]
        logits = self._logits[: query.shape[:2].numel() * key.shape[1]].view(*query.shape[:2], -1)
        torch.bmm(query.float() * self.scale, key.mT, out=logits)
        if bias is not None:
            logits[..., -bias.shape[-1] :] += bias
        row_max = logits.amax(-1, keepdim=True) if self._shifts else None
        row_sum = (logits if row_max is None else logits.sub_(row_max)).exp_().sum(-1, keepdim=True)
        if row_max is None and not torch.equal(row_sum, row_sum.clamp(*SAFE_ROW_SUMS)):
            self._shifts = True
            return self.attend(query, keys, values, columns, bias)
        # The values take the keys' place, which is still in the cache.
        output = (logits @ self._gather(values, columns, 0)).div_(row_sum)
        return output, (row_sum.log() if row_max is None else row_sum.log() + row_max)[..., 0]

    def _gather(self, blocks: Tensor, columns: Tensor, buffer: int) -> Tensor:
        target = self._gathered[buffer, : columns.numel() * blocks.shape[1]].view(-1, *blocks.shape[1:])
        return torch.index_select(blocks, 0, columns.flatten(), out=target).view(len(columns), -1, blocks.shape[2])


def _bias(
    columns: Tensor, rows: Tensor, key_tokens: int, block_shape: BlockShape, causal: bool, dtype: torch.dtype
) -> Tensor:
    """[rows, 1 or queries, gathered keys]: -inf at sabi padding, past the last key and, if causal, in the future."""
    query_size, key_size = block_shape
    device = columns.device
    key_index = (columns[..., None] * key_size + torch.arange(key_size, device=device)).flatten(1)[:, None]
    allowed = (key_index >= 0) & (key_index < key_tokens)
    if causal:
        query_index = rows[:, None] * query_size + torch.arange(query_size, device=device)
        allowed = allowed & (key_index <= query_index.view(-1, query_size, 1))
    return torch.where(allowed, 0.0, -torch.inf).to(dtype)
