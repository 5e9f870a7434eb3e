"""What a worker's steps share in either precision. Logits are in base 2."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sparse_dit.backends.cuda.hopper.loader import HALF
from sparse_dit.backends.triton.tiles import TILE


class Row(NamedTuple):
    """A worker's queries, and their row of the lists."""

    flat_head: Any
    number: Any
    count: Any
    """The tiles that it keeps."""
    last_visible: Any
    """For each query, the last key that it sees in the row's last tile."""


class Attended(NamedTuple):
    result: Any
    """[queries, head_dim], without the slope's term."""
    log_sum: Any
    skipped_share: Any
    """The stand-ins' share of each query's weights."""
    key_turn: Any
    value_turn: Any


@gluon.jit
def per_row(values, like):
    return gl.convert_layout(values, gl.SliceLayout(1, like.type.layout))[:, None]


@gluon.jit
def blank(query, COLUMNS: gl.constexpr):
    """An accumulator for the product of the queries with `COLUMNS` keys."""
    layout: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, COLUMNS, 256 // query.dtype.primitive_bitwidth]
    )
    return gl.zeros([HALF, COLUMNS], gl.int32 if query.dtype == gl.int8 else gl.float32, layout)


@gluon.jit
def _columns(grouped):
    """Of a product seen as [queries, columns / 8, 8]: each column's place among its 8, and the first of those.

    The second is a constant in every thread. Left as one number, each column would take a register of its own.
    """
    COLUMNS: gl.constexpr = gl.SliceLayout(0, grouped.type.layout)
    starts = gl.arange(0, grouped.shape[1], gl.SliceLayout(1, COLUMNS))[:, None] * 8
    return gl.arange(0, 8, gl.SliceLayout(0, COLUMNS))[None, :], starts


@gluon.jit
def masked(logits, last_visible):
    """A row starts with its last tile: the only one that can be ragged or cross the diagonal."""
    grouped = logits.reshape([HALF, TILE // 8, 8])
    within, starts = _columns(grouped)
    limit = gl.convert_layout(
        last_visible, gl.SliceLayout(1, gl.SliceLayout(2, grouped.type.layout)), assert_trivial=True
    )
    visible = starts[None, :, :] <= limit[:, None][:, :, None] - within[None, :, :]
    return gl.convert_layout(gl.where(visible, grouped, -float("inf")).reshape(logits.shape), logits.type.layout, True)


@gluon.jit
def per_column(pointer, like):
    """[1, columns], loaded for a product such as `like`."""
    within, starts = _columns(like.reshape([HALF, like.shape[1] // 8, 8]))
    loaded = gl.load(pointer + within + starts).reshape([like.shape[1]])
    return gl.convert_layout(loaded, gl.SliceLayout(0, like.type.layout), assert_trivial=True)[None, :]
