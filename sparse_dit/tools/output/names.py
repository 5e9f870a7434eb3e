"""Numbered names for results, so that none replaces a user's file or another result, even one being made beside it."""

from __future__ import annotations

import itertools
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sparse_dit.tools.output.digests import file_digest

logger = logging.getLogger(__name__)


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
    if os.path.lexists(path):
        names = (path.with_stem(f"{path.stem}-earlier-{number}") for number in itertools.count(1))
        kept = next(name for name in names if not os.path.lexists(name) or _are_copies(name, path))
        path.replace(kept)
        logger.warning("the earlier %s is kept as %s", path, kept.name)


def _are_copies(*paths: Path) -> bool:
    return all(path.is_file() and not path.is_symlink() for path in paths) and len(set(map(file_digest, paths))) == 1
