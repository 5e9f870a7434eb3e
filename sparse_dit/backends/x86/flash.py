"""Block-sparse attention of one head in float32, with an online softmax, as in FlashAttention (arXiv 2205.14135).

A vector's lanes are queries, so a row's queries, logits and output are held transposed. Softmax then never sums across
lanes, and both products read keys and values one float at a time, where they lie: nothing is gathered.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from sparse_dit.backends.x86 import INSTRUCTION_SETS, InstructionSet
from sparse_dit.backends.x86.program import FLOAT, FLOATS, INDEX, INDICES, Program, Value
from sparse_dit.backends.x86.threads import Kernel

ROW_QUERIES = 128
"""The queries that one thread takes at a time. This divides every block size."""
TILE_KEYS = 64
"""The keys that they meet at a time. This divides every block size, and a unit."""
STRIP = 6
"""The keys, or channels, whose products with a panel are summed at once, in registers."""
LEAST_EXPONENT = -100
"""A weight below 2 to this power is zero, since a CPU is very slow on subnormal numbers."""
LOWEST = -3e38
"""A query's largest logit before it has seen a key. Finite, so that a tile that is hidden from it gives no NaN."""


def scratch_floats(head_dim: int) -> int:
    """What each thread needs, aligned to 64 bytes."""
    return ROW_QUERIES * (2 * head_dim + TILE_KEYS + 2)


@functools.cache
def compiled(instruction_set: str, head_dim: int, causal: bool, stand_ins: bool) -> Kernel:
    """`_Kernel` gives its arguments."""
    instructions = INSTRUCTION_SETS[instruction_set]
    kernel = _Kernel(instructions, head_dim, causal, stand_ins)
    kernel.attend_rows()
    return kernel.program.compile(instructions.features)


class _Panel(NamedTuple):
    """Where a panel's state lies in the scratch. Each is [lines, the panel's queries]."""

    query: Value
    output: Value
    row_max: Value
    row_sum: Value


class _Tile(NamedTuple):
    """Where a tile's keys and values start, and how many there are."""

    key: Value
    value: Value
    keys: Value


