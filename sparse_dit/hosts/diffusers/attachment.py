"""One transformer's attached layers and hooks, and their removal.

The transformer owns its attachment, so that a `deepcopy` of it is sparse on its own and deleting it frees everything.
"""

import inspect
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from sparse_dit.hosts.diffusers import routing, skipping, ulysses
from sparse_dit.hosts.diffusers.families import FoundLayers, family_of, is_known
from sparse_dit.hosts.diffusers.following import PipelineRequests
from sparse_dit.hosts.diffusers.hooks import ATTACHMENT, after_pass, before_pass
from sparse_dit.hosts.diffusers.inputs import Inputs, Locator
from sparse_dit.hosts.diffusers.layer import CurrentPass, Layer, PassState
from sparse_dit.hosts.diffusers.other_caches import refuse_other_caches
from sparse_dit.hosts.diffusers.progress import Loop, current_loop
from sparse_dit.hosts.diffusers.unreached import listed, report_unreached
from sparse_dit.runtime import reasons
from sparse_dit.runtime.compiled import refuse_export
from sparse_dit.runtime.passes import Pass, Place, short_below
from sparse_dit.runtime.route import skips_blocks
from sparse_dit.runtime.run import Run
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


def warn_if_unattached(pipe: Any, requests: PipelineRequests) -> None:
    if not all(ATTACHMENT in vars(model) for model in denoisers(pipe)):
        requests.warn("the pipeline has a new transformer, which runs dense. Call pipe.set_attn_processor again.")


class _InRun:
    """What an attachment remembers of one run."""

    def __init__(self, locator: Locator, layers: list[Layer]) -> None:
        self.locator = locator
        self.unreached = set(layers)
        """The layers that no pass has called. A step cache skips some in later passes, but none in the first."""


