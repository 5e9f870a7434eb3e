"""Pipelines on the `triton` back end."""

import contextlib

import pytest
import torch
from tiny_pipes import run

from integration.harness import attach, build, first_pass

pytestmark = pytest.mark.cuda


def on_gpu(name, move=True):
    pipe, kwargs = build(name, small=False)
    pipe.to("cuda" if move else "cpu", torch.bfloat16)
    for key, value in kwargs.items():
        if torch.is_tensor(value):
            kwargs[key] = value.to("cuda", torch.bfloat16 if value.is_floating_point() else None)
    return pipe, kwargs


def sparse_run(pipe, kwargs):
    processor = attach(pipe, sparsity=0.5, backend="triton")
    latents = run(pipe, kwargs)
    assert (processor.stats().backend, processor.stats().sparse_calls) == ("triton", 6)
    return latents


def relative_error(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


@contextlib.contextmanager
def synchronising_raises():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("offload", ["model", "sequential", "group"])
def test_an_offloaded_pipeline_equals_a_resident_one(offload):
    expected = sparse_run(*on_gpu("wan_t2v"))
    pipe, kwargs = on_gpu("wan_t2v", move=False)
    if offload == "model":
        pipe.enable_model_cpu_offload()
    elif offload == "sequential":
        pipe.enable_sequential_cpu_offload()
    else:
        pipe.transformer.enable_group_offload(torch.device("cuda"), offload_type="block_level", num_blocks_per_group=1)
    assert torch.equal(sparse_run(pipe, kwargs), expected)


def test_a_compiled_pipeline_matches_the_eager_one():
    torch.compiler.reset()
    pipe, kwargs = on_gpu("wan_t2v")
    expected = sparse_run(pipe, kwargs)
    pipe.transformer.compile_repeated_blocks(fullgraph=True)
    # Inductor rounds bfloat16 at other points than eager code does, and guidance multiplies the difference by 5.
    assert relative_error(sparse_run(pipe, kwargs), expected) < 0.05


def test_a_short_compiled_sequence_equals_stock_and_is_counted():
    torch.compiler.reset()
    pipe, kwargs = on_gpu("wan_t2v")
    # Inductor otherwise tunes its reductions by timing them, so two builds of one graph can round differently.
    pipe.transformer.compile_repeated_blocks(fullgraph=True, options={"deterministic": True})
    expected = run(pipe, kwargs)
    processor = attach(pipe, min_tokens=None)
    assert torch.equal(run(pipe, kwargs), expected)
    assert processor.stats().sparse_calls == 0 < processor.stats().dense_calls


def test_inductors_cuda_graphs_do_not_freeze_the_choice_of_dense_or_sparse():
    torch.compiler.reset()
    pipe, kwargs = on_gpu("wan_t2v")
    arguments = first_pass(pipe, kwargs)
    processor = attach(pipe, sparsity=0.5, backend="triton", method="pooled", dense_steps=3, dense_layers=0)
    pipe.transformer.blocks[1].attn1.compile(mode="reduce-overhead", fullgraph=True)
    outputs = []
    with torch.no_grad():
        for index in range(6):
            torch.compiler.cudagraph_mark_step_begin()
            processor.set_step(index, 6)
            outputs.append(pipe.transformer(**arguments)[0].clone())
    assert (processor.stats().dense_calls, processor.stats().sparse_calls) == (6, 6)
    assert [torch.equal(output, outputs[0]) for output in outputs] == [True] * 3 + [False] * 3
    assert torch.equal(outputs[3], outputs[5])


@pytest.mark.parametrize("method", ["clustered", "pooled"])
def test_only_the_first_sparse_layer_of_a_pass_may_wait_for_the_device(method):
    pipe, kwargs = on_gpu("hunyuan_video")
    arguments = first_pass(pipe, kwargs)
    processor = attach(pipe, sparsity=0.5, backend="triton", method=method, dense_steps=0, dense_layers=0)
    layer, guard = pipe.transformer.single_transformer_blocks[0].attn, contextlib.ExitStack()
    with torch.no_grad(), guard:
        pipe.transformer(**arguments)
        layer.register_forward_pre_hook(lambda *_: guard.enter_context(synchronising_raises()))
        layer.register_forward_hook(lambda *_: guard.close())
        for index in range(3):
            processor.set_step(index, 20)
            pipe.transformer(**arguments)
    assert processor.stats().sparse_calls == 6


def test_capturing_a_cuda_graph_by_hand_is_refused(monkeypatch):
    pipe, kwargs = on_gpu("wan_t2v")
    attach(pipe, backend="triton")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        run(pipe, kwargs)
