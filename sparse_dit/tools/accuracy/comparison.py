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


def write_comparison(stem: Path, dense: np.ndarray, sparse: Clip) -> Path:
    """Write an MP4, or a PNG for one frame, and return its path."""
    path = stem.with_suffix(".png" if len(dense) == 1 else ".mp4")
    write_clip(path, Clip(side_by_side(dense, sparse.frames), sparse.fps))
    return path
