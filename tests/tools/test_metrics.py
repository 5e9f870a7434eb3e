import math
import sys
import types

import numpy as np
import pytest

from sparse_dit.tools.accuracy.metrics import MAX_PSNR_DB, audio_psnr, compare, load_lpips


@pytest.fixture
def clip():
    return np.random.default_rng(0).integers(50, 200, (4, 24, 32, 3), dtype=np.uint8)


def test_identical_clips(clip):
    figures = compare(clip, clip)
    assert (figures["psnr_db"], figures["ssim"], figures["lpips"]) == (MAX_PSNR_DB, pytest.approx(1), None)


def test_one_bad_frame_is_found_and_is_not_averaged_away(clip):
    spoiled = clip.copy()
    spoiled[2] -= 10
    figures = compare(clip, spoiled)
    assert figures["worst_frame"] == 2
    assert figures["worst_frame_psnr_db"] == pytest.approx(10 * math.log10(255**2 / 100))
    assert figures["psnr_db"] == pytest.approx(10 * math.log10(255**2 / 25))
    assert np.argmin(figures["frame_ssim"]) == 2


def test_unlike_clips_are_refused(clip):
    for other in (clip[:3], clip / 255):
        with pytest.raises(ValueError, match="two uint8 clips of one shape"):
            compare(clip, other)


def test_lpips_gets_channels_first_pictures_from_0_to_1(clip, monkeypatch):
    class Metric:
        def __init__(self, net_type, normalize):
            assert normalize

        def reset(self):
            pass

        def __call__(self, first, second):
            assert first.shape == second.shape == (1, 3, 24, 32)
            return (first - second).abs().mean()

    module = types.SimpleNamespace(LearnedPerceptualImagePatchSimilarity=Metric)
    monkeypatch.setitem(sys.modules, "torchmetrics.image.lpip", module)
    assert compare(clip, clip + 51, load_lpips())["lpips"] == pytest.approx(0.2)


def test_missing_lpips_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchmetrics.image.lpip", None)
    with pytest.raises(ValueError, match=r"sparse-dit\[lpips\]"):
        load_lpips()


def test_flicker_tells_an_error_that_comes_and_goes_from_one_that_stays():
    dense = np.random.default_rng(0).integers(50, 200, size=(4, 16, 16, 3), dtype=np.uint8)
    blinking = (dense + np.array([3, -3, 3, -3]).reshape(4, 1, 1, 1)).astype(np.uint8)
    steady, unsteady = compare(dense, dense + 3), compare(dense, blinking)
    assert steady["psnr_db"] == pytest.approx(unsteady["psnr_db"])
    assert (steady["flicker"], unsteady["flicker"], compare(dense[:1], blinking[:1])["flicker"]) == (0, 6, None)


@pytest.mark.parametrize(("level", "error", "expected"), [(1, 0.1, 20), (0.1, 0.01, 20), (0, 1e-5, 60), (0.5, 0, 100)])
def test_audio_psnr_is_against_the_dense_sounds_own_peak(level, error, expected):
    reference = np.full((2, 50), level, np.float32)
    assert audio_psnr(reference, reference + error) == pytest.approx(expected, abs=1e-3)
