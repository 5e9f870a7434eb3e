"""What each step of a run does, worked out from the settings, the number of steps and their noise levels."""

import itertools
from dataclasses import dataclass
from functools import cached_property

from sparse_dit.cache.placement import place_steps
from sparse_dit.config import SparseConfig


@dataclass(frozen=True)
class Schedule:
    config: SparseConfig
    total: int | None
    """None where nobody has named a step. Calls are then sparse only if every step would be."""
    sigmas: tuple[float, ...] | None = None
    """The `total + 1` falling noise levels of a flow, where they are known."""
    handover: int | None = None
    """The step at which a second transformer takes over from the first."""
    may_skip: bool = True
    """False where the sampler or the model cannot be forecast."""

    def settings(self, index: int) -> SparseConfig | None:
        """The settings of this step's sparse calls, or None if it has none."""
        if index not in self.sparse_steps:
            return None
        return self.config if index in self._full_steps else self._early_settings

    @cached_property
    def sparse_steps(self) -> range:
        """The steps whose passes, if they are computed, make sparse calls: at `sparsity`, or at `early_sparsity`."""
        has_early_steps = self.config.early_sparsity and self.total is not None
        return range(self._full_steps.stop) if has_early_steps else self._full_steps

    @cached_property
    def skipped(self) -> frozenset[int]:
        """The steps that are forecast. Each transformer computes its first two steps and its last."""
        config, total = self.config, self.total
        if not config.skip_steps or total is None or not self.may_skip:
            return frozenset()
        steps, ends = frozenset(range(total)), {0, total, self.handover or 0}
        forced = steps & {end + offset for end in ends for offset in (-1, 0, 1)}
        if isinstance(config.skip_steps, tuple):
            return (steps & {step + total * (step < 0) for step in config.skip_steps}) - forced
        count = max(total - config.steps_to_skip(total), config.min_computed_steps)
        return steps - place_steps(total, count, forced, self.sigmas)

    @cached_property
    def computed_sparse_steps(self) -> list[int]:
        return [index for index in self.sparse_steps if index not in self.skipped]

    @cached_property
    def noise_levels(self) -> tuple[float, ...]:
        """`sigmas`, or evenly spaced levels."""
        total = self.total or 1
        return self.sigmas or tuple(1 - index / total for index in range(total + 1))

    @cached_property
    def renewal_interval(self) -> int:
        """Steps that an order serves. Tokens drift with the noise level, so a finer schedule renews no more often."""
        return max(4, (self.total or 1) // 5)

    def is_due(self, made_at: int | None, index: int) -> bool:
        """Whether an order made in step `made_at` must be renewed before it serves step `index`."""
        # In the last step the noise level falls furthest for its size, and a held selection's error can treble.
        if self.config.max_error is not None and index + 1 == self.total:
            return made_at != index
        return made_at is None or abs(index - made_at) >= self.renewal_interval

    def renewals(self) -> list[int]:
        """The steps that make an order. A second transformer makes its own."""
        steps: list[int] = []
        for index in self.computed_sparse_steps:
            if not steps or self.is_due(steps[-1], index) or steps[-1] < (self.handover or 0) <= index:
                steps.append(index)
        return steps

    @cached_property
    def oldest_steps(self) -> frozenset[int]:
        """The last step that each order serves."""
        steps, renewals = self.computed_sparse_steps, self.renewals()
        return frozenset([*steps[-1:], *(step for step, then in itertools.pairwise(steps) if then in renewals)])

    @cached_property
    def _full_steps(self) -> range:
        return self.config.sparse_steps(self.total or 1)

    @cached_property
    def _early_settings(self) -> SparseConfig:
        return self.config.replace(sparsity=self.config.early_sparsity, top_p=None)
