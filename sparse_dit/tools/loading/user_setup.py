"""`--setup FILE.py:FUNCTION`: the user's own code, run on the loaded pipeline."""

from __future__ import annotations

import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from diffusers import DiffusionPipeline

from sparse_dit.text import parsing
from sparse_dit.text.errors import InputError
from sparse_dit.tools.loading.reads import recording_reads


class Setup(NamedTuple):
    file: Path
    name: str
    function: Callable[[Any], Any]
    reads: set[Path]
    """The files that it has imported or read so far."""

    def apply(self, pipe: Any) -> Any:
        """The pipeline that the function returns, or else the one that it was given."""
        with _errors_located(self.file), recording_reads(self.reads):
            result = self.function(pipe)
        return result if isinstance(result, DiffusionPipeline) else pipe


def find_setup(spec: str) -> Setup:
    """Runs the file's top level, so that a missing import shows before the model is loaded."""
    path, _, name = spec.rpartition(":")
    file = Path(path).resolve()
    if not file.is_file():
        raise InputError(f"--setup: there is no file {path!r}")
    # So that it can import the files beside it.
    sys.path.append(str(file.parent))
    reads: set[Path] = set()
    with _errors_located(file), recording_reads(reads):
        names = runpy.run_path(str(file))
    if not callable(names.get(name)):
        hint = parsing.suggestion(name, [key for key, value in names.items() if callable(value)])
        raise InputError(f"--setup: {path} has no function {name}{hint}")
    return Setup(file, name, names[name], reads)


@contextmanager
def _errors_located(file: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        place = f"{file}, line {lines[-1]}" if lines else file
        raise InputError(f"--setup: {place}: {type(error).__name__}: {error}") from error
