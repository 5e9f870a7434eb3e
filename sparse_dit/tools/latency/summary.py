"""What the timed runs add up to: medians, speed-ups, attention's share and the ceiling that it sets."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import Any

from sparse_dit.runtime.schedule import Schedule
from sparse_dit.tools.latency.steps import steps_by_kind
from sparse_dit.tools.measuring.baseline import Baseline
from sparse_dit.tools.measuring.timing import Timing

Run = dict[str, Any]

# Two timings of a dense kernel that are closer than this ratio count as the same.
_NOISE = 1.03
_SPARSE_PARTS = ("early_step", "early_ordering_step", "sparse_step", "ordering_step", "reusing_step")
_LISTED = ("early", "sparse", "ordering", "forecast")


def _of_kind(steps: Run, total: int) -> dict[str, set[int]]:
    """Each of `total` steps under the one part of the summary that gives its cost."""
    early, sparse, ordering, forecast = (set(steps[f"{name}_steps"]) for name in _LISTED)
    return {
        "all_pairs_step": set(range(total)) - early - sparse - forecast,
        "early_ordering_step": early & ordering,
        "early_step": early - ordering,
        "ordering_step": sparse & ordering,
        "reusing_step": sparse - ordering,
        "forecast_step": forecast,
    }


def _mean_step(run: Run, steps: Collection[int]) -> float | None:
    # A mean, because a median would leave out the few steps that pay for the ordering.
    return fmean(run["step_s"][step] for step in steps) if steps else None


def _is_whole(run: Run) -> bool:
    return run["decode_s"] is not None


def _parts(run: Run) -> dict[str, float | None]:
    kinds = _of_kind(run, len(run["step_s"])) | {"sparse_step": set(run["sparse_steps"])}
    # As the setting `dense_steps` counts them: with the early steps, even where those are sparse.
    kinds["dense_step"] = kinds["all_pairs_step"] | set(run["early_steps"])
    parts = {part: _mean_step(run, steps) for part, steps in kinds.items()}
    if not _is_whole(run):
        return parts
    stages = {"encoding": run["encode_s"], "denoising": sum(run["step_s"]), "decoding": run["decode_s"]}
    return {**stages, **parts, "total": sum(stages.values())}


def summarise(runs: dict[str, Any], baseline: Baseline, projected: Schedule | None) -> dict[str, Any]:
    """The summary of `runs["dense"]` and `runs["sparse"]`. What was not measured is None.

    `projected` is the schedule of a run to estimate from the timed steps.
    """
    timings = {side: _timings(runs[side]) for side in ("dense", "sparse")}
    dense, sparse = ({part: timing.median_s for part, timing in side.items()} for side in timings.values())
    speedup: dict[str, float] = {part: dense[part] / sparse[part] for part in ("denoising", "total") if part in sparse}
    steps = [part for part in _SPARSE_PARTS if part in sparse]
    speedup |= {part: dense["dense_step"] / sparse[part] for part in steps}

    attention_s = baseline.calls_per_step * baseline.call_s
    share = {"step": attention_s / dense["dense_step"]} if baseline.shape else {}
    if share and "total" in dense:
        share["total"] = share["step"] * dense["denoising"] / dense["total"]
    return {
        **{side: {part: timing.to_dict() for part, timing in parts.items()} for side, parts in timings.items()},
        "peak_memory_bytes": {side: max(run["peak_memory_bytes"] for run in runs[side]) for side in timings},
        "speedup": speedup,
        "attention_share": share,
        "ceiling": {part: 1 / (1 - value) if value < 1 else None for part, value in share.items()},
        "step_speedup_over_best": _over_best(baseline, dense, sparse),
        "projection": projected and _project(projected, runs["sparse"], dense),
    }


def _timings(runs: Sequence[Run]) -> dict[str, Timing]:
    parts = [_parts(run) for run in runs]
    samples = {part: [seconds for each in parts if (seconds := each[part]) is not None] for part in parts[0]}
    return {part: Timing(tuple(seconds)) for part, seconds in samples.items() if seconds}


def _over_best(baseline: Baseline, dense: dict[str, float], sparse: dict[str, float]) -> float | None:
    """A sparse step's speed-up over a dense step on the fastest kernel of all, if the model's own is slower."""
    best_s = baseline.best_call_s
    if baseline.call_s <= _NOISE * best_s or "sparse_step" not in sparse:
        return None
    # The two are timed apart, so noise must not leave a step shorter than its own attention.
    rest_s = max(dense["dense_step"] - baseline.calls_per_step * baseline.call_s, 0)
    return (rest_s + baseline.calls_per_step * best_s) / sparse["sparse_step"]


def _settled(run: Run) -> Run:
    """As if the first dense step and the first sparse one, which check their kernels, were like those after them."""
    step_s, kinds = list(run["step_s"]), _of_kind(run, len(run["step_s"]))
    for part, first in (("all_pairs_step", 0), ("reusing_step", min(run["sparse_steps"], default=0))):
        if first in kinds[part] and len(kinds[part]) > 1:
            step_s[first] = _mean_step(run, kinds[part] - {first})
    return run | {"step_s": step_s}


def _project(schedule: Schedule, runs: Sequence[Run], dense: dict[str, float]) -> dict[str, Any] | None:
    """A run on `schedule`, from the parts of the sparse `runs`. None if they skipped nothing."""
    stats, settled = runs[0]["stats"], list(map(_settled, runs))
    sparse = {part: timing.median_s for part, timing in _timings(settled).items()}
    once_s = median(sum(run["step_s"]) - sum(other["step_s"]) for run, other in zip(runs, settled, strict=True))
    if not stats["sparse_calls"] and "forecast_step" not in sparse:
        return None
    # A sampler may turn out not to be forecastable only once it runs.
    schedule = replace(schedule, may_skip="forecast_step" in sparse)
    total, steps = schedule.total or 1, steps_by_kind(schedule, stats["method"])
    costs = _step_costs(dense["dense_step"], sparse)
    ends_s = dense.get("encoding", 0) + dense.get("decoding", 0)
    dense_s = ends_s + total * dense["dense_step"]
    sparse_s = ends_s + once_s + sum(len(found) * costs[part] for part, found in _of_kind(steps, total).items())
    return {
        "steps": total,
        **{name: len(found) for name, found in steps.items()},
        "covers": "total" if "total" in dense else "denoising",
        "dense_s": dense_s,
        "sparse_s": sparse_s,
        "speedup": dense_s / sparse_s,
    }


def _step_costs(stock_s: float, timed: dict[str, float]) -> dict[str, float]:
    """Seconds for each kind of step. One that was not timed is charged as the next dearer kind."""
    costs = {"all_pairs_step": timed.get("all_pairs_step", stock_s)}
    costs["early_ordering_step"] = timed.get("early_ordering_step", timed.get("early_step", costs["all_pairs_step"]))
    costs["early_step"] = timed.get("early_step", costs["early_ordering_step"])
    costs["reusing_step"] = timed.get("reusing_step", timed.get("ordering_step", costs["early_step"]))
    # Ordering the tokens takes as long at any sparsity.
    ordering_s = max(costs["early_ordering_step"] - costs["early_step"], 0)
    costs["ordering_step"] = timed.get("ordering_step", costs["reusing_step"] + ordering_s)
    return costs | {"forecast_step": timed.get("forecast_step", costs["all_pairs_step"])}
