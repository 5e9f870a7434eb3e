"""The fused stages compute what the plain ones define."""

from dataclasses import replace

import pytest
import torch
from scenes import clumped, local, rotary

from sparse_dit import SparseConfig, backends, sparse_attention
from sparse_dit.core.budget import make_budget
from sparse_dit.core.call import Call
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
def test_the_same_order_gives_the_same_result(case, method):
    layout, settings = CASES[case]
    inputs, slot = on_device(clumped(layout.tokens, heads=2 if case == "video" else 1)), Slot()
    plain = attend(inputs, layout, "reference", slot, method=method, **settings)
    fused = attend(inputs, layout, "triton", slot, method=method, **settings)
    torch.testing.assert_close(fused.output, plain.output, atol=1e-4, rtol=1e-4)
    assert fused.kept_pairs == plain.kept_pairs


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_adds_only_its_rounding(dtype, head_dim):
    tokens = 20_000 if DEVICE == "cuda" else 1_400
    layout = Layout(tokens, (10, 1, tokens // 10 - 10), video_start=90, padding=((50, 90),))
    inputs, slot = on_device(clumped(tokens, 3 if DEVICE == "cuda" else 1, head_dim), dtype), Slot()
    plain = attend([x.float() for x in inputs], layout, "torch", slot, sparsity=0.5).output
    fused = attend(inputs, layout, "triton", slot, sparsity=0.5).output
    assert fused.dtype == dtype
    # Rounding can swap two blocks of nearly equal score, which changes a whole row by more than the rounding itself.
    assert ((fused.float() - plain).norm(dim=-1) / plain.norm(dim=-1).clamp(min=1e-6)).quantile(0.75) < 1e-2
    assert (fused.float() - plain).norm() / plain.norm() < 2e-2


def test_a_negative_scale():
    inputs, slot = on_device(clumped(640, heads=1)), Slot()
    plain = attend(inputs, Layout(640), "reference", slot, scale=-0.1).output
    torch.testing.assert_close(attend(inputs, Layout(640), "triton", slot, -0.1).output, plain, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("head_dim", [64, 128])
def test_stand_ins_in_half_precision_are_the_plain_ones(dtype, head_dim):
    layout, backend = Layout(640), backends.load("triton")
    query, key, value = (x[0] for x in on_device(clumped(640, 1, head_dim, clumps=5), dtype))
    budget = make_budget(layout, 640, SparseConfig(), (128, 128))
    call = Call(query, key, value, torch.empty_like(query), layout, layout, budget, backend, head_dim**-0.5)
    order = Order(*(torch.arange(640, dtype=torch.int32, device=DEVICE)[None],) * 2)
    plain, fused = Stages().plan(call, order), backend.stages().plan(call, order)
    same_rows = (plain.mask == fused.mask).all(-1)
    assert same_rows.sum() >= 4
    for name, expected in plain.stand_ins._asdict().items():
        actual = getattr(fused.stand_ins, name).float()[:, : expected.shape[1], : expected.shape[2]]
        if name in ("bias", "shift"):
            actual, expected = actual[same_rows].clamp(min=-10), expected[same_rows].clamp(min=-10)
        assert (actual - expected).norm() <= 2e-2 * expected.norm(), name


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
    orders = Stages().cluster(*sides), backends.load("triton").stages().cluster(*sides)
    for side, metric, plain, fused in zip(sides, metrics, *orders, strict=True):
        raster = torch.arange(side.tokens.shape[1], dtype=torch.int32).expand(heads, -1)
        assert torch.equal(fused.sort().values.cpu(), raster)
        assert spread(side, fused, metric) <= 1.06 * spread(side, plain, metric)


@pytest.mark.parametrize("head_dim", [64, 128])
def test_a_run_that_is_sampled_whole_is_halved_as_the_plain_one(head_dim):
    heads = 128 if DEVICE == "cuda" else 4
    (tokens,) = on_device([rotary((2, 8, 8), heads, head_dim)], torch.bfloat16)
    sides = (Side(tokens, 128, 64),) * 2
    for plain, fused in zip(Stages().cluster(*sides), backends.load("triton").stages().cluster(*sides), strict=True):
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


@pytest.mark.parametrize(
    ("case", "dtype", "head_dim"),
    [
        ("text and padding", torch.float32, 64),
        ("large blocks", torch.float32, 128),
        ("top_p with no cap", torch.float32, 64),
        pytest.param("video", torch.bfloat16, 128, marks=pytest.mark.cuda),
        pytest.param("no grid", torch.float16, 64, marks=pytest.mark.cuda),
    ],
    ids=str,
)
def test_probes_have_the_plain_errors(case, dtype, head_dim):
    (layout, settings), backend, probes = CASES[case], backends.load("triton"), 5
    query, key, value = (x[0] for x in on_device(clumped(layout.tokens, 2, head_dim), dtype))
    config = SparseConfig(**settings)
    budget = make_budget(layout, layout.packed_tokens, config, config.block_shape or (128, 128))
    call = Call(query, key, value, torch.empty_like(query), layout, layout, budget, backend, head_dim**-0.5)
    generator = torch.Generator().manual_seed(0)
    shuffled = torch.rand(4, layout.video_tokens, generator=generator).argsort().int()
    members = torch.randint(layout.video_tokens, (4, probes * budget.block_shape[0]), generator=generator).int()
    indices = members.to(DEVICE) + layout.video_start, source_index(shuffled.to(DEVICE), layout)
    arguments = (*indices, torch.arange(probes, device=DEVICE) * 97 + layout.video_start)
    exact = replace(call, query=query.float(), key=key.float(), value=value.float())
    plain, fused = Stages().probe_errors(exact, *arguments), backend.stages().probe_errors(call, *arguments)
    assert plain.shape == (2, 2)
    torch.testing.assert_close(fused, plain, atol=1e-6, rtol=1e-3 if dtype == torch.float32 else 5e-2)


def test_each_head_chooses_its_order(few_probes):
    inputs = on_device(torch.cat(pair, dim=1) for pair in zip(clumped(768, 1), local(768, 1), strict=True))
    slot = Slot()
    attend(inputs, Layout(768), "triton", slot)
    assert slot.clustered_heads.tolist() == [True, False]


@pytest.mark.parametrize("kind", ["constant", "zeros", "outliers"])
def test_hard_inputs_stay_finite_in_fp16(kind, few_probes):
    query, key, value = clumped(385, heads=1)
    if kind == "outliers":
        query[..., 3], key[..., 3], value[..., 5] = query[..., 3] * 300, key[..., 3] * 300, value[..., 5] * 5000
    else:
        query, key, value = (torch.full_like(query, 3.0 if kind == "constant" else 0.0) for _ in range(3))
    output = sparse_attention(*on_device((query, key, value), torch.float16), backend="triton", min_tokens=0)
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
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_call_never_waits_for_the_device(backend, method):
    inputs = on_device(clumped(1400), torch.bfloat16)
    attend(inputs, TEXT_FIRST, backend, method=method, top_p=0.9, sparsity=0.4)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = attend(inputs, TEXT_FIRST, backend, method=method, top_p=0.9, sparsity=0.4)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.kept_pairs.is_cuda
