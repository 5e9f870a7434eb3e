"""The tree that boxes and clusters follow: halve each segment of tokens on a block boundary, down to the leaves."""

import functools
import itertools
import math


@functools.lru_cache(maxsize=64)
def levels(tokens: int, block_size: int, leaf_size: int) -> tuple[tuple[int, ...], ...]:
    """For each level, the boundaries of its segments. Sorting each along some direction gives the next level."""
    found = []
    bounds = [0, tokens]
    while any(stop - start > leaf_size for start, stop in itertools.pairwise(bounds)):
        found.append(tuple(bounds))
        bounds = sorted(
            {
                *bounds,
                *(middle(segment[0], segment[1], block_size, leaf_size) for segment in itertools.pairwise(bounds)),
            }
        )
    return tuple(found)


def middle(start: int, stop: int, block_size: int, leaf_size: int) -> int:
    """The position at which a segment is halved: a multiple of the block size, or of the leaf size inside a block.

    A segment no longer than a leaf is not halved, and gives `stop`.
    """
    unit = block_size if stop - start > block_size else leaf_size
    return min(start + math.ceil((stop - start) / unit / 2) * unit, stop)
