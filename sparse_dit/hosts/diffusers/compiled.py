"""The boundary with torch.compile: a layer's attention is one opaque operator.

Dense or sparse is decided inside it, when it runs. Deciding in traced code would double the number of graphs,
unless the length alone decides.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.eval_frame import skip_code

from sparse_dit.hosts.diffusers.layer import Layer, LayerCall
from sparse_dit.runtime.handles import OPERATOR_TAGS, owner_of

SDPA = "scaled_dot_product_attention"

_SOURCES: dict[str, tuple[dict[str, Any], str]] = {"torch": (vars(torch.nn.functional), SDPA)}


def register_source(names: dict[str, Any], name: str) -> str:
    """Keep a module's global under a string, which an operator can take as an argument."""
    source = f"{names.get('__name__')}.{name}"
    while _SOURCES.setdefault(source, (names, name))[0] is not names:
        source += "'"
    return source


def stock_global(source: str) -> Any:
    """Looked up each time, as another tool may have patched it."""
    names, name = _SOURCES[source]
    return names[name]


def stock_attention(source: str) -> Callable[..., Tensor]:
    """What the processor would call by itself."""
    found = stock_global(source)
    return found.scaled_dot_product_attention if _SOURCES[source][1] == "F" else found


skip_code(stock_global.__code__)
skip_code(stock_attention.__code__)


@torch.compiler.disable
def attend(layer: Layer, *call: Any) -> Tensor | None:
    return layer.attend(LayerCall(*call))


@torch.compiler.disable
def count_dense(layer: Layer, reason: str, number: int) -> None:
    layer.count_dense(reason, number)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    number: int,
    handle: Tensor,
    source: str,
    dispatched: bool,
    backend: str | None,
    parallel_keyword: str | None,
    enable_gqa: bool,
) -> Tensor:
    layer, stock = owner_of(handle), stock_attention(source)
    parallel = {parallel_keyword: getattr(layer.module.processor, f"_{parallel_keyword}")} if parallel_keyword else {}
    output = layer.attend(
        LayerCall(query, key, value, mask, scale, number, stock if dispatched else None, backend, parallel)
    )
    if output is None:
        options = {"scale": scale, "backend": backend, "enable_gqa": enable_gqa, **parallel}
        given = {name: option for name, option in options.items() if option is not None and option is not False}
        output = stock(query, key, value, attn_mask=mask, **given)
    return (output if dispatched else output.transpose(1, 2)).contiguous()


def _attention_shape(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    dispatched = rest[5]
    batch, tokens, heads, _ = (query if dispatched else query.transpose(1, 2)).shape
    return query.new_empty(batch, tokens, heads, value.shape[-1])


_LIBRARY = torch.library.Library("sparse_dit", "FRAGMENT")
_LIBRARY.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, float? scale, int number, Tensor handle, "
    "str source, bool dispatched, str? backend, str? parallel_keyword, bool enable_gqa) -> Tensor",
    tags=OPERATOR_TAGS,
)
_LIBRARY.impl("attention", _attention, "CompositeExplicitAutograd")
torch.library.register_fake("sparse_dit::attention", _attention_shape, lib=_LIBRARY)

# Declared as writing to the handle, or the compiler would drop a call that returns nothing.
_LIBRARY.define("count_dense(Tensor(a!) handle, str reason, int number) -> ()", tags=OPERATOR_TAGS)
_LIBRARY.impl("count_dense", lambda handle, *rest: owner_of(handle).count_dense(*rest), "CPU")
torch.library.register_fake("sparse_dit::count_dense", lambda *_: None, lib=_LIBRARY)
