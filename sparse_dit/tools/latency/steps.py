"""The kinds of step that differ in cost, and a short run that has one of each."""

from __future__ import annotations

from dataclasses import replace

from sparse_dit.config import SparseConfig
from sparse_dit.runtime.route import skips_blocks
from sparse_dit.runtime.schedule import Schedule


def steps_by_kind(schedule: Schedule, method: str | None) -> dict[str, list[int]]:
    """The steps that are not dense. `method` is that of the run's sparse calls, or None if it made none.

    An ordering step is also an early or a sparse one.
    """
    computed = schedule.computed_sparse_steps if method else []
    full = schedule.config.sparse_steps(schedule.total or 1)
    return {
        "early_steps": [step for step in computed if step not in full],
        "sparse_steps": [step for step in computed if step in full],
        "ordering_steps": schedule.renewals() if method == "clustered" else [],
        "forecast_steps": sorted(schedule.skipped),
    }


def one_of_each(schedule: Schedule, count: int) -> tuple[SparseConfig, int]:
    """Settings, and how many of the run's first steps to time under them.

    Those are the early steps, where they differ from stock ones, then `count` or more sparse ones, then a forecast.
    """
    config, total = schedule.config, schedule.total or 1
    early = 0
    if config.dense_steps and skips_blocks(config):
        # The first step of each kind checks its kernels or chooses blocks, so the second stands for the others.
        early = 2 if config.early_sparsity or config.precision != "native" else 0
        count = max(count, 2) if config.early_sparsity else count
    config, computed = config.replace(dense_steps=early, dense_last_steps=0, skip_steps=0), early + count
    if not schedule.skipped:
        return config, computed
    # As many are skipped as in the real run, since the break-even length depends on the number computed.
    spare = sorted(replace(schedule, config=config.replace(skip_steps=range(min(computed, total - 1), total))).skipped)
    if not spare:
        return schedule.config, total
    return config.replace(skip_steps=spare[: len(schedule.skipped)]), spare[0] + 1
