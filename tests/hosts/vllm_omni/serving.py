"""A worker with the plug-in switched on, in the real host or the fake."""

import contextlib
import importlib.util
import logging
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import yaml
from scenarios import GRID, SETTINGS

from sparse_dit.hosts.vllm_omni import VARIABLE, register

needs_vllm_omni = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("vllm_omni", "cpu_platform"))),
    reason="needs vLLM-Omni, and stand_ins on PYTHONPATH: see docs/vllm-omni.md",
)


class Cancelled(Exception):
    pass


@contextlib.contextmanager
def switched_on(host, names, register=register):
    runner = host.DiffusionModelRunner
    with mock.patch.dict(os.environ, {VARIABLE: names}), mock.patch.object(runner, "load_model", runner.load_model):
        register()
        yield


@contextlib.contextmanager
def logged():
    """The records that the plug-in logs."""
    records, handler, logger = [], logging.Handler(), logging.getLogger("vllm_omni.sparse_dit")
    handler.emit, level = records.append, logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield records
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


class Worker:
    def __init__(self, host, model, stock=False, cache_backend="none", **settings):
        self.host, self.stats = host, None
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "settings.yaml")
            path.write_text(yaml.safe_dump(SETTINGS | settings))
            with switched_on(host, "" if stock else str(path)):
                self.pipeline = host.load(model, cache_backend)

    def generate(self, *requests, grid=GRID, **options):
        """The latents of a batch. Its stats, as logged, go to `stats`."""
        with logged() as records:
            latents = self.host.generate(self.pipeline, requests, grid, **options)
        self.stats = records[-1].stats if records else None
        return latents

    def serve(self, request):
        """Wan's latents after the request's last step, at which it is cancelled if that is short of the total."""
        step, made = self.pipeline.scheduler_step_maybe_with_cfg, []

        def step_or_cancel(*arguments):
            made.append(step(*arguments))
            if len(made) == len(request.steps) < request.total:
                raise Cancelled
            return made[-1]

        watching = mock.patch.object(self.pipeline, "scheduler_step_maybe_with_cfg", step_or_cancel)
        with watching, contextlib.suppress(Cancelled):
            self.generate(request)
        return made[-1]

    def start(self, request):
        return self.host.start(self.pipeline, request, GRID)

    def step(self, *states):
        """One turn of step execution."""
        with self.host.context(self.pipeline):
            velocities = self.pipeline.denoise_step(None, states=states)
            for state, velocity in zip(states, velocities.split([len(each.latents) for each in states]), strict=True):
                self.pipeline.step_scheduler(state, velocity)

    def take_turns(self, requests, turns):
        """As `scenarios.Server.take_turns`, under step execution."""
        states, steps = list(map(self.start, requests)), [iter(request.steps) for request in requests]
        for turn in turns:
            states[turn].step_index = next(steps[turn])
            self.step(states[turn])
        return [state.latents for state in states]
