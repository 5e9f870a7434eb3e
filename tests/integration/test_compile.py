"""torch.compile: no more graphs than stock, and the eager result."""

import copy

import pytest
import torch
from tiny_pipes import run

from integration.harness import attach, bare_wan, build, first_pass, make_processor, sparse_result
from sparse_dit import backends


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def counting(graphs):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    return backend


def wrapped(pipe, **options):
    pipe.transformer = torch.compile(pipe.transformer, **options)


def in_place(pipe, **options):
    pipe.transformer.compile(**options)


def by_blocks(pipe, **options):
    pipe.transformer.compile_repeated_blocks(**options)


def each_block_wrapped(pipe, **options):
    blocks = pipe.transformer.transformer_blocks
    for index, block in enumerate(blocks):
        blocks[index] = torch.compile(block, **options)


@pytest.mark.parametrize(
    ("name", "compile_", "fullgraph", "ours_first"),
    [
        ("wan_t2v", wrapped, True, True),
        ("wan_t2v", in_place, True, False),
        ("wan_t2v", by_blocks, True, True),
        ("hunyuan_video", by_blocks, True, False),
        ("cogvideox", each_block_wrapped, True, False),
        ("flux", wrapped, True, False),
        ("mochi", each_block_wrapped, False, True),
    ],
)
def test_no_more_graphs_than_stock_and_the_eager_result(name, compile_, fullgraph, ours_first):
    stock_graphs, graphs = [], []
    pipe, kwargs = build(name)
    kwargs["num_inference_steps"] = 2
    compile_(pipe, backend=counting(stock_graphs), fullgraph=fullgraph)
    run(pipe, kwargs)
    torch.compiler.reset()

    pipe, _ = build(name)
    eager = attach(pipe)
    expected = run(pipe, kwargs)
    eager.detach()
    processor = make_processor()
    if ours_first:
        pipe.set_attn_processor(processor)
    compile_(pipe, backend=counting(graphs), fullgraph=fullgraph)
    if not ours_first:
        pipe.set_attn_processor(processor)
    assert torch.equal(run(pipe, kwargs), expected)
    assert processor.stats() == eager.stats()
    assert 0 < len(graphs) <= len(stock_graphs)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 compiles each block anew, with or without us")
def test_ten_blocks_share_one_graph_and_keep_their_own_layer():
    model, call = bare_wan()
    model.blocks.extend(copy.deepcopy(model.blocks[0]) for _ in range(8))
    processor, graphs = make_processor(dense_steps=0, dense_layers=3), []
    processor.attach(model)
    expected = call()
    model.compile_repeated_blocks(backend=counting(graphs), fullgraph=True)
    processor.set_step(0, 2)
    assert torch.equal(call(), expected)
    assert (len(graphs), processor.stats().dense_reasons, processor.stats().sparse_calls) == (1, {"dense layer": 3}, 7)


def test_new_sizes_make_no_more_graphs_than_stock():
    def graphs_for_three_sizes(pipe, kwargs):
        torch.compiler.reset()
        graphs = []
        by_blocks(pipe, backend=counting(graphs), fullgraph=True)
        for height in (192, 64, 256):
            run(pipe, kwargs, height=height, num_inference_steps=2, guidance_scale=1.0)
        return len(graphs)

    pipe, kwargs = build("wan_t2v")
    processor = attach(pipe, min_tokens=500)
    assert graphs_for_three_sizes(pipe, kwargs) <= graphs_for_three_sizes(*build("wan_t2v"))
    assert processor.stats().sparse_calls == 1


@pytest.mark.skipif(torch.__version__ < "2.11", reason="before torch 2.11 every call goes through the operator")
@pytest.mark.parametrize(("name", "compile_"), [("wan_t2v", by_blocks), ("flux", wrapped), ("hunyuan_video", in_place)])
def test_a_short_sequence_compiles_to_the_models_own_attention_and_is_counted(name, compile_):
    pipe, kwargs = build(name)
    kwargs["num_inference_steps"] = 2
    processor, graphs = attach(pipe, min_tokens=None), []
    expected, calls = run(pipe, kwargs), processor.stats().dense_calls
    compile_(pipe, backend=counting(graphs), fullgraph=True)
    assert torch.equal(run(pipe, kwargs), expected)
    assert processor.stats().dense_reasons == {"fewer than min_tokens (at least 4096) tokens": calls}
    assert graphs and not any("sparse_dit" in graph.code for graph in graphs)


