"""Places a sampler's steps in the whole schedule, by their noise levels.

Where samplers run in a row, ComfyUI shows each only its own noise levels. The model's `percent_to_sigma` says how far
through the denoising a level lies, which is the same for all of them.
"""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sparse_dit.api.attention import SparseAttention
from sparse_dit.config import SparseConfig

TABLE_SPACING = 1.001e-3
"""ComfyUI's schedulers round a step's progress down to a table of 1000 noise levels."""
MOST_UNSEEN_STEPS = 100
"""On each side of a stage. One of very short steps would otherwise imply thousands."""


class Stage(NamedTuple):
    """The steps of one sampler."""

    sigmas: tuple[float, ...]
    progress: tuple[float, ...]
    """Of each noise level, from 0 at pure noise to 1 at the clean clip."""
    before: tuple[float, ...]
    after: tuple[float, ...]
    """The noise levels that the other stages are taken to have, evenly spaced in progress by this one's mean step."""

    @property
    def total(self) -> int:
        return len(self.sigmas) - 1

    def step_at(self, sigma: float) -> int:
        """The step whose interval holds `sigma`. Some samplers evaluate the model between two levels."""
        return sum(level >= sigma * (1 - 1e-5) for level in self.sigmas[1:-1])

    def settings(self, config: SparseConfig) -> SparseConfig:
        """`config`, which speaks of the whole schedule, in this stage's own steps."""
        to_go = [1 - progress for progress in self.progress[1:]]
        early = _steps_within(config.dense_steps, self.progress[:-1], len(self.before))
        # A first stage may rightly have only early steps. A count that covered them all would draw a warning.
        is_all_early = self.after and isinstance(early, int) and early >= self.total
        return config.replace(
            dense_steps="100%" if is_all_early else early,
            dense_last_steps=_steps_within(config.dense_last_steps, to_go, len(self.after)),
            skip_steps=self._skipped(config) if self.before or self.after else config.skip_steps,
        )

    def _skipped(self, config: SparseConfig) -> list[int] | int:
        first, whole = len(self.before), (*self.before, *self.sigmas, *self.after)
        skipped = SparseAttention(config).skipped_steps(len(whole) - 1, whole, handover=first or self.total)
        return [step - first for step in skipped if first <= step < first + self.total - 1] or 0


def read_stage(sigmas: Sequence[float], percent_to_sigma: Callable[[float], float]) -> Stage | None:
    """None unless `sigmas` fall as a flow's do."""
    levels = (min(sigmas[0], 1.0), *sigmas[1:])
    if sigmas[0] > 1 + 1e-4 or levels[-1] < 0 or not all(high > low for high, low in itertools.pairwise(levels)):
        return None
    progress = tuple(_progress_at(level, percent_to_sigma) for level in levels)
    spacing = max((progress[-1] - progress[0]) / (len(levels) - 1), 1e-6)

    def levels_between(start: float, stop: float) -> tuple[float, ...]:
        steps = min(round((stop - start) / spacing), MOST_UNSEEN_STEPS)
        return tuple(float(percent_to_sigma(each)) for each in np.linspace(start, stop, steps + 1).tolist())

    return Stage(levels, progress, levels_between(0, progress[0])[:-1], levels_between(progress[-1], 1)[1:])


def _progress_at(sigma: float, percent_to_sigma: Callable[[float], float]) -> float:
    points = 2**24
    return bisect.bisect_left(range(points), -sigma, key=lambda point: -percent_to_sigma(point / points)) / points


def _steps_within(steps: int | str, distances: Sequence[float], unseen: int) -> int | str:
    """How many of a stage's steps are among the `steps` at one end of the schedule.

    `distances` are theirs from that end, in progress. `unseen` steps of other stages lie between it and them.
    """
    if isinstance(steps, int):
        return max(steps - unseen, 0)
    if steps == "100%":
        return steps
    share = float(steps.removesuffix("%")) / 100
    return sum(distance < max(share - TABLE_SPACING, 1e-6) for distance in distances)
