"""What to benchmark. It does not import torch, so that `--help` stays quick."""

import math
import re
from dataclasses import dataclass

from sparse_dit.core.layout import Grid, Layout
from sparse_dit.text import parsing
from sparse_dit.text.errors import InputError


@dataclass(frozen=True)
class Shape:
    heads: int
    grid: Grid
    head_dim: int
    text_tokens: int = 0
    text_first: bool = False

    @property
    def tokens(self) -> int:
        return math.prod(self.grid) + self.text_tokens

    @property
    def layout(self) -> Layout:
        return Layout(self.tokens, self.grid, self.text_tokens if self.text_first else 0)

    def __str__(self) -> str:
        return f"{self.heads}x{self.tokens}x{self.head_dim}"


PRESETS = {
    "wan-1.3b": Shape(12, (21, 30, 52), 128),
    "wan-14b": Shape(40, (21, 45, 80), 128),
    "hunyuanvideo": Shape(24, (33, 45, 80), 128, text_tokens=6),
    # One card's share of eight under Ulysses, and the shape of the published Ascend figures.
    "hunyuanvideo-shard": Shape(3, (33, 45, 80), 128, text_tokens=6),
    "cogvideox-5b": Shape(48, (13, 30, 45), 64, text_tokens=226, text_first=True),
    "small": Shape(2, (16, 32, 32), 128),
}
PARTS = ("operator", "flex", "methods", "stages", "tiles", "runs")


@dataclass(frozen=True)
class Sweep:
    shapes: tuple[Shape, ...]
    block_shapes: tuple[tuple[int, int] | None, ...]
    sparsities: tuple[float, ...]
    causal: tuple[bool, ...]
    parts: tuple[str, ...]
    border: bool
    """Pin the first frame and the tail, as keys and as queries."""
    backend: str
    steps: int
    """The length of the schedule over whose sparse steps ordering is averaged."""
    repeats: int
    precision: str
    configs: tuple[str, ...]
    """The named configs or files whose whole runs are timed."""


def parse_shape(text: str) -> Shape:
    """A preset, or HEADSxTOKENSxHEAD_DIM, which is taken for a video of about 20 frames, as square as it divides."""
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", re.sub(r"[\s,_]", "", text.lower()))):
        if text.strip().lower() in PRESETS:
            return PRESETS[text.strip().lower()]
        raise InputError(
            f"--shape is {text!r}{parsing.suggestion(text, list(PRESETS))}: "
            f"use HEADSxTOKENSxHEAD_DIM, as in 12x32760x128, or one of {', '.join(PRESETS)}"
        )
    heads, tokens, head_dim = map(int, match.groups())
    for preset in PRESETS.values():
        if preset.tokens == tokens:
            return Shape(heads, preset.grid, head_dim, preset.text_tokens, preset.text_first)
    frames = min((n for n in range(1, 41) if tokens % n == 0), key=lambda n: abs(n - 20))
    height = max(n for n in range(1, math.isqrt(tokens // frames) + 1) if tokens // frames % n == 0)
    return Shape(heads, (frames, height, tokens // frames // height), head_dim)
