"""Whatever stock would run, an attached model runs."""

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.transformers import transformer_wan
from tiny_pipes import run

from integration.harness import attach, bare_wan, build, make_processor, needs

GAIN, CALLS = 1.0, 0


def project(attn, hidden_states):
    return [to(hidden_states).unflatten(2, (attn.heads, -1)) for to in (attn.to_q, attn.to_k, attn.to_v)]


def helper(query, key, value):
    return torch.nn.functional.scaled_dot_product_attention(query, key, value)


class WithGlobals:
    def __call__(self, attn, hidden_states, *rest):
        global CALLS
        CALLS += 1
        mixed = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in project(attn, hidden_states)))
        return GAIN * F.relu(mixed.transpose(1, 2).flatten(2))


class ThroughHelper:
    def __call__(self, attn, hidden_states, *rest):
        return helper(*(x.transpose(1, 2) for x in project(attn, hidden_states))).transpose(1, 2).flatten(2)


class AsModule(torch.nn.Module):
    def forward(self, attn, hidden_states, *rest):
        return ThroughHelper()(attn, hidden_states)


class WithKeyword:
    def __call__(self, attn, hidden_states, *rest):
        return own_dispatch_attention_fn(*project(attn, hidden_states), gain=2).flatten(2)


class WithoutAttention:
    def __call__(self, attn, hidden_states, *rest):
        return hidden_states


def own_dispatch_attention_fn(query, key, value, gain):
    return gain * dispatch_attention_fn(query, key, value)


def wan_with(processor_class):
    model, call = bare_wan()
    for block in model.blocks:
        block.attn1.set_processor(processor_class())
    return model, call


@pytest.mark.parametrize("when", ["before attaching", "after a pass"])
def test_a_patch_that_wraps_the_class_runs_and_attention_stays_sparse(when, monkeypatch):
    model, call = bare_wan()
    processor, seen, original = make_processor(dense_steps=0), [], transformer_wan.WanAttnProcessor.__call__
    with processor.attached(model):
        expected = call()

    def patched(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None, rotary_emb=None):
        seen.append(encoder_hidden_states is None)
        return original(self, attn, hidden_states, encoder_hidden_states, attention_mask, rotary_emb)

    if when == "after a pass":
        processor.attach(model)
        call()
    monkeypatch.setattr(transformer_wan.WanAttnProcessor, "__call__", patched)
    if when == "before attaching":
        processor.attach(model)
    assert torch.equal(call(), expected) and seen.count(True) == 2
    monkeypatch.undo()
    assert torch.equal(call(), expected) and seen.count(True) == 2


def test_a_patch_to_the_modules_dispatcher_takes_the_dense_calls(monkeypatch):
    model, call = bare_wan()
    make_processor(dense_steps=0).attach(model)
    call()
    lengths = []

    def recording(query, key, value, **options):
        lengths.append(key.shape[1])
        return dispatch_attention_fn(query, key, value, **options)

    monkeypatch.setattr(transformer_wan, "dispatch_attention_fn", recording)
    call()
    assert lengths.count(720) == 1


def test_a_processor_reads_and_writes_its_modules_own_globals(monkeypatch):
    model, call = wan_with(WithGlobals)
    processor = make_processor(dense_steps=0)
    with processor.attached(model):
        call()
        monkeypatch.setitem(globals(), "GAIN", 0.0)
        monkeypatch.setitem(globals(), "CALLS", 0)
        silenced = call()
    assert (CALLS, processor.stats().sparse_calls) == (2, 2)
    assert torch.equal(silenced, call())


@pytest.mark.parametrize("processor_class", [ThroughHelper, AsModule])
def test_attention_in_a_helper_is_caught_at_sdpa_unless_it_is_compiled(processor_class):
    model, call = wan_with(processor_class)
    stock, processor = call(), make_processor(dense_steps=0)
    processor.attach(model)
    assert not torch.equal(call(), stock)
    assert (processor.stats().sparse_calls, processor.stats().dense_reasons) == (1, {"dense layer": 1})
    torch.compiler.reset()
    model.compile_repeated_blocks(backend="eager", fullgraph=True)
    with pytest.warns(UserWarning, match="do not compile"):
        assert torch.equal(call(), stock)


@pytest.mark.parametrize(("processor_class", "reason"), [(WithKeyword, "keyword"), (WithoutAttention, "no plain")])
def test_what_cannot_go_sparse_runs_as_stock_and_says_why(processor_class, reason):
    model, call = wan_with(processor_class)
    stock, processor = call(), make_processor(dense_steps=0, dense_layers=0)
    processor.attach(model)
    with pytest.warns(UserWarning, match=reason):
        assert torch.equal(call(), stock)
    assert (processor.stats().sparse_calls, processor.stats().dense_calls) == (0, 2)


@needs(0, 36)
def test_cache_dits_block_cache_in_either_order():
    import cache_dit

    results = {}
    for order in ("stock", "ours first", "ours last"):
        pipe, kwargs = build("wan_t2v")
        # cache-dit patches the pipeline's class, so it gets one of its own.
        pipe.__class__ = type("WanPipeline", (type(pipe),), {})
        processor = attach(pipe, dense_layers=0) if order == "ours first" else None
        config = cache_dit.DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=2, residual_diff_threshold=10.0)
        cache_dit.enable_cache(pipe, cache_config=config)
        processor = attach(pipe, dense_layers=0) if order == "ours last" else processor
        results[order] = run(pipe, kwargs)
        if processor is not None:
            # Both blocks run in the second step, and only the first in the two cached ones.
            assert (processor.stats().sparse_calls, processor.stats().dense_reasons) == (8, {"dense step": 4})
        cache_dit.disable_cache(pipe)
    assert torch.equal(results["ours first"], results["ours last"])
    assert not torch.equal(results["ours first"], results["stock"])
