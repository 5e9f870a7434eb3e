"""How a function becomes a kernel: compiled once for all lengths, with launches that can be recorded, not run."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import triton
import triton.language as tl

Compilations = dict[Hashable, Callable[[], None]]

_recorded: ContextVar[Compilations | None] = ContextVar("recorded", default=None)


class Kernel:
    """Launched as Triton's are: `kernel[grid](*arguments, **named)`."""

    def __init__(self, jitted: triton.JITFunction) -> None:
        self._jitted = jitted

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., object]:
        recorded = _recorded.get()
        launch = (
            functools.partial(self._launch, grid) if recorded is None else functools.partial(self._record, recorded)
        )
        # From Triton 3.10 on, a multiply and an add are fused only if the launch asks for that.
        return functools.partial(launch, enable_fp_fusion=True)

    def _launch(self, grid: tuple[int, ...], *arguments: Any, **named: Any) -> None:
        self._jitted[grid](*arguments, **named)
        # Triton would check at every launch that the globals which the kernel reads are unchanged. Ours are constants,
        # and that check is a twentieth of a call's time on the host. Its cache key has them by now.
        self._jitted.used_global_vals = {}

    def _record(self, recorded: Compilations, *arguments: Any, **named: Any) -> None:
        def compile_kernel() -> None:
            compiled = self._jitted.warmup(*arguments, grid=(1,), **named)
            # This builds the launcher into Triton's cache, and the first launch loads it from there. Launchers are
            # modules of one name, so one that is loaded while other threads load theirs may be the wrong one.
            triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)

        constants = [named.get(parameter.name) for parameter in self._jitted.params if parameter.is_constexpr]
        kinds: list[Any] = [getattr(argument, "dtype", type(argument)) for argument in (*arguments, *named.values())]
        recorded[(self, *constants, *kinds)] = compile_kernel


def kernel(function: object, jit: Callable[..., triton.JITFunction] = triton.jit) -> Kernel:
    """Left alone, Triton would specialise on integers being 1 or multiples of 16, and on every pointer's alignment."""
    arguments = function.__code__.co_varnames[: function.__code__.co_argcount]  # type: ignore[attr-defined]
    integers = [name for name, kind in function.__annotations__.items() if kind in (tl.int32, tl.int64)]
    # A slice of an order's heads has any alignment.
    orders = [name for name in arguments if name.endswith("index_ptr")]
    return Kernel(jit(function, do_not_specialize=[*integers, *orders]))


@contextmanager
def recording() -> Iterator[Compilations]:
    """Within it this thread launches nothing. Each distinct kernel leaves a function that compiles it."""
    recorded: Compilations = {}
    token = _recorded.set(recorded)
    try:
        yield recorded
    finally:
        _recorded.reset(token)
