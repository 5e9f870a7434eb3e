"""How far one clip is from another. Clips are uint8 arrays of [frames, height, width, 3]."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from sparse_dit.text.errors import InputError

# Identical pictures have an infinite PSNR, which JSON cannot hold and a mean cannot use.
MAX_PSNR_DB = 100.0

_SSIM_WINDOW = 11
# 40 dB below full scale. Against the peak of a silent clip, an error that nobody can hear would look huge.
_LEAST_AUDIO_PEAK = 0.01

FrameDistance = Callable[[np.ndarray, np.ndarray], float]


def compare(reference: np.ndarray, clip: np.ndarray, lpips: FrameDistance | None = None) -> dict[str, Any]:
    """PSNR over all the clip's pixels, and SSIM and LPIPS averaged over its frames, with the figures of each frame.

    A mean of the frames' PSNRs would let one untouched frame, such as an image-to-video model's first, hide the rest.
    """
    if reference.shape != clip.shape or reference.dtype != np.uint8 or clip.dtype != np.uint8:
        given = " and ".join(f"{array.dtype} {array.shape}" for array in (reference, clip))
        raise ValueError(f"expected two uint8 clips of one shape, got {given}")
    if min(clip.shape[1:3]) < _SSIM_WINDOW:
        raise InputError(f"SSIM needs frames of at least {_SSIM_WINDOW} pixels a side; raise --height and --width")
    pairs = list(zip(reference, clip, strict=True))
    with np.errstate(divide="ignore"):
        frame_psnr = np.array([peak_signal_noise_ratio(*pair, data_range=255) for pair in pairs])
        psnr = -10 * np.log10(np.mean(10 ** (-frame_psnr / 10)))
    frame_ssim = [_ssim(*pair) for pair in pairs]
    worst = int(frame_psnr.argmin())
    return {
        "psnr_db": min(float(psnr), MAX_PSNR_DB),
        "ssim": float(np.mean(frame_ssim)),
        "lpips": None if lpips is None else float(np.mean([lpips(*pair) for pair in pairs])),
        "flicker": _flicker(reference, clip),
        "worst_frame": worst,
        "worst_frame_psnr_db": min(float(frame_psnr[worst]), MAX_PSNR_DB),
        "frame_psnr_db": frame_psnr.clip(max=MAX_PSNR_DB).round(3).tolist(),
        "frame_ssim": np.round(frame_ssim, 5).tolist(),
    }


def audio_psnr(reference: np.ndarray, audio: np.ndarray) -> float:
    """PSNR over all the samples of two waveforms, `[channels, samples]`.

    The peak is the reference's own and not full scale, which would flatter a quiet clip.
    """
    if reference.shape != audio.shape:
        raise ValueError(f"expected two waveforms of one shape, got {reference.shape} and {audio.shape}")
    peak = max(float(np.abs(reference).max()), _LEAST_AUDIO_PEAK)
    with np.errstate(divide="ignore"):
        return min(float(peak_signal_noise_ratio(reference, audio, data_range=peak)), MAX_PSNR_DB)


def _flicker(reference: np.ndarray, clip: np.ndarray) -> float | None:
    """How much the error changes from one frame to the next: the root mean square, in levels of 255.

    An error that stays put gives 0 and one that comes and goes gives much, where PSNR rates the two alike.
    """
    errors = (frame.astype(np.float32) - exact for exact, frame in zip(reference, clip, strict=True))
    squares = [np.square(later - earlier).mean() for earlier, later in itertools.pairwise(errors)]
    return float(np.sqrt(np.mean(squares))) if squares else None


def _ssim(reference: np.ndarray, frame: np.ndarray) -> float:
    # The Gaussian window of Wang et al. (2004), "Image quality assessment", which is not scikit-image's default.
    return structural_similarity(
        reference, frame, data_range=255, channel_axis=-1, gaussian_weights=True, use_sample_covariance=False
    )


def load_lpips() -> FrameDistance:
    """LPIPS with AlexNet (Zhang et al., 2018), from torchmetrics. Its first use downloads the network.

    It runs on the CPU, where it takes no memory from the model.
    """
    try:
        from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity

        metric = LearnedPerceptualImagePatchSimilarity(net_type="alex", normalize=True)
    except ImportError as error:
        raise InputError("--lpips needs an extra: pip install 'sparse-dit[lpips]'") from error
    except OSError as error:
        raise InputError(
            f"--lpips could not download AlexNet's weights ({error}); run once with a network, or leave out --lpips"
        ) from error

    @torch.no_grad()
    def distance(reference: np.ndarray, frame: np.ndarray) -> float:
        metric.reset()
        return float(metric(*(torch.tensor(image).permute(2, 0, 1)[None] / 255 for image in (reference, frame))))

    return distance
