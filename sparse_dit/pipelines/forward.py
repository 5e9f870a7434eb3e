"""What the attached layers share during one pass through the transformer. Each part is worked out on first use."""

from functools import cached_property
from typing import Any

from torch import Tensor

from sparse_dit import backends
from sparse_dit.config import SparseConfig
from sparse_dit.core.backend import Backend
from sparse_dit.core.inputs import autocast_inputs
from sparse_dit.core.layout import Layout
from sparse_dit.methods.slot import Slot
from sparse_dit.pipelines.families import Family
from sparse_dit.pipelines.geometry import Arguments, Geometry
from sparse_dit.pipelines.padding import read_padding
from sparse_dit.pipelines.run import Run
from sparse_dit.pipelines.samples import Sample
from sparse_dit.runtime.route import Route, resolve, skips_blocks

UNKNOWN_LAYOUT = "the sequence is not the model's usual token layout"
UNSUPPORTED_MASK = "the attention mask is not plain padding"


class Forward:
    def __init__(self, config: SparseConfig, run: Run, family: Family, model_config: Any, arguments: Arguments) -> None:
        self.config, self.run, self.family, self.arguments = config, run, family, arguments
        self.checkpointed = False
        """Whether the backward pass will run its blocks again, which must then give the same values."""
        self.chosen = False
        self.route: Route | None = None
        """Stays None where the settings skip nothing."""
        self.dense_backend: Backend | None = None
        self.left_to_model: str | None = None
        """Once a layer has found that the whole pass goes to the model's own attention, the reason."""
        self._model_config = model_config
        self._layouts: dict[tuple[Any, ...], list[Layout] | str] = {}
        if run.per_batch is None and run.branches is not None:
            batch = len(arguments["hidden_states"])
            stacked = run.branches if family.batches_guidance else 1
            run.per_batch = batch // stacked if batch % stacked == 0 else None

    def choose_backends(self, query: Tensor) -> None:
        query = autocast_inputs(query, query, query)[0]
        if skips_blocks(self.config):
            self.route = resolve(query, self.config, self.run.sparse_steps)
        self.dense_backend = backends.dense_backend(self.config.backend, query)
        self.chosen = True

    def layouts(self, batch: int, tokens: int, mask: Tensor | None) -> list[Layout] | str:
        """One layout for each batch row, or why there is none. Every layer of a pass is given the same mask."""
        key = batch, tokens, None if mask is None else (mask.shape, mask.dtype)
        if key not in self._layouts:
            self._layouts[key] = self._read_layouts(batch, tokens, mask)
        return self._layouts[key]

    def orders(self, layer: str, first_row: int, batch: int) -> list[Slot]:
        """The layer's token order for each row of a call, ready for this step."""
        # FasterCache drops one branch after we have seen the batch; the rows left are still the same samples in turn.
        samples = [self._samples[(first_row + row) % len(self._samples)] for row in range(batch)]
        slots = [sample.slots[layer] for sample in samples]
        for slot in slots:
            slot.advance(self.run.index, self.run.total or 1)
        return slots

    @cached_property
    def _geometry(self) -> Geometry | None:
        source = self.arguments.get(self.family.reads or "")
        if source is None:
            return self.family.locate(self._model_config, self.arguments)
        shapes = [
            getattr(self.arguments.get(name), "shape", None) for name in ("hidden_states", "encoder_hidden_states")
        ]
        shapes += [self.arguments.get(name) for name in ("num_frames", "height", "width")]
        located = self.run.located
        if located is None or located[0] is not source or located[1] != shapes:
            located = self.run.located = source, shapes, self.family.locate(self._model_config, self.arguments)
        return located[2]

    @cached_property
    def _samples(self) -> list[Sample]:
        assert self._geometry is not None
        latents = self.arguments["hidden_states"].detach().select(self.family.channel_dim, 0).flatten(1)
        return self.run.samples.identify(latents.clone(), self._geometry.grid, self.run.index, self.run.per_batch)

    def _read_layouts(self, batch: int, tokens: int, mask: Tensor | None) -> list[Layout] | str:
        paddings = [()] * batch if mask is None else read_padding(mask, batch, tokens, self.family.square_padding)
        if paddings is None:
            return UNSUPPORTED_MASK
        if self._geometry is None or not self._geometry.fits(tokens):
            return UNKNOWN_LAYOUT
        grid, start, _ = self._geometry
        stop = start + Layout(tokens, grid, start).video_tokens
        if any(first < stop and last > start for padding in paddings for first, last in padding):
            return UNSUPPORTED_MASK
        return [Layout(tokens, grid, start, padding) for padding in paddings]
