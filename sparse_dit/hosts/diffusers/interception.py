"""What a routed processor calls in place of its attention function. torch.compile can trace all of it."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.eval_frame import skip_code
from torch.overrides import TorchFunctionMode

from sparse_dit.core.operator import torch_sdpa
from sparse_dit.hosts.diffusers import sources
from sparse_dit.hosts.diffusers.layer import Layer, LayerCall
from sparse_dit.hosts.diffusers.ulysses import PARALLEL_KEYWORDS
from sparse_dit.runtime import compiled
from sparse_dit.runtime.reasons import BLOCK_MASK, GRADIENTS, NOT_PLAIN, UNKNOWN_KEYWORD

active = threading.local()
"""The `layer` whose processor is running in this thread, and the attention `calls` that it has made."""


def inline_only(function: Any) -> Any:
    """torch.compile may trace it as part of a caller, but never gives it a graph of its own."""
    skip_code(function.__code__)
    return function


def interceptor(name: str, source: str) -> Any:
    """What takes the place of the global `name`, which `source` finds again."""
    dispatched = name.endswith("dispatch_attention_fn")

    @inline_only
    def attend(*args: Any, **kwargs: Any) -> Tensor:
        output = _intercept(source, dispatched, *args, **kwargs)
        return sources.stock_attention(source)(*args, **kwargs) if output is None else output

    return _Functional(source, attend) if name == "F" else attend


class _Functional:
    """A module's `F`, with one function replaced."""

    def __init__(self, source: str, attend: Callable[..., Tensor]) -> None:
        self._source, self.scaled_dot_product_attention = source, attend

    @inline_only
    def __getattr__(self, name: str) -> Any:
        return getattr(sources.stock_global(self._source), name)


def catching_sdpa(call: Callable[..., Any]) -> Callable[..., Any]:
    """`call`, with any SDPA call that it leads to sent to the active layer. Compiled, it is left as it is."""

    @inline_only
    def caught(*args: Any, **kwargs: Any) -> Any:
        # torch.compile cannot trace every tensor method under a function mode.
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        with _CatchSdpa():
            return call(*args, **kwargs)

    return caught


class _CatchSdpa(TorchFunctionMode):
    @inline_only
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch_sdpa:
            output = _intercept("torch", False, *args, **kwargs)
            if output is not None:
                return output
        return func(*args, **kwargs)


@inline_only
def _intercept(
    source: str,
    dispatched: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    attention_kwargs: dict[str, Any] | None = None,
    *unknown: Any,
    backend: Any = None,
    **others: Any,
) -> Tensor | None:
    """The output of a call, or None if the stock function is to make it. A dispatcher has tokens before heads."""
    axis = 1 if dispatched else 2
    if active.layer is None or query.ndim != 4 or query.shape[axis] != key.shape[axis]:
        return None
    layer, number = active.layer, active.calls
    active.calls = number + 1
    parallel = {name: others[name] for name in PARALLEL_KEYWORDS if others.get(name) is not None}
    reason = None
    if torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad):
        reason = GRADIENTS
    elif dropout_p or is_causal:
        reason = NOT_PLAIN
    elif unknown or attention_kwargs or len(parallel) > 1 or [name for name in others if name not in PARALLEL_KEYWORDS]:
        reason = UNKNOWN_KEYWORD
    elif attn_mask is not None and not isinstance(attn_mask, Tensor):
        reason = BLOCK_MASK
    if reason is not None:
        count_dense(layer, reason, number)
        return None
    if not torch.compiler.is_compiling():
        dispatcher = sources.stock_attention(source) if dispatched else None
        return _attend(layer, LayerCall(query, key, value, attn_mask, scale, number, dispatcher, backend, parallel))
    names = [source, getattr(backend, "value", backend) or "", [*parallel, ""][0]]
    call = compiled.CompiledCall(
        query, key, value, attn_mask, scale, dispatched, None, [number, int(enable_gqa)], " ".join(names)
    )
    return compiled.attend(layer.handle, call)


@inline_only
def count_dense(layer: Layer, reason: str, number: int) -> None:
    if torch.compiler.is_compiling():
        torch.ops.sparse_dit.count_dense(layer.handle, reason, number)
    else:
        _count_dense(layer, reason, number)


@torch.compiler.disable
def _attend(layer: Layer, call: LayerCall) -> Tensor | None:
    return layer.attend(call)


@torch.compiler.disable
def _count_dense(layer: Layer, reason: str, number: int) -> None:
    layer.count_dense(reason, number)
