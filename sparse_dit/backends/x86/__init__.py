"""The `torch` back end's kernel for float32 on an x86 CPU. llvmlite loads on first use, to compile it."""

import functools
import importlib.util

import torch
from torch import Tensor


def serves(query: Tensor) -> bool:
    """Half precision stays with torch, which uses a CPU's matrix units for it."""
    return query.device.type == "cpu" and query.dtype == torch.float32 and _available()


@functools.cache
def _available() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and bool(importlib.util.find_spec("llvmlite"))
