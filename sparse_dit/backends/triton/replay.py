"""Repeats a function's launches on other tensors, without running the function or Triton's choice of kernel.

Working out a call's views, sizes and arguments takes the host about as long as the GPU takes to attend. All of that
depends only on the shapes, strides and types of the tensors, and on the settings. So the first call of each kind is
noted as a `Plan`, and later ones allocate its scratch memory, put in their own addresses, and launch.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec

import torch
import triton
from torch import Tensor

from sparse_dit.backends.triton.device import interpreting
from sparse_dit.backends.triton.jit import Kernel, intercepting, is_intercepted
from sparse_dit.core.call import Call

ALIGNMENT = 512
"""That of torch's own allocations."""
BLOCK_BYTES = 64 << 20
"""Scratch tensors share allocations up to this size. One allocation for all would need memory that is in one piece."""
PLANS = 64
"""Kept for each function. A plan holds no memory on the device but the constant tables that it reads."""

_Parameters = ParamSpec("_Parameters")
_Binding = Callable[[Sequence[int]], Any]
"""Makes one argument of a launch, from the addresses of the inputs' storages and then of the scratch blocks."""

_noting: ContextVar["Notes | None"] = ContextVar("noting", default=None)


class Launch(NamedTuple):
    compiled: Any
    grid: tuple[int, ...]
    arguments: _Binding


class Plan(NamedTuple):
    block_bytes: list[int]
    launches: list[Launch]

    def run(self, addresses: list[int], device: torch.device) -> None:
        blocks = [torch.empty(size, dtype=torch.uint8, device=device) for size in self.block_bytes]
        addresses = addresses + [block.data_ptr() for block in blocks]
        stream = triton.runtime.driver.active.get_current_stream(device.index)
        for compiled, grid, arguments in self.launches:
            # The three are for the hooks of Triton's own profiler, which would double the time of a launch.
            compiled.run(
                *grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments(addresses)
            )


class Notes:
    """A plan in the making. It keeps the scratch tensors, so that no two of them can have one address."""

    def __init__(self, inputs: dict[int, int]) -> None:
        """`inputs` has, by the address of each storage, that of the first input in it."""
        self.plan, self._inputs = Plan([], []), len(inputs)
        self._scratch: list[Tensor] = []
        self._places = {storage: (number, first) for number, (storage, first) in enumerate(inputs.items())}
        """By storage: which address its tensors are counted from in a replay, and what stands for that one now."""

    def add_scratch(self, tensor: Tensor) -> None:
        blocks, size = self.plan.block_bytes, -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
        if not blocks or blocks[-1] + size > BLOCK_BYTES:
            blocks.append(0)
        self._places[tensor.data_ptr()] = self._inputs + len(blocks) - 1, tensor.data_ptr() - blocks[-1]
        self._scratch.append(tensor)
        blocks[-1] += size

    def launch(self, kernel: Kernel, grid: tuple[int, ...], *arguments: Any, **named: Any) -> None:
        compiled = kernel.launch(grid, *arguments, **named)
        every = *arguments, *(named[name] for name in kernel.jitted.arg_names[len(arguments) :])
        self.plan.launches.append(Launch(compiled, (*grid, 1, 1)[:3], self._binding(every) or (lambda _: every)))

    def _binding(self, argument: Any) -> _Binding | None:
        """For a tuple or a TMA descriptor, unless it is the same in every call."""
        if isinstance(argument, tuple):
            pointers = [(at, *place) for at, each in enumerate(argument) if (place := self._place(each))]
            nested = [(at, binding) for at, each in enumerate(argument) if (binding := self._binding(each))]
            moving = {at for at, *_ in (*pointers, *nested)}
            fixed = [None if at in moving else each for at, each in enumerate(argument)]
            return functools.partial(_bind_tuple, fixed, pointers, nested) if moving else None
        if hasattr(argument, "block_shape") and (place := self._place(argument.base)):
            return functools.partial(_bind_descriptor, _with_base(argument, None), *place)
        return None

    def _place(self, argument: object) -> tuple[int, int] | None:
        """For an input or a scratch tensor: which of a replay's addresses it is counted from, and its offset."""
        if isinstance(argument, Tensor) and (place := self._places.get(argument.untyped_storage().data_ptr())):
            return place[0], argument.data_ptr() - place[1]
        return None


def scratch(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """As `like.new_empty`. This is how a `replayed` function must allocate."""
    tensor = like.new_empty(shape, dtype=dtype)
    if (notes := _noting.get()) is not None:
        notes.add_scratch(tensor)
    return tensor


def replayed(function: Callable[_Parameters, object]) -> Callable[_Parameters, None]:
    """For a function that only takes views, allocates `scratch`, and launches kernels on the current device.

    It leaves its results in its arguments. Those are tensors, hashable settings, and tuples or `Call`s of them. Any
    other tensor that it reads must be a constant table.
    """

    @functools.lru_cache(maxsize=PLANS)
    def plans_for(kind: Hashable) -> list[Plan]:
        return []

    @functools.wraps(function)
    def replay(*arguments: _Parameters.args, **named: _Parameters.kwargs) -> None:
        if is_intercepted() or interpreting():
            function(*arguments, **named)
            return
        inputs: dict[int, int] = {}
        tensors: list[Tensor] = []
        kind = _kind((*arguments, *named.items()), inputs, tensors)
        if plans := plans_for((kind, device := tensors[0].device)):
            plans[0].run(list(inputs.values()), device)
            return
        token = _noting.set(notes := Notes(inputs))
        try:
            with intercepting(notes.launch):
                function(*arguments, **named)
        finally:
            _noting.reset(token)
        plans.append(notes.plan)

    return replay


def _kind(arguments: Iterable[Any], inputs: dict[int, int], tensors: list[Tensor]) -> Hashable:
    """All that the launches can depend on but addresses. Fills `inputs`, as `Notes` takes it, and `tensors`."""
    kinds: list[Hashable] = []
    for each in arguments:
        if isinstance(each, Tensor):
            # Views of one storage, as from a fused projection, are told apart only by where they lie in it.
            address, storage = each.data_ptr(), each.untyped_storage().data_ptr()
            first = inputs.setdefault(storage, address)
            place = operator.indexOf(inputs, storage), address - first, first % 16
            kinds.append((each.shape, each.stride(), each.dtype, place))
            tensors.append(each)
        elif isinstance(each, (tuple, Call)):
            kinds.append(_kind(each if isinstance(each, tuple) else vars(each).values(), inputs, tensors))
        else:
            kinds.append(each)
    return tuple(kinds)


def _bind_tuple(
    fixed: list[object],
    pointers: list[tuple[int, int, int]],
    nested: list[tuple[int, _Binding]],
    addresses: Sequence[int],
) -> tuple[object, ...]:
    bound = fixed.copy()
    for at, number, offset in pointers:
        bound[at] = addresses[number] + offset
    for at, binding in nested:
        bound[at] = binding(addresses)
    return tuple(bound)


class _Address(NamedTuple):
    """Stands for the tensor of a TMA descriptor, of which the launcher asks no more."""

    address: Any

    def data_ptr(self) -> int:
        return self.address


def _bind_descriptor(descriptor: object, number: int, offset: int, addresses: Sequence[int]) -> object:
    return _with_base(descriptor, _Address(addresses[number] + offset))


def _with_base(descriptor: Any, base: object) -> object:
    """A copy, without the checks of a descriptor's constructor."""
    moved = object.__new__(type(descriptor))
    vars(moved).update(vars(descriptor), base=base)
    return moved
