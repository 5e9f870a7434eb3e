"""Numbered names for results, so that no run replaces another's, even one that is running beside it."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def claim_free(path: Path, create: Callable[[Path], object] = lambda path: path.touch(exist_ok=False)) -> Path:
    """Create the first that is free of `name.ext`, `name-2.ext` and so on. `create` raises FileExistsError if not."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        candidate = path if number == 1 else path.with_stem(f"{path.stem}-{number}")
        with suppress(FileExistsError):
            create(candidate)
            break
    return candidate


def set_aside(path: Path) -> None:
    """Rename a file, if it exists, to `name-earlier-1.ext` or the next number. Equal contents are kept once."""
    if path.exists():
        names = (path.with_stem(f"{path.stem}-earlier-{number}") for number in itertools.count(1))
        path.replace(next(name for name in names if not name.exists() or name.read_bytes() == path.read_bytes()))
