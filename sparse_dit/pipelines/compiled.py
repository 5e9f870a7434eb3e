"""The boundary with torch.compile: a layer's attention is one opaque operator.

Dense or sparse is decided inside it, when it runs. Deciding in traced code would double the number of graphs,
unless the length alone decides.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.eval_frame import skip_code

from sparse_dit.pipelines.layer import Layer, LayerCall

_HOMES: dict[str, dict[str, Any]] = {}


def register_home(names: dict[str, Any]) -> str:
    """Keep the globals of a processor's module under a name, which an operator can take as an argument."""
    _HOMES[names["__name__"]] = names
    return names["__name__"]


def stock_attention(home: str, dispatched: bool) -> Callable[..., Tensor]:
    """What the processor would call by itself. Looked up each time, as another tool may have patched it."""
    names = _HOMES[home]
    return names["dispatch_attention_fn"] if dispatched else names["F"].scaled_dot_product_attention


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
    home: str,
    dispatched: bool,
    backend: str | None,
    parallel: bool,
    enable_gqa: bool,
) -> Tensor:
    layer = Layer.from_handle(handle)
    parallel_config = layer.module.processor._parallel_config if parallel else None  # type: ignore[union-attr]
    output = layer.attend(LayerCall(query, key, value, mask, scale, number, dispatched, parallel_config))
    if output is None:
        options = {"scale": scale, "backend": backend, "parallel_config": parallel_config, "enable_gqa": enable_gqa}
        given = {name: option for name, option in options.items() if option is not None and option is not False}
        output = stock_attention(home, dispatched)(query, key, value, attn_mask=mask, **given)
    return (output if dispatched else output.transpose(1, 2)).contiguous()


def _attention_shape(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    dispatched = rest[5]
    batch, tokens, heads, _ = (query if dispatched else query.transpose(1, 2)).shape
    return query.new_empty(batch, tokens, heads, value.shape[-1])


# The tag, where torch has it, makes Inductor leave the operator out of its CUDA graphs.
_TAGS = tuple(getattr(torch.Tag, name) for name in ("cudagraph_unsafe",) if hasattr(torch.Tag, name))
_LIBRARY = torch.library.Library("sparse_dit", "FRAGMENT")
_LIBRARY.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, float? scale, int number, Tensor handle, "
    "str home, bool dispatched, str? backend, bool parallel, bool enable_gqa) -> Tensor",
    tags=_TAGS,
)
_LIBRARY.impl("attention", _attention, "CompositeExplicitAutograd")
torch.library.register_fake("sparse_dit::attention", _attention_shape, lib=_LIBRARY)

# Declared as writing to the handle, or the compiler would drop a call that returns nothing.
_LIBRARY.define("count_dense(Tensor(a!) handle, str reason, int number) -> ()", tags=_TAGS)
_LIBRARY.impl("count_dense", lambda handle, *rest: Layer.from_handle(handle).count_dense(*rest), "CPU")
torch.library.register_fake("sparse_dit::count_dense", lambda *_: None, lib=_LIBRARY)
