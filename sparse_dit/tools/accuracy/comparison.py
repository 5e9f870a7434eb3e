"""A dense clip, a sparse one and their difference, side by side in one file, so that they always play in step."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from sparse_dit.tools.output.video import Clip, write_clip

DIFFERENCE_GAIN = 4
# A smaller clip is enlarged, or the codec's halved colour resolution would hide what there is to see.
_MIN_PANEL_WIDTH = 300


def side_by_side(dense: np.ndarray, sparse: np.ndarray) -> np.ndarray:
    difference = np.maximum(dense, sparse) - np.minimum(dense, sparse)
    panels = np.concatenate([dense, sparse, difference.clip(max=255 // DIFFERENCE_GAIN) * DIFFERENCE_GAIN], axis=2)
    scale = -(-_MIN_PANEL_WIDTH // dense.shape[2])
    return panels if scale == 1 else panels.repeat(scale, axis=1).repeat(scale, axis=2)


def comparison_path(stem: Path, clip: Clip) -> Path:
    """An MP4, or a PNG for one frame."""
    return stem.with_suffix(".png" if len(clip.frames) == 1 else ".mp4")


def write_comparison(path: Path, dense: np.ndarray, sparse: Clip) -> None:
    write_clip(path, Clip(side_by_side(dense, sparse.frames), sparse.fps))
