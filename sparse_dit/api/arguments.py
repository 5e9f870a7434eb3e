"""The arguments that say where a host's tokens lie, checked and turned into layouts."""

import math
import operator
from collections.abc import Sequence

from torch import Tensor

from sparse_dit.core.inputs import checked_inputs
from sparse_dit.core.layout import Grid, Layout

Lengths = Sequence[int] | Tensor


def heads_first(query: Tensor, key: Tensor, value: Tensor, layout: str) -> tuple[Tensor, Tensor, Tensor]:
    """Checked [batch, heads, tokens, head_dim] views of the inputs."""
    if layout not in ("bhsd", "bshd"):
        raise ValueError(
            f"layout is {layout!r}: use 'bhsd' for [batch, heads, tokens, head_dim], "
            "or 'bshd' for [batch, tokens, heads, head_dim]"
        )
    if layout == "bshd":
        query, key, value = (x.transpose(1, 2) if getattr(x, "ndim", 0) == 4 else x for x in (query, key, value))
    return checked_inputs(query, key, value)


def make_layouts(
    query: Tensor, key: Tensor, grid: Sequence[int] | None, video_start: int, lengths: Lengths | None
) -> list[Layout]:
    """One layout for each batch row of [batch, heads, tokens, head_dim] inputs."""
    batch, _, tokens, _ = key.shape
    start = whole_number("video_start", video_start)
    if grid is None and lengths is None and start == 0:
        return [Layout(tokens)] * batch
    size = None if grid is None else _checked_grid(grid)
    if query.shape[2] != tokens:
        raise ValueError(
            f"grid, video_start and lengths describe self-attention, and this call has {query.shape[2]} queries and "
            f"{tokens} keys. Leave them out for cross-attention, or check layout"
        )
    layouts = []
    for length in [tokens] * batch if lengths is None else _checked_lengths(lengths, batch, tokens):
        if start + (math.prod(size) if size else 1) > length:
            raise ValueError(
                f"{f'grid {size}' if size else 'a video'} from token {start} does not match the {length} real tokens: "
                "video_start plus frames x height x width must fit in them. Count in tokens, after patching, "
                "and check layout"
            )
        padding = ((length, tokens),) if length < tokens else ()
        layouts.append(Layout(tokens, size or (1, 1, length - start), start, padding))
    return layouts


def whole_number(name: str, number: object) -> int:
    if isinstance(number, bool) or not hasattr(number, "__index__") or operator.index(number) < 0:
        raise ValueError(f"{name} is {number!r}: pass a whole number, counted from 0")
    return operator.index(number)


def _checked_grid(grid: Sequence[int]) -> Grid:
    try:
        frames, height, width = map(operator.index, grid)
    except (TypeError, ValueError):
        frames = height = width = 0
    if min(frames, height, width) < 1:
        raise ValueError(f"grid is {grid!r}: pass three whole numbers above 0, (frames, height, width)")
    return frames, height, width


def _checked_lengths(lengths: Lengths, batch: int, tokens: int) -> list[int]:
    try:
        counts = list(map(operator.index, lengths.tolist() if isinstance(lengths, Tensor) else lengths))
    except TypeError:
        counts = []
    if len(counts) != batch or not all(0 < count <= tokens for count in counts):
        raise ValueError(f"lengths is {lengths!r}: pass a whole number from 1 to {tokens} for each of {batch} rows")
    return counts
