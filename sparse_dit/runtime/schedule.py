"""What each step of a run does, worked out from the settings and the number of steps."""

from dataclasses import dataclass
from functools import cached_property

from sparse_dit.config import SparseConfig


@dataclass(frozen=True)
class Schedule:
    config: SparseConfig
    total: int | None
    """None where nobody has named a step. Calls are then sparse only if every step would be."""

    def settings(self, index: int) -> SparseConfig | None:
        """The settings of this step's sparse calls, or None if it has none."""
        if index not in self.sparse_steps:
            return None
        return self.config if index in self._full_steps else self._early_settings

    @cached_property
    def sparse_steps(self) -> range:
        """The steps that make sparse calls, at `sparsity` or at `early_sparsity`."""
        has_early_steps = self.config.early_sparsity and self.total is not None
        return range(self._full_steps.stop) if has_early_steps else self._full_steps

    @cached_property
    def renewal_interval(self) -> int:
        """Steps that an order serves. Tokens drift with the noise level, so a finer schedule renews no more often."""
        return max(4, (self.total or 1) // 5)

    def is_due(self, made_at: int | None, index: int) -> bool:
        """Whether an order made in step `made_at` must be renewed before it serves step `index`."""
        return made_at is None or abs(index - made_at) >= self.renewal_interval

    def renewals(self, handover: int | None = None) -> list[int]:
        """The steps that make an order. A second transformer, which takes over at `handover`, makes its own."""
        steps: list[int] = []
        for index in self.sparse_steps:
            if not steps or self.is_due(steps[-1], index) or (handover is not None and steps[-1] < handover <= index):
                steps.append(index)
        return steps

    @cached_property
    def oldest_steps(self) -> frozenset[int]:
        """The last step that each order serves."""
        ends = [*self.renewals()[1:], self.sparse_steps.stop]
        return frozenset(end - 1 for end in ends)

    @cached_property
    def _full_steps(self) -> range:
        return self.config.sparse_steps(self.total or 1)

    @cached_property
    def _early_settings(self) -> SparseConfig:
        return self.config.replace(sparsity=self.config.early_sparsity, top_p=None)
