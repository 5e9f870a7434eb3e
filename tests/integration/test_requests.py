"""Requests that overlap, in threads or nested in a callback, each get their solo result."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny_pipes import run

from integration.harness import attach, bare_wan, build, make_processor

SHORT = {"num_inference_steps": 4, "guidance_scale": 1.0}


def sibling(pipe):
    twin = type(pipe)(**{**pipe.components, "scheduler": copy.deepcopy(pipe.scheduler)})
    twin.set_progress_bar_config(disable=True)
    return twin


def in_lockstep(model, *requests):
    """Run the requests in threads that meet inside every pass, between the model's two blocks."""
    barrier = threading.Barrier(len(requests), timeout=120)

    def meet(*_):
        barrier.wait()

    with model.blocks[1].register_forward_pre_hook(meet), ThreadPoolExecutor(len(requests)) as pool:
        return [future.result() for future in [pool.submit(request) for request in requests]]


@pytest.mark.parametrize("second", ["same processor", "own processor", "no processor"])
def test_pipelines_in_threads_share_a_transformer(second):
    first, kwargs = build("wan_t2v")
    pipes, processors = (first, sibling(first)), [attach(first, dense_layers=0)] * 2
    if second == "own processor":
        processors[1] = make_processor(dense_steps=3)
    if second != "no processor":
        pipes[1].set_attn_processor(processors[1])

    def request(me):
        return lambda: (run(pipes[me], kwargs | SHORT, seed=me, height=192 + 64 * me), processors[me].stats())

    alone = [request(me)() for me in (0, 1)]
    assert [stats.sparse_calls for _, stats in alone] == [6, 1 if second == "own processor" else 6]
    for (found, stats), (expected, solo) in zip(
        in_lockstep(first.transformer, request(0), request(1)), alone, strict=True
    ):
        assert torch.equal(found, expected) and stats == solo


def test_own_loops_in_threads_share_a_processor():
    model, call = bare_wan()
    processor = make_processor(dense_steps=1)
    processor.attach(model)

    def request(sample, first, total):
        def loop():
            outputs = []
            for index in range(first, first + 3):
                processor.set_step(index, total)
                outputs.append(call((sample,), drift=0.1 * index))
            return torch.stack(outputs)

        return loop

    requests = request(0, 0, 3), request(1, 2, 9)
    alone = [each() for each in requests]
    assert all(map(torch.equal, in_lockstep(model, *requests), alone))


def test_the_step_may_be_named_in_one_thread_and_run_in_another():
    model, call = bare_wan()
    processor = make_processor(dense_steps=1)
    processor.attach(model)
    processor.set_step(1, 3)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(call).result()
    assert processor.stats().sparse_calls == 1


@pytest.mark.parametrize("inner", ["attached pipeline", "sibling", "bar", "open bar"])
def test_what_a_callback_runs_leaves_the_outer_run_alone(inner):
    pipe, kwargs = build("wan_t2v")
    preview, processor, previews = sibling(pipe), attach(pipe, dense_layers=0), []
    if inner == "attached pipeline":
        preview.set_attn_processor(processor)
    solo_preview = run(preview, kwargs | SHORT, seed=1, num_inference_steps=2)
    expected, stats = run(pipe, kwargs | SHORT), processor.stats()

    def callback(pipe, index, timestep, tensors):
        if index == 1 and inner == "bar":
            list(pipe.progress_bar(range(2)))
        elif index == 1 and inner == "open bar":
            previews.append(pipe.progress_bar(total=50))
        elif index in (1, 3) and "bar" not in inner:
            assert torch.equal(run(preview, kwargs | SHORT, seed=1, num_inference_steps=2), solo_preview)
        return tensors

    assert torch.equal(run(pipe, kwargs | SHORT, callback_on_step_end=callback), expected)
    assert processor.stats() == stats


@pytest.mark.parametrize("within_a_step", [True, False])
def test_two_transformers_that_alternate_keep_their_orders(within_a_step, sparse_calls):
    model, call = bare_wan()
    models, processor = (model, copy.deepcopy(model)), make_processor(dense_steps=0)
    for each in models:
        processor.attach(each)
    for index in range(4):
        processor.set_step(index, 20)
        for each in models if within_a_step else [models[index % 2]]:
            call(transformer=each)
    slots = [id(call.slots[0]) for call in sparse_calls]
    assert slots == slots[:2] * (len(slots) // 2) and slots[0] != slots[1]