def test_a_graph_for_a_short_sequence_serves_neither_a_long_one_nor_other_settings():
    pipe, kwargs = build("wan_t2v")
    kwargs |= {"num_inference_steps": 2, "guidance_scale": 1.0}
    by_blocks(pipe, backend="eager", fullgraph=True)
    processor = attach(pipe, min_tokens=None, method="pooled")
    run(pipe, kwargs)
    run(pipe, kwargs, height=448, width=512)
    assert processor.stats().sparse_calls == 1
    processor = attach(pipe, min_tokens=0)
    run(pipe, kwargs)
    assert processor.stats().sparse_calls == 1


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("heads", [2, 12, 1024])
def test_no_run_breaks_even_sooner_than_one_that_makes_no_order(backend, heads):
    query = torch.empty(0, heads, 0, 128)
    break_even = backends.load(backend).break_even
    assert all(break_even(query, calls) >= break_even(query, None) for calls in (1, 40, 1000))


def test_the_length_that_compiles_to_dense_follows_the_back_end_and_the_heads(monkeypatch):
    monkeypatch.setitem(backends.AUTO_ORDER, "cpu", ("triton",))
    monkeypatch.setattr("sparse_dit.backends.cuda.interpreting", lambda: True)
    if backends.load("triton").missing():
        pytest.skip("needs Triton")
    found = [
        backends.least_break_even(torch.empty(0, heads, 0, size)) for heads, size in ((12, 128), (40, 128), (12, 96))
    ]
    assert found == [11_798, 8192, 4096]


def test_a_compiled_function_may_call_the_transformer():
    pipe, kwargs = build("wan_t2v")
    arguments = first_pass(pipe, kwargs)
    processor = attach(pipe, dense_steps=0)

    @torch.no_grad()
    def step():
        return 2 * pipe.transformer(**arguments)[0]

    assert torch.equal(torch.compile(step, backend="eager")(), step())
    assert processor.stats().sparse_calls == 2


def test_attaching_and_detaching_after_the_graph_was_built():
    pipe, kwargs = build("wan_t2v")
    by_blocks(pipe, backend="eager", fullgraph=True)
    stock = run(pipe, kwargs)
    processor = attach(pipe)
    assert torch.equal(run(pipe, kwargs), sparse_result("wan_t2v")[0])
    processor.detach()
    assert torch.equal(run(pipe, kwargs), stock)


def test_inductor_with_autocast_keeps_dense_calls_bit_for_bit():
    model, call = bare_wan()
    for block in model.blocks:
        block.attn1.compile(fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        stock = call()
        processor = make_processor(dense_steps=1)
        processor.attach(model)
        processor.set_step(0, 2)
        assert torch.equal(call(), stock)
        processor.set_step(1, 2)
        sparse = call()
    assert sparse.isfinite().all() and not torch.equal(sparse, stock)
    assert processor.stats().sparse_calls == 1


def test_compiled_dense_calls_keep_the_models_attention_back_end():
    model, call = bare_wan()
    native = call()
    model.set_attention_backend("_native_math")
    stock = call()
    make_processor(sparsity=0).attach(model)
    model.compile_repeated_blocks(backend="eager", fullgraph=True)
    assert torch.equal(call(), stock) and not torch.equal(stock, native)


def test_a_compiled_call_that_needs_gradients_is_counted():
    pipe, kwargs = build("wan_t2v")
    arguments = first_pass(pipe, kwargs)
    processor = attach(pipe, dense_steps=0)
    by_blocks(pipe, backend="aot_eager", fullgraph=True)
    with pytest.warns(UserWarning, match="no_grad"):
        pipe.transformer(**arguments)[0].sum().backward()
    assert processor.stats().dense_reasons == {"the call needs gradients": 2}
    assert pipe.transformer.blocks[1].attn1.to_k.weight.grad.abs().sum() > 0
