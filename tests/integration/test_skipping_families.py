"""`skip_steps` in each family, under its own scheduler. Random weights show the wiring, and nothing of quality."""

import copy

import diffusers
import pytest
import tiny_pipes
import torch
from tiny_pipes import run

from integration.harness import build, needs
from integration.skipping_harness import SKIPPED, STEPS, build_least, count_passes, error, errors, skipping


@pytest.mark.parametrize("name", tiny_pipes.FAMILIES)
def test_the_forecast_is_much_nearer_than_the_held_output(name):
    # EDM's noise levels span five orders of magnitude, which a dozen steps cannot follow.
    steps, skipped = (24, 8) if name == "cosmos" else (STEPS, SKIPPED)
    pipe, kwargs = build_least(name, steps)
    passes = count_passes(pipe)
    forecast, held, stats = errors(pipe, kwargs, skip_steps=skipped)
    branches = (stats.computed_passes + stats.forecast_passes) // steps
    assert (stats.computed_passes, stats.forecast_passes) == (branches * (steps - skipped), branches * skipped)
    assert len(passes) == branches * steps + 2 * stats.computed_passes
    assert 0 < forecast < held / 2


@pytest.mark.parametrize("name", ["wan_t2v", "cogvideox"], ids=["two calls", "one batch"])
@pytest.mark.usefixtures("batch_invariant_layers")
def test_each_clip_of_a_batch_is_what_it_is_alone(name):
    pipe, kwargs = build_least(name)
    skipping(pipe)
    texts = {key: torch.cat([kwargs[key], kwargs[key].flip(2)]) for key in kwargs if key.endswith("embeds")}
    both = run(pipe, kwargs | texts, generator=[torch.Generator().manual_seed(seed) for seed in (0, 1)])
    alone = run(pipe, kwargs | {key: text[1:] for key, text in texts.items()}, seed=1)
    torch.testing.assert_close(both[1:], alone, atol=1e-4, rtol=1e-4)


def test_each_chunk_of_a_long_video_is_forecast_afresh():
    pipe, kwargs = build_least("framepack")
    forecast, held, stats = errors(pipe, kwargs | {"num_frames": 34})
    assert (stats.computed_passes, stats.forecast_passes) == (2 * (STEPS - SKIPPED), 2 * SKIPPED)
    assert forecast < held / 2


def test_skipped_steps_go_with_sparse_ones():
    pipe, kwargs = build("wan_t2v")
    processor = skipping(pipe, sparsity=0.3, dense_steps=2, skip_steps=[3, 5])
    run(pipe, kwargs, num_inference_steps=8, guidance_scale=1.0)
    stats = processor.stats()
    assert (stats.forecast_passes, stats.sparse_calls, stats.dense_reasons["dense step"]) == (2, 4, 4)


@needs(0, 36)
def test_a_modular_pipeline_is_read_through_its_components():
    from diffusers.modular_pipelines.wan.modular_blocks_wan import WanCoreDenoiseStep

    whole, kwargs = build_least("wan_t2v")
    pipe = WanCoreDenoiseStep().init_pipeline()
    pipe.update_components(transformer=whole.transformer, scheduler=copy.deepcopy(whole.scheduler))
    pipe.set_progress_bar_config(disable=True)
    processor = skipping(pipe)
    found = run(pipe, {key: kwargs[key] for key in kwargs if key != "output_type"}, output="latents")
    assert processor.stats().forecast_passes == 2 * SKIPPED
    skipping(whole)
    torch.testing.assert_close(found, run(whole, kwargs), atol=1e-4, rtol=1e-4)


def test_cosmos_2_keeps_edms_noise_levels_in_a_flows_scheduler():
    first, kwargs = build_least("cosmos", 24)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_karras_sigmas=True)
    pipe = diffusers.Cosmos2TextToImagePipeline(**first.components | {"scheduler": scheduler})
    pipe.set_progress_bar_config(disable=True)
    del kwargs["num_frames"]
    forecast, held, stats = errors(pipe, kwargs, skip_steps=8)
    assert (stats.forecast_passes, scheduler.sigmas[0].round(), scheduler.sigmas[-1]) == (16, 80, scheduler.sigmas[-2])
    assert forecast < held / 2


