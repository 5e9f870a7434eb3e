"""One transformer's attached layers and hooks, and their removal.

The transformer owns its attachment, so that a `deepcopy` of it is sparse on its own and deleting it frees everything.
"""

import inspect
from typing import Any

import torch
from torch import nn

from sparse_dit import backends
from sparse_dit.hosts.diffusers import routing, ulysses
from sparse_dit.hosts.diffusers.families import family_of, is_known
from sparse_dit.hosts.diffusers.forward import Forward
from sparse_dit.hosts.diffusers.generation import Generation, Generations
from sparse_dit.hosts.diffusers.hooks import ATTACHMENT, after_pass, before_pass
from sparse_dit.hosts.diffusers.layer import Layer, PassState
from sparse_dit.hosts.diffusers.progress import current_loop
from sparse_dit.runtime import reasons
from sparse_dit.runtime.run import Place
from sparse_dit.text.errors import InputError


def denoisers(target: Any) -> list[nn.Module]:
    """The transformers of a pipeline, or the transformer itself, out of any `torch.compile` or peft wrapper."""
    if isinstance(target, nn.Module):
        return [_unwrapped(target)]
    parts = getattr(target, "__dict__", {}).items()
    models = {name: _unwrapped(part) for name, part in parts if isinstance(part, nn.Module)}
    return list(
        dict.fromkeys(part for name, part in models.items() if name.startswith("transformer") or is_known(part))
    )


def _unwrapped(model: Any) -> nn.Module:
    if "_orig_mod" in model._modules:
        return _unwrapped(model._orig_mod)
    return _unwrapped(model.get_base_model()) if hasattr(type(model), "get_base_model") else model


def warn_if_unattached(pipe: Any, generations: Generations) -> None:
    if not all(ATTACHMENT in vars(model) for model in denoisers(pipe)):
        generations.warn("the pipeline has a new transformer, which runs dense. Call pipe.set_attn_processor again.")


