"""The step clock, and the independence of runs."""

from itertools import pairwise

import diffusers
import pytest
import torch
from tiny_pipes import run
from tqdm.auto import tqdm

from integration.harness import Stop, attach, bare_wan, build, make_processor, needs, sparse_result
from sparse_dit.runtime.error import measuring_every_step

TINY = {"height": 128, "width": 192}
"""480 tokens: the pins leave two blocks, of which a row keeps one."""


def kinds(pipe, kwargs, processor, **overrides):
    """One letter for each pass through a transformer: d for a dense step, s for a sparse one."""
    counts, hooks = [0], []
    for model in (pipe.transformer, getattr(pipe, "transformer_2", None)):
        if model is not None:
            hooks.append(model.register_forward_hook(lambda *_: counts.append(processor.stats().sparse_calls)))
    run(pipe, kwargs, **overrides)
    for hook in hooks:
        hook.remove()
    return "".join("s" if later > earlier else "d" for earlier, later in pairwise(counts))


@pytest.mark.parametrize("guidance", [1.0, 5.0])
@pytest.mark.parametrize(("steps", "dense"), [(4, 1), (8, 2), (50, 10)])
def test_a_share_counts_steps_not_timesteps(steps, dense, guidance):
    pipe, kwargs = build("wan_t2v")
    passes = 1 + (guidance > 1)
    found = kinds(pipe, kwargs | TINY, attach(pipe), num_inference_steps=steps, guidance_scale=guidance)
    assert found == "d" * dense * passes + "s" * (steps - dense) * passes


@pytest.mark.parametrize(
    ("name", "passes"),
    [("wan22_two_transformers", 2), ("wan_v2v", 2), ("cogvideox", 1), ("mochi", 1), ("ltx2", 3), ("minimax_h3", 1)],
)
def test_dense_steps_are_exact_under_each_form_of_guidance(name, passes):
    pipe, kwargs = build(name)
    kwargs |= {"latents": kwargs["latents"][..., :16, :24]} if name == "wan_v2v" else {}
    kwargs |= {} if name in ("minimax_h3", "ltx2") else TINY
    processor = attach(pipe, dense_last_steps=1)
    assert kinds(pipe, kwargs, processor) == "".join(kind * passes for kind in "dssd")


def test_a_second_order_scheduler_counts_steps_not_evaluations():
    pipe, kwargs = build("wan_t2v")
    pipe.scheduler = diffusers.FlowMatchHeunDiscreteScheduler()
    assert kinds(pipe, kwargs | TINY, attach(pipe, dense_steps=2), guidance_scale=1.0) == "ddddsss"


def test_a_second_transformer_attached_alone_knows_the_step():
    pipe, kwargs = build("wan22_two_transformers")
    processor = make_processor(dense_steps=3)
    processor.attach(pipe.transformer_2)
    run(pipe, kwargs | TINY)
    assert processor.stats().dense_reasons == {"dense step": 4, "dense layer": 2}


def test_a_processor_put_on_the_transformer_of_an_attached_pipeline_takes_over():
    pipe, kwargs = build("hunyuan_video")
    attach(pipe)
    processor = make_processor(dense_steps=3)
    processor.attach(pipe.transformer)
    assert [kinds(pipe, kwargs | TINY, processor) for _ in range(2)] == ["ddds"] * 2


def test_set_step_overrides_the_bar_for_one_run():
    pipe, kwargs = build("hunyuan_video")
    processor = attach(pipe, dense_steps=2)

    def jump(pipe, index, timestep, tensors):
        processor.set_step(3, 4)
        return tensors

    assert kinds(pipe, kwargs | TINY, processor, callback_on_step_end=jump) == "dsss"
    assert kinds(pipe, kwargs | TINY, processor) == "ddss"


@pytest.mark.parametrize("ours_first", [False, True])
def test_a_users_own_bar_is_kept(ours_first):
    pipe, kwargs = build("hunyuan_video")
    processor, totals = make_processor(), []

    def own_bar(iterable=None, total=None):
        totals.append(total)
        return tqdm(total=total, disable=True)

    if ours_first:
        pipe.set_attn_processor(processor)
    pipe.progress_bar = own_bar
    if not ours_first:
        pipe.set_attn_processor(processor)
    assert kinds(pipe, kwargs | TINY, processor) == "dsss"
    processor.detach()
    assert (pipe.progress_bar, totals) == (own_bar, [4])


def test_a_loop_that_iterates_over_the_bar():
    pipe, _ = build("wan_t2v")
    call = bare_wan()[1]
    processor = attach(pipe, dense_steps=2, dense_layers=0)
    for _ in pipe.progress_bar(range(3)):
        call(transformer=pipe.transformer)
    list(pipe.progress_bar(range(5)))
    assert (processor.stats().dense_reasons, processor.stats().sparse_calls) == ({"dense step": 4}, 2)


