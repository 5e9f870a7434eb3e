"""Whole pipelines through each adapter, against the `reference` back end."""

import functools

import pytest
import tiny_pipes
import torch
from ascend.fakes import FIAS, FUSION, SPARSE_OPERATORS
from contract import assert_matches
from scenes import clumped

from sparse_dit import SparseAttention, SparseAttnProcessor, SparseConfig, backends
from sparse_dit.core.budget import make_budget
from sparse_dit.core.layout import Layout
from sparse_dit.runtime import engine
from sparse_dit.runtime.route import resolve

ROUTES = [("npu", "clustered"), ("npu", "pooled"), ("blitz", "clustered"), ("blitz", "pooled"), ("mindie", "pooled")]
KEY_TOKENS = {"wan_t2v": 1728, "hunyuan_video": 1728 + 17}
"""Of HunyuanVideo's 24 text tokens, 7 are padding."""


def generate(family, device="cpu", **settings):
    """The latents and stats of two steps on two layers. Only the second layer's second call is sparse."""
    pipe, kwargs = tiny_pipes.FAMILIES[family]()
    torch.nn.Module.to(pipe.to(device).transformer, torch.bfloat16)
    for name, weight in pipe.transformer.named_parameters():
        if name.endswith("norm_q.weight"):
            # Random weights attend almost evenly, and then any selection gives the same output.
            weight.data *= 4
    kwargs = {name: value.to(device) if torch.is_tensor(value) else value for name, value in kwargs.items()}
    processor = SparseAttnProcessor(**{"sparsity": 0.3, "min_tokens": 0, "dense_steps": 1, **settings})
    pipe.set_attn_processor(processor)
    latents = tiny_pipes.run(pipe, kwargs, num_inference_steps=2, guidance_scale=1.0)
    return latents.float().cpu(), processor.stats()


@functools.cache
def reference_latents(family, device, method, block_shape):
    return generate(family, device, backend="reference", method=method, block_shape=block_shape)[0]


def check_against_reference(monkeypatch, family, device, backend, method):
    """Rounding in bf16 hides much in the latents, so the sparse call is also compared on its own inputs and order."""
    attend, pairs = engine.attend, []

    def attend_twice(query, key, value, layouts, config, route, scale=None, slots=None):
        result = attend(query, key, value, layouts, config, route, scale, slots)
        route = route._replace(backend=backends.load("reference"))
        expected = attend(query.float(), key.float(), value.float(), layouts, config, route, scale, slots)
        pairs.append((result.output, expected.output.cpu()))
        return result

    with monkeypatch.context() as patch:
        patch.setattr(engine, "attend", attend_twice)
        latents, stats = generate(family, device, backend=backend, method=method)
    (pair,) = pairs
    assert_matches(*pair)
    expected = reference_latents(family, device, method, backends.load(backend).block_shape)
    assert (latents - expected).norm() <= 1e-2 * expected.norm()
    assert (stats.backend, stats.method, stats.sparse_calls, stats.dense_calls) == (backend, method, 1, 3)
    assert stats.achieved_sparsity == pytest.approx(0.3, abs=0.05)


@pytest.mark.parametrize(("backend", "method"), ROUTES)
@pytest.mark.parametrize("family", KEY_TOKENS)
def test_fias_comes_first_and_then_the_sparse_operator(card, monkeypatch, family, backend, method):
    check_against_reference(monkeypatch, family, "cpu", backend, method)
    tokens = KEY_TOKENS[family]
    assert card.calls[:3] == [(FIAS, tokens, tokens)] * 3
    (sparse,) = (call for call in card.calls[3:] if call.operator not in (FIAS, FUSION))
    assert (FUSION in card.operators()) == (method == "clustered")
    assert sparse.operator == SPARSE_OPERATORS[backend]
    # In a sparse call, FIAS has only the text's rows and the few queries by which an order is chosen.
    # The last call measures the error.
    assert all(call.query_tokens <= 128 for call in card.calls[3:-1] if call.operator == FIAS)
    assert {call.key_tokens for call in card.calls if call.operator != FUSION} == {tokens}


