"""Block-sparse attention for Hopper, in Gluon. It computes what `flash.py` does, in bf16 and fp16.

The schedule is FlashAttention-3's (arXiv 2407.08608). One block stays on each multiprocessor. Its loader warp claims
tiles of 128 queries, head after head so that a head's keys stay in L2, and streams their keys and values through rings
of shared memory. Two warp groups take 64 of the queries each, so that one's softmax runs while the tensor cores
multiply for the other.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from sparse_dit.backends.triton.jit import kernel
from sparse_dit.backends.triton.tiles import LN_2, LOG2_E, TILE

HALF = gl.constexpr(64)

# Both were renamed after Triton 3.6.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.jit
def _locate(item, sizes, lists):
    """The head, first query and list row of a work item."""
    _, _, query_tokens, _, _, _ = sizes
    _, _, _, row_size = lists
    query_tiles = gl.cdiv(query_tokens, TILE)
    flat_head = item // query_tiles
    # A head starts with its last few rows: those of the text see every key, and would otherwise finish last.
    first_query = (item + query_tiles * 8 - 8) % query_tiles * TILE
    return flat_head, first_query, flat_head.to(gl.int64) * gl.cdiv(query_tokens, row_size) + first_query // row_size


@gluon.jit
def _visited(lists, row, count, key_tokens, step):
    """A row's key tiles, from the last to the first. An empty row visits tile 0, and throws the result away."""
    tiles_ptr, _, width, _ = lists
    place = gl.maximum(count - 1 - step, 0)
    listed = (count > 0) & (count < gl.cdiv(key_tokens, TILE))
    return gl.where(listed, gl.load(tiles_ptr + row * width + place, mask=listed, other=0), place)


