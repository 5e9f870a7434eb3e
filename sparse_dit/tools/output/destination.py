"""Where results go. The place is tried before the model is loaded, and a name is taken when there is a result."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparse_dit.text.errors import InputError
from sparse_dit.text.files import write_atomic
from sparse_dit.tools.output.digests import digest, file_digest
from sparse_dit.tools.output.names import claim_free, set_aside


def check_output(output: str, suffixes: Sequence[str]) -> tuple[Path, bool]:
    """The path that `--output` gives, and whether it is a folder. The folder is created, and written to once."""
    if not output.strip():
        raise InputError("--output is empty; give a file or a folder")
    path = Path(output).expanduser()
    is_folder = path.is_dir() or output.endswith(("/", os.sep)) or not path.suffix
    if not is_folder and path.suffix.lower() not in suffixes:
        raise InputError(f"--output must end in {', '.join(suffixes)}, or in / for a folder; got {output}")
    folder = path if is_folder else path.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(b"\0")
    except OSError as error:
        raise InputError(f"--output: cannot write to {output} ({error.strerror}); choose another place") from None
    return path, is_folder


@dataclass(frozen=True)
class Destination:
    """A clip's three files."""

    clip: Path
    is_numbered: bool = False
    """The clip takes the first free name like this one. Otherwise it takes this very name."""

    # Two suffixes, so that `--config wan.yaml --output wan.mp4` does not replace the user's own file.
    @property
    def settings(self) -> Path:
        return self.clip.with_suffix(".settings.yaml")

    @property
    def stats(self) -> Path:
        return self.clip.with_suffix(".stats.json")

    @property
    def paths(self) -> tuple[Path, ...]:
        return self.clip, self.settings, self.stats

    @contextmanager
    def claimed(self, inputs: Sequence[str] = ()) -> Iterator[Destination]:
        """The files to write, which no other run will take.

        An earlier clip of the same name is replaced only if it is as we left it, and is none of this one's `inputs`.
        """
        if not self.is_numbered:
            if not self._is_untouched() or any(map(self.clip.samefile, inputs)):
                for path in self.paths:
                    set_aside(path)
            yield self
            return
        taken = Destination(claim_free(self.clip, lambda path: Destination(path)._reserve()))
        try:
            yield taken
        finally:
            if taken.settings.stat().st_size == 0:
                taken.settings.unlink()

    def write_stats(self, record: dict[str, Any]) -> None:
        """After the other two files, since it holds a digest of all three."""
        write_atomic(self.stats, json.dumps(record | {"digest": self._digest(record)}, indent=2) + "\n")

    def _digest(self, record: dict[str, Any]) -> str:
        return digest([self.clip.name, file_digest(self.clip), file_digest(self.settings), record])

    def _is_untouched(self) -> bool:
        with suppress(OSError, ValueError):
            record = json.loads(self.stats.read_bytes())
            return isinstance(record, dict) and record.pop("digest", None) == self._digest(record)
        return False

    def _reserve(self) -> None:
        if any(map(os.path.lexists, self.paths)):
            raise FileExistsError(self.clip)
        # A PNG and an MP4 of one name would share this file, so it is the one that reserves the name.
        self.settings.touch(exist_ok=False)


def choose_destination(output: str, one_frame: bool, clips: int = 1) -> Destination:
    """In a folder, each clip takes the first name that is free."""
    suffix = Path(output).suffix.lower()
    if suffix == ".png" and not one_frame and not Path(output).is_dir():
        raise InputError(
            f"--output: a PNG holds one frame; write {Path(output).with_suffix('.mp4')}, or add --frames 1"
        )
    path, is_folder = check_output(output, (".mp4", ".gif", ".png"))
    if is_folder:
        return Destination(path / ("clip.png" if one_frame else "clip.mp4"), is_numbered=True)
    if clips > 1:
        raise InputError(f"--output names one file, and --prompts asks for {clips} clips; give a folder")
    destination = Destination(path.with_suffix(".png") if one_frame and suffix == ".mp4" else path)
    for taken in destination.paths:
        if taken.exists() and not taken.is_file():
            raise InputError(f"--output: {taken} exists and is not a file; choose another name")
    return destination
