"""A loaded pipeline and what to ask of it, as the accuracy and latency commands drive them."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from sparse_dit.config import SparseConfig
from sparse_dit.hosts.diffusers.processor import SparseAttnProcessor
from sparse_dit.hosts.diffusers.sampling import Sampling, read_sampling
from sparse_dit.runtime.route import skips_blocks
from sparse_dit.runtime.schedule import Schedule
from sparse_dit.tools.loading.arguments import call_values, parameters_of
from sparse_dit.tools.loading.calling import call_pipeline, generate_clip
from sparse_dit.tools.loading.request import Request
from sparse_dit.tools.measuring.baseline import Baseline, find_baseline
from sparse_dit.tools.measuring.stacks import first_blocks
from sparse_dit.tools.measuring.stages import Stages, time_stages
from sparse_dit.tools.measuring.timing import clock
from sparse_dit.tools.output.video import Clip

# Two steps reach both transformers of Wan 2.2, and both kinds of sparse step: ordering the tokens, and reusing that.
_WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Runner:
    pipe: Any
    device: torch.device
    request: Request
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Arguments for the pipeline that were given from Python."""

    @property
    def size(self) -> tuple[Any, ...]:
        given = (self.extra.get(name) for name in ("height", "width", "num_frames"))
        return self.request.height, self.request.width, *given

    def run(self, stop_after: int | None = None) -> Stages:
        return time_stages(
            self.pipe, self.device, lambda: call_pipeline(self.pipe, self.request, **self.extra), stop_after=stop_after
        )

    def clip(self) -> tuple[Clip, float]:
        """The clip, and the seconds that it took."""
        start = clock(self.device)
        clip = generate_clip(self.pipe, self.request, **self.extra)
        return clip, clock(self.device) - start

    def sparse(self, config: SparseConfig) -> AbstractContextManager[SparseAttnProcessor]:
        return SparseAttnProcessor(config).attached(self.pipe)

    def baseline(self, blocks: int | None = None) -> Baseline:
        return find_baseline(self.pipe, lambda: self.run(stop_after=1), blocks)

    def schedule(self, config: SparseConfig, steps: int | None = None) -> Schedule:
        """What `config` makes of this request, or of one of `steps`, on the pipeline's own noise levels."""
        stages = (self if steps is None else self._with_steps(steps)).run(stop_after=0)
        planned, total = stages.planned_steps, steps or stages.planned_steps
        sampling = read_sampling(self.pipe, planned) if config.skip_steps else Sampling()
        # A schedule that no number sets is stretched to the length asked for.
        places = np.linspace(0, planned, total + 1)
        sigmas = sampling.sigmas and tuple(np.interp(places, range(planned + 1), sampling.sigmas).tolist())
        handover = stages.handover and round(stages.handover * total / planned)
        return Schedule(config, total, sigmas, handover, may_skip=sampling.refusal is None)

    def warm_up_dense(self, *, decode: bool, blocks: int | None = None) -> None:
        with first_blocks(self.pipe, blocks):
            self._with_steps(_WARM_UP_STEPS).run(stop_after=None if decode else _WARM_UP_STEPS)

    def warm_up_sparse(self, config: SparseConfig, blocks: int | None = None) -> None:
        """Also raises, before any long run, if the model or the back end cannot take `config`."""
        with self.sparse(config):
            pass
        dense_layers = config.dense_layers if blocks is None else min(int(bool(config.dense_layers)), blocks - 1)
        every_step = config.replace(dense_steps=0, dense_last_steps=0, dense_layers=dense_layers, skip_steps=0)
        with first_blocks(self.pipe, blocks), self.sparse(every_step) as processor:
            self._with_steps(_WARM_UP_STEPS).run(stop_after=_WARM_UP_STEPS)
            # So short a run has a higher break-even than the real one, and may have left the sparse kernels cold.
            if skips_blocks(config) and not processor.stats().sparse_calls:
                self.run(stop_after=_WARM_UP_STEPS)

    def _with_steps(self, steps: int) -> Runner:
        """With a schedule of so many steps, unless the pipeline has none that a number sets."""
        is_spelled_out = {"sigmas", "timesteps", "strength"} & {*self.extra, *call_values(self.request)}
        parameters = parameters_of(type(self.pipe))
        if is_spelled_out or "num_inference_steps" not in parameters:
            return self
        return replace(self, request=replace(self.request, steps=steps))
