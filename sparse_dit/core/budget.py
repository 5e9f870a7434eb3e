"""How many blocks each row of one sample may keep, once the pins are paid for."""

import functools
import math
from dataclasses import dataclass, replace

from sparse_dit.config import SparseConfig
from sparse_dit.core.blocks import GROUP_SIZE, count_blocks
from sparse_dit.core.layout import Border, Layout
from sparse_dit.text.errors import InputError

MAX_TOKENS = 1 << 24
"""Token indices pass through float32, which holds whole numbers exactly up to here."""
AMPLE_SHARE = 0.3
"""A row that may choose this share of the video is not short of keys, whatever was asked for."""
MOST_CHARGE = 0.2
"""The most that pins and exact tokens may take of a row's budget, once that is no more than ample. At the default
sparsity a pinned first frame stays under it from about 20 frames on."""


@dataclass(frozen=True)
class Budget:
    """The block grid of a packed sequence. Rows and columns outside the border are *free*."""

    query_tokens: int
    key_tokens: int
    block_shape: tuple[int, int]
    border: Border
    keep: int
    """Free key blocks that a free row keeps: on average if the budget is `shared`, and at most with `top_p`."""
    top_p: float | None = None
    shared: bool = False
    """Under `clustered`, all the heads and rows of the call draw on one budget."""
    unit_size: int | None = None
    """Under `clustered`, a block's worth of keys is made up from units of this many. None for whole blocks."""

    @functools.cached_property
    def unit(self) -> int:
        return self.unit_size or self.block_shape[1]

    @functools.cached_property
    def free_groups(self) -> slice:
        return slice(self.free_keys.start // GROUP_SIZE, self.free_keys.stop // GROUP_SIZE)

    @functools.cached_property
    def rows(self) -> int:
        return count_blocks(self.query_tokens, self.block_shape[0])

    @functools.cached_property
    def columns(self) -> int:
        return count_blocks(self.key_tokens, self.block_shape[1])

    @functools.cached_property
    def free_columns(self) -> range:
        return range(self.border.left, self.columns - self.border.right)

    @functools.cached_property
    def free_rows(self) -> range:
        return range(self.border.top, self.rows - self.border.bottom)

    @functools.cached_property
    def free_queries(self) -> slice:
        size = self.block_shape[0]
        stop = min((self.rows - self.border.bottom) * size, self.query_tokens)
        return slice(min(self.border.top * size, stop), stop)

    @functools.cached_property
    def free_keys(self) -> slice:
        """Always whole blocks, since a ragged last block is pinned."""
        return slice(self.free_columns.start * self.block_shape[1], self.free_columns.stop * self.block_shape[1])

    @functools.cached_property
    def dense_queries(self) -> list[slice]:
        spans = slice(0, self.free_queries.start), slice(self.free_queries.stop, self.query_tokens)
        return [span for span in spans if span.stop > span.start]

    @functools.cached_property
    def width(self) -> int:
        """The most blocks that a free row keeps under `pooled`."""
        return self.border.left + self.keep + self.border.right

    @functools.cached_property
    def skips_nothing(self) -> bool:
        spends_all = self.top_p is None and self.keep == len(self.free_columns)
        return spends_all or not self.free_columns or not self.free_rows

    @functools.cached_property
    def pinned_pairs(self) -> int:
        """Query-key pairs of one head that the border keeps."""
        return self.query_tokens * self.key_tokens - _length(self.free_queries) * _length(self.free_keys)

    @functools.cached_property
    def free_pairs(self) -> int:
        """Query-key pairs of one head that its budget buys."""
        return _length(self.free_queries) * self.keep * self.block_shape[1]

    @functools.cached_property
    def kept_pairs(self) -> int:
        """Query-key pairs of one head that are computed when every row spends its budget."""
        return self.pinned_pairs + self.free_pairs


def _length(span: slice) -> int:
    return span.stop - span.start


def _fair_share(spare_keys: float, density: float, video_tokens: int) -> float:
    """The keys that a row chooses, given those that the border leaves it.

    A short clip misses each block more than a long one does. So past `MOST_CHARGE` the charge falls as fast as the
    cost rises, and a border that costs twice as much comes wholly on top.
    """
    cost, fair = density * video_tokens - spare_keys, min(density, AMPLE_SHARE) * video_tokens
    return max(spare_keys, fair - max(2 * MOST_CHARGE * fair - cost, 0))


@functools.lru_cache(maxsize=256)
def make_budget(
    layout: Layout, query_tokens: int, config: SparseConfig, block_shape: tuple[int, int], unit_size: int | None = None
) -> Budget:
    """Share what the border leaves equally among the free rows, to the nearest whole block.

    A border that would leave them too little is paid for only in part, and the sparsity achieved is then lower.
    """
    if (longest := max(layout.tokens, query_tokens)) > MAX_TOKENS:
        raise InputError(f"{longest} tokens are more than the {MAX_TOKENS} that sparse attention takes: split the clip")
    key_tokens, key_size = layout.packed_tokens, block_shape[1]
    border = layout.border(config, block_shape)
    # A short block would be a poor buy for a whole block of budget. Pinned, it costs only its own tokens.
    if key_tokens % key_size and border.right == 0 and border.left * key_size < key_tokens:
        border = border._replace(right=1)

    pins = Budget(query_tokens, key_tokens, block_shape, border, keep=0)
    spare_pairs = (1 - config.sparsity) * query_tokens * key_tokens - pins.pinned_pairs
    spare_keys = spare_pairs / max(_length(pins.free_queries), 1)
    keys = _fair_share(spare_keys, 1 - config.sparsity, layout.video_tokens)
    keep = min(max(math.floor(keys / key_size + 0.5), 1), len(pins.free_columns))
    return replace(pins, keep=keep, top_p=config.top_p, shared=config.budget == "layer", unit_size=unit_size)
