"""The warp that claims work items and copies their tiles into the rings. An item is one head's tile of queries."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from sparse_dit.backends.cuda.hopper.rings import fill, sync_warps, tma_load
from sparse_dit.backends.triton.tiles import GROUPS_PER_TILE, TILE

HALF = gl.constexpr(64)


class Sizes(NamedTuple):
    items: Any
    heads: Any
    heads_per_key: Any
    query_tokens: Any
    key_tokens: Any
    row_size: Any
    width: Any
    stand_in_tiles: Any
    causal: Any


@gluon.jit
def locate(item, sizes):
    """An item's head counted over the batch, its first query, and its row of the lists."""
    query_tiles = gl.cdiv(sizes.query_tokens, TILE)
    flat_head, first_query = item // query_tiles, item % query_tiles * TILE
    row = flat_head.to(gl.int64) * gl.cdiv(sizes.query_tokens, sizes.row_size) + first_query // sizes.row_size
    return flat_head, first_query, row


@gluon.jit
def place_of(step, count):
    """Where in its list a row is at `step`. It takes its kept tiles from the last to the first, and then the rest."""
    return gl.where(step < count, count - 1 - step, step)


@gluon.jit
def visited(lists, sizes, row, count, step, IN_GROUPS: gl.constexpr):
    """The groups of a row's tile, or a tuple of the whole tile. An empty row visits tile 0, and discards the result."""
    place = place_of(step, count)
    if IN_GROUPS:
        first = lists.entries + row * sizes.width + place * GROUPS_PER_TILE
        return gl.load(first), gl.load(first + 1)
    else:
        listed = (count > 0) & (count < gl.cdiv(sizes.key_tokens, TILE))
        return (gl.where(listed, gl.load(lists.entries + row * sizes.width + place, mask=listed, other=0), place),)


@gluon.jit
def _claimed(number, sizes, stand_ins):
    """The item that is served `number`th. Long rows go first, or they would finish long after the others."""
    if stand_ins is not None:
        return gl.load(stand_ins.schedule + number, mask=number < sizes.items, other=sizes.items)
    else:
        # A head starts with its last few rows: those of the text see every key.
        query_tiles = gl.cdiv(sizes.query_tokens, TILE)
        return number // query_tiles * query_tiles + (number + query_tiles * 8 - 8) % query_tiles


@gluon.jit
def _post(rings, served, item):
    mbarrier.wait(rings.query.empty.index(0), (served & 1) ^ 1)
    rings.mailbox.store(gl.full([1], item, gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])))
    sync_warps()


@gluon.jit
def loader(query_desc, key_desc, value_desc, rings, counter_ptr, sizes, lists, stand_ins):
    IN_GROUPS: gl.constexpr = stand_ins is not None
    item = _claimed(gl.program_id(0), sizes, stand_ins)
    served, key_turn, value_turn = 0, 0, 0
    while item < sizes.items:
        flat_head, first_query, row = locate(item, sizes)
        batch, head = flat_head // sizes.heads, flat_head % sizes.heads
        key_head = head // sizes.heads_per_key
        count = gl.load(lists.counts + row)
        groups = visited(lists, sizes, row, count, 0, IN_GROUPS)
        fill(rings.key, key_turn, key_desc, batch, key_head, groups)
        key_turn += 1

        _post(rings, served, item)
        arrived = rings.query.full.index(0)
        mbarrier.expect(arrived, 2 * query_desc.block_type.nbytes)
        tma_load(query_desc, [batch, head, first_query, 0], arrived, rings.query.boxes.index(0))
        tma_load(query_desc, [batch, head, first_query + HALF, 0], arrived, rings.query.boxes.index(1))

        # Keys run one tile ahead of values, as they are used. The slope follows the stand-ins as one more tile of keys.
        for step in range(1, count + sizes.stand_in_tiles + IN_GROUPS):
            following = visited(lists, sizes, row, count, step, IN_GROUPS)
            fill(rings.key, key_turn, key_desc, batch, key_head, following)
            fill(rings.value, value_turn, value_desc, batch, key_head, groups)
            groups, key_turn, value_turn = following, key_turn + 1, value_turn + 1
        if not IN_GROUPS:
            fill(rings.value, value_turn, value_desc, batch, key_head, groups)
            value_turn += 1
        item = _claimed(gl.num_programs(0) + gl.atomic_add(counter_ptr, 1, sem="relaxed"), sizes, stand_ins)
        served += 1

    _post(rings, served, item)
    mbarrier.arrive(rings.query.full.index(0))
