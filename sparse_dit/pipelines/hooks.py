"""The transformer's two forward hooks. Pickles refer to them by name, so they stay in this module."""

from typing import Any

import torch
from torch import nn

ATTACHMENT = "_sparse_dit"
"""Where a transformer keeps its attachment."""


@torch.compiler.disable
def before_pass(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    vars(model)[ATTACHMENT].begin_pass(args, kwargs)


@torch.compiler.disable
def after_pass(model: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    vars(model)[ATTACHMENT].end_pass(failed=output is None)
