"""Which steps to compute, given how many.

The rule follows the schedules that LeMiCa and MeanCache searched out on Wan 2.1 and HunyuanVideo. Those spend about
half of their steps on an unbroken opening, leave their longest gaps past the middle, and close up at the end.
"""

import functools

import numpy as np

SHIFT = 5.0
"""The rule is written in the time of a flow schedule with this shift. Others map to it by their noise levels."""
EARLY_POWER, LATE_POWER = 1.55, 0.925
"""At time t, which falls from 1 to 0, gaps are in proportion to (1 - t) ** EARLY_POWER * t ** LATE_POWER."""


@functools.lru_cache(maxsize=64)
def place_steps(total: int, count: int, forced: frozenset[int], sigmas: tuple[float, ...] | None) -> frozenset[int]:
    """`count` of `total` steps, the `forced` among them, spaced so that each gap carries a like share of the risk.

    `forced` holds the first step and the last. Without `sigmas`, the schedule is taken to have the rule's own shift.
    """
    risk_before = np.concatenate([[0.0], np.cumsum(_risks(total, sigmas))])[:total]
    steps, forced_before = np.arange(total), np.cumsum(np.isin(np.arange(total), list(forced)))
    # A gap from row to column must go forward, and pass over no forced step.
    is_gap = (steps[:, None] < steps) & (forced_before[:, None] == np.roll(forced_before, 1))
    gap_cost = np.where(is_gap, (risk_before - risk_before[:, None]) ** 2, np.inf)
    cost, came_from = np.where(steps == 0, 0.0, np.inf), []
    for _ in range(min(max(count, len(forced)), total) - 1):
        options = cost[:, None] + gap_cost
        came_from.append(options.argmin(0))
        cost = options.min(0)
    chosen = [total - 1]
    for previous in reversed(came_from):
        chosen.append(int(previous[chosen[-1]]))
    return frozenset(chosen)


def _risks(total: int, sigmas: tuple[float, ...] | None) -> np.ndarray:
    """For each step, how much of a gap's allowance it uses up."""
    if sigmas is None:
        times = np.linspace(1, 0, total + 1)
    else:
        levels = np.array(sigmas)
        times = levels / (SHIFT - (SHIFT - 1) * levels)
    middles = ((times[:-1] + times[1:]) / 2).clip(1e-4, 1 - 1e-4)
    return -np.diff(times) / ((1 - middles) ** EARLY_POWER * middles**LATE_POWER)
