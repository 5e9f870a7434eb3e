"""Dense against sparse latency: alternating trials of one pipeline."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from typing import Any

from sparse_dit.config import SparseConfig
from sparse_dit.runtime.schedule import Schedule
from sparse_dit.tools.latency.steps import one_of_each, steps_by_kind
from sparse_dit.tools.latency.summary import summarise
from sparse_dit.tools.measuring.baseline import Baseline
from sparse_dit.tools.measuring.runner import Runner
from sparse_dit.tools.measuring.stacks import compile_blocks, compiled_graphs
from sparse_dit.tools.measuring.timing import peak_memory
from sparse_dit.tools.output.environment import environment

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Protocol:
    repeats: int
    modes: tuple[str, ...]
    """"eager", "compiled", or both in that order: compiling cannot be undone."""
    per_step: int | None = None
    """Time this many steps of each side, in place of whole clips."""
    warmup_blocks: int | None = None
    project_steps: int | None = None
    """Also estimate a run of this many steps."""
    random_weights: bool = False


def measure_latency(
    runner: Runner, configs: Mapping[SparseConfig, str], protocol: Protocol, announce: Callable[[str], None]
) -> Iterator[tuple[SparseConfig, dict[str, Any]]]:
    """Yield a config and its results so far, whenever a trial adds to them. They are `complete` in its last.

    `configs` gives each a name. They share the dense trials.
    """
    announce("finding the fastest dense kernel")
    baseline = runner.baseline(protocol.warmup_blocks)
    results = {config: _no_trials_yet(runner, config, protocol, baseline) for config in configs}
    schedules = {config: runner.schedule(config) for config in configs}
    projected = {} if protocol.per_step is None else schedules
    if protocol.project_steps is not None:
        projected = {config: runner.schedule(config, protocol.project_steps) for config in configs}

    def trial(title: str, schedule: Schedule | None) -> dict[str, Any]:
        announce(title)
        made = _timed_trial(runner, schedule, protocol)
        if made["compiled_during_run"]:
            announce("torch.compile worked during that trial, so it is made again")
            return _timed_trial(runner, schedule, protocol)
        return made

    with baseline.use():
        for mode in protocol.modes:
            announce(f"{mode}: warming up")
            if mode == "compiled":
                compile_blocks(runner.pipe)
            dense: list[dict[str, Any]] = []
            for config in configs:
                runner.warm_up_sparse(config, protocol.warmup_blocks)
                results[config]["modes"][mode] = {"dense": dense, "sparse": [], "summary": None}
            runner.warm_up_dense(decode=protocol.per_step is None, blocks=protocol.warmup_blocks)
            # The sides alternate, so that a card that heats up slows both alike.
            for repeat in range(1, protocol.repeats + 1):
                count = f"trial {repeat} of {protocol.repeats}"
                dense.append(trial(f"{mode}: dense {count}", None))
                yield from results.items()
                for config, name in configs.items():
                    trials = results[config]["modes"][mode]
                    trials["sparse"].append(trial(f"{mode}: sparse {count}, {name}", schedules[config]))
                    trials["summary"] = summarise(trials, baseline, projected.get(config))
                    results[config]["complete"] = mode == protocol.modes[-1] and repeat == protocol.repeats
                    yield config, results[config]


def _no_trials_yet(runner: Runner, config: SparseConfig, protocol: Protocol, baseline: Baseline) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "command": "latency",
        "complete": False,
        "environment": environment(runner.device),
        "generation": {**runner.request.to_dict(), "offload": runner.request.offload},
        "protocol": asdict(protocol),
        "config": config.to_dict(),
        "baseline": asdict(baseline),
        "modes": {},
    }


def _timed_trial(runner: Runner, schedule: Schedule | None, protocol: Protocol) -> dict[str, Any]:
    """One timed run of the stock pipeline, or of the sparse one if there is a `schedule`."""
    steps = protocol.per_step
    if schedule and steps is not None:
        config, steps = one_of_each(schedule, steps)
        schedule = replace(schedule, config=config)
    # What the last trial left in reference cycles would count towards this one's peak.
    gc.collect()
    graphs = compiled_graphs()
    with nullcontext() if schedule is None else runner.sparse(schedule.config) as processor:
        with peak_memory(runner.device) as memory:
            stages = runner.run(stop_after=steps)
        stats = None if processor is None else processor.stats().to_dict()
    kinds = steps_by_kind(Schedule(SparseConfig(), None), None)
    if schedule and stats:
        kinds = steps_by_kind(replace(schedule, may_skip=stats["forecast_passes"] > 0), stats["method"])
    # Each chunk of a long video has the same schedule.
    timed = {step: step % stages.planned_steps for step in range(len(stages.step_s))}
    return {
        **asdict(stages),
        **{kind: [step for step, in_chunk in timed.items() if in_chunk in found] for kind, found in kinds.items()},
        "peak_memory_bytes": memory.peak_bytes,
        "compiled_during_run": compiled_graphs() > graphs,
        "stats": stats,
    }
