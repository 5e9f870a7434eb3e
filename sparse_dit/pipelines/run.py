"""The step clock, and the state that lives as long as one generation."""

import warnings
from typing import Any

from sparse_dit.config import SparseConfig
from sparse_dit.pipelines.samples import Samples
from sparse_dit.runtime.stats import Tally


class Run:
    """One generation. `total` is None for calls made outside any, whose step nobody has told us."""

    def __init__(self, config: SparseConfig, total: int | None, index: int = 0, branches: int | None = None) -> None:
        self._config = config
        self.total = total
        self.branches = branches
        """How many guidance branches the pipeline runs, if it is one of diffusers' own."""
        self.per_batch: int | None = None
        self.by_hand = False
        """Whether `set_step` drives it."""
        self.watched = False
        """Whether an attached pipeline announced it."""
        self.tally = Tally()
        self.samples = Samples()
        self.located: tuple[Any, ...] | None = None
        """The latest geometry that had to be read from the device, with what it was read from."""
        self._transformer: int | None = None
        self.passes = self._previous_passes = 0
        self.index = index
        self.dense = config.is_dense_step(index, total or 1)
        self.sparse_steps = len(config.sparse_steps(total or 1))

    def seek(self, index: int) -> None:
        if index == self.index or self.total is None:
            return
        self._previous_passes, self.passes = self.passes, 0
        self.index = min(index, self.total - 1)
        self.dense = self._config.is_dense_step(self.index, self.total)
        if self.dense or index >= self.total:
            self.release()

    def begin_pass(self, transformer: int) -> None:
        # One transformer's orders are close to the whole memory allowance, and Wan 2.2 never returns to its first.
        if transformer != self._transformer:
            self.release()
        self._transformer = transformer
        self.passes += 1

    def end_pass(self, failed: bool) -> None:
        # A user's own loop does not say when it ends: take the last step to have as many passes as the one before.
        last = self.by_hand and self.index + 1 == self.total and 0 < self._previous_passes <= self.passes
        if failed or last or self.total is None:
            self.release()

    def release(self) -> None:
        """Free the token orders, and every tensor held to find them."""
        self.samples.clear()
        self.located = None


class Clock:
    """What the transformers of one processor share: the settings and the current run."""

    def __init__(self, config: SparseConfig) -> None:
        self.config = config
        self.run = Run(config, None)
        self.tally = self.run.tally
        """That of the latest run to have called a transformer."""
        self._warned: set[str] = set()

    def begin(self, total: int | None, index: int = 0, branches: int | None = None) -> Run:
        self.run.release()
        self.run = Run(self.config, total, index, branches)
        return self.run

    def end(self, run: Run) -> None:
        run.release()
        if run is self.run:
            self.begin(None)

    def set_step(self, index: int, total: int) -> None:
        if index == 0 or total != self.run.total or (self.run.by_hand and index < self.run.index):
            self.tally = self.begin(total, index).tally
        self.run.seek(index)
        self.run.by_hand = True

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"sparse_dit: {message}", stacklevel=2)
