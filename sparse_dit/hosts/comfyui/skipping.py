"""Whether a sampler's steps can be forecast, and the forecast of what ComfyUI's models give: the clean clip."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dit.api.attention import SparseAttention

SAMPLERS = ("euler", "unipc", "unipc_bh2", "dpmpp_2m", "res_multistep", "ipndm", "ipndm_v", "deis", "lms")
"""They evaluate the model once in a step and add no noise. ComfyUI's ddim is its euler."""
FIXED_WINDOWS = ("standard_static", "batched")

Prompt = Mapping[str, Any]
"""One entry of a conditioning, as the sampler holds it."""


def why_not_skip(sampler: Any, model_options: Mapping[str, Any]) -> str | None:
    name = getattr(getattr(sampler, "sampler_function", None), "__name__", type(sampler).__name__)
    name, windows = name.removeprefix("sample_"), model_options.get("context_handler")
    if cache := other_cache(model_options["transformer_options"]):
        return f"the model has another step cache ({cache})"
    if name not in SAMPLERS or sampler.extra_options.get("s_churn"):
        return f"the forecast does not suit the sampler {name}. Try euler or uni_pc"
    if windows is not None and getattr(getattr(windows, "context_schedule", None), "name", None) not in FIXED_WINDOWS:
        return "the context windows move from step to step. Try the standard_static schedule"
    return None


def other_cache(transformer_options: Mapping[str, Any]) -> str | None:
    """The key under which a step cache, such as EasyCache or LazyCache, keeps its state."""
    return next((key for key in map(str, transformer_options) if "cache" in key.lower()), None)


def prompts_in_force(conds: Sequence[Sequence[Prompt] | None], sigma: Tensor) -> tuple[tuple[Hashable, ...], ...]:
    """For each guidance branch, the names of the prompts that apply at this noise level.

    `sigma` is a tensor so that a level on the edge of a prompt's range rounds as it does in ComfyUI.
    """
    return tuple(
        tuple(
            prompt["uuid"]
            for prompt in prompts or ()
            if prompt.get("timestep_end", sigma) <= sigma <= prompt.get("timestep_start", sigma)
        )
        for prompts in conds
    )


def forecast_clean(
    attention: SparseAttention, compute: Callable[[], list[Tensor]], name: Hashable, noisy: Tensor, sigma: float
) -> list[Tensor]:
    """Each guidance branch's clean clip, from `compute` or from a forecast of its velocity."""
    if not attention.config.skip_steps:
        return attention.forecast(compute, name)
    velocities = attention.forecast(lambda: [(noisy - clean) / sigma for clean in compute()], name)
    return [torch.add(noisy, velocity, alpha=-sigma) for velocity in velocities]
