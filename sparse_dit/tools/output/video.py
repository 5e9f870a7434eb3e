"""Clips, and writing them as MP4, GIF or PNG."""

from __future__ import annotations

import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import imageio_ffmpeg
import numpy as np
from PIL import Image

from sparse_dit.text.errors import InputError
from sparse_dit.text.files import atomic_path

SUFFIXES = (".mp4", ".gif", ".png")
# H.264 in 4:2:0 plays everywhere, and needs even sides. Untagged, players guess the colours from the size.
_H264 = (
    "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2,scale=out_color_matrix=bt709 -c:v libx264 -pix_fmt yuv420p -crf 14 "
    "-colorspace bt709 -color_primaries bt709 -color_trc iec61966-2-1 -movflags +faststart -f mp4"
)


@dataclass(frozen=True, eq=False)
class Clip:
    frames: np.ndarray
    """uint8 RGB, `[frames, height, width, 3]`."""
    fps: float
    audio: np.ndarray | None = None
    """float32, `[channels, samples]`."""
    sample_rate: int | None = None


def write_clip(path: str | os.PathLike[str], clip: Clip) -> None:
    """Write atomically, in the format of the suffix. Only an MP4 holds the sound, and a PNG holds one frame."""
    frames, suffix = clip.frames, Path(path).suffix.lower()
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[-1] != 3 or not frames.size:
        raise ValueError(f"frames must be uint8 [frames, height, width, 3], got {frames.dtype} {list(frames.shape)}")
    if suffix not in SUFFIXES or (suffix == ".png" and len(frames) > 1):
        raise InputError(f"{path} cannot hold {len(frames)} frames; end its name in .mp4 or .gif")
    with atomic_path(path) as temporary:
        if suffix == ".mp4":
            _write_mp4(temporary, clip)
        elif suffix == ".gif":
            first, *others = map(Image.fromarray, frames)
            first.save(temporary, save_all=True, append_images=others, duration=round(100 / clip.fps) * 10, loop=0)
        else:
            Image.fromarray(frames[0]).save(temporary)


def _write_mp4(path: Path, clip: Clip) -> None:
    _, height, width, _ = clip.frames.shape
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-loglevel", "error", "-f", "rawvideo", "-pix_fmt", "rgb24"]
    command += ["-s", f"{width}x{height}", "-r", str(clip.fps), "-i", "pipe:"]
    with tempfile.TemporaryDirectory() as folder:
        if clip.audio is not None:
            sound = Path(folder, "sound")
            clip.audio.T.astype("<f4").tofile(sound)
            command += ["-f", "f32le", "-ar", str(clip.sample_rate), "-ac", str(len(clip.audio)), "-i", f"file:{sound}"]
        command += [*_H264.split(), f"file:{path}"]
        finished = subprocess.run(command, input=clip.frames.tobytes(), capture_output=True)
    if finished.returncode:
        raise OSError(f"ffmpeg could not write the clip: {finished.stderr.decode(errors='replace').strip()}")
