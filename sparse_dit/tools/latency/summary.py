"""What the timed runs add up to: medians, speed-ups, attention's share and the ceiling that it sets."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from sparse_dit.config import SparseConfig
from sparse_dit.runtime.schedule import Schedule
from sparse_dit.tools.measuring.baseline import Baseline
from sparse_dit.tools.measuring.timing import Timing

Run = dict[str, Any]

# Two timings of a dense kernel that are closer than this ratio count as the same.
_NOISE = 1.03


def schedule(
    config: SparseConfig, method: str | None, total: int, handover: int | None = None
) -> tuple[list[int], list[int]]:
    """The sparse steps of a run of `total`, and those of them that also order the tokens.

    A second transformer, which takes over at step `handover`, makes a first order of its own.
    """
    sparse = config.sparse_steps(total)
    orders = Schedule(config, total, handover=handover).renewals() if method == "clustered" else []
    return list(sparse), [step for step in orders if step in sparse]


def _mean_step(run: Run, steps: Sequence[int]) -> float | None:
    # A mean, because a median would leave out the few steps that pay for the ordering.
    return fmean(run["step_s"][step] for step in steps) if steps else None


def _is_whole(run: Run) -> bool:
    return run["decode_s"] is not None


_PARTS: dict[str, Callable[[Run], float | None]] = {
    "encoding": lambda run: run["encode_s"] if _is_whole(run) else None,
    "denoising": lambda run: sum(run["step_s"]) if _is_whole(run) else None,
    "dense_step": lambda run: _mean_step(run, [s for s in range(len(run["step_s"])) if s not in run["sparse_steps"]]),
    "sparse_step": lambda run: _mean_step(run, run["sparse_steps"]),
    "ordering_step": lambda run: _mean_step(run, run["ordering_steps"]),
    "reusing_step": lambda run: _mean_step(run, [s for s in run["sparse_steps"] if s not in run["ordering_steps"]]),
    "decoding": lambda run: run["decode_s"],
    "total": lambda run: run["encode_s"] + sum(run["step_s"]) + run["decode_s"] if _is_whole(run) else None,
}


def summarise(
    runs: dict[str, Any], baseline: Baseline, config: SparseConfig, project_steps: int | None
) -> dict[str, Any]:
    """The summary of `runs["dense"]` and `runs["sparse"]`. What was not measured is None."""
    timings = {side: _timings(runs[side]) for side in ("dense", "sparse")}
    dense, sparse = ({part: timing.median_s for part, timing in side.items()} for side in timings.values())
    first = runs["sparse"][0]
    speedup: dict[str, float] = {part: dense[part] / sparse[part] for part in ("denoising", "total") if part in sparse}
    steps = [part for part in ("sparse_step", "ordering_step", "reusing_step") if part in sparse]
    speedup |= {part: dense["dense_step"] / sparse[part] for part in steps}

    attention_s = baseline.calls_per_step * baseline.call_s
    share = {"step": attention_s / dense["dense_step"]} if baseline.shape else {}
    if share and "total" in dense:
        share["total"] = share["step"] * dense["denoising"] / dense["total"]
    total_steps = project_steps or (None if _is_whole(first) else first["planned_steps"])
    return {
        **{side: {part: timing.to_dict() for part, timing in parts.items()} for side, parts in timings.items()},
        "peak_memory_bytes": {side: max(run["peak_memory_bytes"] for run in runs[side]) for side in timings},
        "speedup": speedup,
        "attention_share": share,
        "ceiling": {part: 1 / (1 - value) if value < 1 else None for part, value in share.items()},
        "step_speedup_over_best": _over_best(baseline, dense, sparse),
        "projection": _project(config, first, total_steps, dense, sparse) if total_steps else None,
    }


def _timings(runs: Sequence[Run]) -> dict[str, Timing]:
    samples = {part: [s for run in runs if (s := read(run)) is not None] for part, read in _PARTS.items()}
    return {part: Timing(tuple(seconds)) for part, seconds in samples.items() if seconds}


def _over_best(baseline: Baseline, dense: dict[str, float], sparse: dict[str, float]) -> float | None:
    """A sparse step's speed-up over a dense step on the fastest kernel of all, if the model's own is slower."""
    best_s = baseline.best_call_s
    if baseline.call_s <= _NOISE * best_s or "sparse_step" not in sparse:
        return None
    # The two are timed apart, so noise must not leave a step shorter than its own attention.
    rest_s = max(dense["dense_step"] - baseline.calls_per_step * baseline.call_s, 0)
    return (rest_s + baseline.calls_per_step * best_s) / sparse["sparse_step"]


def _project(
    config: SparseConfig, run: Run, total: int, dense: dict[str, float], sparse: dict[str, float]
) -> dict[str, Any] | None:
    """A run of `total` steps, from the measured parts. An ordering step stands in for a reusing one never timed."""
    if "sparse_step" not in sparse:
        return None
    handover = run.get("handover") and round(run["handover"] * total / run["planned_steps"])
    sparse_steps, orders = map(len, schedule(config, run["stats"]["method"], total, handover))
    ends_s = dense.get("encoding", 0) + dense.get("decoding", 0)
    dense_s = ends_s + total * dense["dense_step"]
    sparse_s = (
        ends_s
        + (total - sparse_steps) * sparse.get("dense_step", dense["dense_step"])
        + orders * sparse.get("ordering_step", sparse["sparse_step"])
        + (sparse_steps - orders) * sparse.get("reusing_step", sparse["sparse_step"])
    )
    return {
        "steps": total,
        "sparse_steps": sparse_steps,
        "ordering_steps": orders,
        "covers": "total" if "total" in dense else "denoising",
        "dense_s": dense_s,
        "sparse_s": sparse_s,
        "speedup": dense_s / sparse_s,
    }
