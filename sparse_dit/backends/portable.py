"""The `torch` back end: gather the kept key blocks of a few rows at a time, and attend to them densely.

Float32 on an x86 CPU goes to a fused kernel instead, which gathers nothing.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from sparse_dit.backends import x86
from sparse_dit.backends.ascend.dense import fused_attention
from sparse_dit.backends.gathered import FusedKernel, PlainProducts
from sparse_dit.core.backend import Backend
from sparse_dit.core.blocks import split_blocks, to_sabi
from sparse_dit.core.operator import BlockShape
from sparse_dit.core.stages import Stages

# Keys gathered at once, and on a CPU per thread. A CPU wants them in its cache; an accelerator wants few launches.
CPU_CHUNK_KEYS = 2048
DEVICE_CHUNK_KEYS = 262_144
CPU_SPAN_KEYS = 512
"""In float32 a CPU is fastest on several rows at once, so it takes as few as this of a row's keys at a time."""
SHORTEST_IN_CHUNK = 0.9
"""A chunk's rows are padded to the longest, so one much shorter than that starts the next chunk."""


class PortableBackend(Backend):
    name = "torch"
    min_tokens = 4096

    def __init__(self, chunk_keys: int | None = None) -> None:
        """With `chunk_keys` it always gathers, so many keys at once."""
        self.chunk_keys = chunk_keys

    def break_even(self, query: Tensor, ordered_calls: int | None) -> int:
        """Fitted to float32 on a CPU. A first order costs nearly as much on a small head, where it saves less."""
        if not ordered_calls:
            return self.min_tokens
        single_call = int(10_240 * (128 / query.shape[-1]) ** 0.5)
        return max(self.min_tokens + 5120 // ordered_calls, single_call // ordered_calls)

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
        if causal:
            rows, key_blocks = (torch.arange(count, device=mask.device) for count in mask.shape[2:])
            mask = mask & (key_blocks * block_shape[1] < (rows[:, None] + 1) * block_shape[0])
        if self._on_x86_kernel(query):
            from sparse_dit.backends.x86.launch import attend

            output, lse = attend(query, key, value, mask, block_shape, scale, causal)
        else:
            output, lse = self._attend_gathered(query, key, value, mask, block_shape, scale, causal, width)
        return output, lse if return_lse else None

    def _attend_gathered(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        block_shape: BlockShape,
        scale: float,
        causal: bool,
        width: int | None,
    ) -> tuple[Tensor, Tensor]:
        batch, heads, tokens, head_dim = query.shape
        query_size, key_size = block_shape
        rows, key_blocks = mask.shape[2:]
        device, on_cpu = query.device, query.device.type == "cpu"
        counts = mask.sum(-1)
        # Only a CPU reads the counts for free. Elsewhere rows of a known width all take that width, and a bias.
        all_counts = counts.tolist() if on_cpu or width is None else None
        width = max(int(counts.max()), 1) if width is None else width
        sabi = to_sabi(mask, width).long()
        fused, threads = on_cpu and query.dtype != torch.float32, torch.get_num_threads() if on_cpu else 1
        span = max(CPU_SPAN_KEYS // key_size, 1) if on_cpu and not fused else width
        most_blocks = max(self._chunk_keys(on_cpu) * 128 // (query_size * key_size), span)
        most_keys = most_blocks * key_size * threads
        chunks = FusedKernel(query, most_keys, scale) if fused else PlainProducts(query, most_keys, query_size, scale)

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
            for chunk in _chunks(lengths, span, most_blocks, threads):
                own, longest = numbers[chunk], lengths[chunk.start]
                columns = sabi[sample, head].index_select(0, own)[:, :longest]
                # Unless the counts are unknown, or the mask causal, every key of so many first blocks counts.
                whole = 0 if causal or all_counts is None else max(lengths[chunk.stop - 1] - ragged, 0)
                whole = 0 if fused and whole < longest else whole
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
        return output, lse

    def dense(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        output = fused_attention(query, key, value, scale) if query.device.type == "npu" else None
        return super().dense(query, key, value, scale) if output is None else output

    def note(self, query: Tensor) -> str | None:
        return x86.NO_COMPILER if x86.lacks_only_the_compiler(query) else None

    def stages(self, query: Tensor) -> Stages:
        if not self._on_x86_kernel(query):
            return super().stages(query)
        from sparse_dit.backends.x86.stages import X86Stages

        return X86Stages()

    def _on_x86_kernel(self, query: Tensor) -> bool:
        return self.chunk_keys is None and x86.serves(query)

    def _chunk_keys(self, on_cpu: bool) -> int:
        return self.chunk_keys or (CPU_CHUNK_KEYS if on_cpu else DEVICE_CHUNK_KEYS)


def _chunks(lengths: list[int], span: int, most_blocks: int, threads: int) -> Iterator[slice]:
    """Stretches of rows of nearly equal length, from their descending `lengths`. Empty rows are left out.

    Each thread gets as many rows as have room in `most_blocks` for `span` of their blocks.
    """
    start = 0
    while start < len(lengths) and lengths[start]:
        stop = min(start + most_blocks // min(lengths[start], span) * threads, len(lengths))
        while stop - start > threads and lengths[stop - 1] < SHORTEST_IN_CHUNK * lengths[start]:
            stop = start + (stop - start - 1) // threads * threads
        yield slice(start, stop)
        start = stop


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
