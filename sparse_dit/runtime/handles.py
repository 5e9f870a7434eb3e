"""Lets an operator in a compiled graph find the Python object that it works for."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

OPERATOR_TAGS = tuple(getattr(torch.Tag, name) for name in ("cudagraph_unsafe",) if hasattr(torch.Tag, name))
"""The tag, where torch has it, makes Inductor leave an operator out of its CUDA graphs."""

_OWNERS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


def new_handle(owner: object) -> Tensor:
    """A tensor that names `owner`. With an int, torch.compile would build a graph for each value."""
    number = next(_NUMBERS)
    _OWNERS[number] = owner
    return torch.tensor(number, device="cpu")


def owner_of(handle: Tensor) -> Any:
    return _OWNERS[int(handle)]
