"""Takes the step from the pipeline's progress bar.

It is the one source that is right in every pipeline: counting calls fails under guidance and caches, schedulers keep
their index in different ways or not at all, and timestep values depend on the schedule.
"""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from sparse_dit.hosts.diffusers.bars import ObservedBar, steps_of
from sparse_dit.hosts.diffusers.sampling import Sampling
from sparse_dit.runtime.scopes import Scope, caller_of, find_caller, frames, innermost

_LOOP = "_sparse_dit_loop"
_NOTES = "_sparse_dit_notes"


class Loop(Scope):
    """The denoising loop under one progress bar. Its updates are counted here, as a disabled tqdm counts none."""

    def __init__(self, pipe: Any, total: int, done: int = 0, watcher: "BarWatcher | None" = None) -> None:
        super().__init__()
        self.total, self.done, self.watcher = total, done, watcher
        self.branches = _branches(pipe)
        """How many guidance branches the pipeline runs, if it is one of diffusers' own."""
        self.per_batch: int | None = None
        """The samples that its batch cycles through, where that is known."""
        self.pipe = weakref.ref(pipe)
        self.sampling = Sampling()
        """Read at the start of each chunk: all of it if steps are to be skipped, and otherwise the handover."""
        self.is_entered = False
        """Entered by `with` or iterated, so that whatever runs until it ends runs inside it."""
        self.chunk_steps: int | None = None
        self.followers: dict[Any, Any] = {}
        self.on_end: list[Callable[[], None]] = []
        _OPEN_LOOPS[self.opened_at] = weakref.ref(self)

    def position(self) -> tuple[int, int, int]:
        """The chunk, the step within it, and the steps that it has."""
        steps = self.chunk_steps or self.total
        chunk, index = divmod(min(self.done, self.total - 1), steps)
        return chunk, index, steps

    def enter(self) -> None:
        self.is_entered, self.caller = True, find_caller()

    def advance(self, steps: int) -> None:
        self.done += steps

    def end(self) -> None:
        _OPEN_LOOPS.pop(self.opened_at, None)
        endings, self.on_end, self.followers = self.on_end, [], {}
        for ending in endings:
            ending()


_OPEN_LOOPS: dict[int, weakref.ref[Loop]] = {}
"""Oldest first. Weak, so that a bar that is dropped without being closed goes away."""


def current_loop(blocks: Sequence[Scope] = ()) -> Loop | None:
    """The innermost denoising loop that the caller is in; None if there is none, or one of `blocks` lies inside it."""
    _find_calling_pipeline()
    loops = []
    for number, reference in _OPEN_LOOPS.copy().items():
        if (loop := reference()) is None:
            _OPEN_LOOPS.pop(number, None)
        else:
            loops.append(loop)
    if (scope := innermost([*loops, *blocks])) is not None:
        return scope if isinstance(scope, Loop) else None
    # The bar's function is not among the callers if it only hands the steps out, or has left the bar to them.
    own = [loop for loop in loops if loop.thread == threading.get_ident()]
    # One that is updated by hand counts too, unless it is only held by a failed pipeline call's traceback.
    own = [loop for loop in own if loop.is_entered] or [loop for loop in own if loop.chunk_steps is None]
    return own[-1] if own else None


def notes_of_pipeline_call() -> dict[Any, Any]:
    """A dict that lasts as long as the nearest pipeline call among the callers."""
    for frame in frames():
        if frame.f_code.co_name == "__call__" and _is_pipeline(frame.f_locals.get("self")):
            return frame.f_locals.setdefault(_NOTES, {})
    return {}


