import sys

import numpy as np
from PIL import Image

from sparse_dit.tools.accuracy.comparison import side_by_side, write_comparison
from sparse_dit.tools.output.video import Clip


def test_panels_are_dense_sparse_and_a_difference_that_never_wraps():
    dense = np.full((3, 2, 300, 3), 100, np.uint8)
    sparse = np.array([90, 110, 250], np.uint8)[:, None, None, None] * np.ones_like(dense)
    assert side_by_side(dense, sparse)[:, 0, ::300, 0].tolist() == [[100, 90, 40], [100, 110, 40], [100, 250, 252]]


def test_without_ffmpeg_the_clip_is_a_gif(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    frames = np.random.default_rng(0).integers(256, size=(2, 8, 100, 3), dtype=np.uint8)
    with Image.open(write_comparison(tmp_path / "clip", frames, Clip(frames, 8))) as image:
        assert (image.format, image.size, image.n_frames) == ("GIF", (900, 24), 2)
