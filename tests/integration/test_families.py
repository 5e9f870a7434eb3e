"""Every tiny pipeline, from end to end."""

import pytest
import torch
from tiny_pipes import FAMILIES, run

from integration.harness import attach, build
from sparse_dit.core.budget import make_budget

BLOCK_CAUSAL = "skyreels_v2_diffusion_forcing"


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != BLOCK_CAUSAL])
def test_is_sparse_repeats_and_restores_stock(name, sparse_calls):
    pipe, kwargs = build(name)
    kwargs["num_inference_steps"] = {"wan_v2v": 4, "minimax_h3": 3}.get(name, 2)
    stock = run(pipe, kwargs)

    processor = attach(pipe)
    sparse = run(pipe, kwargs)
    stats = processor.stats()
    assert stats.sparse_calls > 0
    assert set(stats.dense_reasons) == {"dense step", "dense layer"}
    # Pins and exact tokens are much of so short a sequence, and a row's share of the video comes on top of them.
    layouts = [layout for call in sparse_calls for layout in call.layouts]
    budgets = [make_budget(layout, layout.packed_tokens, processor.config, (128, 128)) for layout in layouts]
    kept = sum(budget.kept_pairs for budget in budgets) / sum(layout.packed_tokens**2 for layout in layouts)
    assert 0 < stats.achieved_sparsity == pytest.approx(1 - kept)
    assert sparse.isfinite().all() and not torch.equal(sparse, stock)
    assert torch.equal(run(pipe, kwargs), sparse)
    assert processor.stats() == stats

    processor.detach()
    assert torch.equal(run(pipe, kwargs), stock)

    processor = attach(pipe, sparsity=0)
    assert torch.equal(run(pipe, kwargs), stock)
    assert processor.stats().dense_reasons == {"sparsity is 0": stats.sparse_calls + stats.dense_calls}


def test_block_causal_mask_runs_dense_and_says_so():
    pipe, kwargs = build(BLOCK_CAUSAL)
    kwargs |= {"height": 96, "width": 128, "num_frames": 33}
    stock = run(pipe, kwargs)
    processor = attach(pipe, dense_steps=0, dense_layers=0)
    with pytest.warns(UserWarning, match="mask is not plain padding"):
        assert torch.equal(run(pipe, kwargs), stock)
    assert processor.stats().sparse_calls == 0
    assert list(processor.stats().dense_reasons) == ["the attention mask is not plain padding"]

    processor.detach()
    assert torch.equal(run(pipe, kwargs), stock)
    attach(pipe, sparsity=0)
    assert torch.equal(run(pipe, kwargs), stock)


@pytest.mark.parametrize(("name", "passes"), [("wan_i2v", 2), ("hunyuan_video", 1), ("mochi", 1), ("ltx2", 3)])
def test_counts_only_video_self_attention_once_a_layer(name, passes):
    pipe, kwargs = build(name)
    processor = attach(pipe, min_tokens=10**6)
    run(pipe, kwargs, num_inference_steps=2)
    assert processor.stats().dense_reasons == {"fewer than min_tokens (1000000) tokens": 2 * 2 * passes}


def test_a_layer_below_min_tokens_leaves_the_longer_ones_sparse():
    pipe, kwargs = build("sd3")
    least = 24 * 24 + 1  # Above the image-only layer of the first block, and below the joint ones.
    processor = attach(pipe, min_tokens=least, dense_steps=0, dense_layers=0)
    run(pipe, kwargs, num_inference_steps=1)
    assert processor.stats().dense_reasons == {f"fewer than min_tokens ({least}) tokens": 1}
    assert processor.stats().sparse_calls == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_stays_finite_at_the_highest_sparsity(dtype):
    pipe, kwargs = build("cogvideox")
    pipe.to(dtype)
    for block in pipe.transformer.transformer_blocks:
        block.attn1.norm_q.weight.data *= 30
    kwargs = {name: value.to(dtype) if torch.is_tensor(value) else value for name, value in kwargs.items()}
    processor = attach(pipe, sparsity=0.99, dense_steps=0, dense_layers=0)
    assert run(pipe, kwargs, num_inference_steps=1).isfinite().all()
    assert processor.stats().sparse_calls == 2
