"""The `torch` back end's kernels for float32 on an x86 CPU. llvmlite loads on first use, to compile them."""

import functools
import importlib
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit.backends.x86.threads import start_threads


class InstructionSet(NamedTuple):
    features: str
    lanes: int
    panel_vectors: int
    """A panel is the queries of this many vectors: as many as leave registers for a strip's sums."""


INSTRUCTION_SETS = {"AVX512": InstructionSet("+avx512f", 16, 4), "AVX2": InstructionSet("+avx2,+fma", 8, 2)}
"""By torch's names for them."""


NO_COMPILER = 'sparse attention is slower on this CPU without llvmlite: `pip install ".[cpu]"` in its folder mends that'


def serves(query: Tensor) -> bool:
    return _suits(query) and _has_compiler()


def lacks_only_the_compiler(query: Tensor) -> bool:
    return _suits(query) and not _has_compiler()


def _suits(query: Tensor) -> bool:
    """Half precision stays with torch, which uses a CPU's matrix units for it."""
    return query.device.type == "cpu" and query.dtype == torch.float32 and _machine_suits()


@functools.cache
def _machine_suits() -> bool:
    return torch.backends.cpu.get_cpu_capability() in INSTRUCTION_SETS and start_threads() is not None


@functools.cache
def _has_compiler() -> bool:
    try:
        importlib.import_module("llvmlite.binding")
    except (ImportError, OSError):
        return False
    return True
