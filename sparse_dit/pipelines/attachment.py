"""One transformer's attached layers and hooks, and their removal.

The transformer owns its attachment, so that a `deepcopy` of it is sparse on its own and deleting it frees everything.
"""

import inspect
from typing import Any

import torch
from torch import nn

from sparse_dit import backends
from sparse_dit.pipelines import routing, ulysses
from sparse_dit.pipelines.families import family_of
from sparse_dit.pipelines.forward import Forward
from sparse_dit.pipelines.layer import Layer
from sparse_dit.pipelines.progress import join_calling_pipeline
from sparse_dit.pipelines.run import Clock, Run

_ATTRIBUTE = "_sparse_dit"


def denoisers(target: Any) -> list[nn.Module]:
    """The transformers of a pipeline, or the transformer itself, out of any `torch.compile` or peft wrapper."""
    if isinstance(target, nn.Module):
        models = [target]
    else:
        parts = getattr(target, "__dict__", {}).items()
        models = [part for name, part in parts if name.startswith("transformer") and isinstance(part, nn.Module)]
    return list(dict.fromkeys(map(_unwrapped, models)))


def _unwrapped(model: Any) -> nn.Module:
    if "_orig_mod" in model._modules:
        return _unwrapped(model._orig_mod)
    return _unwrapped(model.get_base_model()) if hasattr(type(model), "get_base_model") else model


def warn_if_unattached(pipe: Any, clock: Clock) -> None:
    if not all(_ATTRIBUTE in vars(model) for model in denoisers(pipe)):
        clock.warn_once("the pipeline has a new transformer, which runs dense. Call pipe.set_attn_processor again.")


class Attachment:
    def __init__(self, model: nn.Module, clock: Clock) -> None:
        """Check everything that can fail, and change nothing: `install` does that."""
        self._model, self.clock, self._family = model, clock, family_of(model)
        found = self._family.find_layers(model)
        if not found:
            raise ValueError(
                f"no layer of this {type(model).__name__} matches {' or '.join(self._family.layers)}. If its blocks "
                "were removed, renamed or wrapped, attach the processor before that, or load the model afresh"
            )
        self.layers = [Layer(*layer, clock, self._family.call_per_sample) for layer in found]
        for layer in self.layers:
            routing.check_routable(layer.module.processor, layer.name)
        ulysses.ranks(getattr(model, "_parallel_config", None))
        self._parameters = _forward_parameters(model)
        model_config: Any = model.config
        self._no_query = 0, model_config.num_attention_heads, 0, model_config.attention_head_dim
        """The shape of an empty query with this model's heads."""
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._routed: list[object] = []
        self._run: Run | None = None

    def install(self) -> None:
        if _ATTRIBUTE in vars(self._model):
            vars(self._model)[_ATTRIBUTE].remove()
        setattr(self._model, _ATTRIBUTE, self)
        for layer in self.layers:
            setattr(layer.module, routing.LAYER_ATTRIBUTE, layer)
        self._route()
        self._hooks = [
            self._model.register_forward_pre_hook(_before, with_kwargs=True),
            self._model.register_forward_hook(_after, always_call=True),
        ]

    def remove(self) -> None:
        if vars(self._model).get(_ATTRIBUTE) is not self:
            return
        delattr(self._model, _ATTRIBUTE)
        for hook in self._hooks:
            hook.remove()
        for layer in self.layers:
            delattr(layer.module, routing.LAYER_ATTRIBUTE)
            routing.unroute(layer.module.processor)
        for processor in self._routed:
            routing.unroute(processor)
        self.clock.run.release()

    def begin_pass(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ranks = ulysses.ranks(vars(self._model).get("_parallel_config"))
        self._route()
        join_calling_pipeline(self.clock)
        run = self._run = self.clock.run
        self.clock.tally = run.tally
        run.begin_pass(id(self))
        arguments = dict(zip(self._parameters, args, strict=False)) | kwargs
        forward = Forward(self.clock.config, run, self._family, self._model.config, arguments)
        forward.checkpointed = torch.is_grad_enabled() and getattr(self._model, "gradient_checkpointing", False)
        # A rank's layers are given only a piece of the sequence.
        short_below = (
            backends.least_break_even(arguments["hidden_states"].new_empty(self._no_query)) if ranks == 1 else 0
        )
        for layer in self.layers:
            layer.forward, layer.short_below, layer.traced_short = forward, short_below, False

    def end_pass(self, failed: bool) -> None:
        for layer in self.layers:
            layer.forward = None
            if layer.traced_short:
                layer.traced_short = False
                layer.count_dense(f"fewer than min_tokens (at least {layer.short_below}) tokens")
        if self._run is not None:
            self._run.end_pass(failed)
        self._run = None

    def _route(self) -> None:
        """Done before every pass, because QKV fusion and IP-Adapters put new processors in place of the routed ones."""
        for layer in self.layers:
            processor = layer.module.processor
            if not routing.is_routed(processor):
                routing.check_routable(layer.module.processor, layer.name)
                routing.route(processor)
                # One that is swapped out now may come back after detach. One with weights is not kept alive for that.
                if not isinstance(processor, nn.Module):
                    self._routed.append(processor)


def _forward_parameters(model: nn.Module) -> list[str]:
    """The names of the positional arguments of `forward`, from a base class if a subclass only passes them on."""
    for cls in type(model).__mro__:
        names = list(inspect.signature(getattr(cls, "forward", nn.Module.forward)).parameters)[1:]
        if "hidden_states" in names:
            return names
    raise ValueError(f"{type(model).__name__}.forward has no `hidden_states` argument; use diffusers' own class")


@torch.compiler.disable
def _before(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    vars(model)[_ATTRIBUTE].begin_pass(args, kwargs)


@torch.compiler.disable
def _after(model: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    vars(model)[_ATTRIBUTE].end_pass(failed=output is None)
