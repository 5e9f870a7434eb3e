"""Whether a run's sparse steps were faster than its dense ones. The device keeps the times until they are asked for."""

import itertools
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

NOISE = 1.05


class Mark(NamedTuple):
    moment: Any
    """A device's event, or on a CPU the clock's seconds."""
    calls: int
    sparse_calls: int
    asides: list[tuple[Any, Any]]
    """The start and the end of each stretch of the step that is not to be timed."""


class StepTimer:
    """Whole steps are timed, because most dense calls go to the model's own attention, out of our sight."""

    def __init__(self) -> None:
        self.device: torch.device | None = None
        self._marks: list[Mark] = []

    def mark(self, calls: int, sparse_calls: int) -> None:
        """A step begins, after so many calls."""
        if self.device is not None:
            self._marks.append(Mark(_now(self.device), calls, sparse_calls, []))

    @contextmanager
    def aside(self) -> Iterator[None]:
        """What is done within it is no part of the step's time."""
        if self.device is None:
            yield
            return
        start = _now(self.device)
        yield
        self._marks[-1].asides.append((start, _now(self.device)))

    def slowdown(self) -> float | None:
        """How many times as long the sparse steps took, call for call; None unless that is clearly more than once."""
        steps = [(start, stop) for start, stop in itertools.pairwise(self._marks) if stop.calls > start.calls]
        dense = [_seconds_a_call(*step) for step in steps if step[1].sparse_calls == step[0].sparse_calls]
        # The first sparse step may have compiled the kernels, which later runs do not.
        sparse = [_seconds_a_call(*step) for step in steps if step[1].sparse_calls > step[0].sparse_calls][1:]
        if not dense or not sparse:
            return None
        ratio = statistics.fmean(sparse) / max(statistics.median_low(dense), 1e-9)
        return ratio if ratio > NOISE else None


def _now(device: torch.device) -> Any:
    if device.type not in ("cuda", "npu", "mps"):
        return time.perf_counter()
    module = torch.get_device_module(device)
    event = module.Event(enable_timing=True)
    event.record(*[] if device.type == "mps" else [module.current_stream(device)])
    return event


def _seconds_a_call(start: Mark, stop: Mark) -> float:
    seconds = _seconds(start.moment, stop.moment) - sum(_seconds(*aside) for aside in start.asides)
    return seconds / (stop.calls - start.calls)


def _seconds(start: Any, stop: Any) -> float:
    if isinstance(stop, float):
        return stop - start
    stop.synchronize()
    return start.elapsed_time(stop) / 1000
