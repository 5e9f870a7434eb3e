"""Reads from a pipeline whether its steps can be forecast, and their noise levels."""

from typing import Any, NamedTuple

from sparse_dit.runtime.steps import is_flow


class Sampling(NamedTuple):
    sigmas: tuple[float, ...] | None = None
    handover: int | None = None
    predicts_clean: bool = False
    """The transformer gives the clean clip, not the velocity."""
    refusal: str | None = None
    """Why every step must be computed."""


def read_sampling(pipe: Any, total: int) -> Sampling:
    """For a loop, or a chunk, of `total` steps. Waits for the device."""
    scheduler: Any = getattr(pipe, "scheduler", None)
    if refusal := _why_not(scheduler):
        return Sampling(refusal=refusal)
    # A partial schedule, as in video to video, runs the last of its steps.
    sigmas = tuple(scheduler.sigmas[-total - 1 :].tolist())
    if getattr(scheduler.config, "invert_sigmas", False):
        sigmas = tuple(1 - sigma for sigma in sigmas)
    if len(sigmas) != total + 1 or not is_flow(sigmas):
        return Sampling(refusal=f"the scheduler's noise levels are not those of {total} steps of a flow")
    return Sampling(sigmas, handover_of(pipe, total), getattr(pipe, "prediction_type", None) == "sample")


def _why_not(scheduler: Any) -> str | None:
    name, config = type(scheduler).__name__, getattr(scheduler, "config", None)
    if name == "FlowMatchEulerDiscreteScheduler":
        return "the sampler adds noise in each step" if getattr(config, "stochastic_sampling", False) else None
    if name == "UniPCMultistepScheduler" and getattr(config, "prediction_type", None) == "flow_prediction":
        return None
    return f"forecasting has not been shown to work with {name}"


def handover_of(pipe: Any, total: int) -> int | None:
    """The first step of Wan 2.2's second transformer."""
    if (ratio := getattr(getattr(pipe, "config", None), "boundary_ratio", None)) is None:
        return None
    boundary = ratio * pipe.scheduler.config.num_train_timesteps
    return sum(timestep >= boundary for timestep in pipe.scheduler.timesteps[-total:].tolist())
