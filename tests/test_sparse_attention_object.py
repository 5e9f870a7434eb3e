"""`SparseAttention`, as a host that is not diffusers uses it."""

import copy
import itertools
import re
import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from sparse_dit import SparseAttention, sparse_attention
from sparse_dit.api import calls
from sparse_dit.methods import clustered
from sparse_dit.runtime import engine
from sparse_dit.runtime.sketch import Sketch

GRID, TOKENS = (4, 16, 16), 1024


def inputs(seed=0, batch=1, tokens=TOKENS):
    return torch.randn(3, batch, 2, tokens, 32, generator=torch.Generator().manual_seed(seed)).unbind()


def make(**settings):
    return SparseAttention(**{"sparsity": 0.4, "min_tokens": 0, "dense_layers": 0, "dense_steps": 0, **settings})


@pytest.fixture
def slots(monkeypatch):
    """Weak references to the slots of each sparse call."""
    seen, attend = [], engine.attend

    def record(*args):
        seen.append([weakref.ref(slot) for slot in args[-1]])
        return attend(*args)

    monkeypatch.setattr(engine, "attend", record)
    return seen


def test_a_handover_computes_the_steps_around_it_and_frees_the_first_transformers_orders(slots):
    attention, tensors, computed = make(skip_steps=[2, 3, 4, 5, 6]), inputs(), []

    def compute(index):
        computed.append(index)
        return attention(*tensors, layer=0, transformer=index >= 4, samples=[0])

    with attention.run():
        for index in range(8):
            attention.set_step(index, 8, handover=4)
            assert index == 0 or (slots[0][0]() is None) == (index >= 4)
            attention.forecast(lambda index=index: compute(index), branch=index >= 4)
    assert computed == [0, 1, 3, 4, 5, 7]
    with pytest.raises(ValueError, match="handover is 9"):
        attention.set_step(0, 8, handover=9)


def test_dense_steps_and_layers_give_sdpa_and_the_rest_the_functions_result():
    attention, tensors = make(dense_steps=1, dense_layers=1), inputs()
    dense = F.scaled_dot_product_attention(*tensors)
    sparse = sparse_attention(*tensors, GRID, sparsity=0.4, min_tokens=0)
    for index, expected in enumerate([(dense, dense), (dense, sparse)]):
        attention.set_step(index, 2)
        assert all(torch.equal(attention(*tensors, layer=layer, grid=GRID), expected[layer]) for layer in (0, 1))
    stats = attention.stats()
    assert (stats.sparse_calls, stats.dense_reasons) == (1, {"dense step": 2, "dense layer": 1})
    assert stats.run_sparsity == pytest.approx(stats.achieved_sparsity / 4)
    attention.reset()
    assert attention.stats().dense_calls == 0


@pytest.mark.parametrize("dense_steps", [0, 1])
def test_text_stays_exact_and_padding_has_no_effect_in_either_layout(dense_steps):
    query, key, value = inputs(batch=2, tokens=TOKENS + 50)
    where = {"layer": 0, "grid": GRID, "video_start": 20, "lengths": [TOKENS + 50, TOKENS + 30]}

    def first_step(*tensors, **more):
        attention = make(dense_steps=dense_steps)
        attention.set_step(0, 2)
        return attention(*tensors, **where | more)

    output = first_step(query, key, value)
    real = slice(0, TOKENS + 30)
    dense = F.scaled_dot_product_attention(query[1:, :, real], key[1:, :, real], value[1:, :, real])
    torch.testing.assert_close(output[1:, :, :20], dense[:, :, :20])
    assert not output[1, :, TOKENS + 30 :].any()
    key[1, :, TOKENS + 30 :] = value[1, :, TOKENS + 30 :] = 1e4
    token_major = (x.transpose(1, 2).contiguous() for x in (query, key, value))
    other = first_step(*token_major, layout="bshd", lengths=torch.tensor(where["lengths"]))
    torch.testing.assert_close(other.transpose(1, 2), output)
    if not dense_steps:
        del where["layer"]
        assert torch.equal(sparse_attention(query, key, value, sparsity=0.4, min_tokens=0, **where), output)


