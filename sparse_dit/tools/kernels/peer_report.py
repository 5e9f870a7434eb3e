"""Speed against error, ours beside the peers': who is ahead, and the plot."""

from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from sparse_dit.tools.kernels.bench import Row

PREFIX = "peers: "
"""Starts the name of each row of this part."""
OURS = f"{PREFIX}sparse_dit"
_DENSE = f"{PREFIX}dense"


class _Point(NamedTuple):
    error: float
    speedup: float
    row: Row

    def beats(self, other: "_Point") -> bool:
        return self.error < other.error and self.speedup > other.speedup

    def __str__(self) -> str:
        name = f"{self.row.name.removeprefix(PREFIX)} ({self.row.setting})"
        if self.row.name == OURS:
            name = f"our {self.row.precision} call at sparsity {self.row.sparsity}"
        return f"{name}, {self.speedup:.2f}x and {self.error:.4f} off"


def verdicts(rows: Sequence[Row]) -> list[str]:
    """For each shape at which a peer ran: where one is both faster and closer to dense than one of our best calls."""
    lines = []
    for shape, points in _by_shape(rows).items():
        ours = _best([point for point in points if point.row.name == OURS])
        theirs = _best([point for point in points if point.row.name not in (OURS, _DENSE)])
        ahead = [f"{shape}: {peer}, is ahead of {own}" for own in ours for peer in theirs if peer.beats(own)]
        if ours and theirs:
            lines += ahead or [f"{shape}: no peer that ran is both faster and closer to dense than our best calls"]
    return lines


def peer_figure(rows: Sequence[Row], heading: str) -> Figure | None:
    """A panel for each shape. A line joins the settings of a method that none of its others beats."""
    shapes = _by_shape(rows)
    if not shapes:
        return None
    figure = Figure(figsize=(max(5.2 * len(shapes), 7), 4.6), layout="constrained")
    figure.suptitle(heading, fontsize=9, wrap=True)
    labels = list(dict.fromkeys(_label(point.row) for points in shapes.values() for point in points))
    for axes, (shape, points) in zip(figure.subplots(1, len(shapes), squeeze=False)[0], shapes.items(), strict=True):
        for number, label in enumerate(labels):
            if not (own := [point for point in points if _label(point.row) == label]):
                continue
            colour, marker = f"C{number}", "o" if own[0].row.name == OURS else "s"
            errors, speedups, _ = zip(*own, strict=True)
            axes.scatter(errors, speedups, s=10, color=colour, marker=marker, alpha=0.35)
            errors, speedups, _ = zip(*_best(own), strict=True)
            axes.plot(errors, speedups, color=colour, marker=marker, markersize=5, label=label)
        axes.set(title=shape, xscale="log", xlabel="Relative error against exact attention")
        axes.set(ylabel="Speed-up over the fastest dense kernel", ylim=(0, None))
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter=FormatStrFormatter("%g"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.25)
        axes.legend(fontsize=8, frameon=False, loc="upper left")
    return figure


def _label(row: Row) -> str:
    detail = {OURS: f", {row.precision}", _DENSE: f", {row.implementation}"}.get(row.name, "")
    return row.name.removeprefix(PREFIX) + detail


def _best(points: Sequence[_Point]) -> list[_Point]:
    """Those that no other beats, the closest to dense first."""
    unbeaten = (point for point in points if not any(other.beats(point) for other in points))
    return sorted(unbeaten, key=lambda point: point.error)


def _by_shape(rows: Sequence[Row]) -> dict[str, list[_Point]]:
    shapes: dict[str, list[_Point]] = {}
    for row in rows:
        if row.name.startswith(PREFIX) and row.dense_error is not None and row.speedup is not None:
            shapes.setdefault(row.shape, []).append(_Point(row.dense_error, row.speedup, row))
    return shapes
