"""How far a run's attention is from dense, measured by exact attention on a few hundred query rows of some calls."""

import functools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit.core.inputs import checked_scale
from sparse_dit.core.layout import Layout
from sparse_dit.core.operator import Operator
from sparse_dit.core.ordering.clusters import spread_evenly
from sparse_dit.core.packing import pack, take
from sparse_dit.methods.weighed_padding import WithPaddedKeys
from sparse_dit.runtime.engine import query_layout

ROWS = 256
"""Of each head. They give a call's error within a fifth, nine times in ten."""

_EVERY_STEP: ContextVar[bool] = ContextVar("every_step", default=False)


class Series(NamedTuple):
    """The calls that one measurement may stand for."""

    transformer: Hashable
    layer: int
    module: Hashable
    sparsity: float
    """That of the settings; 0 for dense calls in 8 bits."""


class Measurement(NamedTuple):
    layer: int
    module: Hashable
    step: int
    error: float
    """The L2 norm of the output's difference from exact attention, over that of exact attention."""


class Reading(NamedTuple):
    layer_errors: dict[int, float]
    """The root mean square of each layer's measurements, its series weighing as their numbers of calls."""
    measurements: list[Measurement]
    not_finite: list[int]
    """The layers in which a measurement met a NaN or an infinity, and was left out."""


@contextmanager
def measuring_every_step() -> Iterator[None]:
    """Within it, runs measure each layer in each of their steps, which is slower."""
    token = _EVERY_STEP.set(True)
    try:
        yield
    finally:
        _EVERY_STEP.reset(token)


class ErrorProbe:
    """The sums stay on the device until they are read."""

    def __init__(self) -> None:
        self._calls: Counter[Series] = Counter()
        self._norms: defaultdict[Series, list[tuple[int, Tensor]]] = defaultdict(list)
        """For each measurement, its step, and `error_norms` of the whole batch."""

    def wants(self, series: Series, step: int | None, is_oldest: bool) -> bool:
        """Counts a call. The first of a series is measured, and one in each step where the selection is oldest.

        Where nobody names the steps, it is the first call, the second, the fourth and so on.
        """
        calls = self._calls[series] = self._calls[series] + 1
        if step is None:
            return calls.bit_count() == 1
        taken = self._norms[series]
        return not taken or ((is_oldest or _EVERY_STEP.get()) and taken[-1][0] != step)

    def add(self, series: Series, step: int, norms: Sequence[Tensor]) -> None:
        """`norms` are each sample's."""
        together = norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(list(norms)), dim=0)
        self._norms[series].append((step, together))

    def read(self) -> Reading:
        squares: defaultdict[int, list[tuple[int, float]]] = defaultdict(list)
        measurements, not_finite = [], set()
        for series, taken in self._norms.items():
            if not taken:
                continue
            norms = torch.stack([each.to(taken[0][1].device) for _, each in taken]).tolist()
            own = [
                Measurement(series.layer, series.module, step, gap / max(exact, 1e-30))
                for (step, _), (gap, exact) in zip(taken, norms, strict=True)
                if math.isfinite(gap + exact)
            ]
            measurements += own
            if len(own) < len(taken):
                not_finite.add(series.layer)
            if own:
                squares[series.layer].append((self._calls[series], statistics.fmean(each.error**2 for each in own)))
        layers = {
            layer: math.sqrt(sum(calls * square for calls, square in parts) / sum(calls for calls, _ in parts))
            for layer, parts in sorted(squares.items())
        }
        return Reading(layers, measurements, sorted(not_finite))


def error_norms(
    inputs: Sequence[Tensor], output: Tensor, layouts: Sequence[Layout], scale: float | None, exact: Operator, step: int
) -> list[Tensor]:
    """For each sample, float32 [2]: on some video rows, the norms of `output` less exact attention, and of the latter.

    Tensors are [batch, heads, tokens, head_dim]. The rows differ from head to head, and from step to step.
    """
    query, key, value = inputs
    norms = []
    for sample, layout in enumerate(layouts):
        video = query_layout(query, layout)
        rows = _rows(query.shape[1], video.video_start, video.video_tokens, step % 4, query.device)
        keys, values = pack(key[sample], layout)[None], pack(value[sample], layout)[None]
        kernel = exact if layout.padding_bias is None else WithPaddedKeys(exact, key[sample], value[sample], layout)
        wanted = kernel.dense(take(query[sample], rows)[None], keys, values, checked_scale(scale, query))[0].float()
        both = torch.stack([take(output[sample], rows) - wanted, wanted])
        norms.append(torch.linalg.vector_norm(both.flatten(1), dim=1))
    return norms


@functools.lru_cache(maxsize=32)
def _rows(heads: int, start: int, tokens: int, phase: int, device: torch.device) -> Tensor:
    """Int32 [heads, rows]: evenly spread, with no use of any random state."""
    count = min(ROWS, tokens)
    rows = spread_evenly((phase + 1) * heads * count, tokens, torch.device("cpu"))[-heads * count :]
    return (start + rows.view(heads, count)).int().to(device, non_blocking=True)