class _Kernel:
    def __init__(self, instructions: InstructionSet, head_dim: int, causal: bool, stand_ins: bool) -> None:
        self.head_dim, self.causal, self.stand_ins = head_dim, causal, stand_ins
        self.vectors = instructions.panel_vectors
        self.panel_queries = self.vectors * instructions.lanes
        self.program = Program([FLOATS] * 13 + [INDICES] * 4 + [INDEX] * 6 + [FLOAT], instructions.lanes)
        self.scratch = self.program.scratch
        (
            # [tokens, head_dim], each with a stride for its tokens. Query i, and its output, are token `places[i]`.
            self.query,
            self.output,
            # Contiguous [tokens, head_dim].
            self.key,
            self.value,
            # [queries]: the largest logit, in base 2, and the sum of the weights relative to it.
            self.row_max,
            self.row_sum,
            # Read only with `stand_ins`, as in `StandIns`. The bias is in base 2, and the slope takes a scaled query.
            self.mean_key,
            self.mean_value,
            self.bias,
            self.slope,
            self.damping,
            # Also only with `stand_ins`: the `ValueRange`.
            self.low,
            self.high,
            self.places,
            # The rows in the order to take them. Row r keeps the tiles `tiles[starts[r] : starts[r + 1]]`.
            self.order,
            self.starts,
            self.tiles,
            self.rows,
            self.queries,
            self.keys,
            self.groups,
            self.query_stride,
            self.output_stride,
            # Of the logits, in base 2.
            self.scale,
        ) = self.program.arguments

    def attend_rows(self) -> None:
        program = self.program
        with program.shared_loop(self.rows) as turn:
            row = self.order[turn]
            first_query, tiles = row * ROW_QUERIES, self.tiles + self.starts[row]
            count = self.starts[row + 1] - self.starts[row]
            self._for_panels(first_query, self._start)
            if self.stand_ins:
                self._attend_stand_ins(row, first_query)
            with program.loop(count) as place:
                first_key, next_key = (tiles[at] * TILE_KEYS for at in (place, program.minimum(place + 1, count - 1)))
                tile, following = (self._tile(self.key, self.value, self.keys, at) for at in (first_key, next_key))
                attend = functools.partial(self._attend_tile, tile, following, None, first_key if self.causal else None)
                self._for_panels(first_query, attend)
            self._for_panels(first_query, self._finish)

    def _attend_stand_ins(self, row: Value, first_query: Value) -> None:
        """They go first, while a query's sum of weights is theirs alone: that is the weight of the slope's term."""
        with self.program.loop((self.groups + (TILE_KEYS - 1)) // TILE_KEYS) as number:
            first = number * TILE_KEYS
            tile, bias = self._tile(self.mean_key, self.mean_value, self.groups, first), self.bias + row * self.groups
            self._for_panels(first_query, functools.partial(self._attend_tile, tile, tile, bias + first, None))
        self._for_panels(first_query, self._add_first_order)

    def _tile(self, key: Value, value: Value, keys: Value, first: Value) -> _Tile:
        offset = first * self.head_dim
        return _Tile(key + offset, value + offset, self.program.minimum(keys - first, TILE_KEYS))

    def _for_panels(self, first_query: Value, body: Callable[[_Panel, Value], None]) -> None:
        size, width = self.head_dim * self.panel_queries, self.panel_queries
        with self.program.loop(ROW_QUERIES // width) as number:
            first = first_query + number * width
            state = self.scratch + TILE_KEYS * width + number * (2 * size + 2 * width)
            with self.program.when(first < self.queries):
                body(_Panel(state, state + size, state + 2 * size, state + 2 * size + width), first)

    def _start(self, panel: _Panel, first_query: Value) -> None:
        """Lanes past the last query repeat it."""
        program = self.program
        query, output, row_max, row_sum = map(program.vectors, panel)
        with program.loop(self.vectors) as place:
            row_max[place], row_sum[place] = LOWEST, 0.0
            first = first_query + place * program.lanes
            numbers = [program.minimum(first + lane, self.queries - 1) for lane in range(program.lanes)]
            tokens = [self.query + self.places[number] * self.query_stride for number in numbers]
            with program.loop(self.head_dim) as channel:
                floats = program.vector([token[channel] for token in tokens])
                at = channel * self.vectors + place
                query[at], output[at] = floats * program.splat(self.scale), 0.0

    def _finish(self, panel: _Panel, first_query: Value) -> None:
        program = self.program
        with program.loop(program.minimum(self.queries - first_query, self.panel_queries)) as lane:
            number = first_query + lane
            self.row_max[number], self.row_sum[number] = panel.row_max[lane], panel.row_sum[lane]
            # The largest weight is 1, so only a query that saw no key has a smaller sum. Its output stays zero.
            factor = 1.0 / program.maximum(panel.row_sum[lane], 1.0)
            output = self.output + self.places[number] * self.output_stride
            with program.loop(self.head_dim) as channel:
                result = panel.output[channel * self.panel_queries + lane] * factor
                if self.stand_ins:
                    result = program.maximum(result, self.low[channel])
                    result = program.where(self.high[channel] < result, self.high[channel], result)
                output[channel] = result

    def _attend_tile(
        self,
        tile: _Tile,
        following: _Tile,
        bias: Value | None,
        first_key: Value | None,
        panel: _Panel,
        first_query: Value,
    ) -> None:
        """`first_key`, the tile's place in the sequence, is given under a causal mask."""
        program, head_dim, (key, value, keys) = self.program, self.head_dim, tile
        logits, output = program.vectors(self.scratch), program.vectors(panel.output)

        def find_logits(first: Value, count: int) -> None:
            # Lines past the last key repeat it, and are never read.
            lines = [key + program.minimum(first + line, keys - 1) * head_dim for line in range(count)]
            sums = self._products(lines, 1, panel.query, head_dim, following.key + first * head_dim)
            for place, total in enumerate(sums):
                logits[first * self.vectors + place] = total

        def add_values(first: Value, count: int) -> None:
            lines = [value + first + line for line in range(count)]
            ahead = following.value + first * TILE_KEYS
            for place, total in enumerate(self._products(lines, head_dim, self.scratch, keys, ahead)):
                at = first * self.vectors + place
                output[at] = program.fma(output[at], decay[place % self.vectors], total)

        self._for_strips(TILE_KEYS, find_logits)
        if bias is not None:
            self._add_bias(bias, keys)
        if first_key is not None:
            self._hide_future(first_key - first_query, keys)
        decay = self._softmax(panel, keys)
        self._for_strips(head_dim, add_values)

    def _add_first_order(self, panel: _Panel, first_query: Value) -> None:
        program, head_dim = self.program, self.head_dim
        output, row_sum = program.vectors(panel.output), program.vectors(panel.row_sum)
        dampings = [
            self.damping[program.minimum(first_query + lane, self.queries - 1)] for lane in range(self.panel_queries)
        ]
        weights = [
            row_sum[place] * program.vector(dampings[place * program.lanes : (place + 1) * program.lanes])
            for place in range(self.vectors)
        ]

        def add_strip(first: Value, count: int) -> None:
            lines = [self.slope + first + line for line in range(count)]
            for place, total in enumerate(self._products(lines, head_dim, panel.query, head_dim, self.slope)):
                at = first * self.vectors + place
                output[at] = program.fma(total, weights[place % self.vectors], output[at])

        self._for_strips(head_dim, add_strip)

    def _for_strips(self, lines: int, body: Callable[[Value, int], None]) -> None:
        whole, rest = divmod(lines, STRIP)
        with self.program.loop(whole) as strip:
            body(strip * STRIP, STRIP)
        if rest:
            # The loop's index has stopped at `whole`.
            body(strip * STRIP, rest)

    def _products(self, lines: list[Value], stride: int, panel: Value, depth: Value | int, ahead: Value) -> list[Value]:
        """[lines, vectors], flattened: the sum over `depth` steps of `line[step * stride] * panel[step]`.

        Meanwhile as many floats are fetched from `ahead`, so that the next tile is in the cache when its turn comes.
        """
        program = self.program

        def accumulate(step: Value, sums: list[Value]) -> list[Value]:
            program.prefetch(ahead + step * len(lines))
            vectors = self._line(panel, step)
            terms = itertools.product((program.splat(line[step * stride]) for line in lines), vectors)
            return [program.fma(factor, vector, total) for (factor, vector), total in zip(terms, sums, strict=True)]

        return program.fold(depth, [program.splat(0.0)] * (len(lines) * self.vectors), accumulate)

    def _add_bias(self, bias: Value, keys: Value) -> None:
        program = self.program
        with program.loop(keys) as key:
            for place, logit in enumerate(self._line(self.scratch, key)):
                program.vectors(self.scratch)[key * self.vectors + place] = logit + program.splat(bias[key])

    def _hide_future(self, lead: Value, keys: Value) -> None:
        """`lead` is how far the tile's first key lies after the panel's first query."""
        program = self.program
        with program.loop(keys) as key, program.loop(program.minimum(lead + key, self.panel_queries)) as lane:
            self.scratch[key * self.panel_queries + lane] = -math.inf

    def _softmax(self, panel: _Panel, keys: Value) -> list[Value]:
        """Turn the logits into weights, and return the factor by which the earlier tiles' weights shrink."""
        program = self.program
        weights, row_max, row_sum = map(program.vectors, (self.scratch, panel.row_max, panel.row_sum))

        def raise_max(key: Value, largest: list[Value]) -> list[Value]:
            return list(map(program.maximum, largest, self._line(self.scratch, key)))

        def weigh(key: Value, sums: list[Value]) -> list[Value]:
            line = [self._exp2(logit - top) for logit, top in zip(self._line(self.scratch, key), largest, strict=True)]
            for place, weight in enumerate(line):
                weights[key * self.vectors + place] = weight
            return [total + weight for total, weight in zip(sums, line, strict=True)]

        previous = [row_max[place] for place in range(self.vectors)]
        largest = program.fold(keys, previous, raise_max)
        sums = program.fold(keys, [program.splat(0.0)] * self.vectors, weigh)
        decay = [self._exp2(old - new) for old, new in zip(previous, largest, strict=True)]
        for place in range(self.vectors):
            row_max[place], row_sum[place] = largest[place], program.fma(row_sum[place], decay[place], sums[place])
        return decay

    def _line(self, panel: Value, line: Value) -> list[Value]:
        return [self.program.vectors(panel)[line * self.vectors + place] for place in range(self.vectors)]

    def _exp2(self, exponent: Value) -> Value:
        """2 to a power that is not positive, within 3e-7 of itself. NaN stays NaN."""
        program = self.program
        # Adding 2^23 rounds a float32 to a whole number and leaves that in its low bits. 127 is the exponent's bias.
        rounder = 2.0**23 + 127
        rounded = exponent + rounder
        fraction = exponent - (rounded - rounder)
        taylor = [program.splat(math.log(2) ** power / math.factorial(power)) for power in reversed(range(7))]
        series = functools.reduce(lambda total, term: program.fma(total, fraction, term), taylor)
        return program.where(exponent < LEAST_EXPONENT, 0.0, series * program.shift_bits(rounded, 23))
