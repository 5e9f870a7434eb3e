"""Forecasts a flow's velocity over skipped steps, and repays the forecast's error at the next computed step.

It is a Kalman filter on a clock of the signal-to-noise ratio, an idea from SpecKCast (Rajabi et al.). The velocity has
a slope, which fades and is renewed at random. A skipped step follows that slope. The next computed step shows how far
off the forecast has come, and so what the steps before it should have been. The *debt* is the latent's resulting
error. It is added to that step's velocity, so that the scheduler itself repairs the latent.

Every output is a weighted sum of stored ones, with weights that depend on the noise levels alone. So nothing waits for
the device, ranks cannot disagree, and each guidance branch can be forecast by itself.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MEMORY = 0.6
"""The time on the clock in which a slope fades to 1/e of itself."""
LEAST_SIGNAL = 0.02
"""Keeps the clock finite at pure noise."""


class Step(NamedTuple):
    sigma: float
    size: float
    """The next noise level less this one, which is negative."""

    @property
    def time(self) -> float:
        """The filter's clock: the logarithm of the signal's weight over the noise's."""
        return math.log((1 - self.sigma + LEAST_SIGNAL) / self.sigma)


class _Weights:
    """The filter's part on the host. It is told each step in turn, and sees no output."""

    def __init__(self, first: Step) -> None:
        self._step, self._span = first, math.inf
        self._covariance = np.zeros((3, 3))
        """Of the errors in the latent, the velocity and the slope."""
        self._steps_ahead = 0
        self.reach, self.fade = 0.0, 1.0
        """Since the last computed step, the velocity has moved by `reach` slopes, and the slope shrunk to `fade`."""

    def advance(self, step: Step) -> None:
        span = step.time - self._step.time
        fade = math.exp(-(self._span + span) / (2 * MEMORY))
        carried = np.array([[1, self._step.size, 0], [0, 1, span * fade], [0, 0, fade]])
        renewed = np.array([0, span, 1])
        self._covariance = carried @ self._covariance @ carried.T + (1 - fade**2) * np.outer(renewed, renewed)
        self._step, self._span, self._steps_ahead = step, span, self._steps_ahead + 1
        self.fade *= fade
        self.reach += span * self.fade

    def observe(self) -> tuple[float, float]:
        """This step is computed. Returns how far off the latent and the slope are, per unit of the velocity's miss."""
        gains = self._covariance[1] / self._covariance[1, 1]
        self._covariance -= np.outer(gains, self._covariance[1])
        if self._steps_ahead == 1:
            # Two computed steps in a row give the slope exactly. Rounding must not leave a trace of debt.
            self._covariance[:] = 0
        self._steps_ahead, self.reach, self.fade = 0, 0.0, 1.0
        return float(gains[0]), float(gains[2])


class History:
    """One output of one guidance branch. It holds two float32 tensors of that size: the velocity and its slope."""

    _velocity: Tensor
    _slope: Tensor
    _weights: _Weights

    def __init__(self) -> None:
        self._computed = 0

    @property
    def can_forecast(self) -> bool:
        return self._computed >= 2

    def forecast(self, step: Step) -> Tensor:
        """The float32 velocity of a skipped step."""
        self._weights.advance(step)
        return torch.add(self._velocity, self._slope, alpha=self._weights.reach)

    def record(self, step: Step, velocity: Tensor, repay: bool) -> Tensor | None:
        """Take in a computed step. Returns the float32 velocity to use in its place, or None if nothing is owed."""
        velocity = velocity.detach().to(torch.float32, copy=True)
        self._computed += 1
        if self._computed == 1:
            self._velocity, self._slope, self._weights = velocity, torch.zeros_like(velocity), _Weights(step)
            return None
        self._weights.advance(step)
        miss = (velocity - self._velocity).sub_(self._slope, alpha=self._weights.reach)
        slope = self._slope * self._weights.fade
        latent_gain, slope_gain = self._weights.observe()
        self._velocity, self._slope = velocity, slope.add_(miss, alpha=slope_gain)
        return torch.add(velocity, miss, alpha=latent_gain / step.size) if repay and latent_gain else None