@pytest.mark.npu
@pytest.mark.parametrize(("backend", "method"), ROUTES)
@pytest.mark.parametrize("family", KEY_TOKENS)
def test_on_a_card(monkeypatch, family, backend, method):
    query = torch.empty(1, 2, 128, 64, dtype=torch.bfloat16, device="npu")
    adapter = backends.load(backend)
    if reason := adapter.missing() or adapter.refusal(query, None, return_lse=method == "clustered"):
        pytest.skip(reason)
    check_against_reference(monkeypatch, family, "npu", backend, method)


@pytest.mark.parametrize("backend", ["blitz", "mindie"])
def test_the_stats_say_when_the_method_became_pooled(old_blitz, backend):
    _, stats = generate("wan_t2v", backend=backend)
    assert stats.method == "pooled"
    assert f"clustered needs a log-sum-exp, and {backend} returns none" in str(stats)
    # The last call measures the error.
    assert old_blitz.operators() == [FIAS] * 3 + [SPARSE_OPERATORS[backend], FIAS]


def test_no_sparsity_sends_every_call_to_fias(card):
    _, stats = generate("hunyuan_video", backend="blitz", sparsity=0)
    assert (stats.sparse_calls, card.calls) == (0, [(FIAS, 1745, 1745)] * 4)


HUNYUAN_720P = Layout(118_800 + 256, (33, 45, 80), padding=((118_806, 118_800 + 256),))
FIRST_FRAME_BLOCKS = {128: 29, 256: 15, 512: 8, 1024: 4}


@pytest.mark.parametrize("key_size", FIRST_FRAME_BLOCKS)
@pytest.mark.parametrize("query_size", FIRST_FRAME_BLOCKS)
def test_hunyuan_video_at_720p_has_the_border_of_the_blitz_benchmark(card, query_size, key_size):
    block_shape, top = (query_size, key_size), FIRST_FRAME_BLOCKS[query_size]
    config = SparseConfig(dense_frame_rows=True, block_shape=block_shape, method="pooled", backend="blitz")
    assert make_budget(HUNYUAN_720P, 118_806, config, block_shape).border == (FIRST_FRAME_BLOCKS[key_size], 1, top, 1)

    query = torch.empty(1, 2, HUNYUAN_720P.tokens, 128, dtype=torch.bfloat16, device="meta")
    engine.attend(query, query, query, [HUNYUAN_720P], config, resolve(query, config))
    exact_rows = [call.query_tokens for call in card.calls if call.operator == FIAS]
    assert sum(exact_rows) == top * query_size + 118_806 % query_size
    assert sum(call.query_tokens for call in card.calls) == 118_806


@pytest.mark.parametrize("backend", backends.ASCEND)
def test_every_row_that_an_operator_gets_has_the_sink_and_the_recent_frame(card, monkeypatch, backend):
    adapter, masks = type(backends.load(backend)), []
    launch = adapter.launch

    def record(self, query, key, value, mask, *rest):
        masks.append(mask)
        return launch(self, query, key, value, mask, *rest)

    monkeypatch.setattr(adapter, "launch", record)
    attention = SparseAttention(sparsity=0.7, recent_frames=1, backend=backend, min_tokens=0, dense_layers=0)
    inputs = [tokens.bfloat16() for tokens in clumped(12 * 512)]
    for step in (0, 1):
        attention.set_step(step, 5)
        attention(*inputs, layer=0, grid=(12, 16, 32))
    (mask,) = masks
    frame = mask.shape[3] // 12
    assert mask[..., :frame].all() and mask[..., -frame:].all()
    assert (mask[..., frame:-frame].sum(-1).float().mean() == round(0.3 * mask.shape[3])).item()
    assert (card.operators()[0], card.operators()[-2:]) == (FIAS, [SPARSE_OPERATORS[backend], FIAS])


def test_a_dense_back_end_that_the_user_chose_takes_the_place_of_fias(card):
    pipe, kwargs = tiny_pipes.FAMILIES["wan_t2v"]()
    for block in pipe.transformer.blocks:
        block.attn1.set_attention_backend("_native_math")
    pipe.set_attn_processor(SparseAttnProcessor(sparsity=0, backend="npu"))
    tiny_pipes.run(pipe, kwargs, num_inference_steps=1, guidance_scale=1.0)
    assert card.calls == []
