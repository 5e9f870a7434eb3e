"""Who shares a token order, and how long it lives."""

import gc
import weakref

import pytest
import torch
from tiny_pipes import run

from integration.harness import Stop, attach, bare_wan, build, make_processor
from sparse_dit.runtime import engine
from sparse_dit.runtime.samples import Samples


def numbered(groups):
    """Each object replaced by the order of its first appearance."""
    numbers = {}
    return [[numbers.setdefault(id(item), len(numbers)) for item in group] for group in groups]


def sharing(calls):
    return numbered(call.slots for call in calls)


def two_prompts(kwargs):
    """The same arguments for a batch of two samples, of which the first is the original."""
    return {
        name: torch.cat([value, value.flip(-1) if value.is_floating_point() else value])
        if torch.is_tensor(value)
        else value
        for name, value in kwargs.items()
    }


def generators(*seeds):
    return [torch.Generator().manual_seed(seed) for seed in seeds]


@pytest.fixture
def live_orders(monkeypatch):
    """A function that counts the order slots still in memory."""
    slots, attend = [], engine.attend

    def record(*args):
        slots.extend(weakref.ref(slot) for slot in args[-1])
        return attend(*args)

    monkeypatch.setattr(engine, "attend", record)
    gc.disable()
    yield lambda: len({id(slot()) for slot in slots if slot() is not None})
    gc.enable()


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("wan_t2v", [[0, 1], [0, 1]]),
        ("cogvideox", [[0, 1, 0, 1]]),
        ("mochi", [[0], [1], [0], [1]]),
        ("ltx2", [[0, 1, 0, 1], [0, 1], [0, 1]]),
    ],
)
def test_branches_share_an_order_and_samples_do_not_even_from_one_seed(name, step, sparse_calls):
    pipe, kwargs = build(name)
    attach(pipe, dense_steps=0)
    run(pipe, two_prompts(kwargs), generator=generators(0, 0), num_inference_steps=2)
    assert sharing(sparse_calls) == 2 * step


def test_an_unguided_batch_is_not_taken_for_two_branches(sparse_calls):
    pipe, kwargs = build("cogvideox")
    attach(pipe, dense_steps=0)
    run(pipe, two_prompts(kwargs), generator=generators(0, 0), num_inference_steps=1, guidance_scale=1.0)
    assert sharing(sparse_calls) == [[0, 1]]


def test_each_layer_has_its_own_order(sparse_calls):
    pipe, kwargs = build("wan_t2v")
    attach(pipe, dense_steps=0, dense_layers=0)
    run(pipe, kwargs, num_inference_steps=1)
    assert sharing(sparse_calls) == [[0], [1], [0], [1]]


@pytest.mark.parametrize("name", ["wan_t2v", "cogvideox"])
def test_a_sample_does_not_depend_on_its_neighbour(name):
    pipe, kwargs = build(name)
    attach(pipe)
    kwargs["num_inference_steps"] = 3
    beside = [run(pipe, two_prompts(kwargs), generator=generators(0, seed))[0] for seed in (1, 2)]
    assert torch.equal(*beside)


