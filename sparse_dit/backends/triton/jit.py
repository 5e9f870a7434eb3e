"""How a function becomes a kernel: compiled once for all lengths, with launches that can be intercepted."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import triton
import triton.language as tl

Compilations = dict[Hashable, Callable[[], None]]
Launcher = Callable[..., object]
"""Called as `Kernel.launch` is, with the kernel first."""

_interceptor: ContextVar[Launcher | None] = ContextVar("interceptor", default=None)


class Kernel:
    """Launched as Triton's are: `kernel[grid](*arguments, **named)`."""

    def __init__(self, jitted: triton.JITFunction) -> None:
        self.jitted = jitted

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., object]:
        # From Triton 3.10 on, a multiply and an add are fused only if the launch asks for that.
        return functools.partial(_interceptor.get() or Kernel.launch, self, grid, enable_fp_fusion=True)

    def launch(self, grid: tuple[int, ...], *arguments: Any, **named: Any) -> Any:
        """Returns the compiled kernel that Triton chose for these arguments."""
        return self.jitted[grid](*arguments, **named)


def kernel(function: object, jit: Callable[..., triton.JITFunction] = triton.jit) -> Kernel:
    """Left alone, Triton would specialise on integers being 1 or multiples of 16, and on every pointer's alignment."""
    arguments = function.__code__.co_varnames[: function.__code__.co_argcount]  # type: ignore[attr-defined]
    integers = [name for name, kind in function.__annotations__.items() if kind in (tl.int32, tl.int64)]
    # A slice of an order's heads has any alignment.
    orders = [name for name in arguments if name.endswith("index_ptr")]
    return Kernel(jit(function, do_not_specialize=[*integers, *orders]))


@contextmanager
def intercepting(launcher: Launcher) -> Iterator[None]:
    """Within it, this thread's launches go to `launcher`."""
    token = _interceptor.set(launcher)
    try:
        yield
    finally:
        _interceptor.reset(token)


def is_intercepted() -> bool:
    return _interceptor.get() is not None


@contextmanager
def recording() -> Iterator[Compilations]:
    """Within it this thread launches nothing. Each distinct kernel leaves a function that compiles it."""
    recorded: Compilations = {}

    def record(launched: Kernel, grid: tuple[int, ...], *arguments: Any, **named: Any) -> None:
        def compile_kernel() -> None:
            compiled = launched.jitted.warmup(*arguments, grid=(1,), **named)
            # This builds the launcher into Triton's cache, and the first launch loads it from there. Launchers are
            # modules of one name, so one that is loaded while other threads load theirs may be the wrong one.
            triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)

        constants = [named.get(parameter.name) for parameter in launched.jitted.params if parameter.is_constexpr]
        kinds: list[Any] = [getattr(argument, "dtype", type(argument)) for argument in (*arguments, *named.values())]
        recorded[(launched, *constants, *kinds)] = compile_kernel

    with intercepting(record):
        yield recorded