class Attachment:
    def __init__(self, model: nn.Module, generations: Generations, through_pipeline: bool) -> None:
        """Looks at nothing of the model, which in a pickle is restored later than its attachment."""
        self.model, self.generations, self.through_pipeline = model, generations, through_pipeline
        self.layers: list[Layer] = []
        self._routed: list[object] = []
        self._state = PassState()
        self._least_lengths: dict[tuple[torch.device, torch.dtype], int] = {}

    def prepare(self) -> None:
        """Check everything that can fail, and change nothing: `install` does that."""
        model = self.model
        self._family = family_of(model)
        found = self._family.find_layers(model)
        if not found:
            raise InputError(
                f"no layer of this {type(model).__name__} matches {' or '.join(self._family.layers)} and has a "
                "`processor`. If its blocks were removed, renamed or wrapped, attach the processor before that, or "
                "load the model afresh. For attention without diffusers' processors, use SparseAttention"
            )
        blocks = 1 + max(depth for _, _, depth in found)
        self.generations.config.check_dense_layers(blocks)
        for name, module, _ in found:
            routing.check_routable(module.processor, name)
        ulysses.ranks(getattr(model, "_parallel_config", None))
        self._parameters, per_sample = _forward_parameters(model), self._family.call_per_sample
        self.layers = [
            Layer(module, Place(id(self), depth, blocks, name), self._state, self.generations, per_sample)
            for name, module, depth in found
        ]

    def install(self) -> None:
        if ATTACHMENT in vars(self.model):
            vars(self.model)[ATTACHMENT].remove()
        setattr(self.model, ATTACHMENT, self)
        self._place_layers()
        self.model.register_forward_pre_hook(before_pass, with_kwargs=True)
        self.model.register_forward_hook(after_pass, always_call=True)

    @property
    def is_installed(self) -> bool:
        return vars(self.model).get(ATTACHMENT) is self

    def remove(self) -> None:
        model = self.model
        if not self.is_installed:
            return
        delattr(model, ATTACHMENT)
        _remove_hook(before_pass, model._forward_pre_hooks, model._forward_pre_hooks_with_kwargs)
        _remove_hook(after_pass, model._forward_hooks, model._forward_hooks_always_called)
        for module in model.modules():
            if routing.LAYER_ATTRIBUTE in vars(module):
                delattr(module, routing.LAYER_ATTRIBUTE)
                routing.unroute(module.processor)
        for processor in self._routed:
            routing.unroute(processor)

    def begin_pass(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        state = self._state
        state.forward = None
        if not self.layers:
            self.prepare()
            self._place_layers()
        self._route()
        generation = self._current_generation()
        arguments = self._parameters | dict(zip(self._parameters, args, strict=False)) | kwargs
        forward = Forward(generation, self._family, getattr(self.model, "config", None), arguments)
        forward.checkpointed = torch.is_grad_enabled() and getattr(self.model, "gradient_checkpointing", False)
        forward.ranks = ulysses.ranks_of(self.model, self.layers[0].module.processor)
        state.forward, state.short_below = forward, self._short_below(forward)

    def end_pass(self, failed: bool) -> None:
        state = self._state
        forward, state.forward = state.forward, None
        if forward is None:
            return
        traced_short = [layer for layer in self.layers if layer.traced_short]
        for layer in traced_short:
            layer.traced_short = False
        tally = forward.run.tally
        if traced_short:
            tally.add_dense(reasons.too_short(f"at least {state.short_below}"), None, times=len(traced_short))
        if forward.left_to_model and forward.calls_left:
            tally.add_dense(*forward.left_to_model, times=forward.calls_left)
        forward.generation.end_pass(failed)

    def _current_generation(self) -> Generation:
        """Pipelines that share the transformer each keep the processor that they were given."""
        loop, generations = current_loop(), self.generations
        if loop is not None and loop.watcher is not None and self.through_pipeline:
            generations = loop.watcher.owner or generations
        generation = generations.current(loop)
        if loop is not None and loop.hands_over:
            # One transformer's holdings are close to the whole memory allowance.
            generation.run.held.drop(lambda holder: holder.transformer != id(self))
        return generation

    def _short_below(self, forward: Forward) -> int:
        """The length below which every call is sure to go to the model's own attention; 0 if none is."""
        config = forward.run.config
        # A rank's layers are given only a piece of the sequence.
        if config.min_tokens is not None or config.backend != "auto" or forward.ranks > 1:
            return 0
        latents = forward.latents
        kind = latents.device, latents.dtype
        if kind not in self._least_lengths:
            heads = self._family.heads(forward.model_config)
            example = heads and latents.new_empty(0, heads[0], 0, heads[1])
            self._least_lengths[kind] = 0 if example is None else backends.least_break_even(example)
        return self._least_lengths[kind]

    def _place_layers(self) -> None:
        for layer in self.layers:
            setattr(layer.module, routing.LAYER_ATTRIBUTE, layer)
        self._route()

    def _route(self) -> None:
        """Done before every pass, since other tools replace processors, or patch their classes, at any time."""
        current: set[type] = set()
        for layer in self.layers:
            processor = layer.module.processor
            if type(processor) in current:
                continue
            # One that is swapped out now may come back after detach. One with weights is not kept alive for that.
            if not routing.is_routed(processor) and not isinstance(processor, nn.Module):
                routing.check_routable(processor, layer.place.name)
                self._routed.append(processor)
            routing.route(processor)
            current.add(type(processor))


def _remove_hook(hook: object, hooks: dict[int, Any], options: dict[int, Any]) -> None:
    for number in [number for number, found in hooks.items() if found is hook]:
        del hooks[number], options[number]


def _forward_parameters(model: nn.Module) -> dict[str, Any]:
    """The parameters of `forward` in order, with their defaults. A subclass may pass some on to its base unnamed."""
    found: dict[str, Any] = {}
    for cls in type(model).__mro__:
        if "forward" not in vars(cls):
            continue
        parameters = list(inspect.signature(cls.forward).parameters.values())[1:]  # type: ignore[attr-defined]
        named = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        found |= {p.name: None if p.default is p.empty else p.default for p in named[len(found) :]}
        if not any(p.kind is p.VAR_POSITIONAL for p in parameters):
            break
    return found
