"""Finds the `with` block or the loop that a call is made in.

The call stack says, where the thread cannot: requests written as generators or coroutines take turns in one thread, and
may move to another.
"""

import inspect
import itertools
import threading
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple, TypeVar

_PAUSING = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_LIBRARY = "sparse_dit.runtime", "sparse_dit.api", "sparse_dit.hosts"
_TICKS = itertools.count()


class Caller(NamedTuple):
    """Stands for a frame without keeping it, and so its tensors, alive."""

    frame: int
    code: CodeType

    @property
    def can_pause(self) -> bool:
        return bool(self.code.co_flags & _PAUSING)


class Scope:
    """A stretch of a program that is one run."""

    def __init__(self) -> None:
        self.caller: Caller | None = None
        """The function that it lies in, once that is known."""
        self.thread, self.opened_at = threading.get_ident(), next(_TICKS)


_Scope = TypeVar("_Scope", bound=Scope)


def frames() -> Iterator[FrameType]:
    """The call stack, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def caller_of(frame: FrameType) -> Caller:
    return Caller(id(frame), frame.f_code)


def find_caller() -> Caller:
    """The nearest function outside this library, other than one that only enters a context on its caller's behalf."""
    for frame in frames():
        is_entering = _is_in(frame, "contextlib") or frame.f_code.co_name == "__enter__"
        is_context_manager = frame.f_code.co_flags & inspect.CO_GENERATOR and _is_in(frame.f_back, "contextlib")
        if not (is_entering or is_context_manager or _is_in(frame, *_LIBRARY)):
            break
    return caller_of(frame)


def innermost(scopes: Iterable[_Scope]) -> _Scope | None:
    """The scope whose function is nearest on the call stack; of several in one function, the latest."""
    by_frame = {scope.caller.frame: scope for scope in sorted(scopes, key=lambda s: s.opened_at) if scope.caller}
    for frame in frames() if by_frame else ():
        if (scope := by_frame.get(id(frame))) is not None and scope.caller == caller_of(frame):
            return scope
    return None


def _is_in(frame: FrameType | None, *modules: str) -> bool:
    return frame is not None and str(frame.f_globals.get("__name__")).startswith(modules)
