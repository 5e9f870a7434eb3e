"""What the attached layers share during one pass through the transformer. Each part is worked out on first use."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sparse_dit.core.layout import Layout
from sparse_dit.hosts.diffusers.families import Family
from sparse_dit.hosts.diffusers.generation import Generation
from sparse_dit.hosts.diffusers.geometry import Arguments, Geometry
from sparse_dit.runtime.padding import read_padding
from sparse_dit.runtime.reasons import UNKNOWN_LAYOUT, UNSUPPORTED_MASK

_MOST_COMPARED = 1 << 19
"""Values of each sample's latents that are kept to recognise it, where the model's channel axis is unknown."""


class Forward:
    def __init__(self, generation: Generation, family: Family, model_config: Any, arguments: Arguments) -> None:
        self.run, self.family, self.model_config = generation.run, family, model_config
        self.arguments, self.generation = arguments, generation
        self.checkpointed = False
        """Whether the backward pass will run its blocks again, which must then give the same values."""
        self.ranks = 1
        """How many processes share the sequence."""
        self.is_first_call = True
        self.left_to_model: tuple[str, int] | None = None
        """Once a layer has found that the whole pass goes to the model's own attention: the reason, and its pairs."""
        self.calls_left = 0
        """The calls that have gone to it since. They are counted together when the pass ends."""
        self._layouts: dict[tuple[Any, ...], list[Layout] | str] = {}
        loop = generation.loop
        if loop is not None and loop.per_batch is None and loop.branches is not None:
            batch, stacked = len(self._rows), loop.branches if family.batches_guidance else 1
            loop.per_batch = batch // stacked if batch % stacked == 0 else None

    @property
    def latents(self) -> Tensor:
        """The batch's latents, or the first sample's where the model takes a list."""
        return self._rows if isinstance(self._rows, Tensor) else self._rows[0]

    def layouts(self, batch: int, tokens: int, mask: Tensor | None) -> list[Layout] | str:
        """One layout for each batch row, or why there is none. Every layer of a pass is given the same mask."""
        key = batch, tokens, None if mask is None else (mask.shape, mask.dtype)
        if key not in self._layouts:
            self._layouts[key] = self._read_layouts(batch, tokens, mask)
        return self._layouts[key]

    def samples(self, first_row: int, batch: int) -> list[int]:
        """A number for each row of a call, which a sample's guidance branches share."""
        # FasterCache drops one branch after we have seen the batch; the rows left are still the same samples in turn.
        return [self._samples[(first_row + row) % len(self._samples)] for row in range(batch)]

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
                rows = [row[-1] if isinstance(row, (list, tuple)) else row for row in given]
                if isinstance(rows[0], Tensor):
                    return rows
        raise ValueError("the transformer was called with no tensor of latents among its arguments")

    @cached_property
    def _geometry(self) -> Geometry | None:
        arguments = {**self.arguments, "hidden_states": self.arguments.get("hidden_states", self._rows)}
        source = arguments.get(self.family.reads or "")
        if source is None:
            return self.family.locate(self.model_config, arguments)
        shapes = [getattr(arguments.get(name), "shape", None) for name in ("hidden_states", "encoder_hidden_states")]
        shapes += [arguments.get(name) for name in ("num_frames", "height", "width")]
        located = self.generation.located
        if located is None or located[0] is not source or located[1] != shapes:
            located = self.generation.located = source, shapes, self.family.locate(self.model_config, arguments)
        return located[2]

    @cached_property
    def _samples(self) -> list[int]:
        assert self._geometry is not None
        if self.family.channel_dim is None:
            rows = [row.detach().flatten() for row in self._rows]
            shortest = min(map(len, rows))
            latents = torch.stack([row[: shortest : math.ceil(shortest / _MOST_COMPARED)] for row in rows])
        else:
            latents = self.latents.detach().select(self.family.channel_dim, 0).flatten(1).clone()
        loop, samples = self.generation.loop, self.generation.samples
        found = samples.identify(latents, self._geometry.grid, self.run.index, loop.per_batch if loop else None)
        self.run.held.drop(lambda holder: holder.sample not in samples.numbers)
        return found

    def _read_layouts(self, batch: int, tokens: int, mask: Tensor | None) -> list[Layout] | str:
        paddings = [()] * batch if mask is None else read_padding(mask, batch, tokens, self.family.square_padding)
        if paddings is None:
            return UNSUPPORTED_MASK
        if self._geometry is None or not self._geometry.fits(tokens):
            return UNKNOWN_LAYOUT
        grid, starts = self._geometry.grid, self._geometry.starts or [self._geometry.before] * batch
        if self.family.doubles_video and tokens == 2 * math.prod(grid):
            grid = 2 * grid[0], *grid[1:]
        rows = list(zip(starts, paddings, strict=True))
        if any(first < start + math.prod(grid) and last > start for start, spans in rows for first, last in spans):
            return UNSUPPORTED_MASK
        return [Layout(tokens, grid, start, spans) for start, spans in rows]
