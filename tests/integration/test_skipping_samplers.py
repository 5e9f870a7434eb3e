"""Which samplers `skip_steps` works under, how each is written as a flow, and the forecast on pretrained weights."""

from functools import partial
from types import SimpleNamespace

import diffusers
import pytest
import torch
from tiny_pipes import run

from integration.harness import bare_wan
from integration.skipping_harness import SKIPPED, STEPS, build_least, errors, holding, skipping
from sparse_dit import SparseAttention
from sparse_dit.demo.pipeline import DemoPipeline
from sparse_dit.hosts.diffusers.sampling import read_sampling

FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
COGVIDEOX = {"prediction_type": "v_prediction", "timestep_spacing": "trailing", "rescale_betas_zero_snr": True}


@pytest.mark.parametrize(
    "scheduler",
    [diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), diffusers.DPMSolverMultistepScheduler(**FLOW)],
    ids=["Euler", "DPM-Solver"],
)
def test_wan_is_forecast_under_other_flow_samplers(scheduler):
    pipe, kwargs = build_least("wan_t2v")
    pipe.scheduler = scheduler
    forecast, held, stats = errors(pipe, kwargs)
    assert stats.forecast_passes == 2 * SKIPPED and forecast < held / 2


@pytest.mark.parametrize(
    ("name", "scheduler", "reason"),
    [
        ("flux", diffusers.FlowMatchLCMScheduler(), "adds noise"),
        ("wan_t2v", diffusers.DPMSolverMultistepScheduler(algorithm_type="sde-dpmsolver++", **FLOW), "adds noise"),
        ("cogvideox", diffusers.CogVideoXDPMScheduler(**COGVIDEOX), "adds noise.*CogVideoXDDIMScheduler adds none"),
        ("wan_t2v", diffusers.DPMSolverSinglestepScheduler(**FLOW), "not been shown to work"),
        ("wan_t2v", diffusers.UniPCMultistepScheduler(), "not been shown to work"),
    ],
)
def test_other_samplers_compute_every_step_and_say_why(name, scheduler, reason):
    pipe, kwargs = build_least(name, 8)
    pipe.scheduler = scheduler
    processor = skipping(pipe, skip_steps=2)
    with pytest.warns(UserWarning, match=f"every step is computed, because .*{reason}"):
        run(pipe, kwargs)
    assert processor.stats().forecast_passes == 0


@pytest.mark.parametrize(
    "scheduler",
    [
        diffusers.CogVideoXDDIMScheduler(**COGVIDEOX),
        diffusers.EDMEulerScheduler(),
        diffusers.EDMEulerScheduler(prediction_type="v_prediction", sigma_data=1.0),
    ],
    ids=["DDIM", "EDM", "EDM, v"],
)
def test_a_samplers_own_step_is_an_euler_step_of_the_velocity_that_is_forecast(scheduler):
    scheduler.set_timesteps(10)
    sampling, is_edm = read_sampling(SimpleNamespace(scheduler=scheduler), 10), hasattr(scheduler, "sigmas")
    sigmas = torch.tensor(sampling.sigmas, dtype=torch.float64)
    scales = 1 / (1 - sigmas) if is_edm else 1 / torch.hypot(sigmas, 1 - sigmas)
    start, *outputs = torch.randn(11, 64, generator=torch.Generator().manual_seed(0))
    latents = start * scales[0]
    for index, (timestep, mix, output) in enumerate(zip(scheduler.timesteps, sampling.mixes, outputs, strict=True)):
        velocity = mix.noisy * scheduler.scale_model_input(latents, timestep) + mix.output * output
        expected = latents / scales[index] + (sigmas[index + 1] - sigmas[index]) * velocity
        latents = scheduler.step(output, timestep, latents)[0]
        torch.testing.assert_close(latents / scales[index + 1], expected, atol=1e-5, rtol=1e-5)


def loop_under_the_bar(pipe, name_step=lambda index: None):
    """A loop of the user's own, which has the pipeline's bar and not its scheduler."""
    call = bare_wan()[1]
    for index in pipe.progress_bar(range(8)):
        name_step(index)
        call(transformer=pipe.transformer, drift=0.01 * index)


def test_a_loop_that_leaves_the_scheduler_alone_skips_only_on_noise_levels_of_its_own():
    pipe, _ = build_least("wan_t2v")
    pipe.scheduler.set_timesteps(20)
    processor = skipping(pipe, skip_steps=2)
    with pytest.warns(UserWarning, match="does not follow the pipeline's scheduler"):
        loop_under_the_bar(pipe)
    assert processor.stats().forecast_passes == 0
    loop_under_the_bar(pipe, partial(processor.set_step, total=8, sigmas=torch.linspace(1, 0, 9)))
    assert processor.stats().forecast_passes == 2


def test_a_callback_that_names_the_pipelines_own_steps_changes_nothing():
    pipe, kwargs = build_least("cogvideox")
    processor = skipping(pipe)
    expected = run(pipe, kwargs)

    def name_next(pipe, index, timestep, tensors, total=STEPS):
        processor.set_step(min(index + 1, STEPS - 1), total)
        return tensors

    assert torch.equal(run(pipe, kwargs, callback_on_step_end=name_next), expected)
    with pytest.warns(UserWarning, match="set_step names other steps"):
        run(pipe, kwargs, callback_on_step_end=partial(name_next, total=2 * STEPS))
    assert processor.stats().forecast_passes == 0


def test_the_demo_model_which_predicts_the_clean_clip_is_forecast_as_a_velocity():
    pipe = DemoPipeline.load()
    pipe.set_progress_bar_config(disable=True)
    kwargs = {"num_frames": 1, "height": 24, "width": 24, "num_inference_steps": 20, "output_type": "latent"}
    forecast, held, stats = errors(pipe, kwargs | {"guidance_scale": 3.0}, skip_steps=8)
    assert stats.forecast_passes == 16 and forecast < held / 2


@torch.no_grad()
def test_on_a_pretrained_model_the_forecast_is_ahead_of_the_held_output():
    """DDIM on google/ddpm-cifar10-32, which predicts the noise, written as a flow."""
    model = diffusers.UNet2DModel.from_pretrained("google/ddpm-cifar10-32")
    timesteps = torch.linspace(999, 0, 31).round().long()[:-1]
    power = diffusers.DDPMScheduler().alphas_cumprod[timesteps]
    signal, noise = power.sqrt(), (1 - power).sqrt()
    sigmas = [*(noise / (signal + noise)).tolist(), 0.0]

    def velocity(images, index):
        predicted = model(images * (signal + noise)[index], timesteps[index]).sample
        return (predicted - images) / (1 - sigmas[index])

    def sample(skip_steps):
        images = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0)) / (signal + noise)[0]
        with SparseAttention(sparsity=0, skip_steps=skip_steps).run() as attention:
            for index in range(30):
                attention.set_step(index, 30, sigmas=sigmas)
                found = attention.forecast(partial(velocity, images, index))
                images = images + (sigmas[index + 1] - sigmas[index]) * found
        return images

    exact, forecast = sample(0), sample(18)
    with holding():
        held = sample(18)
    gains_db = 20 * torch.log10((held - exact).flatten(1).norm(dim=1) / (forecast - exact).flatten(1).norm(dim=1))
    assert gains_db.min() > 0 and gains_db.mean() > 3
