"""Opens the pickles of formats 1 and 2, which name modules that have since moved.

Such a module is made when a pickle imports it, and holds nothing until the pickle asks it for a name.
"""

import importlib
import importlib.abc
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from sparse_dit import pickling

_FORMAT_1_MODULES = (
    *("models", "stats", "engine", "layout", "processor", "attention", "operator", "ordering", "ordering.slot"),
    "integration",
    *(f"integration.{name}" for name in ("attachment", "forward", "geometry", "layer", "progress", "run", "samples")),
)
_FORMAT_2_MODULES = ("pipelines", "pipelines.hooks", "pipelines.pickling", "pipelines.processor")
_FORMER_MODULES = {f"sparse_dit.{name}" for name in (*_FORMAT_1_MODULES, *_FORMAT_2_MODULES)}

_RENAMED = {"_before": "before_pass", "_after": "after_pass"}
_FUNCTIONS = ("sparse_attention", "block_sparse_attention")
_DROPPED = {
    *("Family", "Layer", "Run", "Tally", "Samples", "Sample", "OrderSlot", "Order", "Geometry", "Forward", "Layout"),
    *("wan", "wan_vace", "hunyuan", "cogvideox", "mochi", "ltx", "ltx2", "minimax_h3", "flux", "qwen_image", "sd3"),
    "warn_if_unattached",
}


def find_former_modules() -> None:
    """Let Python import the former modules. It asks this finder last, so only for a name that nothing else has."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.append(_Finder())


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _FORMER_MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        module.__getattr__ = _former_name  # type: ignore[method-assign]


def _former_name(name: str) -> Any:
    if name in _DROPPED:
        return _Dropped
    if name in _CONVERTED:
        return _CONVERTED[name]
    if name in _FUNCTIONS:
        return getattr(importlib.import_module("sparse_dit"), name)
    return getattr(pickling, _RENAMED.get(name, name))


class _Dropped:
    """State that the next pass through the transformer works out again."""

    def __new__(cls, *_: Any) -> "_Dropped":
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.restore_nothing, ()


def _converted(restore: str, arguments: Callable[[dict[str, Any]], list[Any]]) -> type:
    """A class whose instances turn into what `restore` makes of their pickled state."""

    def become(self: object, state: dict[str, Any]) -> None:
        current = getattr(pickling, restore)(*arguments(state))
        self.__class__, self.__dict__ = type(current), vars(current)

    return type(restore, (), {"__setstate__": become})


_CONVERTED = {
    "Clock": _converted("restore_settings", lambda old: [old["config"].to_document()]),
    "Attachment": _converted("restore_attachment", lambda old: [old["_model"], old["clock"], False]),
    "BarWatcher": _converted("restore_progress_bar", lambda old: [old["_pipe"], old["_clock"], old["_overridden"]]),
}
