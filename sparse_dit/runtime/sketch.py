"""A few thousand of each batch row's values, copied to the host, by which the row is recognised in a later pass."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sparse_dit.core.host_copy import HostCopy

LATENT_VALUES = 1 << 13
TOKENS, CHANNELS = 64, 16
PROMPT_CHANNELS = 4


class Sketch:
    """The copy starts at once, and is waited for only when it is first compared."""

    def __init__(self, values: Tensor, prompts: Sequence[Tensor] = ()) -> None:
        """`values` is [batch, parts, positions, channels]. `prompts` has a tensor for each row, or none."""
        self._copy, self._prompts = HostCopy(values, *prompts), len(prompts)

    @property
    def has_arrived(self) -> bool:
        return self._copy.has_arrived

    def distance(self, row: int, other: "Sketch", other_row: int) -> float:
        """0 for equal rows, and about 1 for unrelated ones. The part that differs most decides."""
        (mine, my_squares), (theirs, their_squares) = self._contrasts[row], other._contrasts[other_row]
        gaps = (
            _square(a - b) / (c + d + 1e-30) for a, b, c, d in zip(mine, theirs, my_squares, their_squares, strict=True)
        )
        return max(gaps)

    def equal_share(self, row: int, other: "Sketch", other_row: int) -> float:
        equal = self._read[row] == other._read[other_row]
        return np.count_nonzero(equal) / equal.size

    def has_prompt_of(self, row: int, other: "Sketch", other_row: int) -> bool:
        return not (self._prompts and other._prompts) or self._prompt_bytes[row] == other._prompt_bytes[other_row]

    @cached_property
    def _read(self) -> np.ndarray:
        return self._copy.read().float().nan_to_num(0.0, 0.0, 0.0).numpy()

    @cached_property
    def _contrasts(self) -> list[tuple[list[np.ndarray], list[float]]]:
        """For each row's parts, the differences between neighbouring positions, and their sums of squares.

        Each channel's mean, which unrelated clips have in common, drops out of them.
        """
        values = self._read
        rows = [list(row) for row in (values[:, :, 1:] - values[:, :, :-1]).reshape(*values.shape[:2], -1)]
        return [(parts, list(map(_square, parts))) for parts in rows]

    @cached_property
    def _prompt_bytes(self) -> list[bytes]:
        return [self._copy.read(1 + row).float().numpy().tobytes() for row in range(self._prompts)]


def sketch_latents(latents: Sequence[Tensor] | Tensor, prompts: Sequence[Tensor] | Tensor = ()) -> Sketch:
    """From each row's noisy latents, in any shape, and its prompt's [tokens, channels] embedding."""
    rows = [row.detach().flatten() for row in latents]
    shortest = min(map(len, rows))
    values = torch.stack([row[: shortest : _stride(shortest, LATENT_VALUES)] for row in rows])
    return Sketch(values[:, None, :, None], [prompt.detach()[..., :PROMPT_CHANNELS].clone() for prompt in prompts])


def sketch_projections(query: Tensor, key: Tensor, value: Tensor, start: int, tokens: int) -> Sketch:
    """From the first head of [batch, heads, tokens, head_dim] inputs, whose video has `tokens` from `start`."""
    video = slice(start, start + tokens, _stride(tokens, TOKENS))
    inputs = (query, key, value) if query.shape[2] == key.shape[2] else (key, value)
    return Sketch(torch.stack([each[:, 0, video, :CHANNELS] for each in inputs], dim=1))


def _square(values: np.ndarray) -> float:
    return float(values.dot(values))


def _stride(length: int, most: int) -> int:
    """Odd, so as not to fall in step with a grid's rows."""
    return math.ceil(length / most) | 1
