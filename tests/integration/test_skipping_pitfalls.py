"""The ways in which users report that step caches fail them. Ranks that disagree are in test_parallel.py."""

import gc
import pkgutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import accelerate
import diffusers
import pytest
import torch
from tiny_pipes import run

from integration.harness import Stop, attach, needs
from integration.skipping_harness import SKIPPED, STEPS, build_least, count_passes, error, errors, skipping
from integration.test_requests import sibling
from sparse_dit.cache.forecast import History
from sparse_dit.config import config_names, make_config


def computed_steps(pipe, kwargs):
    passes, counts = count_passes(pipe), [0]
    run(pipe, kwargs, callback_on_step_end=lambda *arguments: counts.append(len(passes)) or arguments[-1])
    return [step for step in range(len(counts) - 1) if counts[step + 1] > counts[step]]


def test_a_second_clip_from_two_experts_follows_its_own_prompt():
    pipe, kwargs = build_least("wan22_two_transformers")
    other = kwargs | {"prompt_embeds": kwargs["prompt_embeds"].flip(2)}
    skipping(pipe)
    alone = run(pipe, other)
    skipping(pipe)
    assert not torch.equal(run(pipe, kwargs), alone) and torch.equal(run(pipe, other), alone)


def test_each_expert_computes_its_first_two_steps_and_its_last():
    pipe, kwargs = build_least("wan22_two_transformers", 20)
    skipping(pipe, skip_steps=range(20))
    steps, switch = computed_steps(pipe, kwargs), int((pipe.scheduler.timesteps >= 875).sum())
    assert 3 < switch < 17 and steps == [0, 1, switch - 1, switch, switch + 1, 19]


def test_a_few_step_run_is_left_whole_and_hears_why():
    pipe, kwargs = build_least("wan_t2v", 4)
    stock = run(pipe, kwargs)
    skipping(pipe, skip_steps="50%")
    with pytest.warns(UserWarning, match="too short to gain"):
        assert torch.equal(run(pipe, kwargs), stock)


@pytest.mark.parametrize(
    ("scheduler", "reason", "passes"),
    [
        (diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True), "adds noise", STEPS),
        (diffusers.FlowMatchHeunDiscreteScheduler(), "more than once in a step", 2 * STEPS - 1),
    ],
    ids=["ancestral", "second order"],
)
def test_a_sampler_that_cannot_be_forecast_gives_the_stock_clip(scheduler, reason, passes):
    pipe, kwargs = build_least("wan_t2v")
    pipe.scheduler = scheduler

    def generate():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return run(pipe, kwargs, guidance_scale=1.0)

    stock, processor = generate(), skipping(pipe)
    with pytest.warns(UserWarning, match=reason):
        assert torch.equal(generate(), stock)
    assert (processor.stats().computed_passes, processor.stats().forecast_passes) == (passes, 0)


@pytest.mark.filterwarnings("ignore:.*too short")
def test_a_warm_up_another_size_and_a_failure_leave_nothing_for_the_next_request():
    pipe, kwargs = build_least("wan_t2v")
    processor = skipping(pipe)
    expected = run(pipe, kwargs)

    def fail(pipe, index, timestep, tensors):
        if processor.stats().forecast_passes:
            raise Stop
        return tensors

    run(pipe, kwargs, num_inference_steps=1)
    run(pipe, kwargs, width=48)
    with pytest.raises(Stop):
        run(pipe, kwargs, callback_on_step_end=fail)
    assert torch.equal(run(pipe, kwargs), expected) and processor.stats().forecast_passes == 2 * SKIPPED


def test_requests_that_take_turns_step_by_step_in_threads_give_their_solo_clips():
    first, kwargs = build_least("wan_t2v")
    pipes, processor, barrier = (first, sibling(first)), skipping(first), threading.Barrier(2, timeout=120)
    pipes[1].set_attn_processor(processor)

    def request(me, meet=barrier.wait):
        def after_step(pipe, index, timestep, tensors):
            if index < STEPS:
                meet()
            return tensors

        clip = run(pipes[me], kwargs, seed=me, num_inference_steps=STEPS + me, callback_on_step_end=after_step)
        return clip, processor.stats().forecast_passes

    alone = [request(me, lambda: None)[0] for me in (0, 1)]
    with ThreadPoolExecutor(2) as pool:
        for (clip, forecast_passes), expected in zip(pool.map(request, (0, 1)), alone, strict=True):
            assert torch.equal(clip, expected) and forecast_passes == 2 * SKIPPED


