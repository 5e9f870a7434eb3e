"""Requests that overlap, in threads or nested in a callback, each get their solo result."""

import contextlib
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


@pytest.mark.parametrize("inner", ["attached pipeline", "sibling", "bar", "open bar", "own loop", "own run"])
def test_what_a_callback_runs_leaves_the_outer_run_alone(inner):
    pipe, kwargs = build("wan_t2v")
    preview, processor, previews = sibling(pipe), attach(pipe, dense_layers=0), []
    if inner == "attached pipeline":
        preview.set_attn_processor(processor)
    solo_preview = run(preview, kwargs | SHORT, seed=1, num_inference_steps=2)
    call = bare_wan()[1]

    def own_loop():
        with processor.run() if inner == "own run" else contextlib.nullcontext():
            for index in range(2):
                processor.set_step(index, 2)
                output = call(drift=index, transformer=pipe.transformer)
        return output

    solo_loop = own_loop()
    expected, stats = run(pipe, kwargs | SHORT), processor.stats()

    def callback(pipe, index, timestep, tensors):
        if index == 1 and inner == "bar":
            list(pipe.progress_bar(range(2)))
        elif index == 1 and inner == "open bar":
            previews.append(pipe.progress_bar(total=50))
        elif index in (1, 3) and "own" in inner:
            assert torch.equal(own_loop(), solo_loop)
        elif index in (1, 3) and "bar" not in inner:
            assert torch.equal(run(preview, kwargs | SHORT, seed=1, num_inference_steps=2), solo_preview)
        return tensors

    assert torch.equal(run(pipe, kwargs | SHORT, callback_on_step_end=callback), expected)
    assert processor.stats() == stats


def stream(pipe, call, seed, style):
    """A request that pauses after each step."""
    bar = pipe.progress_bar(range(4)) if style == "iterated" else pipe.progress_bar(total=4)
    with bar if style == "entered" else contextlib.nullcontext():
        for index in bar if style == "iterated" else range(4):
            yield call((seed,), drift=0.1 * index, transformer=pipe.transformer)
            if style != "iterated":
                bar.update()
    bar.close()


@pytest.mark.parametrize("style", ["entered", "iterated", "updated by hand"])
def test_a_streamed_request_keeps_its_run_beside_another_and_across_threads(style):
    pipe, call = build("wan_t2v")[0], bare_wan()[1]
    attach(pipe)
    solo = [torch.stack(list(stream(pipe, call, seed, style))) for seed in (0, 1)]
    streams, found = [stream(pipe, call, seed, style) for seed in (0, 1)], [[], []]
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        for turn, request in enumerate([0, 0, 1, 0, 1, 1, 0, 1]):
            found[request].append((one, one, other)[turn % 3].submit(next, streams[request]).result())
    assert all(map(torch.equal, map(torch.stack, found), solo))
    for each in streams:
        each.close()


@pytest.mark.parametrize("within_a_step", [True, False])
def test_two_transformers_that_alternate_keep_their_orders(within_a_step, sparse_calls):
    model, call = bare_wan()
    models, processor = (model, copy.deepcopy(model)), make_processor(dense_steps=0)
    for each in models:
        processor.attach(each)
    with processor.run():
        for index in range(4):
            processor.set_step(index, 20)
            for each in models if within_a_step else [models[index % 2]]:
                call(transformer=each)
    slots = [id(call.slots[0]) for call in sparse_calls]
    assert slots == slots[:2] * (len(slots) // 2) and slots[0] != slots[1]
