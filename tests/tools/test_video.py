import subprocess

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image

from sparse_dit.tools.output.destination import choose_destination
from sparse_dit.tools.output.video import Clip, write_clip

COLOURS = np.array([[220, 30, 30], [30, 200, 60], [40, 60, 230]], dtype=np.uint8)


def flat_frames(height, width):
    return np.broadcast_to(COLOURS[:, None, None], (3, height, width, 3))


@pytest.mark.parametrize(("size", "stored"), [((18, 26), (18, 26)), ((17, 25), (18, 26))])
def test_an_mp4_keeps_its_frames_rate_and_colours(size, stored, tmp_path):
    path = tmp_path / "-a: b" / "clip.MP4"
    write_clip(path, Clip(flat_frames(*size), fps=12))
    header, *frames = imageio_ffmpeg.read_frames(str(path))
    pixels = np.frombuffer(b"".join(frames), np.uint8).reshape(3, *stored, 3)
    assert header["fps"] == 12
    assert np.abs(pixels[:, 4, 4].astype(int) - COLOURS).max() <= 4
    assert list(path.parent.iterdir()) == [path]


def test_an_mp4_carries_each_channel_of_the_sound(tmp_path):
    tone = 0.5 * np.sin(np.arange(24000) / 10, dtype=np.float32)
    write_clip(tmp_path / "clip.mp4", Clip(flat_frames(16, 16), 3, np.stack([tone, 0 * tone]), 24000))
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-i", str(tmp_path / "clip.mp4"), "-f", "f32le", "pipe:"]
    left, right = np.frombuffer(subprocess.run(command, capture_output=True, check=True).stdout, "<f4").reshape(-1, 2).T
    assert left.std() > 0.3 and right.std() < 0.01


def test_a_gif_holds_every_frame(tmp_path):
    write_clip(tmp_path / "clip.gif", Clip(flat_frames(4, 6), fps=10))
    with Image.open(tmp_path / "clip.gif") as gif:
        assert (gif.n_frames, gif.size, gif.info["duration"]) == (3, (6, 4), 100)


@pytest.mark.parametrize(
    ("name", "clip", "error"),
    [
        ("clip.png", Clip(flat_frames(4, 4), 8), ValueError),
        ("clip.mp4", Clip(flat_frames(4, 4) / 255, 8), ValueError),
        ("clip.mp4", Clip(flat_frames(4, 4), fps=-1), OSError),
    ],
)
def test_a_failed_write_leaves_the_old_file(name, clip, error, tmp_path):
    (tmp_path / name).write_text("old")
    with pytest.raises(error):
        write_clip(tmp_path / name, clip)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_folder_never_loses_an_earlier_result(tmp_path):
    (tmp_path / "clip.mp4").touch()
    (tmp_path / "clip-2.settings.yaml").touch()
    destination = choose_destination(str(tmp_path), one_frame=False)
    with destination.claimed() as first, destination.claimed() as second:
        assert (first.clip.name, second.clip.name) == ("clip-3.mp4", "clip-4.mp4")
    assert len(list(tmp_path.iterdir())) == 2
