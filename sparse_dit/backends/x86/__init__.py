"""The `torch` back end's kernel for float32 on an x86 CPU. llvmlite loads on first use, to compile it."""

import functools
import importlib.util
from typing import NamedTuple

import torch
from torch import Tensor


class InstructionSet(NamedTuple):
    features: str
    lanes: int
    panel_vectors: int
    """A panel is the queries of this many vectors: as many as leave registers for a strip's sums."""


INSTRUCTION_SETS = {"AVX512": InstructionSet("+avx512f", 16, 4), "AVX2": InstructionSet("+avx2,+fma", 8, 2)}
"""By torch's names for them."""


def serves(query: Tensor) -> bool:
    """Half precision stays with torch, which uses a CPU's matrix units for it."""
    return query.device.type == "cpu" and query.dtype == torch.float32 and _available()


@functools.cache
def _available() -> bool:
    return torch.backends.cpu.get_cpu_capability() in INSTRUCTION_SETS and bool(importlib.util.find_spec("llvmlite"))
