"""Layers that other tools replace, wrap or bypass go sparse all the same, or the user hears why not."""

import copy
import types

import diffusers
import pytest
import torch
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from tiny_pipes import run
from torch import nn

from integration.harness import attach, bare_wan, build, make_processor, sparse_result
from sparse_dit import SparseAttention, register_model


def our_warnings(recwarn):
    return [str(each.message) for each in recwarn if "sparse_dit" in str(each.message)]


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


def new_blocks(model):
    model.blocks = build("wan_t2v")[0].transformer.blocks


def copied_block(model):
    model.blocks[1] = copy.deepcopy(model.blocks[1])


def wrapped_block(model):
    model.blocks[1] = Wrapper(model.blocks[1])


def wrapped_layer(model):
    model.blocks[1].attn1 = Wrapper(model.blocks[1].attn1)


@pytest.mark.parametrize("attached_first", [True, False])
@pytest.mark.parametrize("change", [new_blocks, copied_block, wrapped_block, wrapped_layer])
def test_replaced_and_wrapped_blocks_go_sparse(change, attached_first, recwarn):
    expected, stats = sparse_result("wan_t2v")
    pipe, kwargs = build("wan_t2v")
    processor = attach(pipe) if attached_first else None
    change(pipe.transformer)
    processor = processor or attach(pipe)
    assert torch.equal(run(pipe, kwargs), expected)
    assert (processor.stats(), our_warnings(recwarn)) == (stats, [])


def own_layer_forward(model):
    layer = model.blocks[1].attn1
    layer.forward = types.MethodType(WanAttnProcessor(), layer)


def own_forward(model):
    model.forward = build("wan_t2v")[0].transformer.forward


def skipped_block(model):
    model.blocks[1].forward = lambda hidden_states, *rest: hidden_states


@pytest.mark.parametrize(
    ("change", "cause"),
    [(own_layer_forward, "modules a `forward`"), (own_forward, "transformer's `forward`"), (skipped_block, "skipped")],
)
def test_a_bypassed_layer_is_named_once_with_the_cause(change, cause, recwarn):
    pipe, kwargs = build("wan_t2v")
    processor = attach(pipe)
    change(pipe.transformer)
    for _ in range(2):
        run(pipe, kwargs, num_inference_steps=2)
    (warning,) = our_warnings(recwarn)
    assert "blocks.1.attn1" in warning and cause in warning
    assert processor.stats().dense_reasons["the attached layer was not called"] == 4


def test_a_pattern_that_matches_nothing_is_named():
    pipe, _ = build("flux")
    pipe.transformer.__class__ = type("Mine", (diffusers.FluxTransformer2DModel,), {})
    layers = ["transformer_blocks.*.attn", "single_blocks.*.attn"]
    register_model(type(pipe.transformer), like="FluxTransformer2DModel", layers=layers)
    with pytest.warns(UserWarning, match=r"at single_blocks\.\*\.attn, so"):
        attach(pipe)


def test_a_block_whose_layer_has_no_processor_is_named():
    pipe, _ = build("wan_t2v")
    pipe.transformer.blocks[1].attn1 = nn.Identity()
    with pytest.warns(UserWarning, match=r"at blocks\.1\.attn1, so"):
        attach(pipe)


class WithSparseAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = SparseAttention(min_tokens=0)

    def forward(self, tokens):
        return self.attention(tokens, tokens, tokens, layer=1)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 does not say when it exports")
@pytest.mark.parametrize("host", ["processor", "SparseAttention"])
@torch.no_grad()
def test_an_export_is_refused_with_the_cause(host):
    model, inputs = WithSparseAttention(), (torch.randn(1, 1, 512, 32),)
    if host == "processor":
        model, inputs = bare_wan()[0], (torch.randn(1, 16, 5, 24, 24), torch.tensor([500.0]), torch.randn(1, 8, 32))
        make_processor().attach(model)
    with pytest.raises(Exception, match="sparse attention cannot be exported"):
        torch.export.export(model, inputs)
