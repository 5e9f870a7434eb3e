"""Has a transformer return forecasts on skipped steps, and repay their error on computed ones.

Hooks alone cannot keep it from running. Its `forward` is wrapped from the outside, so that an offloading hook, which
wraps it too, moves no weight.
"""

import functools
import operator
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from sparse_dit.hosts.diffusers.hooks import forward_unless_skipped
from sparse_dit.hosts.diffusers.inputs import Inputs
from sparse_dit.runtime.forecaster import OnOwnLevels
from sparse_dit.runtime.passes import Pass

_STATE = re.compile("kv_cache|past_key|attn_cache")
"""Names of arguments in which a transformer keeps state from one pass to the next."""


def forecast(model: nn.Module, pass_: Pass, inputs: Inputs) -> Any:
    """What the transformer is to return in place of running, or None if it is to run."""
    run = pass_.run
    for name, given in inputs.arguments.items() if run.schedule.skipped else ():
        if given is not None and _STATE.search(name):
            run.compute_every_step(f"the transformer keeps state between passes, in {name}")
    # This call has already looked `forward` up. If another tool has taken the wrapper off, nothing can stop the pass.
    velocity = pass_.forecast(can_skip=is_wrapped(model))
    if run.schedule.skipped:
        wrap_forward(model)
    return None if velocity is None else _as_output(velocity, inputs)


def record(pass_: Pass, inputs: Inputs, output: Any) -> Any:
    """What the transformer is to return in place of the `output` that it has computed."""
    if inputs.mix is not None and not _fits_input(output, inputs.latents):
        pass_.run.compute_every_step("the transformer's output is not shaped as its input, which this sampler needs")
        return output
    velocity = _as_velocity(output, inputs)
    repaid = pass_.record(velocity)
    return output if repaid is velocity else _as_output(repaid, inputs)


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


def _as_velocity(output: Any, inputs: Inputs) -> Any:
    """`output` as the forecaster takes it."""
    if (mix := inputs.mix) is not None:
        output = _pytree.tree_map_only(
            Tensor, lambda each: torch.add(mix.noisy * _noisy(inputs, each), each, alpha=mix.output), output
        )
    if inputs.sound_sigmas is not None:
        (video, *sounds), structure = _pytree.tree_flatten(output)
        sounds = [OnOwnLevels(each, inputs.sound_sigmas) if isinstance(each, Tensor) else each for each in sounds]
        output = _pytree.tree_unflatten([video, *sounds], structure)
    return output


def _as_output(velocity: Any, inputs: Inputs) -> Any:
    """What the transformer would give for the forecaster's `velocity`."""
    if (mix := inputs.mix) is None:
        return velocity

    def convert(each: Tensor) -> Tensor:
        return torch.sub(each, _noisy(inputs, each), alpha=mix.noisy).div_(mix.output).to(inputs.latents.dtype)

    return _pytree.tree_map_only(Tensor, convert, velocity)


def _noisy(inputs: Inputs, output: Tensor) -> Tensor:
    """The input's first channels. Any later ones are conditions."""
    return inputs.latents[tuple(map(slice, output.shape))].float()


def _fits_input(output: Any, latents: Tensor) -> bool:
    shapes = [each.shape for each in _pytree.tree_leaves(output) if isinstance(each, Tensor)]
    return all(len(shape) == latents.ndim and all(map(operator.le, shape, latents.shape)) for shape in shapes)