def test_lengths_need_no_grid():
    tensors = inputs()
    padded = sparse_attention(*tensors, lengths=[900], sparsity=0.4, min_tokens=0, method="pooled")
    cut = sparse_attention(*(x[:, :, :900] for x in tensors), sparsity=0.4, min_tokens=0, method="pooled")
    assert torch.equal(padded[:, :, :900], cut)


def test_what_is_held_belongs_to_a_transformer_a_layer_a_module_and_a_sample(slots):
    attention = make()
    attention.set_step(0, 9)
    made = [{}, {}, {"samples": ["a", "a"]}, {"samples": ["b", "a"]}, {"layer": 1}, {"transformer": "low noise"}]
    made += [{"module": "control"}, {"scale": 1.0}]
    for call in made:
        attention(*inputs(batch=2), **{"layer": 0, "grid": GRID} | call)
    numbers = {}
    shared = [[numbers.setdefault(id(slot()), len(numbers)) for slot in call] for call in slots]
    assert shared == [[0, 1], [0, 1], [2, 2], [3, 2], [4, 5], [6, 7], [8, 9], [10, 11]]


def test_what_is_held_is_freed_when_unused_and_when_the_run_ends(slots):
    attention, alive = make(), []
    for index in range(8):
        attention.set_step(index, 8)
        for _branch in range(2):
            attention(*inputs(), layer=0, grid=GRID, transformer=index > 0)
            alive.append(len({id(slot()) for (slot,) in slots if slot() is not None}))
    assert alive == [1] * 2 + [2] * 8 + [1] * 5 + [0]


def test_layers_from_the_end_are_counted_in_the_first_step_or_given():
    for arguments, dense_steps in (({}, 1), ({"layer_count": 3}, 0)):
        attention = make(dense_layers=[-1], dense_steps=dense_steps)
        for index in range(2):
            attention.set_step(index, 2)
            for layer in range(3):
                attention(*inputs(), layer=layer, **arguments)
        assert list(attention.stats().layer_errors) == [0, 1]
    with pytest.warns(UserWarning, match="layer_count"):
        make(dense_layers=[-1])(*inputs(), layer=0)


def test_a_call_without_a_step_or_with_gradients_is_dense_and_says_why():
    tensors = inputs()
    dense = F.scaled_dot_product_attention(*tensors)
    with pytest.warns(UserWarning, match="set_step"):
        assert torch.equal(make(dense_steps=1)(*tensors, layer=0), dense)
    with pytest.warns(UserWarning, match="no_grad"):
        output = make()(tensors[0].clone().requires_grad_(), *tensors[1:], layer=0)
    assert output.requires_grad and torch.equal(output, dense)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layer": -1}, "layer is -1"),
        ({"layer": 3, "layer_count": 3}, "count the layers from 0"),
        ({"layout": "sbhd"}, "'bshd'"),
        ({"grid": (5, 16, 16)}, "does not match"),
        ({"grid": GRID, "video_start": 1}, "does not match"),
        ({"grid": GRID, "lengths": [1000]}, "1000 real tokens"),
        ({"grid": (4, 16)}, "three whole numbers"),
        ({"lengths": [5, 5]}, "each of 1 rows"),
        ({"lengths": [2000]}, "from 1 to 1024"),
        ({"samples": "a"}, "a list of 1"),
        ({"samples": [[0]]}, "name each sample"),
        ({"module": torch.zeros(1)}, "name it by"),
        ({"lengths": [900], "mask": torch.ones(1, 1, 1, TOKENS, dtype=torch.bool)}, "pass only one"),
        ({"dense": lambda query, key, value: query.flatten(2)}, "shaped as its query"),
    ],
)
def test_bad_arguments_are_refused_on_a_dense_step_too(arguments, message):
    attention = make(dense_steps=1)
    attention.set_step(0, 4)
    with pytest.raises(ValueError, match=message):
        attention(*inputs(), **{"layer": 0} | arguments)


