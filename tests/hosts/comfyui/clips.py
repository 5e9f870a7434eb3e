"""The inputs that these tests share."""

import torch
from scenarios import noise

SPARSE = {"sparsity": "0.4", "min_tokens": "0", "dense_layers": "0", "sink_frames": "0"}
PROMPTS = noise(1, 1, 7, 64), noise(2, 1, 7, 64)


def latents(seed=0, frames=5, batch=1):
    """Of 128 tokens a frame."""
    return noise(seed, batch, 16, frames, 16, 32)


def schedule(steps, shift=5.0):
    times = torch.linspace(1, 0, steps + 1)
    return shift * times / (1 + (shift - 1) * times)


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())
