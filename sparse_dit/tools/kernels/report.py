"""The benchmark's results as a table, a CSV and a plot."""

import io
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from sparse_dit.text.files import write_atomic
from sparse_dit.tools.kernels.bench import Row
from sparse_dit.tools.output.names import set_aside
from sparse_dit.tools.output.tables import csv_text, text_table

FORMAT_VERSION = 1
_FIGURES = {
    "sparsity": ("sparsity", "{:.2f}"),
    "achieved": ("achieved_sparsity", "{:.3f}"),
    "ms": ("latency_ms", "{:.3f}"),
    "spread": ("spread", "{:.0%}"),
    "speed-up": ("speedup", "{:.2f}x"),
    "TFLOP/s": ("tflops", "{:.3g}"),
    "peak MB": ("peak_mb", "{:.0f}"),
    "error": ("error", "{:.0e}"),
}


def table(rows: Sequence[Row]) -> str:
    sections = []
    for title, group in _by_shape(rows).items():
        cells = [[title, "by", "blocks", *_FIGURES]]
        for row in group:
            values = [(getattr(row, field), style) for field, style in _FIGURES.values()]
            figures = ("-" if value is None else style.format(value) for value, style in values)
            by = row.implementation + (", 8bit" if row.precision == "8bit" else "")
            cells.append([row.name, by, row.block_shape, *figures])
        lines = zip(text_table(cells).splitlines(), ["", *(row.note for row in group)], strict=True)
        sections.append("\n".join(f"{line}  {note}".rstrip() for line, note in lines))
    return "\n\n".join(sections)


def keep_earlier_files(folder: Path) -> None:
    """Free the names that the functions below write to."""
    for name in ("kernels.txt", "kernels.csv", "kernels.png", "stages.png"):
        set_aside(folder / name)


def save_figures(folder: Path, rows: Sequence[Row], heading: str, conditions: dict[str, Any]) -> None:
    """Each line of the CSV carries its conditions, so that files from several machines can be joined."""
    write_atomic(folder / "kernels.txt", f"{heading}\n\n{table(rows)}\n")
    records = [{**asdict(row), **conditions, "format_version": FORMAT_VERSION} for row in rows]
    write_atomic(folder / "kernels.csv", csv_text(records))


def save_plot(folder: Path, rows: Sequence[Row], heading: str) -> None:
    """Speed-up against sparsity, with a panel for each shape."""
    groups = _by_shape(rows)
    across = min(len(groups), 2)
    down = -(-len(groups) // across)
    figure = Figure(figsize=(max(5.2 * across, 7), 3.8 * down + 0.3), layout="constrained")
    figure.suptitle(heading, fontsize=9, wrap=True)
    for number, (title, group) in enumerate(groups.items(), start=1):
        axes = figure.add_subplot(down, across, number)
        curves: dict[str, list[tuple[float, float]]] = {}
        for row in group:
            if row.sparsity is not None and row.achieved_sparsity is not None and row.speedup is not None:
                curves.setdefault(f"{row.name} {row.block_shape}", []).append((row.achieved_sparsity, row.speedup))
        for label, points in curves.items():
            axes.plot(*zip(*sorted(points), strict=True), marker="o", markersize=4, label=label)
        ideal = [step / 100 for step in range(91)]
        axes.plot(ideal, [1 / (1 - x) for x in ideal], color="0.5", linestyle=":", label="at dense efficiency")
        axes.set(title=title, xlabel="Sparsity", ylabel=f"Speed-up over dense ({group[0].implementation})")
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.25)
        axes.legend(fontsize=8, frameon=False, ncols=1 + len(curves) // 12)
    _save(figure, folder / "kernels.png")


def save_stage_plot(folder: Path, rows: Sequence[Row], heading: str) -> None:
    """A bar for each timed stage in each of its forms, if there are any."""
    timed = [row for row in rows if row.name.startswith("stage: ") and row.latency_ms is not None]
    if not timed:
        return
    timed.sort(key=lambda row: (row.shape, row.sparsity or 0, row.block_shape, row.name))
    figure = Figure(figsize=(9, 1 + 0.28 * len(timed)), layout="constrained")
    figure.suptitle(heading, fontsize=9, wrap=True)
    axes, forms = figure.add_subplot(), list(dict.fromkeys(row.implementation for row in timed))
    cases = (row.shape + ("" if row.sparsity is None else f" at {row.sparsity}") for row in timed)
    labels = [
        f"{case}, {row.name.removeprefix('stage: ')}: {row.implementation}"
        for case, row in zip(cases, timed, strict=True)
    ]
    colours = [f"C{forms.index(row.implementation)}" for row in timed]
    bars = axes.barh(range(len(timed)), [row.latency_ms or 0 for row in timed], color=colours, tick_label=labels)
    axes.bar_label(bars, fmt="%.3g", padding=3, fontsize=8)
    axes.set(xlabel="Milliseconds", xscale="log")
    axes.invert_yaxis()
    _save(figure, folder / "stages.png")


def _save(figure: Figure, path: Path) -> None:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    write_atomic(path, image.getvalue())


def _by_shape(rows: Sequence[Row]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.shape + (" causal" if row.causal else ""), []).append(row)
    return groups
