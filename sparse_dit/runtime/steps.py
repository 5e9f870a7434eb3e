"""A step as a host names it, checked."""

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Sigmas = Sequence[float] | Tensor


class NamedStep(NamedTuple):
    number: int
    total: int
    sigmas: tuple[float, ...] | None = None
    handover: int | None = None
    """The step at which a second transformer takes over, if the host knows of one."""


def checked_step(index: int, total: int, sigmas: Sigmas | None = None, handover: int | None = None) -> NamedStep:
    """Reading `sigmas` from a device waits for it."""
    whole = all(isinstance(n, numbers.Integral) and not isinstance(n, bool) for n in (index, total))
    if not whole or not 0 <= index < total:
        raise ValueError(
            f"set_step({index!r}, {total!r}): pass the step's number, counted from 0, and the number of steps, "
            "as integers with 0 <= index < total"
        )
    if handover is not None and not (isinstance(handover, numbers.Integral) and 0 <= handover <= total):
        raise ValueError(f"handover is {handover!r}: pass the second transformer's first step, from 0 to {total}")
    if sigmas is None:
        return NamedStep(int(index), int(total), None, handover)
    try:
        levels = tuple(map(float, sigmas.tolist() if isinstance(sigmas, Tensor) else sigmas))
    except (TypeError, ValueError):
        raise ValueError(f"sigmas is {sigmas!r}: pass the schedule's noise levels, as numbers or a tensor") from None
    if len(levels) != total + 1:
        raise ValueError(f"sigmas has {len(levels)} noise levels: {total} steps need {total + 1}, the last often 0")
    if not is_flow(levels):
        raise ValueError(
            f"sigmas runs from {levels[0]:g} to {levels[-1]:g}: pass the noise levels of a flow schedule, which fall "
            "at every step from at most 1 to 0 or more, and not its timesteps"
        )
    return NamedStep(int(index), int(total), levels, handover)


def is_flow(levels: Sequence[float]) -> bool:
    falls = all(math.isfinite(level) and level > then for level, then in itertools.pairwise(levels))
    return falls and levels[0] <= 1 + 1e-6 and levels[-1] >= 0