@gluon.jit
def _fill(ring, turn, descriptor, batch, head, token):
    buffers, full, empty = ring
    STAGES: gl.constexpr = buffers.shape[0]
    stage = turn % STAGES
    mbarrier.wait(empty.index(stage), (turn // STAGES & 1) ^ 1)
    mbarrier.expect(full.index(stage), descriptor.block_type.nbytes)
    _tma_load(descriptor, [batch, head, token, 0], full.index(stage), buffers.index(stage))


@gluon.jit
def _loader(descriptors, rings, mailbox, counter_ptr, items, sizes, lists, STAND_INS: gl.constexpr):
    query_desc, key_desc, value_desc, stand_in_key_desc, stand_in_value_desc = descriptors
    query_ring, key_ring, value_ring = rings
    queries, query_full, query_empty = query_ring
    heads, group, _, key_tokens, _, stand_in_tiles = sizes
    ONE: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    item = gl.program_id(0)
    served, key_turn, value_turn = 0, 0, 0
    while item < items:
        flat_head, first_query, row = _locate(item, sizes, lists)
        batch, head = flat_head // heads, flat_head % heads
        count = gl.load(lists[1] + row)
        tile = _visited(lists, row, count, key_tokens, 0)
        _fill(key_ring, key_turn, key_desc, batch, head // group, tile * TILE)
        key_turn += 1

        mbarrier.wait(query_empty.index(0), (served & 1) ^ 1)
        mailbox.store(gl.full([1], item, gl.int32, ONE))
        _sync_warps()
        mbarrier.expect(query_full.index(0), 2 * query_desc.block_type.nbytes)
        _tma_load(query_desc, [batch, head, first_query, 0], query_full.index(0), queries.index(0))
        _tma_load(query_desc, [batch, head, first_query + HALF, 0], query_full.index(0), queries.index(1))

        # Keys run one tile ahead of values, as they are used.
        for step in range(1, count):
            following = _visited(lists, row, count, key_tokens, step)
            _fill(key_ring, key_turn, key_desc, batch, head // group, following * TILE)
            _fill(value_ring, value_turn, value_desc, batch, head // group, tile * TILE)
            tile, key_turn, value_turn = following, key_turn + 1, value_turn + 1
        if STAND_INS:
            _fill(key_ring, key_turn, stand_in_key_desc, batch, head, 0)
            key_turn += 1
        _fill(value_ring, value_turn, value_desc, batch, head // group, tile * TILE)
        value_turn += 1
        if STAND_INS:
            for step in range(stand_in_tiles):
                _fill(key_ring, key_turn, stand_in_key_desc, batch, head, (step + 1) * TILE)
                _fill(value_ring, value_turn, stand_in_value_desc, batch, head, step * TILE)
                key_turn, value_turn = key_turn + 1, value_turn + 1
        item = gl.num_programs(0) + gl.atomic_add(counter_ptr, 1, sem="relaxed")
        served += 1

    mbarrier.wait(query_empty.index(0), (served & 1) ^ 1)
    mailbox.store(gl.full([1], item, gl.int32, ONE))
    _sync_warps()
    mbarrier.arrive(query_full.index(0))


@gluon.jit
def _acquire(ring, turn):
    buffers, full, _ = ring
    STAGES: gl.constexpr = buffers.shape[0]
    mbarrier.wait(full.index(turn % STAGES), turn // STAGES & 1)
    return buffers.index(turn % STAGES).reshape([TILE, buffers.shape[4]])


@gluon.jit
def _release(ring, turn):
    buffers, _, empty = ring
    mbarrier.arrive(empty.index(turn % buffers.shape[0]))


@gluon.jit
def _next_item(query_ring, mailbox, served):
    mbarrier.wait(query_ring[1].index(0), served & 1)
    return gl.max(mailbox.load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def _softmax(logits, row_max, scale):
    """In base 2: the weights, the new peak, and how much the older weights shrink."""
    new_max = gl.maximum(row_max, gl.max(logits, 1) * scale)
    return gl.exp2(logits * scale - new_max[:, None]), new_max, gl.exp2(row_max - new_max)


@gluon.jit
def _step(query, state, rings, key_turn, value_turn, scale, bias):
    """The logits and softmax of one tile, and the product of the one before with its values."""
    acc, packed, row_max, row_sum = state
    weights = _unpack(packed, query, acc)
    _, key_ring, value_ring = rings
    LOGITS: gl.constexpr = row_max.type.layout.parent
    key = _acquire(key_ring, key_turn)
    blank = gl.zeros([HALF, TILE], gl.float32, LOGITS)
    logits = warpgroup_mma(query, key.permute((1, 0)), blank, use_acc=False, is_async=True)
    acc = warpgroup_mma(weights, _acquire(value_ring, value_turn), acc, is_async=True)
    logits = warpgroup_mma_wait(1, deps=[logits])
    _release(key_ring, key_turn)
    if bias is not None:
        logits += bias[None, :]
    fresh, row_max, rescale = _softmax(logits, row_max, scale)
    added = gl.sum(fresh, 1)
    acc, weights = warpgroup_mma_wait(0, deps=[acc, weights])
    _release(value_ring, value_turn)
    return (acc * _per_row(rescale, acc), _pack(fresh, query.dtype), row_max, row_sum * rescale + added), rescale, added


@gluon.jit
def _pack(weights, DTYPE: gl.constexpr):
    """Each pair of weights rounded into one register. LLVM would split 16-bit pairs to carry them round a loop."""
    rounded = weights.to(DTYPE)
    return gl.inline_asm_elementwise("mov.b32 $0, $2; mov.b32 $1, 0;", "=r,=r,r", [rounded], gl.int32, True, pack=2)


@gluon.jit
def _unpack(packed, query, acc):
    weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [packed], query.dtype, is_pure=True, pack=2)
    return gl.convert_layout(weights, gl.DotOperandLayout(0, acc.type.layout, 2))


@gluon.jit
def _per_row(values, like):
    return gl.convert_layout(values, gl.SliceLayout(1, like.type.layout))[:, None]


@gluon.jit
def _worker(
    rings,
    mailbox,
    items,
    sizes,
    lists,
    stand_ins,
    outputs,
    scale,
    PART: gl.constexpr,
    STAND_INS: gl.constexpr,
):
    query_ring, key_ring, value_ring = rings
    heads, _, query_tokens, key_tokens, causal, stand_in_tiles = sizes
    bias_ptr, shift_ptr = stand_ins
    output_ptr, lse_ptr, index_ptr, index_stride, batch_stride, head_stride, token_stride = outputs
    HEAD_DIM: gl.constexpr = key_ring[0].shape[4]
    LOGITS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE, 16])
    OUTPUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEAD_DIM, 16])
    STORED: gl.constexpr = gl.BlockedLayout([1, 8], [256 // HEAD_DIM, HEAD_DIM // 8], [4, 1], [1, 0])
    query = query_ring[0].index(PART).reshape([HALF, HEAD_DIM])
    scale_2 = scale * LOG2_E

    served, key_turn, value_turn = 0, 0, 0
    item = _next_item(query_ring, mailbox, served)
    while item < items:
        flat_head, first_query, row = _locate(item, sizes, lists)
        first_query += PART * HALF
        count = gl.load(lists[1] + row)
        positions = first_query + gl.arange(0, HALF, gl.SliceLayout(1, LOGITS))
        columns = gl.arange(0, TILE, gl.SliceLayout(0, LOGITS))

        # The first tile visited is the row's last: the only one that can be ragged or cross the diagonal.
        last_visible = gl.where(causal != 0, gl.minimum(positions, key_tokens - 1), key_tokens - 1)
        last_visible -= _visited(lists, row, count, key_tokens, 0) * TILE
        key = _acquire(key_ring, key_turn)
        logits = warpgroup_mma(query, key.permute((1, 0)), gl.zeros([HALF, TILE], gl.float32, LOGITS), use_acc=False)
        _release(key_ring, key_turn)
        key_turn += 1
        logits = gl.where(columns[None, :] <= last_visible[:, None], logits, -float("inf"))
        fresh, row_max, rescale = _softmax(
            logits, gl.full([HALF], -1e30, gl.float32, gl.SliceLayout(1, LOGITS)), scale_2
        )
        state = (gl.zeros([HALF, HEAD_DIM], gl.float32, OUTPUT), _pack(fresh, query.dtype), row_max, gl.sum(fresh, 1))
        for _step_number in range(1, count):
            state = _step(query, state, rings, key_turn, value_turn, scale_2, None)[0]
            key_turn, value_turn = key_turn + 1, value_turn + 1

        channels = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, OUTPUT))
        if STAND_INS:
            skipped_sum = gl.zeros([HALF], gl.float32, gl.SliceLayout(1, LOGITS))
            for step in range(stand_in_tiles):
                bias = gl.load(bias_ptr + (row * stand_in_tiles + step) * TILE + columns) * (1 / scale)
                state, rescale, added = _step(query, state, rings, key_turn, value_turn, scale_2, bias)
                skipped_sum = skipped_sum * rescale + added
                key_turn, value_turn = key_turn + 1, value_turn + 1
            # The slope follows the stand-ins' keys as one more tile.
            slope = _acquire(key_ring, key_turn).slice(0, HEAD_DIM).permute((1, 0))
            first_order = warpgroup_mma(query, slope, gl.zeros([HALF, HEAD_DIM], gl.float32, OUTPUT), use_acc=False)
            _release(key_ring, key_turn)
            key_turn += 1
        mbarrier.arrive(query_ring[2].index(0))

        acc, packed, row_max, row_sum = state
        weights = _unpack(packed, query, acc)
        if STAND_INS:
            first_order += gl.load(shift_ptr + row * HEAD_DIM + channels)[None, :]
            acc += first_order * _per_row(skipped_sum, acc)
        acc = warpgroup_mma(weights, _acquire(value_ring, value_turn), acc, is_async=True)
        stored = first_query + gl.arange(0, HALF, gl.SliceLayout(1, STORED))
        real = stored < query_tokens
        if STAND_INS:
            stored = gl.load(index_ptr + flat_head * index_stride + stored, mask=real, other=0)
        else:
            lse = gl.where(count > 0, (row_max + gl.log2(row_sum)) * LN_2, -float("inf"))
            gl.store(lse_ptr + flat_head.to(gl.int64) * query_tokens + positions, lse, mask=positions < query_tokens)
        acc, weights = warpgroup_mma_wait(0, deps=[acc, weights])
        _release(value_ring, value_turn)
        value_turn += 1

        output = gl.where(count > 0, acc * _per_row(1 / row_sum, acc), 0.0)
        if STAND_INS and query.dtype == gl.float16:
            output = gl.where(output > 65504.0, 65504.0, gl.where(output < -65504.0, -65504.0, output))
        starts = (flat_head // heads * batch_stride + flat_head % heads * head_stride + stored * token_stride) * 8
        offsets = starts[:, None] + gl.arange(0, HEAD_DIM, gl.SliceLayout(0, STORED))[None, :]
        gl.store(output_ptr + offsets, gl.convert_layout(output.to(query.dtype), STORED), mask=real[:, None])
        served += 1
        item = _next_item(query_ring, mailbox, served)


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def _ring(descriptor, BUFFERS: gl.constexpr, STAGES: gl.constexpr):
    """Buffers, and for each stage a barrier that the loader fills and one that both workers empty."""
    shape: gl.constexpr = descriptor.block_type.shape
    buffers = gl.allocate_shared_memory(descriptor.dtype, [BUFFERS, 1, 1, shape[2], shape[3]], descriptor.layout)
    return buffers, _barriers(STAGES, 1), _barriers(STAGES, 2)


def _hopper_attention(
    query_desc,
    key_desc,
    value_desc,
    stand_in_key_desc,
    stand_in_value_desc,
    counter_ptr,
    items: gl.int32,
    bias_ptr,
    shift_ptr,
    stand_in_tiles: gl.int32,
    output_ptr,
    lse_ptr,
    index_ptr,
    index_stride: gl.int64,
    output_batch_stride: gl.int64,
    output_head_stride: gl.int64,
    output_token_stride: gl.int64,
    tiles_ptr,
    counts_ptr,
    width: gl.int32,
    row_size: gl.int32,
    heads: gl.int32,
    group: gl.int32,
    query_tokens: gl.int32,
    key_tokens: gl.int32,
    causal: gl.int32,
    scale,
    STAND_INS: gl.constexpr,
):
    descriptors = (query_desc, key_desc, value_desc, stand_in_key_desc, stand_in_value_desc)
    rings = (_ring(query_desc, 2, 1), _ring(key_desc, 2, 2), _ring(value_desc, 2, 2))
    mailbox = gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    sizes = (heads, group, query_tokens, key_tokens, causal, stand_in_tiles)
    lists = (tiles_ptr, counts_ptr, width, row_size)
    stand_ins = (bias_ptr, shift_ptr)
    outputs = (
        output_ptr,
        lse_ptr,
        index_ptr,
        index_stride,
        output_batch_stride,
        output_head_stride,
        output_token_stride,
    )
    gl.warp_specialize(
        [
            (_worker, (rings, mailbox, items, sizes, lists, stand_ins, outputs, scale, 0, STAND_INS)),
            (_worker, (rings, mailbox, items, sizes, lists, stand_ins, outputs, scale, 1, STAND_INS)),
            (_loader, (descriptors, rings, mailbox, counter_ptr, items, sizes, lists, STAND_INS)),
        ],
        [4, 1],
        [232, 40],
    )


hopper_attention = kernel(_hopper_attention, gluon.jit)
