"""Opens the pickles of format 1, which name private classes in modules that have since moved.

Those modules exist only as the placeholders made here. They load nothing until a pickle asks them for a name.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

_FORMER_MODULES = (
    *("models", "stats", "engine", "layout", "processor", "attention", "operator", "ordering", "ordering.slot"),
    "integration",
    *(f"integration.{name}" for name in ("attachment", "forward", "geometry", "layer", "progress", "run", "samples")),
)
_MOVED = {
    "Stats": "runtime.stats.Stats",
    "SparseAttnProcessor": "pipelines.processor.SparseAttnProcessor",
    "sparse_attention": "api.functions.sparse_attention",
    "block_sparse_attention": "api.functions.block_sparse_attention",
    "warn_if_unattached": "pipelines.attachment.warn_if_unattached",
    "_before": "pipelines.hooks.before_pass",
    "_after": "pipelines.hooks.after_pass",
}
_DROPPED = {
    *("Family", "Layer", "Run", "Tally", "Samples", "Sample", "OrderSlot", "Order", "Geometry", "Forward", "Layout"),
    *("wan", "wan_vace", "hunyuan", "cogvideox", "mochi", "ltx", "ltx2", "minimax_h3", "flux", "qwen_image", "sd3"),
}


def add_former_modules() -> None:
    for name in _FORMER_MODULES:
        module = ModuleType(f"sparse_dit.{name}", __doc__)
        module.__getattr__ = _former_name  # type: ignore[method-assign]
        sys.modules.setdefault(module.__name__, module)


def _former_name(name: str) -> Any:
    if name in _MOVED:
        return _load(_MOVED[name])
    if name in _DROPPED:
        return _Dropped
    if name in _CONVERTED:
        return _CONVERTED[name]
    raise AttributeError(name)


def _load(path: str) -> Any:
    module, name = path.rsplit(".", 1)
    return getattr(importlib.import_module(f"sparse_dit.{module}"), name)


class _Dropped:
    """State that the next pass through the transformer works out again."""

    def __new__(cls, *_: Any) -> "_Dropped":
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return _load("pipelines.pickling.restore_nothing"), ()


def _converted(restore: str, arguments: Any) -> type:
    """A class whose instances turn into what `restore` makes of their pickled state."""

    def become(self: object, state: dict[str, Any]) -> None:
        current = _load(f"pipelines.pickling.{restore}")(*arguments(state))
        self.__class__, self.__dict__ = type(current), vars(current)

    return type(restore, (), {"__setstate__": become})


_CONVERTED = {
    "Clock": _converted("restore_settings", lambda old: [old["config"].to_document()]),
    "Attachment": _converted("restore_attachment", lambda old: [old["_model"], old["clock"], False]),
    "BarWatcher": _converted("restore_progress_bar", lambda old: [old["_pipe"], old["_clock"], old["_overridden"]]),
}
