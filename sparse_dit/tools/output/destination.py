"""Where generate puts a clip, settled and tried before the model is loaded."""

from __future__ import annotations

import itertools
import logging
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from sparse_dit.tools.output.video import SUFFIXES, find_ffmpeg

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Destination:
    clip: Path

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


def choose_destination(output: str, one_frame: bool) -> Destination:
    """A named file is replaced. In a folder, the clip takes the first name that is free. The folder is created."""
    if not output.strip():
        raise ValueError("--output is empty; give a file or a folder")
    path = Path(output).expanduser()
    suffix = path.suffix.lower()
    is_folder = path.is_dir() or output.endswith(("/", os.sep)) or not suffix
    if not is_folder and suffix not in SUFFIXES:
        raise ValueError(f"--output must end in {', '.join(SUFFIXES)}, or in / for a folder; got {output}")
    if not is_folder and suffix == ".png" and not one_frame:
        raise ValueError(f"--output: a PNG holds one frame; write {path.with_suffix('.mp4')}, or add --frames 1")
    try:
        _try_writing(path if is_folder else path.parent)
        if is_folder:
            destination = _first_free(path, ".png" if one_frame else _video_suffix())
        else:
            destination = Destination(path.with_suffix(".png") if one_frame and suffix == ".mp4" else path)
        blocked = [taken for taken in destination.paths if taken.exists() and not taken.is_file()]
    except OSError as error:
        raise ValueError(f"--output: cannot write to {output} ({error.strerror}); choose another place") from None
    if blocked:
        raise ValueError(f"--output: {blocked[0]} exists and is not a file; choose another name")
    if destination.clip.suffix.lower() == ".mp4":
        find_ffmpeg()
    return destination


def _try_writing(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(b"\0")


def _video_suffix() -> str:
    try:
        find_ffmpeg()
    except ValueError:
        logger.warning("The clip will be a GIF, because an MP4 needs ffmpeg: `pip install imageio-ffmpeg`")
        return ".gif"
    return ".mp4"


def _first_free(folder: Path, suffix: str) -> Destination:
    stems = itertools.chain(["clip"], (f"clip-{number}" for number in itertools.count(2)))
    candidates = (Destination(folder / f"{stem}{suffix}") for stem in stems)
    return next(candidate for candidate in candidates if not any(path.exists() for path in candidate.paths))
