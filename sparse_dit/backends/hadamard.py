"""The matrix that turns queries and keys before they are rounded to 8 bits."""

import functools

import torch
from torch import Tensor


@functools.cache
def hadamard(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Of 1 and -1. Its rows have scrambled signs, so that no simple pattern lands in a single channel."""
    signs = [
        [(-1) ** ((row & column).bit_count() + (row * row * 157 >> 6)) for column in range(size)] for row in range(size)
    ]
    return torch.tensor(signs, dtype=dtype, device="cpu").to(device, non_blocking=True)
