"""Carries a call's arguments through the compiled operator, which takes only tensors, numbers and a string."""

import inspect
import weakref
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from sparse_dit.api.arguments import Arguments, Dense
from sparse_dit.runtime.compiled import CompiledCall

_KERNELS: list[Callable[[], Dense | None]] = []
"""The hosts' dense kernels that graphs were built with."""


def pack(query: Tensor, key: Tensor, value: Tensor, given: Arguments) -> CompiledCall:
    """torch.compile traces this. Each optional list follows its length, which is -1 for None."""
    listed, tensor = (None, given.lengths) if isinstance(given.lengths, Tensor) else (given.lengths, None)
    optional = (
        None if given.module is None else [_as_number(given.module)],
        None if given.layer_count is None else [given.layer_count],
        None if given.dense is None else [_kernel_number(given.dense)],
        given.grid,
        listed,
        None if given.samples is None else [_as_number(sample) for sample in given.samples],
    )
    numbers = [given.layer, _as_number(given.transformer), given.video_start]
    for each in optional:
        numbers += [-1] if each is None else [len(each), *each]
    return CompiledCall(
        query, key, value, given.mask, given.scale, given.layout == "bshd", tensor, numbers, given.layout
    )


def unpack(call: CompiledCall) -> Arguments:
    numbers = iter(call.numbers)

    def optional() -> list[int] | None:
        count = next(numbers)
        return None if count < 0 else [next(numbers) for _ in range(count)]

    layer, transformer, video_start = next(numbers), next(numbers), next(numbers)
    module, layer_count, kernel = (found[0] if (found := optional()) else None for _ in range(3))
    grid, listed, samples = optional(), optional(), optional()
    lengths, dense = listed if call.tensor is None else call.tensor, None if kernel is None else _KERNELS[kernel]()
    where = layer, module, layer_count, transformer, grid, video_start, lengths
    return Arguments(*where, samples, call.text, call.scale, call.mask, dense)


def _as_number(name: Hashable) -> int:
    return name if isinstance(name, int) else _hash(name)


@torch.compiler.assume_constant_result
def _hash(name: Hashable) -> int:
    return hash(name)


@torch.compiler.assume_constant_result
def _kernel_number(dense: Dense) -> int:
    # A method is held weakly, or it would keep its model alive.
    _KERNELS.append(weakref.WeakMethod(dense) if inspect.ismethod(dense) else lambda: dense)
    return len(_KERNELS) - 1
