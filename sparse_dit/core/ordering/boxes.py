"""Positional order: each block is a compact box of the video, on a grid of any size."""

import functools
import itertools
import math

import numpy as np
import torch
from torch import Tensor

from sparse_dit.core.layout import Grid
from sparse_dit.core.ordering.halving import levels


@functools.lru_cache(maxsize=8)
def box_order(grid: Grid, start: int, stop: int, block_size: int, leaf_size: int, device: torch.device) -> Tensor:
    """Int32 [video_tokens]: tokens `start` to `stop`, halved along their longest axis; the others stay in place."""
    order = np.arange(math.prod(grid), dtype=np.int32)
    position = np.stack(np.unravel_index(order, grid))
    for bounds in levels(stop - start, block_size, leaf_size):
        for low, high in itertools.pairwise(bounds):
            segment = order[start + low : start + high]
            axes = position[:, segment]
            segment[:] = segment[np.argsort(axes[axes.var(axis=1).argmax()], kind="stable")]
    return torch.from_numpy(order).to(device, non_blocking=True)
