"""The checks on queries, keys, values and scale, and what autocast does to them."""

import math
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def autocast_inputs(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs in the dtype that SDPA would use under the autocast in force."""
    if not _autocasting(query):
        return query, key, value
    dtype = torch.get_autocast_dtype(query.device.type)
    query, key, value = (x.to(dtype) if x.dtype in DTYPES else x for x in (query, key, value))
    return query, key, value


def autocast_example(query: Tensor) -> Tensor:
    """The query's heads in that dtype, with any number of tokens, so that none is copied."""
    return autocast_inputs(*[query[:, :, :0]] * 3)[0] if _autocasting(query) else query


def traced_autocast(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same in compiled code. Autocast does not reach inside an operator, and torch 2.11 cannot trace the above."""
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = (x if x.dtype == torch.float64 else x.to(dtype) for x in (query, key, value))
    return query, key, value


def no_autocast(query: Tensor) -> AbstractContextManager[object]:
    """Autocast would round the float32 scores and statistics that the inner code asks for."""
    return torch.autocast(query.device.type, enabled=False) if _autocasting(query) else nullcontext()


def _autocasting(query: Tensor) -> bool:
    device = query.device.type
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def checked_scale(scale: float | None, query: Tensor) -> float:
    if scale is None:
        return query.shape[-1] ** -0.5
    if isinstance(scale, bool) or not math.isfinite(scale):
        raise ValueError(f"scale is {scale!r}: pass a finite number, or None for 1 / sqrt(head_dim)")
    return float(scale)


def checked_inputs(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs after autocast, or an error that says what is wrong with them."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}: pass a tensor")
        if tensor.ndim != 4 or tensor.numel() == 0:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}: pass a non-empty [batch, heads, tokens, head_dim]"
            )
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} needs gradients, but sparse attention has no backward pass: use torch.no_grad()")
    query, key, value = autocast_inputs(query, key, value)
    if not query.dtype == key.dtype == value.dtype or query.dtype not in DTYPES:
        raise ValueError(
            f"query, key and value are {query.dtype}, {key.dtype} and {value.dtype}: "
            "cast all three to one of bfloat16, float16 and float32"
        )
    if not query.device == key.device == value.device:
        raise ValueError(f"query, key and value are on {query.device}, {key.device} and {value.device}: use one device")
    if key.shape != value.shape or query.shape[0] != key.shape[0] or query.shape[3] != key.shape[3]:
        raise ValueError(
            f"query, key and value have shapes {list(query.shape)}, {list(key.shape)} and {list(value.shape)}: "
            "key and value must match, and share the query's batch and head_dim in [batch, heads, tokens, head_dim]"
        )
    if query.shape[1] % key.shape[1]:
        raise ValueError(
            f"{query.shape[1]} query heads cannot share {key.shape[1]} key heads: the second must divide the first. "
            "Is the layout [batch, heads, tokens, head_dim]?"
        )
    return query, key, value
