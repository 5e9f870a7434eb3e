"""Reads from a pipeline whether its steps can be forecast, and how its sampler is written as a flow.

A flow's latents are (1 - sigma) x the clip + sigma x noise, and its velocity is the noise less the clip. DDIM's and
EDM's latents are multiples of those, and their steps are Euler steps of that flow. docs/forecast.md has the evidence
for each sampler.
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dit.runtime.steps import is_flow

_EULER = ("FlowMatchEulerDiscreteScheduler", "MiniMaxH3Scheduler")
_MULTISTEP = ("UniPCMultistepScheduler", "DPMSolverMultistepScheduler", "HeliosScheduler")
_DDIM, _EDM = "CogVideoXDDIMScheduler", "EDMEulerScheduler"
_GUIDERS = (
    "ClassifierFree",
    "SkipLayer",
    "PerturbedAttention",
    "SmoothedEnergy",
    "AutoGuidance",
    "LTX2",
    "AdaptiveProjectedGuidance",
)
"""How the names start of those that add their branches up and at most rescale the sum, and of APG."""
_NOISY = ("Ancestral", "LCM", "DMD", "SDE", "TCD", "DDPM", "CogVideoXDPM")


class Mix(NamedTuple):
    """The velocity is `noisy` times the transformer's input, plus `output` times its output."""

    noisy: float
    output: float


class Sampling(NamedTuple):
    sigmas: tuple[float, ...] | None = None
    handover: int | None = None
    mixes: tuple[Mix, ...] | None = None
    """For each step, unless the transformer gives the velocity itself, or its negative."""
    sound_sigmas: tuple[float, ...] | None = None
    """Where the transformer's second output has a scheduler of its own."""
    refusal: str | None = None
    """Why every step must be computed."""


def read_sampling(pipe: Any, total: int) -> Sampling:
    """For a loop, or a chunk, of `total` steps. Waits for the device."""
    scheduler, sound = getattr(pipe, "scheduler", None), getattr(pipe, "audio_scheduler", None)
    if refusal := _why_not(scheduler) or (sound and _why_not(sound)) or _why_not_guided(pipe, total):
        return Sampling(refusal=refusal)
    sigmas, mixes = _as_flow(pipe, scheduler, total)
    sound_sigmas = sound and _as_flow(pipe, sound, total)[0]
    if not all(len(levels) == total + 1 and is_flow(levels) for levels in (sigmas, sound_sigmas or sigmas)):
        return Sampling(refusal=_why_no_flow(pipe, total))
    return Sampling(sigmas, handover_of(pipe, total), mixes, sound_sigmas)


def has_made_one_step(pipe: Any, total: int) -> bool:
    """Whether the scheduler stands where the first of its last `total` steps leaves it, as far as it shows."""
    # Under diffusion forcing each frame has a copy of the scheduler.
    if not hasattr(type(pipe.scheduler), "step_index") or hasattr(pipe, "generate_timestep_matrix"):
        return True
    return pipe.scheduler.step_index == len(pipe.scheduler.sigmas) - total


def handover_of(pipe: Any, total: int) -> int | None:
    """The first step of Wan 2.2's second transformer."""
    if (ratio := getattr(getattr(pipe, "config", None), "boundary_ratio", None)) is None:
        return None
    boundary = ratio * pipe.scheduler.config.num_train_timesteps
    return sum(timestep >= boundary for timestep in pipe.scheduler.timesteps[-total:].tolist())


def _why_not(scheduler: Any) -> str | None:
    # A subclass may step in any way, so only the class's own name counts.
    name, config = type(scheduler).__name__, getattr(scheduler, "config", {})
    is_sde = str(config.get("algorithm_type")).startswith("sde") and name == "DPMSolverMultistepScheduler"
    if is_sde or (name in _EULER and config.get("stochastic_sampling")) or any(word in name for word in _NOISY):
        remedy = f". {_DDIM} adds none" * name.startswith("CogVideoX")
        return f"the sampler adds noise in each step, which a forecast cannot follow{remedy}"
    if getattr(scheduler, "order", 1) > 1:
        return f"{name} evaluates the transformer more than once in a step"
    predicts = config.get("prediction_type")
    is_multistep_flow = name in _MULTISTEP and predicts == "flow_prediction" and config.get("use_flow_sigmas")
    if name in (*_EULER, _EDM) or is_multistep_flow or (name == _DDIM and predicts == "v_prediction"):
        return None
    return f"forecasting has not been shown to work with this {name}"


def _why_not_guided(pipe: Any, total: int) -> str | None:
    """A debt is repaid through the guidance, so that must weigh it much as it weighed the forecasts."""
    for name in ("guider", "guider_2"):
        if (guider := copy.copy(getattr(pipe, name, None))) is None:
            continue
        for index in range(total):
            guider.set_state(index, total, None)
            if guider.num_conditions > 1 and not type(guider).__name__.startswith(_GUIDERS):
                return f"forecasting has not been shown to work with {type(guider).__name__}, which is not linear"
    return None


def _why_no_flow(pipe: Any, total: int) -> str:
    if hasattr(pipe, "generate_timestep_matrix"):
        return "under diffusion forcing with ar_step above 0, each frame is at a noise level of its own"
    if hasattr(pipe, "sample_block_noise"):
        return "the pyramid changes the resolution and adds noise between its stages"
    return f"the scheduler's noise levels are not those of {total} steps of a flow"


def _as_flow(pipe: Any, scheduler: Any, total: int) -> tuple[tuple[float, ...], tuple[Mix, ...] | None]:
    """A partial schedule, as in video to video, runs the last of its steps."""
    name = type(scheduler).__name__
    if name == _DDIM:
        power = scheduler.alphas_cumprod.double()[scheduler.timesteps[-total:].cpu()]
        power = torch.cat([power, scheduler.final_alpha_cumprod.double().view(1)])
        signal, noise = power.sqrt(), (1 - power).sqrt()
        return _mixed(noise / (signal + noise), 1 / (signal + noise) - signal, noise)
    levels = scheduler.sigmas[-total - 1 :].cpu().double()
    if name == _EDM:
        one, zero = torch.ones_like(levels), torch.zeros_like(levels)
        given = scheduler.precondition_inputs(one, levels)
        clean_by_input, clean_by_output = (
            scheduler.precondition_outputs(*unit, levels) for unit in ((1 / given, zero), (zero, one))
        )
        return _mixed(levels / (1 + levels), 1 / (given * (1 + levels)) - clean_by_input, -clean_by_output)
    if scheduler.config.get("invert_sigmas"):
        levels = 1 - levels
    # Cosmos Predict 2 keeps EDM's noise levels in a flow's scheduler. Its transformer gives the velocity.
    if type(pipe).__name__.startswith("Cosmos2") and levels[0] > 1:
        levels = levels / (1 + levels)
    if getattr(pipe, "prediction_type", None) == "sample":
        return _mixed(levels, torch.ones_like(levels), -torch.ones_like(levels))
    return _falling(levels), None


def _mixed(levels: Tensor, noisy: Tensor, output: Tensor) -> tuple[tuple[float, ...], tuple[Mix, ...]]:
    """`noisy` and `output` are the weights that give the flow's latents less the clean clip: sigma x the velocity."""
    return _falling(levels), tuple(map(Mix, (noisy / levels)[:-1].tolist(), (output / levels)[:-1].tolist()))


def _falling(levels: Tensor) -> tuple[float, ...]:
    """Under `final_sigmas_type="sigma_min"` the last step may stay where it is, at next to no noise."""
    *first, last = levels.tolist()
    return (*first, 0.0 if first[-1:] == [last] else last)
