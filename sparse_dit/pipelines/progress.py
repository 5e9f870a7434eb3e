"""Takes the step from the pipeline's progress bar.

It is the one source that is right in every pipeline: counting calls fails under guidance and caches, schedulers keep
their index in different ways or not at all, and timestep values depend on the schedule.
"""

import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from sparse_dit.pipelines.run import Clock, Run

_FOLLOWERS = "_sparse_dit_followers"


class BarWatcher:
    """Stands in for one pipeline's `progress_bar` method, and starts a run with each bar."""

    def __init__(self, pipe: Any, clock: Clock, on_start: Callable[[Any, Clock], None]) -> None:
        previous = vars(pipe).get("progress_bar")
        if isinstance(previous, BarWatcher):
            previous.remove()
        self._pipe, self._on_start = pipe, on_start
        self._clock: Clock | None = clock
        self._overridden = vars(pipe).get("progress_bar")
        pipe.progress_bar = self

    def __call__(self, iterable: Any = None, total: int | None = None, **options: Any) -> Any:
        given = {name: value for name, value in (("iterable", iterable), ("total", total)) if value is not None}
        method = self._overridden or type(self._pipe).progress_bar.__get__(self._pipe)
        bar = method(**given, **options)
        steps = len(iterable) if hasattr(iterable, "__len__") else total
        if not steps or self._clock is None:
            return bar
        self._on_start(self._pipe, self._clock)
        run = self._clock.begin(steps, branches=_branches(self._pipe))
        run.watched = True
        return _Bar(bar, _Steps(self._clock, run))

    def remove(self) -> None:
        # If someone has wrapped us in turn, we stay in their chain and pass bars through.
        self._clock = None
        if vars(self._pipe).get("progress_bar") is not self:
            return
        if self._overridden is None:
            del self._pipe.progress_bar
        else:
            self._pipe.progress_bar = self._overridden


class _Steps:
    """Moves a run along. The updates are counted here, because a disabled tqdm does not count them."""

    def __init__(self, clock: Clock, run: Run) -> None:
        self._clock, self._run, self._done = clock, run, run.index

    def advance(self, steps: int) -> None:
        self._done += steps
        if not self._run.by_hand:
            self._run.seek(self._done)

    def end(self) -> None:
        self._clock.end(self._run)


class _Bar:
    """A progress bar that also moves a run along, however the pipeline uses it."""

    def __init__(self, bar: Any, steps: _Steps) -> None:
        self._bar = self._entered = bar
        self._steps = steps

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entered, name)

    def __enter__(self) -> "_Bar":
        self._entered = self._bar.__enter__()
        return self

    def __exit__(self, *error: object) -> Any:
        self._steps.end()
        return self._bar.__exit__(*error)

    def __len__(self) -> int:
        return len(self._bar)

    def __iter__(self) -> Iterator[Any]:
        try:
            for item in self._bar:
                yield item
                self._steps.advance(1)
        finally:
            self._steps.end()

    def update(self, n: int = 1) -> Any:
        self._steps.advance(n)
        return self._entered.update(n)

    def close(self) -> None:
        self._steps.end()
        self._entered.close()


def join_calling_pipeline(clock: Clock) -> None:
    """Follow the bar of the pipeline that is calling the transformer, if no `BarWatcher` has announced it.

    That is a pipeline which shares the transformer (`from_pipe`), or a modular one, whose bar belongs to a loop block.
    """
    frame = None if clock.run.watched else _denoising_loop()
    if frame is None:
        return
    variables = frame.f_locals
    bar = variables["progress_bar"]
    if isinstance(bar, _Bar):
        bar = bar._entered
    followers = vars(bar).setdefault(_FOLLOWERS, [])
    if clock in followers:
        return
    followers.append(clock)
    if clock.run.by_hand and clock.run.passes == 0:
        return
    # A second transformer with a processor of its own first runs midway, where only the loop's counter tells the step.
    counter = variables.get("i") if _is_stock(frame.f_globals.get("__name__", "")) else None
    index = bar.n or (counter if isinstance(counter, int) else 0)
    steps = _Steps(clock, clock.begin(bar.total, min(index, bar.total - 1), _branches(variables["self"])))
    update, close = bar.update, bar.close

    def update_and_advance(n: int = 1) -> Any:
        steps.advance(n)
        return update(n)

    def close_and_end() -> None:
        steps.end()
        close()

    bar.update, bar.close = update_and_advance, close_and_end


def _denoising_loop() -> FrameType | None:
    """The nearest caller that is a method of a pipeline or a block, with an open bar in `progress_bar`."""
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if "progress_bar" in code.co_varnames or "progress_bar" in code.co_cellvars:
            owner, bar = frame.f_locals.get("self"), frame.f_locals.get("progress_bar")
            if hasattr(owner, "set_progress_bar_config") and getattr(bar, "total", None) and hasattr(bar, "n"):
                return frame
        frame = frame.f_back
    return None


def _branches(pipe: Any) -> int | None:
    """How many guidance branches a pipeline runs, or None where we cannot know how it arranges its batch."""
    if not hasattr(pipe, "register_modules") or not _is_stock(type(pipe).__call__.__module__):
        return None
    guided = getattr(pipe, "do_classifier_free_guidance", None)
    if guided is None:
        guided = (getattr(pipe, "guidance_scale", None) or 0) > 1
    return 1 + bool(guided) + bool(getattr(pipe, "do_perturbed_attention_guidance", False))


def _is_stock(module: str) -> bool:
    return module.startswith("diffusers.")
