"""The transformer's two forward hooks, and the wrapper of its `forward`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._dynamo.eval_frame import skip_code

from sparse_dit.pickling import pickled_by_name

ATTACHMENT = "_sparse_dit"
"""Where a transformer keeps its attachment."""


@pickled_by_name
@torch.compiler.disable
def before_pass(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    vars(model)[ATTACHMENT].begin_pass(args, kwargs)


@pickled_by_name
@torch.compiler.disable
def after_pass(model: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    return vars(model)[ATTACHMENT].end_pass(output)


@pickled_by_name
def forward_unless_skipped(model: nn.Module, inner: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """`inner` is the `forward` that the instance had before, if it had one of its own."""
    if (forecast := _forecast(model)) is not None:
        return forecast
    return type(model).forward(model, *args, **kwargs) if inner is None else inner(*args, **kwargs)


# A compiled transformer keeps the graphs that it has without the wrapper.
skip_code(forward_unless_skipped.__code__)


@torch.compiler.disable
def _forecast(model: nn.Module) -> Any:
    forecast = vars(model)[ATTACHMENT].take_forecast() if ATTACHMENT in vars(model) else None
    # Under `fullgraph=True`, newer releases of torch raise if a call has run no compiled frame. So count this as one.
    set_count = getattr(torch._C._dynamo.eval_frame, "set_fullgraph_compiled_frame_count", None)
    if forecast is not None and set_count is not None and (count := set_count(-1)) >= 0:
        set_count(count + 1)
    return forecast
