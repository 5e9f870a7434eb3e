"""Rings of shared memory, which the loader fills with tiles and the two workers empty."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

# Both were renamed after Triton 3.6.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
_IS_RENAMED = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))


class Ring(NamedTuple):
    tiles: Any
    """The buffers, as the workers multiply them."""
    boxes: Any
    """The same memory, cut into the boxes that one copy fills."""
    full: Any
    empty: Any


class Rings(NamedTuple):
    query: Any
    """It has one stage, of two buffers: one for each worker."""
    key: Any
    value: Any
    mailbox: Any
    """Where the loader tells the workers which item their queries belong to."""


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(made.index(i), count=ARRIVALS)
    return made


@gluon.jit
def make_ring(
    descriptor,
    BUFFERS: gl.constexpr,
    STAGES: gl.constexpr,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    SWIZZLE: gl.constexpr,
):
    box: gl.constexpr = descriptor.block_type.shape
    layout: gl.constexpr = gl.NVMMASharedLayout(SWIZZLE, descriptor.dtype.primitive_bitwidth)
    tiles = gl.allocate_shared_memory(descriptor.dtype, [BUFFERS, ROWS, COLUMNS], layout)
    BOXES: gl.constexpr = BUFFERS * ROWS * COLUMNS // (box[2] * box[3])
    if _IS_RENAMED:
        boxes = tiles.reinterpret(descriptor.dtype, [BOXES, 1, 1, box[2], box[3]], descriptor.layout)
    else:
        boxes = tiles._reinterpret(descriptor.dtype, [BOXES, 1, 1, box[2], box[3]], descriptor.layout)
    return Ring(tiles, boxes, barriers(STAGES, 1), barriers(STAGES, 2))


@gluon.jit
def fill(ring, turn, descriptor, batch, head, groups):
    """Copy the `groups` that make up a tile. A tile wider than 128 bytes lies in memory as panels, side by side."""
    STAGES: gl.constexpr = ring.tiles.shape[0]
    BOXES: gl.constexpr = ring.boxes.shape[0] // STAGES
    stage = turn % STAGES
    mbarrier.wait(ring.empty.index(stage), (turn // STAGES & 1) ^ 1)
    mbarrier.expect(ring.full.index(stage), BOXES * descriptor.block_type.nbytes)
    for box in gl.static_range(BOXES):
        corner = [
            batch,
            head,
            groups[box % len(groups)] * ring.boxes.shape[3],
            box // len(groups) * ring.boxes.shape[4],
        ]
        tma_load(descriptor, corner, ring.full.index(stage), ring.boxes.index(stage * BOXES + box))


@gluon.jit
def acquire(ring, turn):
    STAGES: gl.constexpr = ring.tiles.shape[0]
    # Unsigned, the division is one shift.
    turn = gl.to_tensor(turn).to(gl.uint32)
    stage = (turn % STAGES).to(gl.int32)
    mbarrier.wait(ring.full.index(stage), (turn // STAGES & 1).to(gl.int32))
    return ring.tiles.index(stage)


@gluon.jit
def release(ring, turn):
    mbarrier.arrive(ring.empty.index(turn & (ring.empty.shape[0] - 1)))
