"""One pipeline call, split into encoding, denoising steps and decoding by the pipeline's own progress bar."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from sparse_dit.hosts.diffusers.bars import ObservedBar, steps_of
from sparse_dit.hosts.diffusers.sampling import handover_of
from sparse_dit.text.errors import InputError
from sparse_dit.tools.measuring.timing import clock


@dataclass(frozen=True)
class Stages:
    """Seconds. Encoding is all that precedes the first step, and decoding all else that lies outside a step."""

    encode_s: float
    step_s: tuple[float, ...]
    decode_s: float | None
    """None when the call was stopped before decoding."""
    planned_steps: int
    """Of one chunk, where a long video is made in several."""
    handover: int | None = None
    """The step at which a second transformer takes over, as in Wan 2.2."""


class _Stopped(Exception):
    """Unwinds a pipeline call that has made the steps wanted. No other way out skips decoding in every pipeline."""


class _Stopwatch:
    """Listens to each progress bar of one call."""

    def __init__(self, device: torch.device, stop_after: int | None) -> None:
        self._device, self._stop_after = device, stop_after
        self.start = self._mark = clock(device)
        self.encode_s, self.planned_steps = 0.0, 0
        self.step_s: list[float] = []

    def enter(self) -> None:
        self._mark = clock(self._device)
        if not self.step_s:
            self.encode_s = self._mark - self.start
        if self._stop_after == 0:
            raise _Stopped

    def advance(self, steps: int) -> None:
        before, self._mark = self._mark, clock(self._device)
        self.step_s.append(self._mark - before)
        if self._stop_after is not None and len(self.step_s) >= min(self._stop_after, self.planned_steps):
            raise _Stopped

    def end(self) -> None:
        pass


def time_stages(
    pipe: Any, device: torch.device, call: Callable[[], object], *, stop_after: int | None = None
) -> Stages:
    """Time `call`, which runs `pipe` once. With `stop_after`, it ends after at most that many steps, undecoded."""
    open_bar, was_replaced = pipe.progress_bar, "progress_bar" in vars(pipe)
    watch = _Stopwatch(device, stop_after)

    def progress_bar(iterable: Any = None, total: int | None = None) -> Any:
        watch.planned_steps = watch.planned_steps or steps_of(iterable, total) or 0
        return ObservedBar(open_bar(iterable, total), watch)

    pipe.progress_bar = progress_bar
    try:
        call()
        decode_s = clock(device) - watch.start - watch.encode_s - sum(watch.step_s)
    except _Stopped:
        decode_s = None
        pipe.maybe_free_model_hooks()
    finally:
        if was_replaced:
            pipe.progress_bar = open_bar
        else:
            del pipe.progress_bar
    if not watch.step_s and not (stop_after == 0 and watch.planned_steps):
        raise InputError(f"the steps of {type(pipe).__name__} cannot be timed, because its progress bar counted none")
    return Stages(
        watch.encode_s, tuple(watch.step_s), decode_s, watch.planned_steps, handover_of(pipe, watch.planned_steps)
    )
