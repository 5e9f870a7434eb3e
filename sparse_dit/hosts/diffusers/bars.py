"""A progress bar that tells a listener of each step, however the pipeline uses it."""

from collections.abc import Iterator
from typing import Any, Protocol


class Listener(Protocol):
    def enter(self) -> None:
        """The bar is entered by `with`, or its iteration starts."""

    def advance(self, steps: int) -> None: ...

    def end(self) -> None: ...


def steps_of(iterable: Any, total: int | None) -> int | None:
    """The length of the bar that a pipeline's `progress_bar` makes from these arguments."""
    return len(iterable) if hasattr(iterable, "__len__") else total


class ObservedBar:
    def __init__(self, bar: Any, listener: Listener) -> None:
        self._bar = self._entered = bar
        self._listener = listener

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entered, name)

    def __enter__(self) -> "ObservedBar":
        self._entered = self._bar.__enter__()
        self._listener.enter()
        return self

    def __exit__(self, *error: object) -> Any:
        self._listener.end()
        return self._bar.__exit__(*error)

    def __len__(self) -> int:
        return len(self._bar)

    def __iter__(self) -> Iterator[Any]:
        self._listener.enter()
        try:
            for item in self._bar:
                yield item
                self._listener.advance(1)
        finally:
            self._listener.end()

    def update(self, n: int = 1) -> Any:
        shown = self._entered.update(n)
        self._listener.advance(n)
        return shown

    def close(self) -> None:
        self._listener.end()
        self._entered.close()
