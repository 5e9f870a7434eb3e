"""The `torch` back end: gather the kept key blocks of a few rows at a time, and attend to them densely."""

import itertools

import torch
from torch import Tensor

from sparse_dit.backends.base import Backend, BlockShape
from sparse_dit.blocks import split_blocks, to_sabi

# Gathered keys per tile. A CPU wants them in its cache; an accelerator wants few launches.
CPU_TILE_KEYS = 12_288
DEVICE_TILE_KEYS = 262_144


class PortableBackend(Backend):
    name = "torch"
    min_tokens = 4096

    def __init__(self, tile_keys: int | None = None) -> None:
        self.tile_keys = tile_keys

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
        batch, heads, tokens, _ = query.shape
        query_size, key_size = block_shape
        rows, key_blocks = mask.shape[2:]
        device, on_cpu = query.device, query.device.type == "cpu"
        if causal:
            row_stops = torch.arange(1, rows + 1, device=device) * query_size
            mask = mask & (torch.arange(key_blocks, device=device) * key_size < row_stops[:, None])
        counts = mask.sum(-1)
        width = width or int(counts.max())
        sabi = to_sabi(mask, width).long()

        tile_keys = self.tile_keys or (CPU_TILE_KEYS if on_cpu else DEVICE_TILE_KEYS)
        # A CPU spreads a tile's rows over its threads, so it needs one for each.
        tile_rows = max(tile_keys * 128 // (max(width, 1) * key_size * query_size), 1)
        if on_cpu and self.tile_keys is None:
            threads = torch.get_num_threads()
            tile_rows = max(tile_rows // threads, 1) * threads

        output = query.new_zeros(batch, heads, rows, query_size, value.shape[-1])
        lse = torch.full((batch, heads, rows, query_size), -torch.inf, device=device)
        ragged = key.shape[2] % key_size != 0
        for sample, head in itertools.product(range(batch), range(heads)):
            queries = split_blocks(query[sample, head], query_size)
            keys, values = (
                split_blocks(x[sample, head // (heads // key.shape[1])], key_size).contiguous() for x in (key, value)
            )
            # Only a CPU reads the counts for free. Elsewhere every tile has the full width, and a bias.
            kept = counts[sample, head].tolist() if on_cpu else None
            for start in range(0, rows, tile_rows):
                tile = slice(start, start + tile_rows)
                tile_width = width if kept is None else max(kept[tile])
                if tile_width == 0:
                    continue
                columns = sabi[sample, head, tile, :tile_width]
                bias = None
                if causal or ragged or kept is None or min(kept[tile]) < tile_width:
                    bias = _bias(columns, start, key.shape[2], block_shape, causal, query.dtype)
                picked = columns.clamp(min=0).flatten()
                gathered = (x.index_select(0, picked).view(len(columns), -1, x.shape[-1]) for x in (keys, values))
                output[sample, head, tile], lse[sample, head, tile] = attend_tile(queries[tile], *gathered, bias, scale)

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


def _bias(
    columns: Tensor, first_row: int, key_tokens: int, block_shape: BlockShape, causal: bool, dtype: torch.dtype
) -> Tensor:
    """[rows, 1 or queries, gathered keys]: -inf at sabi padding, past the last key and, if causal, in the future."""
    query_size, key_size = block_shape
    device = columns.device
    key_index = (columns[..., None] * key_size + torch.arange(key_size, device=device)).flatten(1)[:, None]
    allowed = (key_index >= 0) & (key_index < key_tokens)
    if causal:
        query_index = torch.arange(first_row * query_size, (first_row + len(columns)) * query_size, device=device)
        allowed = allowed & (key_index <= query_index.view(-1, query_size, 1))
    return torch.where(allowed, 0.0, -torch.inf).to(dtype)


def attend_tile(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """Dense attention and its log-sum-exp over [rows, tokens, dim]. A query that sees no key is left undefined."""
    if query.device.type == "cpu" and query.shape[-1] == value.shape[-1]:
        # The kernel behind SDPA on a CPU, which has the log-sum-exp that SDPA throws away. It assumes unit strides.
        query, key, value = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
        output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query[None], key[None], value[None], attn_mask=None if bias is None else bias[None], scale=scale
        )
        return output[0], lse[0]
    logits = (query.float() * scale) @ key.float().mT
    if bias is not None:
        logits += bias
    lse = logits.logsumexp(-1)
    return logits.sub_(lse[..., None]).exp_() @ value.float(), lse
