"""Which of the user's files a piece of their code imports or reads."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_opened: list[list[str]] = []
"""A list of paths for each block that is being watched."""


@contextmanager
def recording_reads(files: set[Path]) -> Iterator[None]:
    """Add to `files` those that Python opens for reading in the block. It cannot see what native code opens."""
    _install_hook()
    paths: list[str] = []
    _opened.append(paths)
    try:
        yield
    finally:
        _opened.pop()
    files.update(file for file in map(_source_of, set(paths)) if _is_the_users(file))


@functools.cache
def _install_hook() -> None:
    """Once, because an audit hook cannot be removed."""

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if _opened and event == "open":
            path, _, flags = arguments
            if not isinstance(path, int) and not flags & (os.O_WRONLY | os.O_RDWR):
                _opened[-1].append(os.path.abspath(os.fsdecode(path)))

    sys.addaudithook(note)


def _source_of(path: str) -> Path:
    """An import opens a module's compiled copy in its place, when there is one."""
    with suppress(ValueError):
        return Path(importlib.util.source_from_cache(path) if path.endswith(".pyc") else path)
    return Path(path)


def _is_the_users(path: Path) -> bool:
    others = sysconfig.get_path("stdlib"), str(Path(__file__).parents[2]), "/proc", "/sys"
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return os.path.isfile(path) and not is_installed and not any(map(path.is_relative_to, others))
