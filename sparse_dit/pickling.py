"""The only module that new pickles name, so that everything else is free to move.

Each name here is found in its real home when a pickle asks for it. A name never goes, and keeps its parameters.
"""

import importlib
from typing import Any, TypeVar

_Named = TypeVar("_Named")

_HOMES = {
    "SparseAttention": "api.attention",
    "SparseAttnProcessor": "hosts.diffusers.processor",
    "SparseConfig": "config",
    "Stats": "runtime.stats",
    "before_pass": "hosts.diffusers.hooks",
    "after_pass": "hosts.diffusers.hooks",
    "forward_unless_skipped": "hosts.diffusers.hooks",
    "restore_settings": "hosts.diffusers.restoring",
    "restore_attachment": "hosts.diffusers.restoring",
    "restore_progress_bar": "hosts.diffusers.restoring",
    "restore_nothing": "hosts.diffusers.restoring",
}


def pickled_by_name(named: _Named) -> _Named:
    """Make pickles refer to this class or function through this module. It must be listed in `_HOMES`."""
    named.__module__ = __name__
    return named


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"sparse_dit.{_HOMES[name]}"), name)