@pytest.mark.parametrize("method", ["pooled", "clustered"])
def test_each_row_of_a_batch_matches_its_solo_run(method):
    pipe, kwargs = build("hunyuan_video")
    attach(pipe, method=method)
    both = two_prompts(kwargs)
    both["prompt_attention_mask"][1, 5:] = 0
    together = run(pipe, both, generator=generators(0, 1))
    for row in range(2):
        alone = {name: value[row : row + 1] if torch.is_tensor(value) else value for name, value in both.items()}
        torch.testing.assert_close(together[row], run(pipe, alone, seed=row)[0])


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        pytest.param([[(0,), (0,)]] * 2, [[0]] * 4, id="two calls"),
        pytest.param([[(0, 1, 0, 1)]] * 2, [[0, 1, 0, 1]] * 2, id="one batch"),
        pytest.param([[(0, 0, 1, 1)]] * 2, [[0, 0, 1, 1]] * 2, id="one batch, interleaved"),
        pytest.param([[(0,), (1,), (0,), (1,)]] * 2, [[0], [1]] * 4, id="two samples in turn"),
        pytest.param([[(0,), (1,)], [(1,), (0,)]], [[0], [1], [1], [0]], id="samples change places"),
        pytest.param([[(0, 1)], [(1,)]], [[0, 1], [1]], id="a sample leaves"),
    ],
)
def test_a_users_own_loop(steps, expected, sparse_calls):
    model, call = bare_wan()
    processor = make_processor(dense_steps=0)
    processor.attach(model)
    for index, passes in enumerate(steps):
        processor.set_step(index, 8)
        for number, samples in enumerate(passes):
            call(samples, prompts=[10 * number + row for row in range(len(samples))], drift=0.1 * index)
    assert sharing(sparse_calls) == expected


def test_a_pipelines_branches_may_differ_in_condition_frames_but_its_tiles_are_separate():
    latents = torch.randn(2, 1, 90, generator=torch.Generator().manual_seed(0))
    renoised = torch.cat([latents[1, :, :30], latents[0, :, 30:]], dim=1)
    samples = Samples()
    found = [samples.identify(rows, (9, 2, 5), step=0, per_batch=1) for rows in (latents[0], renoised, latents[1])]
    assert found == [[0], [0], [1]]


def test_one_transformers_orders_at_a_time_and_none_after_the_run(live_orders):
    pipe, kwargs = build("wan22_two_transformers")
    processor, counts = attach(pipe, dense_steps=0, dense_layers=0), []

    def count(pipe, index, timestep, tensors):
        counts.append(live_orders())
        return tensors

    run(pipe, kwargs, callback_on_step_end=count)
    assert (counts, live_orders(), processor.stats().sparse_calls) == ([2] * 4, 0, 16)


@pytest.mark.parametrize("name", ["hunyuan_video", "minimax_h3"])
def test_an_exception_between_passes_frees_the_orders(name, live_orders, monkeypatch):
    pipe, kwargs = build(name)
    attach(pipe, dense_steps=0)

    def fail(*args, **kwargs):
        raise Stop(live_orders())

    monkeypatch.setattr(pipe.scheduler, "step", fail)
    with pytest.raises(Stop, match="1"):
        run(pipe, kwargs)
    assert live_orders() == 0


def test_a_keyboard_interrupt_inside_a_pass_frees_the_orders(live_orders):
    pipe, kwargs = build("hunyuan_video")
    attach(pipe, dense_steps=0)

    def interrupt(*_):
        raise KeyboardInterrupt(live_orders())

    pipe.transformer.norm_out.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt, match="1"):
        run(pipe, kwargs)
    assert live_orders() == 0


def test_a_users_loop_keeps_its_orders_until_the_last_branch_of_the_last_step(live_orders):
    model, call = bare_wan()
    processor, counts = make_processor(dense_steps=0), []
    processor.attach(model)
    for index in range(2):
        processor.set_step(index, 2)
        for prompt in range(2):
            call(prompts=[prompt], drift=index)
            counts.append(live_orders())
    assert counts == [1, 1, 1, 0]


@pytest.mark.parametrize("ending", ["exception", "detach", "new run", "dense last step"])
def test_an_unfinished_loop_frees_its_orders(ending, live_orders):
    model, call = bare_wan()
    processor = make_processor(dense_steps=0, dense_last_steps=1)
    processor.attach(model)
    processor.set_step(0, 4)
    call()
    assert live_orders() == 1
    if ending == "exception":
        with pytest.raises(RuntimeError):
            model(torch.zeros(1, 3, 1, 2, 2), torch.zeros(1), torch.zeros(1, 1, 1))
    elif ending == "detach":
        processor.detach()
    else:
        processor.set_step(0 if ending == "new run" else 3, 4)
    assert live_orders() == 0
