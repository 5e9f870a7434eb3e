"""The fused stages compute what the plain ones define."""

import pytest
import torch
from scenes import clumped, local, rotary

from sparse_dit import SparseConfig, backends, engine, sparse_attention
from sparse_dit.budget import make_budget
from sparse_dit.layout import Layout
from sparse_dit.methods.call import Call
from sparse_dit.methods.stages import Stages
from sparse_dit.ordering import Order, OrderSlot
from sparse_dit.ordering.clusters import metric_of
from sparse_dit.packing import take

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
    return engine.attend(*inputs, [layout], config, engine.resolve(inputs[0], config), scale, [slot or OrderSlot()])


@pytest.fixture
def few_probes(monkeypatch):
    """The interpreter takes a second for each row that a probe falls in."""
    if DEVICE == "cpu":
        monkeypatch.setattr("sparse_dit.methods.probing.PROBES", 4)


def on_device(inputs, dtype=torch.float32):
    return [x.to(DEVICE, dtype) for x in inputs]


@pytest.mark.parametrize("method", ["pooled", "clustered"])
@pytest.mark.parametrize("case", CASES)
def test_the_same_order_gives_the_same_result(case, method):
    layout, settings = CASES[case]
    inputs, slot = on_device(clumped(layout.tokens, heads=2 if case == "video" else 1)), OrderSlot()
    plain = attend(inputs, layout, "reference", slot, method=method, **settings)
    fused = attend(inputs, layout, "triton", slot, method=method, **settings)
    torch.testing.assert_close(fused.output, plain.output, atol=1e-4, rtol=1e-4)
    assert fused.kept_pairs == plain.kept_pairs


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_adds_only_its_rounding(dtype, head_dim):
    tokens = 20_000 if DEVICE == "cuda" else 1_400
    layout = Layout(tokens, (10, 1, tokens // 10 - 10), video_start=90, padding=((50, 90),))
    inputs, slot = on_device(clumped(tokens, 3 if DEVICE == "cuda" else 1, head_dim), dtype), OrderSlot()
    plain = attend([x.float() for x in inputs], layout, "torch", slot, sparsity=0.5).output
    fused = attend(inputs, layout, "triton", slot, sparsity=0.5).output
    assert fused.dtype == dtype
    # Rounding can swap two blocks of nearly equal score, which changes a whole row by more than the rounding itself.
    assert ((fused.float() - plain).norm(dim=-1) / plain.norm(dim=-1).clamp(min=1e-6)).quantile(0.75) < 1e-2
    assert (fused.float() - plain).norm() / plain.norm() < 2e-2


def test_a_negative_scale():
    inputs, slot = on_device(clumped(640, heads=1)), OrderSlot()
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
    metric, spreads = metric_of(key), []
    for stages in (Stages(), backends.load("triton").stages()):
        order = stages.cluster(key, metric, block_size, leaf_size)
        assert torch.equal(order.sort().values.cpu(), torch.arange(key.shape[1], dtype=torch.int32).expand(heads, -1))
        residuals = torch.cat(
            [leaf - leaf.mean(1, keepdim=True) for leaf in take(key.float(), order).split(leaf_size, 1)], 1
        )
        spreads.append(((residuals @ metric) * residuals).sum())
    assert spreads[1] <= 1.06 * spreads[0]


def test_each_head_chooses_its_order(few_probes):
    inputs = on_device(torch.cat(pair, dim=1) for pair in zip(clumped(768, 1), local(768, 1), strict=True))
    slot = OrderSlot()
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
