"""One pipeline call, split into encoding, denoising steps and decoding by the pipeline's own progress bar."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from sparse_dit.tools.measuring.timing import clock


@dataclass(frozen=True)
class Stages:
    """Seconds. Encoding is all that precedes the first step, and decoding all that follows the last."""

    encode_s: float
    step_s: tuple[float, ...]
    decode_s: float | None
    """None when the call was stopped before decoding."""
    planned_steps: int


class _Stopped(Exception):
    """Unwinds a pipeline call that has made the steps wanted. No other way out skips decoding in every pipeline."""


def time_stages(
    pipe: Any, device: torch.device, call: Callable[[], object], *, stop_after: int | None = None
) -> Stages:
    """Time `call`, which runs `pipe` once. With `stop_after`, it ends after at most that many steps, undecoded."""
    marks: list[float] = []
    totals: list[int] = []
    open_bar, was_replaced = pipe.progress_bar, "progress_bar" in vars(pipe)

    def end_step() -> None:
        marks.append(clock(device))
        if stop_after is not None and len(marks) - 1 >= min(stop_after, totals[0]):
            raise _Stopped

    @contextmanager
    def timed_bar(*, total: int) -> Iterator[Any]:
        if totals:
            raise ValueError(f"{type(pipe).__name__} denoises in several passes; ask for fewer --frames, to time one")
        totals.append(total)
        with open_bar(total=total) as bar:
            update = bar.update

            def update_and_mark(n: int = 1) -> None:
                update(n)
                end_step()

            bar.update = update_and_mark
            marks.append(clock(device))
            yield bar

    def progress_bar(iterable: Any = None, total: int | None = None) -> Any:
        return open_bar(iterable, total) if total is None or iterable is not None else timed_bar(total=total)

    pipe.progress_bar = progress_bar
    start = clock(device)
    try:
        call()
        decode_s = clock(device) - marks[-1] if marks else None
    except _Stopped:
        decode_s = None
        pipe.maybe_free_model_hooks()
    finally:
        if was_replaced:
            pipe.progress_bar = open_bar
        else:
            del pipe.progress_bar
    if len(marks) < 2:
        raise ValueError(f"the steps of {type(pipe).__name__} cannot be timed, because its progress bar counted none")
    return Stages(marks[0] - start, tuple(b - a for a, b in itertools.pairwise(marks)), decode_s, totals[0])
