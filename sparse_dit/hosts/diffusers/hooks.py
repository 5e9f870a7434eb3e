"""The transformer's two forward hooks."""

from typing import Any

import torch
from torch import nn

from sparse_dit.pickling import pickled_by_name

ATTACHMENT = "_sparse_dit"
"""Where a transformer keeps its attachment."""


@pickled_by_name
@torch.compiler.disable
def before_pass(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    vars(model)[ATTACHMENT].begin_pass(args, kwargs)


@pickled_by_name
@torch.compiler.disable
def after_pass(model: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    vars(model)[ATTACHMENT].end_pass(failed=output is None)
