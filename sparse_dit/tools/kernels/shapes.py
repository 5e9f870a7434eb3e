"""What to benchmark. It does not import torch, so that `--help` stays quick."""

import math
import re
from dataclasses import dataclass

from sparse_dit.text import parsing
from sparse_dit.text.errors import InputError
from sparse_dit.tools.families.record import Shape
from sparse_dit.tools.families.table import FAMILIES

PRESETS = {
    **{name: shape for family in FAMILIES for name, shape in family.shapes.items()},
    "small": Shape(2, (16, 32, 32), 128),
}
PARTS = ("operator", "flex", "methods", "stages", "tiles", "runs", "peers")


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
