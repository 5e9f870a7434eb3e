"""Wall-clock time and peak memory on CUDA, NPU, MPS and CPU."""

from __future__ import annotations

import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import psutil
import torch

_POLL_INTERVAL_S = 0.01


def synchronize(device: torch.device | str) -> None:
    """Wait until `device` has finished everything queued on it."""
    device = torch.device(device)
    if device.type == "mps":
        torch.mps.synchronize()
    elif device.type != "cpu":
        getattr(torch, device.type).synchronize(device)


def clock(device: torch.device | str) -> float:
    """Seconds on a monotonic clock, read once `device` is idle."""
    synchronize(device)
    return time.perf_counter()


@dataclass(frozen=True)
class Timing:
    """Repeated measurements of one thing, in seconds."""

    samples_s: tuple[float, ...]

    @property
    def median_s(self) -> float:
        return statistics.median(self.samples_s)

    @property
    def spread(self) -> float | None:
        """The range of the samples as a share of their median. One sample has none."""
        if len(self.samples_s) < 2 or self.median_s == 0:
            return None
        return (max(self.samples_s) - min(self.samples_s)) / self.median_s

    def to_dict(self) -> dict[str, Any]:
        return {"median_s": self.median_s, "spread": self.spread, "samples_s": list(self.samples_s)}


def measure(
    function: Callable[[], object], device: torch.device | str, *, warmup: int = 1, repeats: int = 5, calls: int = 1
) -> Timing:
    """Seconds per call of `function`, after `warmup` untimed calls.

    Each of the `repeats` samples averages `calls` calls queued back to back. Raise `calls` for a function so short that
    launching it and waiting for it would otherwise count for much.
    """
    if repeats < 1 or calls < 1:
        raise ValueError(f"repeats and calls must be 1 or more, got {repeats} and {calls}")
    for _ in range(warmup):
        function()
    samples = []
    for _ in range(repeats):
        start = clock(device)
        for _ in range(calls):
            function()
        samples.append((clock(device) - start) / calls)
    return Timing(tuple(samples))


@dataclass
class MemoryUse:
    """Bytes in use when a block began, and the most at any time within it."""

    start_bytes: int
    peak_bytes: int


@contextmanager
def peak_memory(device: torch.device | str) -> Iterator[MemoryUse]:
    """Track memory over a block; read the result after it ends. Blocks must not nest.

    On CUDA and NPU this is the allocator's exact count of tensor memory. MPS and the CPU keep no peak, so a thread
    polls them and can miss a brief one. The CPU's figure is the whole process's resident memory.
    """
    device = torch.device(device)
    synchronize(device)
    if device.type in ("cpu", "mps"):
        process = psutil.Process()
        read = torch.mps.current_allocated_memory if device.type == "mps" else lambda: process.memory_info().rss
        with _polled(read) as use:
            yield use
        return
    allocator = getattr(torch, device.type)
    allocator.reset_peak_memory_stats(device)
    start = allocator.memory_allocated(device)
    use = MemoryUse(start, start)
    yield use
    use.peak_bytes = allocator.max_memory_allocated(device)


@contextmanager
def _polled(read: Callable[[], int]) -> Iterator[MemoryUse]:
    start = read()
    use = MemoryUse(start, start)
    finished = threading.Event()

    def poll() -> None:
        while not finished.wait(_POLL_INTERVAL_S):
            use.peak_bytes = max(use.peak_bytes, read())

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield use
    finally:
        finished.set()
        thread.join()
        use.peak_bytes = max(use.peak_bytes, read())
