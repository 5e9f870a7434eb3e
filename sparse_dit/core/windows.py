"""Windows of consecutive tokens, and their moments. Tensors are [heads, tokens, head_dim]."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit.core.blocks import block_lengths, block_means, split_blocks
from sparse_dit.core.packing import take

CPU_CHUNK_ELEMENTS, DEVICE_CHUNK_ELEMENTS = 1 << 19, 1 << 26
"""Bound each temporary that grows with the square of the length: a CPU wants it in its cache."""


class Windows(NamedTuple):
    """Tokens in order, and each window's float32 mean and variance, channel by channel."""

    tokens: Tensor
    mean: Tensor
    variance: Tensor


def gather_windows(tokens: Tensor, index: Tensor, window_size: int) -> Windows:
    ordered = take(tokens, index)
    mean = block_means(ordered, window_size)
    windows = split_blocks(for_estimates(ordered), window_size)
    deviation = windows - mean[:, :, None].to(windows.dtype)
    if missing := -ordered.shape[1] % window_size:
        deviation[:, -1, -missing:] = 0
    squares = deviation.square_().sum(2, dtype=torch.float32)
    return Windows(ordered, mean, squares / block_lengths(ordered.shape[1], window_size, ordered.device)[:, None])


def for_estimates(tokens: Tensor) -> Tensor:
    """In the type that estimates are made in. An accelerator is fastest in bf16, which cannot overflow as fp16 can."""
    return tokens.float() if tokens.device.type == "cpu" or tokens.dtype == torch.float32 else tokens.bfloat16()


def finite(tokens: Tensor) -> Tensor:
    """With zero for each NaN and infinity. Estimates that queries share are made from these, or one would spoil all."""
    return tokens.nan_to_num(0.0, 0.0, 0.0)


def chunk_rows(like: Tensor, elements_per_row: int) -> int:
    """How many rows of a temporary to make at once."""
    return max((CPU_CHUNK_ELEMENTS if like.device.type == "cpu" else DEVICE_CHUNK_ELEMENTS) // elements_per_row, 1)
