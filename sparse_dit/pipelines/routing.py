"""Sends the attention call inside a model's own processor to the attached layer, and changes nothing else.

A processor is moved to a generated subclass that runs the same code with two global names rebound:
`dispatch_attention_fn` and `F`. Projections, norms and RoPE stay diffusers' own, and nothing process-wide is patched.
"""

import copyreg
import functools
import threading
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from diffusers.hooks._helpers import AttentionProcessorRegistry
from torch import Tensor
from torch._dynamo.eval_frame import skip_code
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.symbolic_shapes import statically_known_true

from sparse_dit.pipelines import compiled
from sparse_dit.pipelines.layer import BYPASSED, GRADIENTS, NOT_PLAIN, UNSUPPORTED_MASK, Layer

LAYER_ATTRIBUTE = "_sparse_dit_layer"
"""Where an attention module keeps its `Layer`. Without one, a routed processor acts as stock."""

# All layers share one function for each class. With a function each, compiled blocks reuse the first one's graph and
# its layer with it.
_active = threading.local()
_stock_classes: dict[type, type] = {}
# torch 2.6 cannot trace `statically_known_true`, and 2.11 is the oldest that is known to.
_TRACES_STATIC_CHECKS = torch.__version__ >= "2.11"


def check_routable(processor: object, name: str) -> None:
    if _attention_owner(_stock_classes.get(type(processor), type(processor))) is None:
        raise ValueError(
            f"{name} has the processor {type(processor).__name__}, whose __call__ calls neither dispatch_attention_fn "
            "nor F.scaled_dot_product_attention, so its attention cannot be replaced. Restore the model's own processor"
        )


def is_routed(processor: object) -> bool:
    return type(processor) in _stock_classes


def route(processor: object) -> None:
    """The processor keeps its identity and state, so whatever is set on it before or after stays in force."""
    if not is_routed(processor):
        stock: type = type(processor)
        processor.__class__ = _routed_class(stock)


def unroute(processor: object) -> None:
    if is_routed(processor):
        processor.__class__ = _stock_classes[type(processor)]


def _attention_owner(cls: type) -> type | None:
    """The class whose `__call__` makes the attention call: `cls`, or a base that it reaches through `super()`."""
    for base in cls.__mro__:
        call = vars(base).get("__call__")
        if call is None:
            continue
        names = set(call.__code__.co_names) if isinstance(call, FunctionType) else set()
        if "dispatch_attention_fn" in names or {"F", "scaled_dot_product_attention"} <= names:
            return base
        if "super" not in names:
            break
    return None


@functools.cache
def _routed_class(stock: type) -> type:
    owner = _attention_owner(stock)
    assert owner is not None
    namespace: dict[str, Any] = {"__module__": stock.__module__, "__slots__": (), "__reduce_ex__": _reduce}
    if owner is stock:
        routed = type(stock.__name__, (stock,), {**namespace, "__call__": _routed_call(vars(stock)["__call__"])})
    else:
        routed = type(stock.__name__, (stock, _routed_class(owner)), namespace)
    _stock_classes[routed] = stock
    # `apply_layer_skip` looks processors up by their exact class.
    AttentionProcessorRegistry._register()
    if stock in AttentionProcessorRegistry._registry:
        AttentionProcessorRegistry.register(routed, AttentionProcessorRegistry.get(stock))
    return routed


def _reduce(self: object, protocol: int) -> tuple[Any, ...]:
    """A generated class cannot be pickled. A copy is stock, and its transformer's next pass routes it again."""
    return copyreg._reconstructor, (_stock_classes[type(self)], object, None), vars(self)  # type: ignore[attr-defined]