class BarWatcher:
    """Takes the place of one pipeline's `progress_bar` method, and starts a loop with each bar."""

    def __init__(self, pipe: Any, owner: Any, on_start: Callable[[Any, Any], None], overridden: Any) -> None:
        self.pipe, self.owner, self._on_start = pipe, owner, on_start
        self.overridden = overridden
        """What the pipeline instance had as its `progress_bar`, if anything."""

    def install(self) -> None:
        previous = vars(self.pipe).get("progress_bar")
        if isinstance(previous, BarWatcher):
            previous.remove()
        self.overridden, self.pipe.progress_bar = vars(self.pipe).get("progress_bar"), self

    def __call__(self, iterable: Any = None, total: int | None = None, **options: Any) -> Any:
        given = {name: value for name, value in (("iterable", iterable), ("total", total)) if value is not None}
        method = self.overridden or type(self.pipe).progress_bar.__get__(self.pipe)
        bar = method(**given, **options)
        steps = steps_of(iterable, total)
        if not steps or self.owner is None:
            return bar
        self._on_start(self.pipe, self.owner)
        loop = Loop(self.pipe, steps, watcher=self)
        # A generator may pause with its bar open, and go on in another thread.
        loop.caller = caller if (caller := find_caller()).can_pause else None
        observed = ObservedBar(bar, loop)
        setattr(observed, _LOOP, loop)
        return observed

    @property
    def is_installed(self) -> bool:
        return self.owner is not None

    def remove(self) -> None:
        # If someone has wrapped us in turn, we stay in their chain and pass bars through.
        self.owner = None
        if vars(self.pipe).get("progress_bar") is not self:
            return
        if self.overridden is None:
            del self.pipe.progress_bar
        else:
            self.pipe.progress_bar = self.overridden


def _find_calling_pipeline() -> None:
    """Follow the bar that the nearest method of a pipeline or a block among the callers has in `progress_bar`."""
    for frame in frames():
        code = frame.f_code
        if "progress_bar" not in code.co_varnames and "progress_bar" not in code.co_cellvars:
            continue
        variables = frame.f_locals
        pipe: Any = variables.get("self")
        bar: Any = variables.get("progress_bar")
        if not _is_pipeline(pipe):
            continue
        loop = getattr(bar, _LOOP, None)
        if loop is None and getattr(bar, "total", None) and hasattr(bar, "n"):
            # A second transformer with a processor of its own first runs midway, where only `i` tells the step.
            counter = variables.get("i") if _is_stock(frame.f_globals.get("__name__", "")) else None
            # A block of a modular pipeline has no parts of its own.
            owner = variables["components"] if _is_pipeline(variables.get("components")) else pipe
            loop = _follow_unwatched(owner, bar, bar.n or (counter if isinstance(counter, int) else 0))
        if loop is not None:
            loop.chunk_steps = loop.chunk_steps or _chunk_steps(pipe, loop.total)
            loop.caller = caller_of(frame)
            return


def _follow_unwatched(pipe: Any, bar: Any, done: int) -> Loop:
    """For a pipeline that only shares the transformer (`from_pipe`), or a modular one, whose bar is a block's."""
    loop = Loop(pipe, bar.total, done)
    # The pipeline already holds this bar, so the bar's own methods have to be replaced.
    observed = ObservedBar(SimpleNamespace(update=bar.update, close=bar.close), loop)
    bar.update, bar.close = observed.update, observed.close
    setattr(bar, _LOOP, loop)
    return loop


def _chunk_steps(pipe: Any, total: int) -> int:
    """The steps of one chunk or tile. A bar that is a whole multiple of the schedule covers several."""
    scheduler = getattr(pipe, "scheduler", None)
    timesteps = getattr(scheduler, "timesteps", None)
    # Under diffusion forcing each frame follows the schedule at its own delay, so one chunk takes more steps.
    # Helios's pyramid has a schedule for each resolution, and together they denoise one chunk.
    is_one_chunk = hasattr(pipe, "generate_timestep_matrix") or hasattr(pipe, "sample_block_noise")
    if timesteps is None or len(timesteps) == 0 or is_one_chunk:
        return total
    steps = math.ceil(len(timesteps) / getattr(scheduler, "order", 1))
    return steps if total % steps == 0 else total


def _is_pipeline(owner: object) -> bool:
    return hasattr(owner, "set_progress_bar_config")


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