class Attachment:
    def __init__(self, model: nn.Module, requests: PipelineRequests, through_pipeline: bool) -> None:
        """Looks at nothing of the model, which in a pickle is restored later than its attachment."""
        self.model, self.requests, self.through_pipeline = model, requests, through_pipeline
        self.layers: list[Layer] = []
        self._routed: list[object] = []
        self._state = PassState()
        self._runs: weakref.WeakKeyDictionary[Run, _InRun] = weakref.WeakKeyDictionary()
        self._least_lengths: dict[tuple[object, ...], int] = {}

    def prepare(self) -> None:
        """Check everything that can fail, and change nothing: `install` does that."""
        model = self.model
        self._family = family_of(model)
        found = self._family.find_layers(model)
        if not found.layers:
            raise InputError(
                f"no layer of this {type(model).__name__} matches {' or '.join(self._family.layers)} and has a "
                "`processor`. If its blocks were removed or renamed, load the model afresh. For attention without "
                "diffusers' processors, use SparseAttention"
            )
        ulysses.ranks(getattr(model, "_parallel_config", None))
        if self.requests.config.skip_steps:
            refuse_other_caches(model)
        self._parameters = _forward_parameters(model)
        self._adopt(found)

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
        skipping.unwrap_forward(model)
        _remove_hook(before_pass, model._forward_pre_hooks, model._forward_pre_hooks_with_kwargs)
        _remove_hook(after_pass, model._forward_hooks, model._forward_hooks_always_called)
        for module in {*model.modules(), *(layer.module for layer in self.layers)}:
            if routing.LAYER_ATTRIBUTE in vars(module):
                _release(module)
        for processor in self._routed:
            routing.unroute(processor)

    def begin_pass(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        refuse_export()
        state, model = self._state, self.model
        state.current = None
        if not self.layers:
            self.prepare()
            self._place_layers()
        run, loop = self._find_run()
        if run not in self._runs:
            if run.config.skip_steps:
                refuse_other_caches(model)
            self._follow_new_blocks()
            self._runs[run] = _InRun(Locator(self._family, getattr(model, "config", None)), self.layers)
        self._route()
        arguments = self._parameters | dict(zip(self._parameters, args, strict=False)) | kwargs
        inputs = Inputs(self._runs[run].locator, arguments, loop)
        pass_ = Pass(run, id(self), inputs.describe, needs_past=not inputs.has_names)
        ranks = ulysses.ranks_of(model, self.layers[0].module.processor)
        checkpointed = torch.is_grad_enabled() and getattr(model, "gradient_checkpointing", False)
        # A rank's layers are given only a piece of the sequence.
        state.short_below = 0 if ranks > 1 else self._short_below(run, inputs.latents)
        current = state.current = CurrentPass(pass_, inputs, ranks, checkpointed)
        current.forecast = skipping.forecast(model, pass_, inputs)

    def take_forecast(self) -> Any:
        """The output of this thread's pass, if it is skipped."""
        current = self._state.current
        return None if current is None else current.forecast

    def end_pass(self, output: Any) -> Any:
        """What the transformer is to return in place of `output`, which is None if it failed."""
        state = self._state
        current, state.current = state.current, None
        if current is None:
            return None
        failed = output is None
        pass_, traced_short = current.pass_, [layer for layer in self.layers if layer.traced_short]
        for layer in traced_short:
            layer.traced_short = False
        if traced_short:
            pass_.run.count_dense(reasons.too_short(f"at least {state.short_below}"), times=len(traced_short))
        if pass_.all_dense and current.calls_left:
            pass_.run.count_dense(*pass_.all_dense, times=current.calls_left)
        unreached = self._runs[pass_.run].unreached
        unreached -= {*current.reached, *traced_short}
        if unreached and not failed and current.forecast is None:
            report_unreached(self.model, pass_.run, [layer for layer in self.layers if layer in unreached])
        if not failed and current.forecast is None and pass_.run.schedule.skipped:
            output = skipping.record(pass_, current.inputs, output)
        pass_.end(failed)
        return output

    def _find_run(self) -> tuple[Run, Loop | None]:
        """Pipelines that share the transformer each keep the processor that they were given."""
        loop, requests = current_loop(self.requests.blocks), self.requests
        if loop is not None and loop.watcher is not None and self.through_pipeline:
            requests = loop.watcher.owner or requests
        return requests.run_in(loop)

    def _short_below(self, run: Run, latents: Tensor) -> int:
        kind = run.config, latents.device, latents.dtype
        if kind not in self._least_lengths:
            heads = self._family.heads(getattr(self.model, "config", None))
            example = heads and latents.new_empty(0, heads[0], 0, heads[1])
            self._least_lengths[kind] = 0 if example is None else short_below(run.config, example)
        return self._least_lengths[kind]

    def _adopt(self, found: FoundLayers) -> None:
        blocks = 1 + max(each.depth for each in found.layers)
        self.requests.config.check_dense_layers(blocks)
        for name, module, _ in found.layers:
            routing.check_routable(module.processor, name)
        if found.missing and skips_blocks(self.requests.config):
            self.requests.warn(
                f"this {type(self.model).__name__} has no attention layer with a `processor` at "
                f"{listed(found.missing)}, so attention there stays dense. If that is not what you meant, name its "
                "layers with register_model"
            )
        per_row = self._family.call_per_sample
        self.layers = [
            Layer(module, Place(depth, name, blocks), self._state, lambda: self._find_run()[0], per_row)
            for name, module, depth in found.layers
        ]

    def _follow_new_blocks(self) -> None:
        """Another tool may have replaced blocks, or added some, since the last run."""
        found, known = self._family.find_layers(self.model), {layer.module for layer in self.layers}
        if any(each.module not in known for each in found.layers):
            for module in known:
                _release(module)
            self._adopt(found)
            self._place_layers()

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
                routing.check_routable(processor, str(layer.place.module))
                self._routed.append(processor)
            routing.route(processor)
            current.add(type(processor))


def _release(module: nn.Module) -> None:
    vars(module).pop(routing.LAYER_ATTRIBUTE, None)
    routing.unroute(module.processor)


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
