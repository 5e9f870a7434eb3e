"""Sends the attention call inside a model's own processor to the attached layer, and changes nothing else.

A processor is moved to a generated subclass. Its `__call__` is the stock code with the stock globals, but for the
names of the attention functions. Projections, norms and RoPE stay the model's own, and no other processor is affected.
Where the call is made out of that code's sight, as behind another tool's wrapper, it is caught when it reaches SDPA.
"""

import copyreg
import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from diffusers.hooks._helpers import AttentionProcessorRegistry
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.symbolic_shapes import statically_known_true

from sparse_dit.hosts.diffusers import interception
from sparse_dit.hosts.diffusers.interception import active, inline_only
from sparse_dit.hosts.diffusers.layer import Layer
from sparse_dit.hosts.diffusers.sources import SDPA, register_source
from sparse_dit.runtime.reasons import BYPASSED
from sparse_dit.text.errors import InputError

LAYER_ATTRIBUTE = "_sparse_dit_layer"
"""Where an attention module keeps its `Layer`. Without one, a routed processor acts as stock."""

_stock_classes: dict[type, type] = {}
# torch 2.6 cannot trace `statically_known_true`, and 2.11 is the oldest that is known to.
_TRACES_STATIC_CHECKS = torch.__version__ >= "2.11"


def check_routable(processor: object, name: str) -> None:
    if not inspect.isfunction(type(processor).__call__) and type(processor).__module__ in ("builtins", "functools"):
        raise InputError(
            f"{name} has a {type(processor).__name__} for its processor, so its attention cannot be replaced. "
            "Make it an instance of a class with a __call__ method, as diffusers' processors are"
        )


def is_routed(processor: object) -> bool:
    return type(processor) in _stock_classes


def route(processor: object) -> None:
    """The processor keeps its identity and state, so whatever is set on it before or after stays in force."""
    routed = _routed_class(_stock_classes.get(type(processor), type(processor)))
    if type(processor) is not routed:
        processor.__class__ = routed


def unroute(processor: object) -> None:
    if is_routed(processor):
        processor.__class__ = _stock_classes[type(processor)]


def _routed_class(stock: type) -> type:
    """Made anew once another tool has replaced a `__call__` that the class has or inherits."""
    calls = [vars(base).get("__call__") for base in stock.__mro__]
    return _generate_class(stock, tuple((call, getattr(call, "__code__", None)) for call in calls))


@functools.cache
def _generate_class(stock: type, _calls: object) -> type:
    owner = _attention_owner(stock)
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


def _attention_owner(cls: type) -> type:
    """The class whose `__call__` makes the attention call: `cls`, or a base that it reaches through `super()`."""
    owners = [base for base in cls.__mro__ if "__call__" in vars(base)]
    for base in owners:
        code = getattr(vars(base)["__call__"], "__code__", None)
        if code is None or "super" not in code.co_names or _attention_globals(code):
            return base
    return owners[-1]


def _reduce(self: object, protocol: int) -> tuple[Any, ...]:
    """A generated class cannot be pickled. A copy is stock, and its transformer's next pass routes it again."""
    return copyreg._reconstructor, (_stock_classes[type(self)], object, None), vars(self)  # type: ignore[attr-defined]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of a function, and of the functions defined in it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _attention_globals(code: CodeType) -> set[str]:
    """The global names through which the code calls attention: a dispatcher, SDPA, or `F` for `F.` and SDPA."""
    named = [step for step in _instructions(code) if step.opcode in dis.hasname]
    loaded = {step.argval for step in named if step.opname == "LOAD_GLOBAL"}
    # Globals and attributes share one table of names, so a name that serves as both cannot be changed.
    otherwise = {step.argval for step in named if step.opname != "LOAD_GLOBAL"}
    return {
        name
        for name in loaded - otherwise
        if name.endswith("dispatch_attention_fn") or name == SDPA or (name == "F" and SDPA in otherwise)
    }


def _renamed(code: CodeType, names: dict[str, str]) -> CodeType:
    constants = tuple(_renamed(item, names) if isinstance(item, CodeType) else item for item in code.co_consts)
    return code.replace(co_names=tuple(names.get(name, name) for name in code.co_names), co_consts=constants)


def _redirected(stock: Any) -> Callable[..., Any]:
    """`stock` with its attention calls sent to the active layer."""
    found = _attention_globals(stock.__code__) if isinstance(stock, FunctionType) else set()
    if not found:
        return interception.catching_sdpa(stock)
    # The copy shares the module's globals, so later changes to them reach it. Each name gets a twin there.
    twins, names = {name: f"_sparse_dit_{name}" for name in found}, stock.__globals__
    for name, twin in twins.items():
        names.setdefault(twin, interception.interceptor(name, register_source(names, name)))
    copy = FunctionType(_renamed(stock.__code__, twins), names, stock.__name__, stock.__defaults__, stock.__closure__)
    copy.__kwdefaults__ = stock.__kwdefaults__
    return copy


def _routed_call(stock: Any) -> Callable[..., Any]:
    """All layers share one function for each class. With one each, compiled blocks would reuse the first's layer."""
    if isinstance(stock, functools.partialmethod):
        stock = stock.__get__(None, object)
    redirected = _redirected(stock)

    # `wraps` keeps the signature: attention modules drop any keyword that it does not name, RoPE included.
    @functools.wraps(stock)
    @inline_only
    def call(self: object, attn: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        layer = getattr(attn, LAYER_ATTRIBUTE, None)
        if not isinstance(layer, Layer) or _leave_to_model(layer, attn, args, kwargs):
            return stock(self, attn, *args, **kwargs)
        active.layer, active.calls = layer, 0
        try:
            output = redirected(self, attn, *args, **kwargs)
        finally:
            active.layer = None
        # LTX-2's perturbed guidance leaves attention out on purpose.
        if active.calls == 0 and kwargs.get("all_perturbed") is None:
            interception.count_dense(layer, BYPASSED, 0)
        return output

    return call


@inline_only
def _leave_to_model(layer: Layer, attn: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the stock code is to make the call, which is then counted if it is a dense one.

    Short sequences leave the device waiting for this, and compiled code checks each name that it reads in every block.
    """
    # Perturbed guidance may leave attention out, and then there is no call to count. As a hook, it puts the values in
    # place of attention by catching SDPA, which a sparse kernel would evade.
    registry = getattr(attn, "_diffusers_hook", None)
    if registry is not None:
        for hook in registry.hooks.values():
            if getattr(hook, "skip_attention_scores", False):
                return True
    if kwargs.get("all_perturbed"):
        return False
    if not is_dynamo_compiling():
        current = layer.state.current
        return current is not None and current.leave_to_model(layer)
    # Rotary tables can have a sequence's shape. They come later by position, or under such names.
    tokens = 0
    for given in (*args[:2], *[kwargs[name] for name in kwargs if "rotary" not in name and "freqs" not in name]):
        if getattr(given, "ndim", 0) == 3:
            tokens += given.shape[1]
    # A length that varies is never short.
    if not (_TRACES_STATIC_CHECKS and statically_known_true(tokens < layer.state.short_below)):
        return False
    layer.traced_short = True
    return True