@pytest.mark.parametrize(("layout", "backend"), [("bhsd", "aot_eager"), ("bshd", "aot_eager"), ("bhsd", "inductor")])
def test_one_full_graph_serves_dense_and_sparse_steps(layout, backend):
    torch.compiler.reset()
    tensors = [x.transpose(1, 2) if layout == "bshd" else x for x in inputs(batch=2, tokens=TOKENS + 9)]

    def model(attention, query, key, value):
        where = {"grid": GRID, "lengths": [TOKENS + 9, TOKENS], "samples": ["a", ("b", 1)], "layout": layout}
        for layer in range(2):
            query = attention(query, key, value, layer=layer, **where) * 2
        return query

    eager, compiled = make(dense_steps=1), torch.compile(model, fullgraph=True, backend=backend)
    twin = copy.deepcopy(eager)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for index in range(3):
            for attention in (eager, twin):
                attention.set_step(index, 3)
            assert torch.equal(compiled(twin, *tensors), model(eager, *tensors))
    assert twin.stats() == eager.stats() and twin.stats().sparse_calls == 4


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_the_hosts_kernel_takes_the_dense_calls_in_the_hosts_layout_and_never_sees_padding(layout):
    tensors, seen = [x.transpose(1, 2) if layout == "bshd" else x for x in inputs(batch=2)], []
    axis = 1 if layout == "bshd" else 2

    def dense(query, key, value):
        seen.append((len(query), key.shape[axis]))
        return torch.ones_like(query)

    attention = make(dense_steps=1)
    with attention.run():
        attention.set_step(0, 2)
        assert attention(*tensors, layer=0, layout=layout, dense=dense).eq(1).all()
        padded = attention(*tensors, layer=1, layout=layout, dense=dense, lengths=[TOKENS, 900]).movedim(axis, 1)
        assert padded[1, :900].eq(1).all() and not padded[1, 900:].any()
        attention.set_step(1, 2)
        attention(*tensors, layer=0, layout=layout, dense=dense)
    assert seen == [(2, TOKENS), (1, TOKENS), (1, 900)]


def doubled_query(query, key, value):
    return 2 * query


def test_a_graph_keeps_the_hosts_kernel_and_the_modules_apart(slots):
    torch.compiler.reset()
    attention, tensors = make(dense_steps=1), inputs()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def block(*tensors):
        return [attention(*tensors, layer=0, module=name, dense=doubled_query) for name in ("main", "control")]

    with attention.run():
        attention.set_step(0, 4)
        assert torch.equal(block(*tensors)[0], 2 * tensors[0])
        attention.set_step(1, 4)
        block(*tensors)
        assert slots[0][0]() is not slots[1][0]()


@pytest.mark.parametrize("hidden", [None, -torch.inf, torch.finfo(torch.float32).min, -10000.0])
def test_a_padding_mask_gives_what_lengths_gives(hidden):
    tensors, real = inputs(tokens=TOKENS + 50), (torch.arange(TOKENS + 50) < TOKENS + 20).view(1, 1, 1, -1)
    mask = real if hidden is None else torch.where(real, 0.0, hidden)
    expected = make()(*tensors, layer=0, grid=GRID, lengths=[TOKENS + 20])
    assert torch.equal(make()(*tensors, layer=0, grid=GRID, mask=mask), expected)


def test_any_other_mask_runs_dense_and_says_why():
    tensors, mask = inputs(), torch.ones(1, 1, TOKENS, TOKENS, dtype=torch.bool).tril()
    with pytest.warns(UserWarning, match="not plain padding"):
        output = make()(*tensors, layer=0, grid=GRID, mask=mask)
    assert torch.equal(output, F.scaled_dot_product_attention(*tensors, mask))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"attn_mask": torch.rand(1, 1, TOKENS, TOKENS)}])