@pytest.mark.parametrize("error", [Stop, KeyboardInterrupt])
def test_an_earlier_run_changes_nothing_for_the_next(error):
    expected, stats = sparse_result("wan_t2v")
    pipe, kwargs = build("wan_t2v")
    processor = attach(pipe)
    run(pipe, kwargs, seed=1, height=128, width=256, num_inference_steps=2)

    def interrupt(*_):
        if processor.stats().sparse_calls == 3:
            raise error

    with pipe.transformer.blocks[1].register_forward_hook(interrupt), pytest.raises(error):
        run(pipe, kwargs, seed=2, num_inference_steps=9)
    assert torch.equal(run(pipe, kwargs), expected)
    assert processor.stats() == stats


def test_a_bare_transformer_follows_set_step_and_starts_afresh():
    model, call = bare_wan()
    stock = call()
    processor = make_processor(dense_steps=1)
    processor.attach(model)
    for _ in range(2):
        for index in range(3):
            processor.set_step(index, 3)
            assert torch.equal(call(), stock) == (index == 0)
        assert processor.stats().sparse_calls == 2
    processor.set_step(1, 3)
    assert processor.stats().sparse_calls == 0


def test_an_unknown_step_runs_dense_and_warns_once():
    model, call = bare_wan()
    stock = call()
    processor = make_processor()
    processor.attach(model)
    with pytest.warns(UserWarning, match="set_step") as warned:
        assert torch.equal(call(), stock) and torch.equal(call(), stock)
    assert len(warned) == 1
    assert processor.stats().dense_reasons == {"the step is unknown": 4}


def test_the_step_is_not_needed_without_dense_steps():
    model, call = bare_wan()
    processor = make_processor(dense_steps=0)
    processor.attach(model)
    first = call()
    call(samples=(1,))
    assert torch.equal(call(), first)
    assert processor.stats().sparse_calls == 3


def test_calling_forward_directly_runs_dense_and_says_why():
    model, call = bare_wan()
    stock = call()
    processor = make_processor(dense_steps=0)
    processor.attach(model)
    with pytest.warns(UserWarning, match=r"not its forward\(\)"):
        assert torch.equal(call(transformer=model.forward), stock)
    assert processor.stats().dense_reasons == {"the transformer's hooks did not run": 2}


class Chunked(diffusers.WanPipeline):
    """Denoises three chunks under one bar, as Cosmos 2.5 Transfer and LTX-2's temporal refiner do."""

    def __call__(self, call, steps):
        with self.progress_bar(total=3 * steps) as progress_bar:
            for _ in range(3):
                self.scheduler.set_timesteps(steps)
                for _ in self.scheduler.timesteps:
                    call(transformer=self.transformer)
                    progress_bar.update()
        return torch.zeros(1)


@pytest.mark.parametrize("watched", [True, False])
def test_each_chunk_under_one_bar_starts_with_its_own_dense_steps(watched, sparse_calls):
    pipe = Chunked(**build("wan_t2v")[0].components)
    pipe.set_progress_bar_config(disable=True)
    processor = make_processor(dense_steps=2)
    processor.attach(pipe if watched else pipe.transformer)
    with measuring_every_step():
        pipe(bare_wan()[1], 4)
    steps = [each.step for each in processor.stats().measurements]
    assert (steps, processor.stats().dense_reasons["dense step"]) == ([2, 3] * 3, 12)
    assert len({id(call.slots[0]) for call in sparse_calls}) == 3


def test_early_sparsity_takes_the_place_of_the_first_dense_steps_only():
    pipe, kwargs = build("wan_t2v", small=False)
    processor = attach(pipe, sparsity=0.6, early_sparsity=0.3, dense_steps=2, dense_last_steps=1, dense_layers=0)
    achieved = []

    def note(pipe, index, timestep, tensors):
        achieved.append(processor.stats().achieved_sparsity)
        return tensors

    assert kinds(pipe, kwargs, processor, guidance_scale=1.0, callback_on_step_end=note) == "sssd"
    assert achieved == pytest.approx([0.3, 0.3, 0.4, 0.4], abs=0.04)


@needs(0, 37)
def test_the_resolutions_of_helioss_pyramid_share_one_set_of_dense_steps():
    base, kwargs = build("helios")
    # At the default gamma of 1/3 the noise's covariance is singular, and its Cholesky factor fails on some CPUs.
    pipe = diffusers.HeliosPyramidPipeline(**base.components | {"scheduler": diffusers.HeliosScheduler(gamma=1 / 4)})
    del kwargs["num_inference_steps"]
    processor = attach(pipe, dense_steps=1, method="pooled")
    run(pipe, kwargs, pyramid_num_inference_steps_list=[2, 2, 2], guidance_scale=1, height=128, width=128)
    assert processor.stats().dense_reasons["dense step"] == 2