def test_latents_that_change_shape_midway_start_a_new_history():
    pipe, kwargs = build_least("chronoedit")
    kwargs["num_temporal_reasoning_steps"] = 6
    stock, processor = run(pipe, kwargs), skipping(pipe, skip_steps=[3, 4, 6, 7, 9])
    assert error(run(pipe, kwargs), stock) < 0.01
    assert processor.stats().forecast_passes == 2 * 3


@needs(0, 36)
@pytest.mark.parametrize(
    ("guider", "options"),
    [
        ("ClassifierFreeGuidance", {"guidance_rescale": 0.7}),
        ("ClassifierFreeZeroStarGuidance", {}),
        ("AdaptiveProjectedGuidance", {"adaptive_projected_guidance_momentum": -0.5}),
    ],
)
def test_guidance_that_rescales_or_projects_is_forecast(guider, options):
    pipe, kwargs = build_least("motif")
    pipe.guider = getattr(diffusers, guider)(6.0, **options)
    forecast, held, stats = errors(pipe, kwargs)
    assert stats.forecast_passes == 2 * SKIPPED and forecast < held / 2


def assert_computes_every_step(pipe, kwargs, reason):
    stock, processor = run(pipe, kwargs), skipping(pipe, skip_steps=2)
    with pytest.warns(UserWarning, match=f"every step is computed, because .*{reason}"):
        assert torch.equal(run(pipe, kwargs), stock)
    assert processor.stats().forecast_passes == 0


@needs(0, 36)
def test_other_guidance_computes_every_step():
    pipe, kwargs = build_least("hunyuan_video_15", 8)
    pipe.guider = diffusers.TangentialClassifierFreeGuidance(6.0)
    assert_computes_every_step(pipe, kwargs, "not linear")


@needs(0, 36)
def test_guidance_that_starts_and_stops_during_the_run_is_forecast():
    pipe, kwargs = build_least("hunyuan_video_15")
    pipe.guider = diffusers.ClassifierFreeGuidance(6.0, start=0.45, stop=0.8)
    forecast, held, stats = errors(pipe, kwargs)
    assert stats.forecast_passes > SKIPPED and forecast < held / 2


def test_z_images_truncated_guidance_is_forecast_though_its_batch_shrinks():
    pipe, kwargs = build_least("z_image")
    forecast, held, stats = errors(pipe, kwargs | {"cfg_truncation": 0.3})
    assert stats.forecast_passes >= SKIPPED - 2 and forecast < held / 2


def test_diffusion_forcing_with_delayed_frames_computes_every_step():
    pipe, kwargs = build_least("skyreels_v2_diffusion_forcing", 8)
    assert_computes_every_step(pipe, kwargs | {"ar_step": 1}, "each frame is at a noise level of its own")


@needs(0, 37)
def test_helioss_pyramid_computes_every_step():
    base, kwargs = build_least("helios")
    pipe = diffusers.HeliosPyramidPipeline(**base.components | {"scheduler": diffusers.HeliosScheduler(gamma=1 / 4)})
    pipe.set_progress_bar_config(disable=True)
    del kwargs["num_inference_steps"]
    kwargs |= {"pyramid_num_inference_steps_list": [3, 3, 3], "guidance_scale": 1, "height": 128, "width": 128}
    assert_computes_every_step(pipe, kwargs, "pyramid")


def test_a_transformer_with_a_kv_cache_computes_every_step():
    class Remembering(diffusers.WanTransformer3DModel):
        def forward(self, *args, kv_cache, **kwargs):
            kv_cache.append(kwargs["timestep"])
            return super().forward(*args, **kwargs)

    pipe, kwargs = build_least("wan_t2v", 8)
    pipe.transformer.__class__, kept = Remembering, []
    pipe.transformer.register_forward_pre_hook(
        lambda _, args, named: (args, named | {"kv_cache": kept}), with_kwargs=True
    )
    assert_computes_every_step(pipe, kwargs, "keeps state between passes, in kv_cache")
    assert len(kept) == 2 * 2 * 8
