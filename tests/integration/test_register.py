"""Models that the user registers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from integration.harness import bare_wan, make_processor
from sparse_dit import register_model
from sparse_dit.core.layout import Layout
from sparse_dit.hosts.diffusers import families


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(families, "_REGISTERED", {})


class Mixer:
    def __call__(self, attn, tokens):
        query, key, value = attn.qkv(tokens).unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.processor = nn.Linear(64, 192), Mixer()

    def forward(self, tokens):
        return tokens + self.processor(self, tokens)


class Plain(nn.Module):
    """It has no config, and none of diffusers' argument names."""

    def __init__(self):
        super().__init__()
        self.stack = nn.ModuleList(Block() for _ in range(2))

    def forward(self, clip, words, size=(5, 12, 12)):
        tokens = torch.cat([words, clip], dim=1)
        for block in self.stack:
            tokens = block(tokens)
        return tokens


def locate(config, arguments):
    return arguments["size"], arguments["words"].shape[1]


@torch.no_grad()
def test_a_model_needs_no_config_and_no_particular_arguments(sparse_calls):
    register_model(Plain, layers=["stack.*"], locate=locate)
    model, processor, clip = Plain(), make_processor(dense_steps=0), torch.randn(1, 720, 64)
    processor.attach(model)
    with processor.run():
        processor.set_step(0, 4)
        for _ in range(2):
            model(clip, torch.randn(1, 7, 64))
    assert [call.layouts for call in sparse_calls] == [[Layout(727, (5, 12, 12), 7)]] * 2
    assert sparse_calls[0].slots[0] is sparse_calls[1].slots[0]


def test_a_model_like_a_supported_one_gives_its_result():
    model, call = bare_wan()
    with make_processor(dense_steps=0).attached(model):
        expected = call()
    stock = type(model)
    model.__class__ = type("Copy", stock.__bases__, dict(vars(stock)))
    with pytest.raises(ValueError, match=r'register_model\(Copy, like="WanTransformer3DModel"\)'):
        make_processor().attach(model)
    register_model(type(model), like="WanTransformer3DModel")
    make_processor(dense_steps=0).attach(model)
    assert torch.equal(call(), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "like=.*or both"),
        ({"layers": ["stack.*"]}, "like=.*or both"),
        ({"like": "WanTransformer3dModel"}, "WanTransformer3DModel"),
        ({"layers": ["stack"], "locate": locate}, "one \\*"),
        ({"layers": ["stack.*"], "locate": (5, 12, 12)}, "pass a function"),
    ],
)
def test_a_bad_record_is_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        register_model(Plain, **arguments)


@torch.no_grad()
def test_a_bad_answer_of_locate_is_named():
    register_model(Plain, layers="stack.*", locate=lambda config, arguments: (5, 12, 12))
    model = Plain()
    make_processor(dense_steps=0).attach(model)
    with pytest.raises(ValueError, match=r"locate returned \(5, 12, 12\)"):
        model(torch.randn(1, 720, 64), torch.randn(1, 7, 64))
