"""The two spellings of a block selection, and the conversions between them.

A *mask* is bool [batch, heads, query_blocks, key_blocks], True to keep. A *sabi* is [batch, heads, query_blocks,
width]: each row's kept key blocks, then padding, which is -1 in a signed type and 65535 in uint16.
"""

import functools
import math

import torch
from torch import Tensor

GROUP_SIZE = 64
"""Under `clustered`, this many keys share a stand-in, and are chosen together where the back end can."""
UINT16_PADDING = 65535
_INDEX_TYPES = (torch.uint16, torch.int8, torch.int16, torch.int32, torch.int64)


def count_blocks(tokens: int, block_size: int) -> int:
    return math.ceil(tokens / block_size)


def block_lengths(tokens: int, block_size: int, device: torch.device) -> Tensor:
    """The tokens in each block, as float32: `block_size`, but for a ragged last one."""
    starts = torch.arange(0, tokens, block_size, device=device, dtype=torch.float32)
    return (tokens - starts).clamp(max=block_size)


def split_blocks(tokens: Tensor, block_size: int, fill: float = 0.0) -> Tensor:
    """[..., tokens, dim] as [..., blocks, block_size, dim], a ragged last block filled up with `fill`."""
    missing = -tokens.shape[-2] % block_size
    if missing:
        tokens = torch.nn.functional.pad(tokens, (0, 0, 0, missing), value=fill)
    return tokens.unflatten(-2, (-1, block_size))


def block_means(tokens: Tensor, block_size: int) -> Tensor:
    """The float32 mean of each block of [..., tokens, dim]; a ragged last block is divided by its true count."""
    whole = tokens.shape[-2] // block_size * block_size
    means = tokens[..., :whole, :].unflatten(-2, (-1, block_size)).mean(-2, dtype=torch.float32)
    if whole == tokens.shape[-2]:
        return means
    return torch.cat([means, tokens[..., whole:, :].mean(-2, keepdim=True, dtype=torch.float32)], dim=-2)


def stretch(mask: Tensor, times: int, dim: int = -1) -> Tensor:
    """Each entry `times` over along `dim`, as `repeat_interleave` gives, which Ascend runs slowly."""
    dim %= mask.ndim
    sizes = [*mask.shape[: dim + 1], times, *mask.shape[dim + 1 :]]
    return mask.unsqueeze(dim + 1).expand(sizes).flatten(dim, dim + 1)


def to_bits(mask: Tensor) -> Tensor:
    """The last axis of a bool mask, eight entries to a byte, the first in the lowest bit."""
    padded = torch.cat([mask, mask.new_zeros(*mask.shape[:-1], -mask.shape[-1] % 8)], dim=-1)
    return (padded.unflatten(-1, (-1, 8)).half() * _bit_tables(mask.device)[0]).sum(-1).to(torch.uint8)


def from_bits(bits: Tensor, length: int) -> Tensor:
    return _bit_tables(bits.device)[1].index_select(0, bits.flatten().int()).view(*bits.shape[:-1], -1)[..., :length]


@functools.lru_cache(maxsize=8)
def _bit_tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """Each bit's value, and each byte's bits. Not every device can shift integers."""
    values = 2 ** torch.arange(8, device="cpu")
    bits = torch.arange(256, device="cpu")[:, None] & values != 0
    return values.half().to(device, non_blocking=True), bits.to(device, non_blocking=True)


def to_sabi(mask: Tensor, width: int | None = None) -> Tensor:
    """The ascending int32 sabi of a mask, padded with -1. No row may keep more than `width` blocks."""
    key_blocks = mask.shape[-1]
    # Sorted as floats: Ascend sorts integers on its slow AI CPU.
    columns = torch.arange(key_blocks, device=mask.device, dtype=torch.float32)
    ascending = torch.where(mask, columns, float(key_blocks)).sort(dim=-1).values[..., :width]
    return torch.where(ascending < key_blocks, ascending, -1.0).to(torch.int32)


def to_mask(blocks: Tensor, shape: tuple[int, int, int, int]) -> Tensor:
    """A user's sabi or mask, checked, as a mask of `shape`. A batch or head axis of 1 is broadcast."""
    *leading, key_blocks = shape
    is_mask = blocks.dtype == torch.bool
    if not is_mask and blocks.dtype not in _INDEX_TYPES:
        raise ValueError(
            f"blocks is {blocks.dtype}: pass a bool mask (True keeps), or a sabi in uint16 or a signed integer type"
        )
    fits = (
        blocks.ndim == 4
        and blocks.shape[0] in (1, shape[0])
        and blocks.shape[1] in (1, shape[1])
        and blocks.shape[2] == shape[2]
        and (not is_mask or blocks.shape[3] == key_blocks)
    )
    if not fits:
        expected = [*leading, key_blocks if is_mask else "width"]
        raise ValueError(
            f"blocks has shape {list(blocks.shape)}, but these inputs need [{', '.join(map(str, expected))}] "
            "(batch, heads, query blocks, key blocks); check block_shape"
        )
    return (blocks if is_mask else _sabi_mask(blocks, key_blocks)).expand(shape)


def _sabi_mask(sabi: Tensor, key_blocks: int) -> Tensor:
    if sabi.device.type == "npu":
        # It has no uint16 arithmetic and no dependable scatter, and the checks below wait for it in any case.
        sabi = sabi.cpu()
    padding = UINT16_PADDING if sabi.dtype == torch.uint16 else -1
    columns = sabi.to(torch.int64)
    kept = columns != padding
    outside = kept & ((columns < 0) | (columns >= key_blocks))
    mask = torch.zeros((*sabi.shape[:-1], key_blocks + 1), dtype=torch.bool, device=sabi.device)
    mask = mask.scatter_(-1, torch.where(kept & ~outside, columns, key_blocks), True)[..., :key_blocks]

    after_padding = kept[..., 1:] & ~kept[..., :-1]
    repeated = mask.sum(-1) != kept.sum(-1)
    is_outside, is_after_padding, is_repeated = torch.stack(
        [outside.any(), after_padding.any(), repeated.any()]
    ).tolist()
    if is_outside:
        raise ValueError(
            f"the sabi names block {int(columns[outside][0])}, but the keys have blocks 0 to {key_blocks - 1}; "
            f"in {sabi.dtype}, padding is {padding}"
        )
    if is_after_padding:
        raise ValueError("a row of the sabi has a block after its padding: pack each row's blocks to the left")
    if is_repeated:
        raise ValueError("a row of the sabi names a block twice: list each kept block once")
    return mask