def test_two_outputs_of_each_branch_are_held_and_none_after_the_run(monkeypatch):
    pipe, kwargs = build_least("wan22_ti2v")
    skipping(pipe)
    histories, held, start = weakref.WeakSet(), [], History.__init__
    monkeypatch.setattr(History, "__init__", lambda self: histories.add(self) or start(self))

    def measure(pipe, index, timestep, tensors):
        leaves = [leaf for history in histories for leaf in torch.utils._pytree.tree_leaves(vars(history))]
        held.append(sum(leaf.untyped_storage().nbytes() for leaf in leaves if isinstance(leaf, torch.Tensor)))
        return tensors

    latents = run(pipe, kwargs, callback_on_step_end=measure)
    gc.collect()
    assert max(held) == 2 * 2 * latents.nbytes and not histories


def test_sound_on_a_schedule_of_its_own_is_forecast_on_that_schedule(monkeypatch):
    pipe, kwargs = build_least("minimax_h3")
    schedulers = {"scheduler": 12.0, "audio_scheduler": 3.0}
    pipe.update_components(**{name: diffusers.MiniMaxH3Scheduler(shift=shift) for name, shift in schedulers.items()})
    steps, forecast = {}, History.forecast

    def note(self, step):
        steps.setdefault(self, []).append(step.sigma)
        return forecast(self, step)

    monkeypatch.setattr(History, "forecast", note)
    kwargs["output"] = "audio_latents"
    found, held, _ = errors(pipe, kwargs, skip_steps=[4, 6, 8, 9])
    assert list(steps.values())[-2:] == [getattr(pipe, name).sigmas[[4, 6, 8, 9]].tolist() for name in schedulers]
    assert found < held / 2


def test_ltx_2s_sound_is_forecast_as_well_as_its_picture():
    pipe, kwargs = build_least("ltx2")
    found, held, _ = errors(pipe, kwargs, lambda *_: pipe(**kwargs, generator=torch.Generator().manual_seed(0))[1])
    assert found < held / 2


def whole_model(pipe, **options):
    pipe.transformer = torch.compile(pipe.transformer, **options)


def its_forward(pipe, **options):
    pipe.transformer.forward = torch.compile(pipe.transformer.forward, **options)


@pytest.mark.parametrize(
    "compile_",
    [
        whole_model,
        its_forward,
        lambda pipe, **options: pipe.transformer.compile(**options),
        lambda pipe, **options: pipe.transformer.compile_repeated_blocks(**options),
    ],
    ids=["the model", "its forward", "in place", "its blocks"],
)
def test_skipping_makes_no_new_graph(compile_):
    pipe, kwargs = build_least("wan_t2v", 8)
    kwargs["guidance_scale"], graphs = 1.0, []
    skipping(pipe, skip_steps=2)
    expected = run(pipe, kwargs)
    torch.compiler.reset()
    skipping(pipe, skip_steps=0)
    compile_(pipe, backend=lambda graph, inputs: graphs.append(graph) or graph.forward, fullgraph=True)
    run(pipe, kwargs, num_inference_steps=2)
    before, processor = len(graphs), skipping(pipe, skip_steps=2)
    assert all(torch.equal(run(pipe, kwargs), expected) for _ in range(2))
    assert (len(graphs), processor.stats().forecast_passes) == (before, 2)
    torch.compiler.reset()


def model_offload(pipe):
    pipe.enable_model_cpu_offload(device="cpu")
    return "accelerate.hooks.CpuOffload.pre_forward"


def sequential_offload(pipe):
    """What `enable_sequential_cpu_offload` does. That would name the device cpu:0, on which accelerate fails."""
    accelerate.cpu_offload(pipe.transformer, torch.device("cpu"))
    return "accelerate.hooks.set_module_tensor_to_device"


def group_offload(pipe):
    pipe.transformer.enable_group_offload(torch.device("cpu"), offload_type="block_level", num_blocks_per_group=1)
    return "diffusers.hooks.group_offloading.ModuleGroup.onload_"


@pytest.mark.parametrize("ours_first", [False, True], ids=["ours last", "ours first"])
@pytest.mark.parametrize(
    "offload", [model_offload, sequential_offload, pytest.param(group_offload, marks=needs(0, 37))]
)
def test_offloading_neither_displaces_the_forecast_nor_moves_a_weight_for_it(offload, ours_first, monkeypatch):
    pipe, kwargs = build_least("hunyuan_video", 8)
    processor = skipping(pipe, skip_steps=[2, 5])
    expected = run(pipe, kwargs)
    if not ours_first:
        processor.detach()
    mover, moves, counts = offload(pipe), [], [0]
    if not ours_first:
        pipe.set_attn_processor(processor)
    move = pkgutil.resolve_name(mover)
    monkeypatch.setattr(mover, lambda *args, **named: moves.append(1) or move(*args, **named))
    # The end of a call puts the offloading hooks on afresh.
    for _ in range(2):
        found = run(pipe, kwargs, callback_on_step_end=lambda *given: counts.append(len(moves)) or given[-1])
        assert torch.equal(found, expected)
    assert [step for step in range(16) if counts[step + 1] == counts[step]] == [2, 5, 10, 13]


