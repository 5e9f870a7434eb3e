"""Keeps a transformer from running on a skipped step, which its hooks alone cannot do.

Its `forward` is wrapped from the outside, so that an offloading hook, which wraps it too, moves no weight.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from sparse_dit.hosts.diffusers.hooks import forward_unless_skipped
from sparse_dit.text.errors import InputError


def wrap_forward(model: nn.Module) -> None:
    """It takes effect from the next pass. Done before each, since other tools wrap `forward` at any time."""
    if not is_wrapped(model):
        wrapper = functools.partial(forward_unless_skipped, model, vars(model).get("forward"))
        # Pipelines read the signature.
        model.forward = functools.update_wrapper(wrapper, model.forward, assigned=("__name__", "__doc__"), updated=())


def unwrap_forward(model: nn.Module) -> None:
    """If another tool has wrapped ours in turn, ours stays in its chain and passes every call through."""
    if is_wrapped(model) and (inner := vars(model).pop("forward").args[1]) is not None:
        model.forward = inner


def is_wrapped(model: nn.Module) -> bool:
    return getattr(vars(model).get("forward"), "func", None) is forward_unless_skipped


def has_other_forward(model: nn.Module) -> bool:
    """Whether the instance has a `forward` that is neither its class's nor ours."""
    return vars(model)["forward"].args[1] is not None if is_wrapped(model) else "forward" in vars(model)


def refuse_other_caches(model: nn.Module) -> None:
    """Two caches would each forecast from the other's forecasts."""
    config = getattr(model, "_cache_config", None)
    if config is not None and type(config).__name__ != "TextKVCacheConfig":
        raise InputError(
            f"skip_steps cannot go with another step cache, and this transformer has {type(config).__name__}. "
            "Call its disable_cache(), or set skip_steps=0"
        )


def as_velocity(clean: Any, latents: Tensor, sigma: float) -> Any:
    """From the output of a transformer that predicts the clean clip. The noisy clip is its input's first channels."""
    return _pytree.tree_map_only(Tensor, lambda each: (latents[:, : each.shape[1]].float() - each) / sigma, clean)


def as_clean(velocity: Any, latents: Tensor, sigma: float) -> Any:
    """The inverse of `as_velocity`."""
    return _pytree.tree_map_only(
        Tensor, lambda each: torch.add(latents[:, : each.shape[1]], each, alpha=-sigma).to(latents.dtype), velocity
    )
