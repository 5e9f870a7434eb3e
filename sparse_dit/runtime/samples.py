"""Tells a sample's guidance branches from other samples, so that only the branches share a token order.

Branches denoise the same latents under different prompts, so rows are compared by their latents' first channel.
Conditioning channels come later, and may be equal across samples or differ across branches.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from sparse_dit.core.layout import Grid

# Some pipelines noise the condition frames afresh for each branch, so only the other frames are equal.
_EQUAL_SHARE_IN_A_PIPELINE = 0.25
# A sample goes to the one seen in its place a step ago, unless another is this much nearer in squared distance.
_CLEARLY_NEARER = 0.5


@dataclass
class Sample:
    number: int
    grid: Grid
    position: int | None
    """Its place in the pipeline's batch, where that is known."""
    latents: Tensor
    step: int


class Samples:
    """The samples of one run."""

    def __init__(self) -> None:
        self._known: list[Sample] = []
        self._next_number = itertools.count()

    @property
    def numbers(self) -> set[int]:
        """The samples seen in this step or the one before."""
        return {sample.number for sample in self._known}

    def clear(self) -> None:
        self._known = []

    def identify(self, latents: Tensor, grid: Grid, step: int, per_batch: int | None) -> list[int]:
        """The sample's number for each row of `latents`, [batch, values]. Waits for the device at most once.

        `per_batch` is the number of samples that a pipeline's batch cycles through, or None in a user's own loop.
        """
        latest = max((sample.step for sample in self._known), default=step)
        if latest != step:
            self._known = [sample for sample in self._known if sample.step == latest]
        known = [sample for sample in self._known if sample.grid == grid and sample.latents.shape == latents.shape[1:]]
        comparison = _Comparison(latents, [sample.latents for sample in known])
        found: list[Sample] = []
        for row in range(len(latents)):
            position = None if per_batch is None else row % per_batch
            sample = _earlier_row(found, row, position, comparison) or _earlier_pass(
                known, row, position, step, comparison, found
            )
            if sample is None:
                sample = Sample(next(self._next_number), grid, position, latents[row], step)
                self._known.append(sample)
            elif sample.step != step:
                sample.latents, sample.step = latents[row], step
            found.append(sample)
        return [sample.number for sample in found]


class _Comparison:
    """Each row against the batch's rows and the known samples, fetched from the device only if it is needed."""

    def __init__(self, latents: Tensor, known: list[Tensor]) -> None:
        self._latents, self._known = latents, known
        self._table: list[list[list[float]]] | None = None

    def with_row(self, row: int, other: int) -> list[float]:
        """The share of values that differ, and the mean squared distance."""
        if self._table is None:
            others = torch.stack([*self._latents, *self._known]).float()
            gaps = (others - values for values in others[: len(self._latents)])
            table = [torch.stack([(gap != 0).float().mean(1), gap.square().mean(1)], dim=1) for gap in gaps]
            self._table = torch.stack(table).tolist()
        return self._table[row][other]

    def with_known(self, row: int, index: int) -> list[float]:
        return self.with_row(row, len(self._latents) + index)


def _earlier_row(found: list[Sample], row: int, position: int | None, comparison: _Comparison) -> Sample | None:
    if position is not None:
        return found[position] if position < row else None
    return next((sample for other, sample in enumerate(found) if comparison.with_row(row, other)[0] == 0), None)


def _earlier_pass(
    known: list[Sample], row: int, position: int | None, step: int, comparison: _Comparison, taken: list[Sample]
) -> Sample | None:
    """The sample as another branch of this step saw it, or failing that as the previous step did."""
    may_differ = 0 if position is None else 1 - _EQUAL_SHARE_IN_A_PIPELINE
    candidates = [
        index
        for index, sample in enumerate(known)
        if sample.position == position and not any(sample is other for other in taken)
    ]
    for index in candidates:
        if known[index].step == step and comparison.with_known(row, index)[0] <= may_differ:
            return known[index]
    waiting = [index for index in candidates if known[index].step != step]
    if len(waiting) > 1:
        distances = {index: comparison.with_known(row, index)[1] for index in waiting}
        nearest = min(waiting, key=distances.__getitem__)
        if distances[nearest] < _CLEARLY_NEARER * distances[waiting[0]]:
            return known[nearest]
    return known[waiting[0]] if waiting else None