def test_a_pass_whose_wrapper_another_tool_took_off_is_counted_as_computed():
    pipe, kwargs = build_least("wan_t2v")
    kwargs["guidance_scale"] = 1.0
    skipping(pipe, skip_steps=[7])
    expected, processor = run(pipe, kwargs), skipping(pipe, skip_steps=[4, 7])

    def restore_forward(pipe, index, timestep, tensors):
        if index == 3:
            del pipe.transformer.forward
        return tensors

    assert torch.equal(run(pipe, kwargs, callback_on_step_end=restore_forward), expected)
    assert processor.stats().forecast_passes == 1


def test_outputs_that_the_pipeline_overwrites_do_not_spoil_the_forecast():
    pipe, kwargs = build_least("wan_t2v")
    kwargs["guidance_scale"] = 1.0
    skipping(pipe)
    expected, step = run(pipe, kwargs), pipe.scheduler.step

    def overwriting(output, *args, **named):
        result = step(output.clone(), *args, **named)
        output.fill_(torch.nan)
        return result

    pipe.scheduler.step = overwriting
    assert torch.equal(run(pipe, kwargs), expected)


def test_a_run_in_which_nothing_could_be_skipped_says_so():
    pipe, kwargs = build_least("wan_t2v")
    skipping(pipe)

    def new_prompt(pipe, index, timestep, tensors):
        return {"prompt_embeds": kwargs["prompt_embeds"] + index + 1}

    with pytest.warns(UserWarning, match="no pass was forecast.*one prompt"):
        run(pipe, kwargs, guidance_scale=1.0, callback_on_step_end=new_prompt)


def test_skipping_is_off_by_default_and_its_steps_depend_on_no_models_scale():
    assert {name for name in config_names() if make_config(name).skip_steps} == {"faithful", "balanced", "draft"}
    pipe, kwargs = build_least("wan_t2v")
    attach(pipe, sparsity=0)
    assert computed_steps(pipe, kwargs) == list(range(STEPS))
    skipping(pipe)
    steps = computed_steps(pipe, kwargs)
    pipe.transformer.blocks[1].ffn.net[2].weight.data.mul_(100)
    assert computed_steps(pipe, kwargs) == steps and {0, 1, STEPS - 1} < set(steps)


def test_vaces_control_has_the_effect_that_it_has_with_every_step_computed():
    pipe, kwargs = build_least("wan_vace")

    def effect():
        return run(pipe, kwargs, conditioning_scale=1.0) - run(pipe, kwargs, conditioning_scale=0.0)

    stock = effect()
    skipping(pipe)
    assert error(effect(), stock) < 0.05


def by_cache_dit(pipe):
    cache_dit = pytest.importorskip("cache_dit")
    # It patches the pipeline's class.
    pipe.__class__ = type("WanPipeline", (type(pipe),), {})
    cache_dit.enable_cache(pipe, cache_config=cache_dit.DBCacheConfig(Fn_compute_blocks=1))


def by_a_bare_hook(pipe):
    diffusers.hooks.apply_first_block_cache(pipe.transformer, diffusers.FirstBlockCacheConfig())


def by_attention_broadcast(pipe):
    config = diffusers.PyramidAttentionBroadcastConfig(2, current_timestep_callback=lambda: pipe.current_timestep)
    diffusers.apply_pyramid_attention_broadcast(pipe.transformer, config)


@pytest.mark.parametrize(
    ("add_cache", "named"),
    [
        (lambda pipe: pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig()), "disable_cache"),
        (by_a_bare_hook, "FBCHeadBlockHook"),
        (by_attention_broadcast, "PyramidAttentionBroadcastHook"),
        (by_cache_dit, "cache-dit"),
        (lambda pipe: setattr(pipe.transformer, "enable_teacache", True), "TeaCache"),
    ],
)
def test_another_step_cache_is_refused_whichever_comes_first(add_cache, named):
    pipe, kwargs = build_least("wan_t2v")
    skipping(pipe)
    run(pipe, kwargs)
    add_cache(pipe)
    for attempt in (lambda: run(pipe, kwargs), lambda: skipping(pipe)):
        with pytest.raises(ValueError, match=f"another step cache.*{named}"):
            attempt()
