"""Who shares a token order, and how long it lives."""

import collections
import gc
import itertools
import weakref

import pytest
import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from tiny_pipes import run

from integration.harness import Stop, attach, bare_wan, build, make_processor
from sparse_dit.demo.pipeline import DemoPipeline
from sparse_dit.runtime import engine
from sparse_dit.runtime.samples import PIPELINE_LATENTS, Moment, Rows, Samples
from sparse_dit.runtime.sketch import sketch_latents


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


@pytest.mark.parametrize("guidance", [1, 3])
def test_prompts_that_start_from_one_seed_in_a_custom_pipeline_give_what_they_do_alone(guidance):
    pipe = DemoPipeline.load()
    pipe.set_progress_bar_config(disable=True)
    attach(pipe, early_sparsity=0.3, sink_frames=0)
    size = {"num_frames": 2, "height": 96, "width": 120, "num_inference_steps": 2, "guidance_scale": guidance}

    def last_clip(prompts):
        return pipe(prompts, generator=generators(*[0] * len(prompts)), output_type="latent", **size).frames[-1]

    torch.testing.assert_close(last_clip(["red ball", "blue square"]), last_clip(["blue square"]), atol=1e-3, rtol=0)


class InGroups:
    """Attends to half of the heads, or of the batch, at a time."""

    def __init__(self, axis):
        self.axis = axis

    def __call__(self, attn, tokens, *rest):
        inputs = [to(tokens).unflatten(2, (attn.heads, -1)) for to in (attn.to_q, attn.to_k, attn.to_v)]
        groups = [inputs] if self.axis is None else zip(*(each.chunk(2, self.axis) for each in inputs), strict=True)
        return torch.cat([dispatch_attention_fn(*group) for group in groups], self.axis or 0).flatten(2)


@pytest.mark.parametrize("axis", [2, 0], ids=["heads", "batch"])
def test_a_layer_that_attends_in_groups_gives_what_one_call_does(axis):
    model, call = bare_wan()
    processor, outputs = make_processor(dense_steps=0, budget="row"), []
    processor.attach(model)
    for each in (None, axis):
        for block in model.blocks:
            block.attn1.set_processor(InGroups(each))
        with processor.run():
            for index in range(2):
                processor.set_step(index, 2)
                output = call((0, 1), drift=0.1 * index)
        outputs.append(output)
    torch.testing.assert_close(*outputs)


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
@pytest.mark.usefixtures("batch_invariant_layers")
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
        pytest.param([[(0,), (0,)]] * 2, [[0], [1], [0], [0]], id="two calls"),
        pytest.param([[(0, 1, 0, 1)]] * 2, [[0, 1, 2, 3], [0, 1, 0, 1]], id="one batch"),
        pytest.param([[(0, 0, 1, 1)]] * 2, [[0, 1, 2, 3], [0, 0, 2, 2]], id="one batch, interleaved"),
        pytest.param([[(0,), (1,), (0,), (1,)]] * 2, [[0], [1], [2], [3], *[[0], [1]] * 2], id="two samples in turn"),
        pytest.param([[(0,), (1,)], [(1,), (0,)]], [[0], [1], [1], [0]], id="samples change places"),
        pytest.param([[(0, 1)], [(1,)]], [[0, 1], [1]], id="a sample leaves"),
    ],
)
def test_in_a_users_own_loop_equal_latents_are_branches_from_the_second_step(steps, expected, sparse_calls):
    model, call = bare_wan()
    processor = make_processor(dense_steps=0)
    processor.attach(model)
    for index, passes in enumerate(steps):
        processor.set_step(index, 8)
        branches = collections.defaultdict(itertools.count)
        for samples in passes:
            call(samples, prompts=[10 * sample + next(branches[sample]) for sample in samples], drift=0.1 * index)
    assert sharing(sparse_calls) == expected


def test_a_pipelines_branches_may_differ_in_condition_frames_but_its_tiles_are_separate():
    latents = torch.randn(3, 1, 90, generator=torch.Generator().manual_seed(0))
    renoised = torch.cat([latents[2, :, :30], latents[0, :, 30:]], dim=1)
    samples, now = Samples(), Moment(run=0, step=0, total=4, turn=1, is_declared=True)
    passes = [Rows(None, [0], sketch_latents(rows), PIPELINE_LATENTS) for rows in (latents[0], renoised, latents[1])]
    first, branch, tile = (samples.identify(rows, now)[0].sample for rows in passes)
    assert first == branch != tile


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
    assert counts == [1, 2, 2, 0]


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
    elif ending == "new run":
        # Until its orders would be due for renewal, the first loop may only be waiting for its turn.
        for index in range(5):
            processor.set_step(index, 20)
    else:
        processor.set_step(3, 4)
    assert live_orders() == 0
