"""The fused stages compute what the plain ones define."""

import itertools
import math

import pytest
import torch
from scenes import clumped, local, rotary

from sparse_dit import SparseConfig, backends, sparse_attention
from sparse_dit.backends.ascend.stages import TritonMoves
from sparse_dit.core.budget import make_budget
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import find_value_range
from sparse_dit.core.layout import Layout
from sparse_dit.core.ordering.clusters import QUERY_MEAN_WEIGHT, Side, metric_of
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.packing import source_index, take
from sparse_dit.core.stages import Stages
from sparse_dit.methods.slot import Slot
from sparse_dit.runtime import engine
from sparse_dit.runtime.route import resolve

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TEXT_FIRST = Layout(1400, (5, 16, 16), video_start=100, padding=((60, 100), (1390, 1400)))
CASES = {
    "no grid": (Layout(1100), {}),
    "video": (Layout(1280, (10, 8, 16)), {"sparsity": 0.5}),
    "text and padding": (TEXT_FIRST, {"sparsity": 0.4}),
    "dense rows": (Layout(1300, (10, 8, 16)), {"sparsity": 0.3, "dense_frame_rows": True}),
    "top_p": (Layout(1280, (10, 8, 16)), {"sparsity": 0.2, "top_p": 0.5}),
    "top_p met by the pins": (Layout(1280, (10, 8, 16)), {"sparsity": 0.2, "top_p": 0.01}),
    "top_p with no pins": (Layout(1280), {"top_p": 0.01}),
    "top_p with no cap": (Layout(520), {"sparsity": 0, "top_p": 0.999}),
    "one budget a row": (Layout(900), {"sparsity": 0.5, "budget": "row"}),
    "large blocks": (Layout(1700), {"sparsity": 0.5, "block_shape": (256, 512)}),
}


def attend(inputs, layout, backend, slot=None, scale=None, **settings):
    config = SparseConfig(backend=backend, **settings)
    return engine.attend(*inputs, [layout], config, resolve(inputs[0], config), scale, [slot or Slot()])


@pytest.fixture
def few_probes(monkeypatch):
    """The interpreter is slow to plan each row that a probe falls in."""
    if DEVICE == "cpu":
        monkeypatch.setattr("sparse_dit.methods.probing.PROBES", 4)


def on_device(inputs, dtype=torch.float32):
    return [x.to(DEVICE, dtype) for x in inputs]


