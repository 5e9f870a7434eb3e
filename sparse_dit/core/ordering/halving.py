"""The tree that both tiles and clusters follow: halve each run of tokens on a block boundary, down to the leaves."""

import functools
import itertools
import math


@functools.lru_cache(maxsize=64)
def levels(tokens: int, block_size: int, leaf_size: int) -> tuple[tuple[int, ...], ...]:
    """For each level, the boundaries of its runs. Sorting every run along some direction gives the next level."""
    found = []
    bounds = [0, tokens]
    while any(stop - start > leaf_size for start, stop in itertools.pairwise(bounds)):
        found.append(tuple(bounds))
        bounds = sorted(
            {*bounds, *(middle(run[0], run[1], block_size, leaf_size) for run in itertools.pairwise(bounds))}
        )
    return tuple(found)


def middle(start: int, stop: int, block_size: int, leaf_size: int) -> int:
    """Where a run is halved: on a block boundary, or inside a block on a leaf's. A leaf is not, and gives `stop`."""
    unit = block_size if stop - start > block_size else leaf_size
    return min(start + math.ceil((stop - start) / unit / 2) * unit, stop)
