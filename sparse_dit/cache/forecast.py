"""Forecasts a flow's velocity over skipped steps, and repays the forecast's error at the next computed step.

A skipped step continues the line through the last two computed velocities, damped. The next computed step shows what
the skipped ones should have been: the line between the computed steps on either side. The *debt* is the latent's
resulting error. It is added to that step's velocity, so that the scheduler itself repairs the latent.

Every output is a weighted sum of stored ones, with weights that depend on the noise levels alone. So nothing waits for
the device, ranks cannot disagree, and each guidance branch can be forecast by itself.
"""

from typing import NamedTuple

import torch
from torch import Tensor

DAMPING = 0.75
"""The share of the line's slope that a forecast follows."""


class Step(NamedTuple):
    sigma: float
    size: float
    """The next noise level less this one, which is negative."""


class _Known(NamedTuple):
    sigma: float
    velocity: Tensor


class History:
    """One output of one guidance branch. It holds two float32 copies of that output."""

    def __init__(self) -> None:
        self._known: list[_Known] = []
        self._skipped: list[Step] = []

    @property
    def can_forecast(self) -> bool:
        return len(self._known) == 2

    def forecast(self, step: Step) -> Tensor:
        """The float32 velocity of a skipped step."""
        self._skipped.append(step)
        before, last = self._known
        return torch.lerp(last.velocity, before.velocity, -self._reach(step))

    def record(self, step: Step, velocity: Tensor, repay: bool) -> Tensor | None:
        """Take in a computed step. Returns the float32 velocity to use in its place, or None if nothing is owed."""
        velocity, repaid = velocity.detach().to(torch.float32, copy=True), None
        if self._skipped and repay:
            debt = self._debt(step, velocity)
            # The model saw a latent that lacked the debt, which would have moved its output by about this.
            velocity.add_(debt, alpha=1 / step.sigma)
            repaid = torch.add(velocity, debt, alpha=1 / step.size)
        self._known, self._skipped = [*self._known[-1:], _Known(step.sigma, velocity)], []
        return repaid

    def _reach(self, step: Step) -> float:
        """A forecast is the last velocity, plus this many times its difference from the one before."""
        before, last = self._known
        return DAMPING * (step.sigma - last.sigma) / (last.sigma - before.sigma)

    def _debt(self, step: Step, velocity: Tensor) -> Tensor:
        """Over the skipped steps, the sum of each one's size times what it should have returned less what it did."""
        before, last = self._known
        new = sum(each.size * (each.sigma - last.sigma) / (step.sigma - last.sigma) for each in self._skipped)
        old = sum(each.size * self._reach(each) for each in self._skipped)
        debt = (velocity - last.velocity).mul_(new).sub_(last.velocity - before.velocity, alpha=old)
        # The line ends at the moved velocity, which depends on the debt in turn.
        return debt.div_(1 - new / step.sigma)
