"""Translates the arguments of a transformer's `forward` for a pass. Each part is worked out on first use."""

import math
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from sparse_dit.core.layout import Layout
from sparse_dit.hosts.diffusers.families import Family
from sparse_dit.hosts.diffusers.geometry import Arguments, Geometry
from sparse_dit.hosts.diffusers.progress import Loop
from sparse_dit.runtime.padding import padded
from sparse_dit.runtime.reasons import UNKNOWN_LAYOUT
from sparse_dit.runtime.samples import LATENTS, PIPELINE_LATENTS, Rows
from sparse_dit.runtime.sketch import sketch_latents


class Locator:
    """Finds the video in one run's passes. Reading it from the device is done again only for a new tensor."""

    def __init__(self, family: Family, model_config: Any) -> None:
        self.family, self.model_config = family, model_config
        self._latest: tuple[weakref.ref[Tensor], list[Any], Geometry | None] | None = None

    def locate(self, arguments: Arguments) -> Geometry | None:
        source = arguments.get(self.family.reads or "")
        if not isinstance(source, Tensor):
            return self.family.locate(self.model_config, arguments)
        sizes = [getattr(arguments.get(name), "shape", None) for name in ("hidden_states", "encoder_hidden_states")]
        sizes += [arguments.get(name) for name in ("num_frames", "height", "width")]
        latest = self._latest
        if latest is None or latest[0]() is not source or latest[1] != sizes:
            latest = self._latest = weakref.ref(source), sizes, self.family.locate(self.model_config, arguments)
        return latest[2]


class Inputs:
    def __init__(self, locator: Locator, arguments: Arguments, loop: Loop | None) -> None:
        self.family, self.arguments, self._locator, self._loop = locator.family, arguments, locator, loop
        self.sound_sigmas = loop.sampling.sound_sigmas if loop else None
        self.mix = loop.sampling.mixes[loop.position()[1]] if loop and loop.sampling.mixes else None
        self._layouts: dict[tuple[Any, ...], Sequence[Layout] | str] = {}
        if loop is not None and loop.per_batch is None and loop.branches is not None:
            batch, stacked = len(self._rows), loop.branches if self.family.batches_guidance else 1
            loop.per_batch = batch // stacked if batch % stacked == 0 else None

    @property
    def has_names(self) -> bool:
        """Whether it is known which rows are which sample, as in diffusers' own pipelines."""
        return bool(self._loop and self._loop.per_batch)

    @property
    def latents(self) -> Tensor:
        """The batch's latents, or the first sample's where the model takes a list."""
        return self._rows if isinstance(self._rows, Tensor) else self._rows[0]

    def layouts(self, batch: int, tokens: int, mask: Tensor | None) -> Sequence[Layout] | str:
        """One layout for each batch row, or why there is none. Every layer of a pass is given the same mask."""
        key = batch, tokens, None if mask is None else (mask.shape, mask.dtype)
        if key not in self._layouts:
            self._layouts[key] = self._read_layouts(batch, tokens, mask)
        return self._layouts[key]

    def describe(self) -> Rows:
        """Rows are told apart by their first channel. Later ones may be conditions, which differ between branches."""
        axis, batch = self.family.channel_dim, len(self._rows)
        noisy = self._rows if axis is None else self.latents.select(axis, 0)
        text = self.arguments.get(self.family.prompt, ())
        prompts = _last_of_each(text) if _is_batch(text, batch) else []
        kind, sketch = min(row.shape.numel() for row in noisy), sketch_latents(noisy, prompts)
        per_batch = self._loop and self._loop.per_batch
        if not per_batch:
            return Rows(kind, [None] * batch, sketch, LATENTS)
        return Rows(kind, [row % per_batch for row in range(batch)], sketch, PIPELINE_LATENTS)

    @property
    def tokens_sharded_first(self) -> int:
        """Where context parallelism shards text and video apart, the tokens of whichever comes first; else 0."""
        if self.family.text == "first":
            return self.arguments["encoder_hidden_states"].shape[1]
        return math.prod(self._geometry.grid) if self.family.text == "last" and self._geometry else 0

    @cached_property
    def _rows(self) -> Tensor | list[Tensor]:
        """`hidden_states`, or else the first argument that is a tensor or a list of them."""
        for given in (self.arguments.get("hidden_states"), *self.arguments.values()):
            if isinstance(given, Tensor) and given.ndim > 1:
                return given
            if isinstance(given, (list, tuple)) and given:
                rows = _last_of_each(given)
                if isinstance(rows[0], Tensor):
                    return rows
        raise ValueError("the transformer was called with no tensor of latents among its arguments")

    @cached_property
    def _geometry(self) -> Geometry | None:
        return self._locator.locate(
            {**self.arguments, "hidden_states": self.arguments.get("hidden_states", self._rows)}
        )

    def _read_layouts(self, batch: int, tokens: int, mask: Tensor | None) -> Sequence[Layout] | str:
        if self._geometry is None or not self._geometry.fits(tokens):
            return UNKNOWN_LAYOUT
        grid, starts = self._geometry.grid, self._geometry.starts or [self._geometry.before] * batch
        if self.family.doubles_video and tokens == 2 * math.prod(grid):
            grid = 2 * grid[0], *grid[1:]
        return padded([Layout(tokens, grid, start) for start in starts], mask, self.family.square_padding)


def _last_of_each(rows: Any) -> list[Any]:
    """A row that is itself a list is represented by its last entry."""
    return [row[-1] if isinstance(row, (list, tuple)) else row for row in rows]


def _is_batch(given: Any, batch: int) -> bool:
    return isinstance(given, (Tensor, list, tuple)) and len(given) == batch
