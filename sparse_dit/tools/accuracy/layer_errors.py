"""The error that each sparse or 8-bit attention call adds by itself, by layer and step."""

from __future__ import annotations

from typing import Any

from sparse_dit.config import SparseConfig
from sparse_dit.runtime.error import measuring_every_step
from sparse_dit.tools.measuring.runner import Runner


def measure_layers(runner: Runner, config: SparseConfig) -> list[dict[str, Any]]:
    """Denoise once, and give the run's own measurements of its error: one for each layer in each step."""
    with runner.sparse(config) as processor, measuring_every_step():
        runner.run(stop_after=runner.request.steps)
    return [
        {"layer": layer, "name": name, "step": step, "error": error}
        for layer, name, step, error in sorted(processor.stats().measurements)
    ]
