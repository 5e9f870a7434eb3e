"""Token geometry: where a sample's video, its other tokens and its padding lie, and which blocks are pinned."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from sparse_dit.config import SparseConfig

Grid = tuple[int, int, int]
Span = tuple[int, int]


class Border(NamedTuple):
    """Pinned blocks around the block grid: key columns that every row keeps, and query rows that keep every key."""

    left: int = 0
    right: int = 0
    top: int = 0
    bottom: int = 0


@dataclass(frozen=True)
class Layout:
    """One sample's sequence. Every token outside the video and the padding (text, audio, references) stays exact.

    Sparse attention works on the *packed* sequence: the video, then the exact tokens, with no padding. The video's
    blocks are therefore the same whatever the length of the text.
    """

    tokens: int
    """Length of the whole sequence, padding included."""
    grid: Grid | None = None
    """(frames, height, width) of the video's tokens, in raster order. None: all is video, of unknown shape."""
    video_start: int = 0
    padding: tuple[Span, ...] = ()
    """Ascending [start, stop) spans outside the video that are never attended to."""
    padding_bias: float | None = None
    """If set, the padding is attended to after all: a real query adds this to its logits there."""

    def __post_init__(self) -> None:
        start, stop = self.video_start, self.video_start + self.video_tokens
        if start < 0 or stop > self.tokens:
            raise ValueError(f"a grid of {self.grid} from token {start} does not fit in {self.tokens} tokens")
        if any(first < stop and last > start for first, last in self.padding):
            raise ValueError(f"the padding {self.padding} overlaps the video, tokens {start} to {stop}")

    @property
    def video_tokens(self) -> int:
        return self.tokens if self.grid is None else math.prod(self.grid)

    @property
    def packed_tokens(self) -> int:
        return self.tokens - sum(stop - start for start, stop in self.padding)

    def spans(self) -> list[Span]:
        """The stretches of the sequence that make up the packed one, in its order."""
        video = (self.video_start, self.video_start + self.video_tokens)
        spans, position = [video], 0
        for start, stop in sorted([video, *self.padding, (self.tokens, self.tokens)]):
            if start > position and spans[-1][1] == position:
                spans[-1] = (spans[-1][0], start)
            elif start > position:
                spans.append((position, start))
            position = stop
        return spans

    def border(self, config: SparseConfig, block_shape: tuple[int, int]) -> Border:
        """The pinned blocks of the packed sequence. A block that holds one pinned token is pinned whole."""
        frames, height, width = self.grid or (1, 1, self.tokens)
        sink = recent = last = 0
        if frames > 1:
            sink = min(config.sink_frames, frames) * height * width
            recent = min(config.recent_frames, frames) * height * width
            last = max(recent, 1)
        left, right = self._ends(sink, last, block_shape[1])
        dense_rows = (sink, last) if config.dense_frame_rows else (0, 0)
        top, bottom = self._ends(*dense_rows, block_shape[0])
        return Border(left, right, top, bottom)

    def _ends(self, leading: int, trailing: int, block_size: int) -> tuple[int, int]:
        """How many blocks cover the video's first `leading` tokens, and its last `trailing` with all that follows."""
        num_blocks = math.ceil(self.packed_tokens / block_size)
        first = math.ceil(leading / block_size)
        tail_start = self.video_tokens - trailing
        last = num_blocks - tail_start // block_size if tail_start < self.packed_tokens else 0
        return first, min(last, num_blocks - first)