@pytest.mark.parametrize("method", ["pooled", "clustered"])
@pytest.mark.parametrize("case", CASES)
def test_the_same_order_and_selection_give_the_same_result(case, method):
    layout, settings = CASES[case]
    inputs, slot = on_device(clumped(layout.tokens, heads=2 if case == "video" else 1)), Slot()
    plain = attend(inputs, layout, "reference", slot, method=method, **settings)
    fused = attend(inputs, layout, "triton", slot, method=method, **settings)
    torch.testing.assert_close(fused.output, plain.output, atol=1e-4, rtol=1e-4)
    assert fused.kept_pairs == plain.kept_pairs


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("precision", "bound"), [("native", 1e-2), ("8bit", 3e-2)])
def test_a_lower_precision_adds_only_its_rounding(dtype, head_dim, precision, bound):
    tokens = 20_000 if DEVICE == "cuda" else 900
    layout = Layout(tokens, (10, 1, tokens // 10 - 10), video_start=90, padding=((50, 90),))
    inputs, slot = on_device(clumped(tokens, 3 if DEVICE == "cuda" else 1, head_dim), dtype), Slot()
    plain = attend([x.float() for x in inputs], layout, "torch", slot, sparsity=0.5).output
    fused = attend(inputs, layout, "triton", slot, sparsity=0.5, precision=precision).output
    assert fused.dtype == dtype
    assert (fused.float() - plain).norm() / plain.norm() < bound


@pytest.mark.cuda
@pytest.mark.parametrize("value_size", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("gap", [30, 110, 126, 140, 600])
@pytest.mark.parametrize("bound_is", ["reached", "loose"])
def test_bf16_is_right_however_far_the_first_logits_lie_below_their_bound(bound_is, gap, value_size):
    """The Hopper kernel fixes a row's origin up to a gap of 128, in base 2. It meets the pinned frame last."""
    layout, slot, scale = Layout(4096, (16, 16, 16)), Slot(), math.log(2)
    query, key, value = clumped(layout.tokens, head_dim=128)
    query, key = query * 0.1, key * 0.1
    if bound_is == "reached":
        query[..., 0], key[..., 0], key[..., :256, 0] = 8, -gap / 16, gap / 16
    else:
        query[..., :2], key[..., :2] = torch.tensor([8.0, 0.0]), torch.tensor([0.0, gap / 8])
    inputs = on_device((query, key, value * value_size), torch.bfloat16)
    plain = attend([x.float() for x in inputs], layout, "torch", slot, scale).output / value_size
    fused = attend(inputs, layout, "triton", slot, scale).output.float() / value_size
    assert ((fused - plain).norm(dim=-1) / plain.norm(dim=-1)).max() < 1e-2


@pytest.mark.parametrize("case", ["text and padding", "dense rows", "large blocks"])
def test_a_tiles_bound_is_its_longest_query_times_the_longest_key_that_it_keeps(case):
    from sparse_dit.backends.triton.lists import list_groups
    from sparse_dit.backends.triton.queries import Rows, gather_queries
    from sparse_dit.backends.triton.windows import gather_windows

    (layout, settings), slot = CASES[case], Slot()
    inputs = on_device(clumped(layout.tokens))
    attend(inputs, layout, "torch", slot, **settings)
    selection, config = slot.selection, SparseConfig(**settings)
    budget = make_budget(layout, layout.packed_tokens, config, config.block_shape or (128, 128), 64)
    row_size, groups = budget.block_shape[0], math.ceil(budget.key_tokens / 128) * 2
    query, key = inputs[0][0], inputs[1][0]
    query_index, key_index = (source_index(order, layout) for order in slot.order)
    norms = take(query, query_index).norm(dim=-1), take(key, key_index).norm(dim=-1)
    keys = gather_windows(key, key_index, 64, None, key.new_empty(2, groups, 64), find_longest=True)
    longest = query.new_empty(2, budget.rows), keys.longest
    gather_queries(query, query_index, row_size, Rows(query.new_empty(2, budget.rows, 64), longest=longest[0]))
    listed = list_groups(selection.bits, selection.counts, budget, groups + 4, None, *longest)
    for head, tile in itertools.product(*map(range, listed.bounds.shape)):
        kept = listed.lists.entries[head, tile, : 2 * listed.lists.counts[head, tile]].tolist()
        keys = torch.cat([norms[1][head, group * 64 : (group + 1) * 64] for group in kept])
        queries = norms[0][head].split(row_size)[tile * 128 // row_size]
        torch.testing.assert_close(listed.bounds[head, tile], queries.max() * keys.max())


def test_a_negative_scale():
    inputs, slot = on_device(clumped(640, heads=1)), Slot()
    plain = attend(inputs, Layout(640), "reference", slot, scale=-0.1).output
    torch.testing.assert_close(attend(inputs, Layout(640), "triton", slot, -0.1).output, plain, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("grid", "head_dim", "block_size", "leaf_size"),
    [((8, 16, 20), 128, 128, 64), ((5, 21, 23), 64, 256, 256), ((1, 10, 10), 64, 128, 128)],
)
def test_clusters_are_permutations_as_tight_as_the_plain_ones(grid, head_dim, block_size, leaf_size):
    heads = 16 if DEVICE == "cuda" else 4  # One head's result varies by 5% with the tokens sampled.
    (key,) = on_device([rotary(grid, heads, head_dim)], torch.bfloat16)
    # Another length, another spread over the channels and another mean, so that the sides cannot stand for each other.
    query = key[:, 37:].flip(0) * torch.linspace(0.1, 1, head_dim, device=DEVICE).bfloat16() + 0.25
    sides = Side(query, block_size, block_size), Side(key, block_size, leaf_size)
    metrics = metric_of(key), metric_of(query, QUERY_MEAN_WEIGHT)
    orders = Stages().cluster(*sides), backends.load("triton").stages(sides[0].tokens).cluster(*sides)
    for side, metric, plain, fused in zip(sides, metrics, *orders, strict=True):
        raster = torch.arange(side.tokens.shape[1], dtype=torch.int32).expand(heads, -1)
        assert torch.equal(fused.sort().values.cpu(), raster)
        assert spread(side, fused, metric) <= 1.06 * spread(side, plain, metric)


@pytest.mark.parametrize("head_dim", [64, 128])
def test_a_run_that_is_sampled_whole_is_halved_as_the_plain_one(head_dim):
    heads = 128 if DEVICE == "cuda" else 4
    (tokens,) = on_device([rotary((2, 8, 8), heads, head_dim)], torch.bfloat16)
    sides = (Side(tokens, 128, 64),) * 2
    for plain, fused in zip(
        Stages().cluster(*sides), backends.load("triton").stages(sides[0].tokens).cluster(*sides), strict=True
    ):
        alike = ((plain.argsort() < 64) == (fused.argsort() < 64)).float().mean(1)
        # Rounding can turn a search towards another direction that is nearly as good, or its opposite.
        assert (torch.maximum(alike, 1 - alike) > 0.95).float().mean() >= 0.85


def spread(side, order, metric):
    leaves = take(side.tokens.float(), order).split(side.leaf_size, 1)
    residuals = torch.cat([leaf - leaf.mean(1, keepdim=True) for leaf in leaves], 1)
    return ((residuals @ metric) * residuals).sum()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("head_dim", [64, 128])
def test_metrics_are_the_plain_ones(dtype, head_dim):
    from sparse_dit.backends.cuda.launch import computable
    from sparse_dit.backends.triton.ordering import metrics_for

    query, key, _ = (x[0] for x in on_device(clumped(700, 2, head_dim), dtype))
    query = query[:, :500] + 1
    expected = torch.stack([metric_of(key), metric_of(query, QUERY_MEAN_WEIGHT)], dim=1)
    torch.testing.assert_close(metrics_for(computable(query), computable(key)).float(), expected, atol=1e-2, rtol=0)


def test_each_head_chooses_its_order(few_probes):
    inputs = on_device(torch.cat(pair, dim=1) for pair in zip(clumped(768, 1), local(768, 1), strict=True))
    slot = Slot()
    attend(inputs, Layout(768), "triton", slot)
    assert slot.clustered_heads.tolist() == [True, False]


@pytest.mark.parametrize("precision", ["native", "8bit"])
@pytest.mark.parametrize("kind", ["constant", "zeros", "outliers"])
def test_hard_inputs_stay_finite_in_fp16(kind, precision):
    query, key, value = clumped(385, heads=1)
    if kind == "outliers":
        query[..., 3], key[..., 3], value[..., 5] = query[..., 3] * 300, key[..., 3] * 300, value[..., 5] * 5000
    else:
        query, key, value = (torch.full_like(query, 3.0 if kind == "constant" else 0.0) for _ in range(3))
    inputs, slot = on_device((query, key, value), torch.float16), Slot()
    if DEVICE == "cpu":
        # The interpreter is slow to make an order.
        attend(inputs, Layout(385), "torch", slot)
        slot.selection = None
    output = attend(inputs, Layout(385), "triton", slot, precision=precision).output
    assert output.isfinite().all()
    if kind != "outliers":
        torch.testing.assert_close(output.cpu(), value.half(), atol=1e-2, rtol=0)


@pytest.mark.cuda
def test_offsets_beyond_two_to_the_31_elements():
    heads, tokens = 56, 100_100
    fused = torch.randn(1, tokens, 3, heads, 128, device="cuda", dtype=torch.bfloat16)
    assert fused.numel() > 2**31
    strided = [x[:, -2:] for x in fused.permute(2, 0, 3, 1, 4)]
    for method in ("pooled", "clustered"):
        expected = sparse_attention(*(x.contiguous() for x in strided), method=method, min_tokens=0)
        assert torch.equal(sparse_attention(*strided, method=method, min_tokens=0), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("method", ["pooled", "clustered"])
@pytest.mark.parametrize(
    ("backend", "settings"), [("triton", {}), ("triton", {"precision": "8bit"}), ("torch", {"budget": "row"})], ids=str
)
def test_a_call_never_waits_for_the_device(backend, settings, method):
    inputs = on_device(clumped(1400), torch.bfloat16)
    attend(inputs, TEXT_FIRST, backend, method=method, top_p=0.9, sparsity=0.4, **settings)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = attend(inputs, TEXT_FIRST, backend, method=method, top_p=0.9, sparsity=0.4, **settings)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.kept_pairs.is_cuda


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["native", "8bit"])
def test_head_chunks_change_no_bit(precision, monkeypatch):
    inputs, layout = on_device(clumped(5000, heads=5), torch.bfloat16), Layout(5000, (10, 20, 25))
    slot = Slot()
    whole = attend(inputs, layout, "triton", slot, precision=precision).output
    monkeypatch.setattr("sparse_dit.backends.cuda.stages.FusedStages.attention_chunk_tokens", 10_000)
    assert torch.equal(attend(inputs, layout, "triton", slot, precision=precision).output, whole)


@pytest.mark.parametrize("case", ["text and padding", "dense rows"])
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.cuda)], ids=str)
def test_the_kernels_that_only_move_tokens_give_torchs_results(case, dtype):
    layout, settings = CASES[case]
    query, key, value = (
        x[0].transpose(0, 1).contiguous().transpose(0, 1) for x in on_device(clumped(layout.tokens), dtype)
    )
    budget = make_budget(layout, layout.packed_tokens, SparseConfig(**settings), (128, 128))
    free, results = budget.free_queries, []
    order = torch.arange(layout.video_tokens, dtype=torch.int32).repeat(2, 1)
    order[:, free] = torch.rand(order[:, free].shape, generator=torch.Generator().manual_seed(0)).argsort() + free.start
    order = order.to(DEVICE)
    for stages in (Stages(), TritonMoves()):
        call = Call(query, key, value, torch.zeros_like(query), layout, layout, budget, None, 1.0)
        exact, skipped = query[:, free].clone(), value[:, free].clone()
        stages.merge_and_scatter(
            call,
            Order(order, order),
            exact,
            key[:, free, 0].float(),
            skipped,
            key[:, free, 1].float(),
            find_value_range(value[:, :3]),
        )
        results.append((*stages.gather_groups(key, source_index(order, layout), budget.free_keys), call.output))
    assert torch.equal(results[0][0], results[1][0])
    torch.testing.assert_close(results[1], results[0], atol=4 * torch.finfo(dtype).eps, rtol=2 * torch.finfo(dtype).eps)
