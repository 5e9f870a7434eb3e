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
        middles = []
        for start, stop in itertools.pairwise(bounds):
            unit = block_size if stop - start > block_size else leaf_size
            if stop - start > leaf_size:
                middles.append(start + math.ceil((stop - start) / unit / 2) * unit)
        bounds = sorted(bounds + middles)
    return tuple(found)
