"""Passes over the tokens that torch would make in several steps, each through memory. Here a vector is a whole token.

Tokens are float32 [heads, tokens, head_dim], and an index lists some of each head's.
"""

import functools
import math

import torch
from torch import Tensor

from sparse_dit.backends.x86 import INSTRUCTION_SETS, threads
from sparse_dit.backends.x86.program import FLOATS, INDEX, INDICES, Program, Value
from sparse_dit.core.blocks import count_blocks
from sparse_dit.core.windows import Windows

AHEAD = 16
"""How many tokens before its turn a token is fetched."""
SPAN = 256
"""The projections that a thread takes at a time."""


def gather_windows(tokens: Tensor, index: Tensor, window_size: int) -> Windows:
    """As `core.windows.gather_windows`."""
    (heads, count), head_dim = index.shape, tokens.shape[2]
    ordered = tokens.new_empty(heads, count, head_dim)
    mean, variance = tokens.new_empty(2, heads, count_blocks(count, window_size), head_dim)
    kernel = _windows_kernel(torch.backends.cpu.get_cpu_capability(), head_dim)
    _run(kernel, tokens, index, window_size, ordered, mean, variance)
    return Windows(ordered, mean, variance)


def query_squares(query: Tensor, index: Tensor, row_size: int, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's mean squared query, and the sum of each query's squares under the [heads, head_dim] `weights`.

    A square that is not finite counts as zero.
    """
    (heads, count), head_dim = index.shape, query.shape[2]
    means, sums = query.new_empty(heads, count_blocks(count, row_size), head_dim), query.new_empty(heads, count)
    kernel = _squares_kernel(torch.backends.cpu.get_cpu_capability(), head_dim)
    _run(kernel, query, index, row_size, weights.contiguous(), means, sums)
    return means, sums


def projections(tokens: Tensor, index: Tensor, directions: Tensor) -> Tensor:
    """As `Sorter.projections`, with no copy of the tokens."""
    found = tokens.new_empty(index.shape)
    kernel = _projections_kernel(torch.backends.cpu.get_cpu_capability(), tokens.shape[2])
    _run(kernel, tokens, index.flatten(1), index.shape[2], directions.contiguous(), found)
    return found


def with_whole_tokens(tokens: Tensor) -> Tensor:
    """With each token's channels side by side, as the kernels read them: as a rule, itself."""
    return tokens if tokens.stride(-1) == 1 else tokens.clone(memory_format=torch.contiguous_format)


def _run(kernel: threads.Kernel, tokens: Tensor, index: Tensor, size: int, *tables: Tensor) -> None:
    """The index may list the heads several times over."""
    tokens, index = with_whole_tokens(tokens), index.long().contiguous()
    calls: list[threads.Arguments] = [
        (
            tokens[head % len(tokens)],
            tokens.stride(1),
            index[head],
            index.shape[1],
            size,
            *(each[head] for each in tables),
        )
        for head in range(len(index))
    ]
    threads.run(kernel, calls)


class _Pass:
    """A kernel's arguments, as `_run` gives them for one head."""

    def __init__(self, head_dim: int, tables: int) -> None:
        self.program = Program([FLOATS, INDEX, INDICES, INDEX, INDEX] + [FLOATS] * tables, head_dim)
        self._tokens, self._stride, self._index, self.count, self.size, *self.tables = self.program.arguments

    def token(self, position: Value, fetch_ahead: bool = True) -> Value:
        program = self.program
        if fetch_ahead:
            program.prefetch(self._address(program.minimum(position + AHEAD, self.count - 1)), program.lanes)
        return program.load(self._address(position))

    def _address(self, position: Value) -> Value:
        return self._tokens + self._index[position] * self._stride


@functools.cache
def _windows_kernel(instruction_set: str, head_dim: int) -> threads.Kernel:
    kernel = _Pass(head_dim, tables=3)
    program, (ordered, means, variances) = kernel.program, kernel.tables
    with program.shared_loop((kernel.count + kernel.size - 1) // kernel.size) as window:
        first = window * kernel.size
        length = program.minimum(kernel.count - first, kernel.size)
        weight = program.splat(1.0 / program.as_float(length))

        def add_token(offset: Value, sums: list[Value]) -> list[Value]:
            token = kernel.token(first + offset)
            program.store(ordered + (first + offset) * head_dim, token)
            return [sums[0] + token]

        def add_square(offset: Value, sums: list[Value]) -> list[Value]:
            deviation = kernel.token(first + offset, fetch_ahead=False) - mean
            return [program.fma(deviation, deviation, sums[0])]

        mean = program.fold(length, [program.splat(0.0)], add_token)[0] * weight
        program.store(means + window * head_dim, mean)
        program.store(variances + window * head_dim, program.fold(length, [program.splat(0.0)], add_square)[0] * weight)
    return program.compile(INSTRUCTION_SETS[instruction_set].features)


@functools.cache
def _squares_kernel(instruction_set: str, head_dim: int) -> threads.Kernel:
    kernel = _Pass(head_dim, tables=3)
    program, (weights, means, weighted_sums) = kernel.program, kernel.tables
    with program.shared_loop((kernel.count + kernel.size - 1) // kernel.size) as row:
        first = row * kernel.size
        length, zero = program.minimum(kernel.count - first, kernel.size), program.splat(0.0)

        def add_square(offset: Value, sums: list[Value]) -> list[Value]:
            token = kernel.token(first + offset)
            square = token * token
            square = program.where(square < math.inf, square, zero)
            weighted_sums[first + offset] = program.total(square * program.load(weights))
            return [sums[0] + square]

        total = program.fold(length, [zero], add_square)[0]
        program.store(means + row * head_dim, total * program.splat(1.0 / program.as_float(length)))
    return program.compile(INSTRUCTION_SETS[instruction_set].features)


@functools.cache
def _projections_kernel(instruction_set: str, head_dim: int) -> threads.Kernel:
    kernel = _Pass(head_dim, tables=2)
    program, (directions, found) = kernel.program, kernel.tables
    with (
        program.shared_loop((kernel.count + (SPAN - 1)) // SPAN) as span,
        program.loop(program.minimum(kernel.count - span * SPAN, SPAN)) as offset,
    ):
        position = span * SPAN + offset
        direction = program.load(directions + position // kernel.size * head_dim)
        found[position] = program.total(kernel.token(position) * direction)
    return program.compile(INSTRUCTION_SETS[instruction_set].features)
