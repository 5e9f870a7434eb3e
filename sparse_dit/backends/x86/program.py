"""Loops and vector arithmetic, written in Python and compiled to machine code by LLVM.

Running the Python computes nothing: each operation on a `Value` appends an instruction to its `Program`. A Python loop
is therefore unrolled, and `Program.loop` or `Program.fold` makes one that runs in the compiled code.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import binding, ir

FLOAT, INDEX, INT32 = ir.FloatType(), ir.IntType(64), ir.IntType(32)
FLOATS, INDICES = FLOAT.as_pointer(), INDEX.as_pointer()
_C_NUMBERS: dict[ir.Type, Any] = {FLOAT: ctypes.c_float, INDEX: ctypes.c_int64}


class Value:
    """An index, a float, a vector of floats or a pointer. Pointers add and subscript as in C."""

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value) -> None:
        self._builder, self.raw = builder, raw

    def __add__(self, other: Value | float) -> Value:
        if self.raw.type.is_pointer:
            return Value(self._builder, self._builder.gep(self.raw, [_raw(other, INDEX)]))
        return self._arithmetic("add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Value | float) -> Value:
        return self._arithmetic("mul", other)

    def __floordiv__(self, other: int) -> Value:
        return Value(self._builder, self._builder.udiv(self.raw, INDEX(other)))

    def __rtruediv__(self, other: float) -> Value:
        return Value(self._builder, self._builder.fdiv(_raw(other, self.raw.type), self.raw))

    def __lt__(self, other: Value | float) -> Value:
        """False where either is NaN."""
        compare = self._builder.icmp_signed if self.raw.type == INDEX else self._builder.fcmp_ordered
        return Value(self._builder, compare("<", self.raw, _raw(other, self.raw.type)))

    def __getitem__(self, index: Value | int) -> Value:
        return Value(self._builder, self._builder.load((self + index).raw))

    def __setitem__(self, index: Value | int, value: Value | float) -> None:
        self._builder.store(_raw(value, self.raw.type.pointee), (self + index).raw)

    def _arithmetic(self, name: str, other: Value | float) -> Value:
        operation = getattr(self._builder, name if self.raw.type == INDEX else f"f{name}")
        return Value(self._builder, operation(self.raw, _raw(other, self.raw.type)))


def _raw(value: Value | float, kind: ir.Type) -> ir.Value:
    if isinstance(value, Value):
        return value.raw
    return ir.Constant(kind, [value] * kind.count if isinstance(kind, ir.VectorType) else value)


class Program:
    """One function that returns nothing, on vectors of so many float32 `lanes`."""

    def __init__(self, parameters: Sequence[ir.Type], lanes: int) -> None:
        self.lanes, self._vector = lanes, ir.VectorType(FLOAT, lanes)
        self._function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), parameters), "kernel")
        self._builder = ir.IRBuilder(self._function.append_basic_block())
        self.arguments = [self._value(argument) for argument in self._function.args]

    def compile(self, features: str) -> Callable[..., None]:
        """For an x86-64 CPU with these LLVM `features`. Pointers are passed as addresses, and a call frees the GIL."""
        self._builder.ret_void()
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        module = binding.parse_assembly(str(self._function.module))
        module.verify()
        target = binding.Target.from_triple(binding.get_process_triple())
        engine = binding.create_mcjit_compiler(module, target.create_target_machine(features=features, jit=True))
        signature = ctypes.CFUNCTYPE(
            None, *(_C_NUMBERS.get(each.type, ctypes.c_void_p) for each in self._function.args)
        )
        function: Any = signature(engine.get_function_address(self._function.name))
        # The machine code lives as long as its engine.
        function.engine = engine
        return function

    def fold(
        self, count: Value | int, initial: list[Value], body: Callable[[Value, list[Value]], list[Value]]
    ) -> list[Value]:
        """`values = body(index, values)` for each index below `count`, the values staying in registers."""
        with self._repeat([self._value(INDEX(0)), *initial]) as ((index, *values), go_on_if, following):
            go_on_if(index < count)
            following += [index + 1, *body(index, values)]
        return values

    @contextmanager
    def loop(self, count: Value | int) -> Iterator[Value]:
        """The body runs for each index below `count`."""
        with self._repeat([self._value(INDEX(0))]) as ((index,), go_on_if, following):
            go_on_if(index < count)
            yield index
            following.append(index + 1)

    @contextmanager
    def shared_loop(self, counter: Value, count: Value) -> Iterator[Value]:
        """As `loop`, but the threads that share the zeroed `counter` each take the next index that is left."""
        with self._repeat([]) as (_, go_on_if, _):
            index = self._value(self._builder.atomic_rmw("add", counter.raw, INDEX(1), "monotonic"))
            go_on_if(index < count)
            yield index

    @contextmanager
    def _repeat(self, initial: list[Value]) -> Iterator[tuple[list[Value], Callable[[Value], None], list[Value]]]:
        """Yields the loop's variables, its test, and a list to fill with the variables' values for the next turn."""
        builder, before = self._builder, self._builder.block
        head, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(head)
        builder.position_at_end(head)
        variables = [builder.phi(value.raw.type) for value in initial]
        following: list[Value] = []

        def go_on_if(condition: Value) -> None:
            builder.cbranch(condition.raw, body, after)
            builder.position_at_end(body)

        yield [self._value(variable) for variable in variables], go_on_if, following
        for variable, first, later in zip(variables, initial, following, strict=True):
            variable.add_incoming(first.raw, before)
            variable.add_incoming(later.raw, builder.block)
        builder.branch(head)
        builder.position_at_end(after)

    def when(self, condition: Value) -> AbstractContextManager[object]:
        return self._builder.if_then(condition.raw)

    def where(self, condition: Value, chosen: Value | float, otherwise: Value) -> Value:
        return self._value(self._builder.select(condition.raw, _raw(chosen, otherwise.raw.type), otherwise.raw))

    def minimum(self, first: Value, second: Value | float) -> Value:
        return self.where(first < second, first, self._value(_raw(second, first.raw.type)))

    def maximum(self, first: Value, second: Value | float) -> Value:
        """`first` where either is NaN."""
        return self.where(first < second, second, first)

    def vectors(self, floats: Value) -> Value:
        """The same memory as vectors. It must be aligned to one."""
        return self._value(self._builder.bitcast(floats.raw, self._vector.as_pointer()))

    def vector(self, floats: Sequence[Value]) -> Value:
        vector = self._vector(ir.Undefined)
        for lane, number in enumerate(floats):
            vector = self._builder.insert_element(vector, number.raw, INT32(lane))
        return self._value(vector)

    def splat(self, number: Value | float) -> Value:
        """A vector with the float in every lane."""
        if not isinstance(number, Value):
            return self._value(_raw(number, self._vector))
        return self.vector([number] * self.lanes)

    def fma(self, first: Value, second: Value, addend: Value) -> Value:
        return self._call(f"llvm.fma.v{self.lanes}f32", self._vector, first.raw, second.raw, addend.raw)

    def shift_bits(self, vector: Value, places: int) -> Value:
        """Each float's bits, moved so many places to the left."""
        integers = ir.VectorType(INT32, self.lanes)
        shifted = self._builder.shl(self._builder.bitcast(vector.raw, integers), _raw(places, integers))
        return self._value(self._builder.bitcast(shifted, self._vector))

    def prefetch(self, floats: Value) -> None:
        """Start to read this address into L2. Any address is safe."""
        address = self._builder.bitcast(floats.raw, ir.IntType(8).as_pointer())
        read, into_l2, data = INT32(0), INT32(2), INT32(1)
        self._call("llvm.prefetch.p0", ir.VoidType(), address, read, into_l2, data)

    def _call(self, name: str, result: ir.Type, *arguments: ir.Value) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self._value(self._builder.call(self._function.module.declare_intrinsic(name, (), signature), arguments))

    def _value(self, raw: ir.Value) -> Value:
        return Value(self._builder, raw)