def _routed_call(stock: FunctionType) -> Callable[..., Any]:
    home = compiled.register_home(stock.__globals__)
    names = {**stock.__globals__, "dispatch_attention_fn": _dispatch, "F": _FUNCTIONAL}
    # Given a module's name, torch.compile would look the globals up in that module.
    del names["__name__"]
    rebound = FunctionType(stock.__code__.replace(), names, stock.__name__, stock.__defaults__, stock.__closure__)
    rebound.__kwdefaults__ = stock.__kwdefaults__

    # `wraps` keeps the signature: attention modules drop any keyword that it does not name, RoPE included.
    @functools.wraps(stock)
    @_inline_only
    def call(self: object, attn: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        layer = getattr(attn, LAYER_ATTRIBUTE, None)
        if layer is None or _leave_to_model(layer, attn, args, kwargs) or _scores_are_skipped(attn):
            return stock(self, attn, *args, **kwargs)
        _active.layer, _active.home, _active.calls = layer, home, 0
        output = rebound(self, attn, *args, **kwargs)
        # LTX-2's perturbed guidance leaves attention out on purpose.
        if _active.calls == 0 and kwargs.get("all_perturbed") is None:
            _count_dense(layer, BYPASSED, 0)
        _active.layer = None
        return output

    return call


def _inline_only(function: Any) -> Any:
    """torch.compile may trace it as part of a caller, but never gives it a graph of its own."""
    skip_code(function.__code__)
    return function


@_inline_only
def _leave_to_model(layer: Layer, attn: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Count the call, if it is known to be dense. Short sequences leave the device waiting for every check."""
    # Perturbed guidance, by this keyword or by a hook, may leave attention out, and then there is no call to count.
    if is_dynamo_compiling():
        if not _is_short(layer, args, kwargs) or kwargs.get("all_perturbed") or _scores_are_skipped(attn):
            return False
        layer.traced_short = True
        return True
    forward = layer.forward
    if forward is None or not forward.left_to_model or kwargs.get("all_perturbed") or "_diffusers_hook" in vars(attn):
        return False
    forward.run.tally.dense_reasons[forward.left_to_model] += 1
    return True


@_inline_only
def _is_short(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether all the sequences that a processor is given are short together. A length that varies never is."""
    tokens = 0
    for given in (*args, *kwargs.values()):
        if isinstance(given, Tensor) and given.ndim == 3:
            tokens += given.shape[1]
    return _TRACES_STATIC_CHECKS and statically_known_true(tokens < layer.short_below) and layer.leaves_short_calls


@_inline_only
def _scores_are_skipped(attn: torch.nn.Module) -> bool:
    """Perturbed guidance puts the values in place of attention by catching SDPA, which a sparse kernel would evade."""
    registry = getattr(attn, "_diffusers_hook", None)
    if registry is not None:
        for hook in registry.hooks.values():
            if getattr(hook, "skip_attention_scores", False):
                return True
    return False


@_inline_only
def _dispatch(*args: Any, **kwargs: Any) -> Tensor:
    output = _intercept(True, *args, **kwargs)
    return compiled.stock_attention(_active.home, True)(*args, **kwargs) if output is None else output


@_inline_only
def _sdpa(*args: Any, **kwargs: Any) -> Tensor:
    output = _intercept(False, *args, **kwargs)
    return compiled.stock_attention(_active.home, False)(*args, **kwargs) if output is None else output


_FUNCTIONAL = SimpleNamespace(**{**vars(torch.nn.functional), "scaled_dot_product_attention": _sdpa})


@_inline_only
def _intercept(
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
    backend: Any = None,
    parallel_config: Any = None,
) -> Tensor | None:
    """The output of a call, or None if the stock function is to make it. The dispatcher has tokens before heads."""
    axis = 1 if dispatched else 2
    if query.ndim != 4 or query.shape[axis] != key.shape[axis]:
        return None
    layer, number = _active.layer, _active.calls
    _active.calls = number + 1
    reason = None
    if torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad):
        reason = GRADIENTS
    elif dropout_p or is_causal or attention_kwargs:
        reason = NOT_PLAIN
    elif attn_mask is not None and attn_mask.dtype != torch.bool:
        reason = UNSUPPORTED_MASK
    if reason is not None:
        _count_dense(layer, reason, number)
        return None
    if not torch.compiler.is_compiling():
        return compiled.attend(layer, query, key, value, attn_mask, scale, number, dispatched, parallel_config)
    # Autocast does not reach inside the operator, and torch 2.11 cannot trace `autocast_inputs`.
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = (x if x.dtype == torch.float64 else x.to(dtype) for x in (query, key, value))
    options = getattr(backend, "value", backend), parallel_config is not None, enable_gqa
    output = torch.ops.sparse_dit.attention(
        query, key, value, attn_mask, scale, number, layer.handle, _active.home, dispatched, *options
    )
    return output if dispatched else output.transpose(1, 2)


@_inline_only
def _count_dense(layer: Layer, reason: str, number: int) -> None:
    if torch.compiler.is_compiling():
        torch.ops.sparse_dit.count_dense(layer.handle, reason, number)
    else:
        compiled.count_dense(layer, reason, number)