def test_our_functions_can_take_the_place_of_sdpa(options, monkeypatch):
    tensors, attention = inputs(), make(dense_steps=1)
    dense, sparse = F.scaled_dot_product_attention(*tensors, **options), sparse_attention(*tensors, min_tokens=0)
    usual = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False}
    monkeypatch.setattr(F, "scaled_dot_product_attention", sparse_attention)
    assert torch.equal(F.scaled_dot_product_attention(*tensors, **usual | options), dense)
    assert torch.equal(F.scaled_dot_product_attention(*tensors, min_tokens=0, **options), dense if options else sparse)
    if not options:
        monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *qkv: attention(*qkv, layer=0))
        attention.set_step(0, 2)
        assert torch.equal(F.scaled_dot_product_attention(*tensors), dense)


@pytest.fixture
def first_orders(monkeypatch):
    """Counts the orders that are made from nothing."""
    counter = mock.Mock(wraps=clustered.best_order)
    monkeypatch.setattr(clustered, "best_order", counter)
    return counter


@pytest.mark.parametrize(("grid", "orders"), [(None, 2), ((4, 14, 16), 1)])
def test_branches_of_unequal_length_order_once_if_their_videos_agree_and_else_once_each(grid, orders, first_orders):
    attention = make()
    for index in range(3):
        attention.set_step(index, 4)
        for length in (TOKENS, TOKENS - 40):
            attention(*inputs(), layer=0, grid=grid, lengths=[length])
    assert first_orders.call_count == orders


def test_branches_share_orders_when_they_take_turns_in_each_layer(first_orders):
    attention = make()
    for index in range(3):
        attention.set_step(index, 4)
        for layer in (0, 0, 1, 1, 2, 2):
            attention(*inputs(layer), layer=layer)
    assert first_orders.call_count == 3


@pytest.mark.parametrize("differs", range(3), ids=["query", "key", "value"])
@pytest.mark.parametrize("names", [None, [0]])
def test_unrelated_calls_at_one_place_each_get_their_own_blocks(differs, names):
    first, second = inputs(0), list(inputs(0))
    second[differs] = inputs(1)[differs]
    attention = make()
    for index in range(2):
        attention.set_step(index, 4)
        outputs = [attention(*tensors, layer=0, samples=names) for tensors in (first, second)]
    assert torch.equal(outputs[1], make()(*second, layer=0))


@pytest.mark.parametrize("seed", [0, 1], ids=["right guess", "wrong guess"])
def test_a_call_made_before_its_sketch_arrives_gives_what_waiting_would(seed, monkeypatch, slots):
    def outputs():
        attention, found = make(), []
        for index, each in enumerate((0, seed, 0)):
            attention.set_step(index, 9)
            found.append(attention(*inputs(each), layer=0))
        return torch.stack(found), attention.stats()

    expected, stats = outputs()
    monkeypatch.setattr(Sketch, "has_arrived", False)
    found, later_stats = outputs()
    assert torch.equal(found, expected) and later_stats == stats
    assert len(slots) == 6 + seed


def test_only_the_first_call_of_a_pass_is_sketched_and_none_with_names_in_a_run(monkeypatch):
    made = mock.Mock(wraps=calls.sketch_projections)
    monkeypatch.setattr(calls, "sketch_projections", made)
    attention = make()
    for names, expected in ((None, 4), (["a"], 4)):
        with attention.run():
            for index, _branch, layer in itertools.product(range(2), range(2), range(3)):
                attention.set_step(index, 4)
                attention(*inputs(), layer=layer, samples=names)
        assert made.call_count == expected


def test_the_manuals_example_runs_sparse_without_diffusers():
    page = (Path(__file__).parents[1] / "docs" / "hosts.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    checks = "import sys; assert 'diffusers' not in sys.modules; assert attention.stats().sparse_calls == 16"
    subprocess.run([sys.executable, "-c", f"{example}\n{checks}"], check=True, cwd=Path(__file__).parents[1])
