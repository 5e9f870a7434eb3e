"""The arguments of a call beside its tensors: their checks, and the layouts that they describe."""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from sparse_dit.config import SparseConfig
from sparse_dit.core.inputs import checked_inputs
from sparse_dit.core.layout import Grid, Layout
from sparse_dit.runtime.passes import Place

Lengths = Sequence[int] | Tensor
Dense = Callable[[Tensor, Tensor, Tensor], Tensor]


class Arguments(NamedTuple):
    """As `SparseAttention.__call__` describes them."""

    layer: int = 0
    module: Hashable = None
    layer_count: int | None = None
    transformer: Hashable = 0
    grid: Sequence[int] | None = None
    video_start: int = 0
    lengths: Lengths | None = None
    samples: Sequence[Hashable] | None = None
    layout: str = "bhsd"
    scale: float | None = None
    mask: Tensor | None = None
    dense: Dense | None = None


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


def checked_place(given: Arguments, config: SparseConfig) -> Place:
    layer = whole_number("layer", given.layer)
    if given.layer_count is not None:
        if layer >= whole_number("layer_count", given.layer_count):
            raise ValueError(f"layer is {layer} and layer_count is {given.layer_count}: count the layers from 0")
        config.check_dense_layers(given.layer_count)
    check_name("module", given.module)
    check_name("transformer", given.transformer)
    if given.dense is not None and not callable(given.dense):
        raise TypeError(f"dense is {given.dense!r}: pass a function of (query, key, value)")
    return Place(layer, given.module, given.layer_count)


def checked_names(samples: Sequence[Hashable] | None, batch: int) -> tuple[Hashable, ...]:
    """A name for each batch row; by default its number."""
    if samples is None:
        return tuple(range(batch))
    names = samples.tolist() if isinstance(samples, Tensor) else samples
    if isinstance(names, str) or not isinstance(names, Sequence) or len(names) != batch:
        raise ValueError(f"samples is {samples!r}: pass a list of {batch} names, one for each batch row")
    if not all(map(_is_name, names)):
        raise ValueError(f"samples is {samples!r}: name each sample by a number, a string or a tuple of them")
    return tuple(names)


def check_name(argument: str, name: object) -> None:
    if not _is_name(name):
        raise ValueError(f"{argument} is {name!r}: name it by a number, a string or a tuple of them")


def _is_name(name: object) -> bool:
    # A tensor hashes by identity, so each step would look new.
    return isinstance(name, Hashable) and not isinstance(name, Tensor)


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
