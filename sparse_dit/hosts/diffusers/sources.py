"""Finds the attention function that a processor would call by itself, under a name that an operator can carry."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.eval_frame import skip_code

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
