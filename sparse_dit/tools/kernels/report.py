"""The benchmark's results as a table, a CSV and a plot."""

import csv
import io
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from sparse_dit.text.files import write_atomic
from sparse_dit.tools.kernels.bench import Row
from sparse_dit.tools.kernels.peer_report import PREFIX, peer_figure, verdicts
from sparse_dit.tools.output.names import set_aside
from sparse_dit.tools.output.tables import csv_text, text_table

FORMAT_VERSION = 1
_FIGURES = {
    "sparsity": ("sparsity", "{:.2f}"),
    "achieved": ("achieved_sparsity", "{:.3f}"),
    "ms": ("latency_ms", "{:.3f}"),
    "spread": ("spread", "{:.0%}"),
    "speed-up": ("speedup", "{:.2f}x"),
    "TFLOP/s": ("tflops", "{:.4g}"),
    "peak MB": ("peak_mb", "{:.0f}"),
    "error": ("error", "{:.0e}"),
    "off dense": ("dense_error", "{:.4f}"),
}


def table(rows: Sequence[Row]) -> str:
    sections = []
    for title, group in _by_shape(rows).items():
        shown = {head: how for head, how in _FIGURES.items() if any(getattr(row, how[0]) is not None for row in group)}
        cells = [[title, "by", "setting", *shown]]
        for row in group:
            values = [(getattr(row, field), style) for field, style in shown.values()]
            figures = ("-" if value is None else style.format(value) for value, style in values)
            by = row.implementation + (", 8bit" if row.precision == "8bit" else "")
            cells.append([row.name.removeprefix(PREFIX), by, row.setting or row.block_shape, *figures])
        lines = zip(text_table(cells).splitlines(), ["", *(row.note for row in group)], strict=True)
        sections.append("\n".join(f"{line}  {note}".rstrip() for line, note in lines))
    return "\n\n".join(filter(None, [*sections, "\n".join(verdicts(rows))]))


def keep_earlier_files(folder: Path) -> None:
    """Free the names that the functions below write to."""
    for name in ("kernels.txt", "kernels.csv", "kernels.png", "stages.png", "peers.png"):
        set_aside(folder / name)


def save_figures(folder: Path, rows: Sequence[Row], heading: str, conditions: dict[str, Any]) -> None:
    """Each line of the CSV carries its conditions, so that files from several machines can be joined."""
    write_atomic(folder / "kernels.txt", f"{heading}\n\n{table(rows)}\n")
    records = [{**asdict(row), **conditions, "format_version": FORMAT_VERSION} for row in rows]
    write_atomic(folder / "kernels.csv", csv_text(records))


def read_rows(path: Path) -> tuple[list[Row], dict[str, str]]:
    """The rows of a CSV from this release or an earlier one, and the conditions of its first line."""
    records = list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
    readers: dict[Any, Any] = {str: str, bool: "True".__eq__, float | None: float}
    kinds = {field.name: readers[field.type] for field in fields(Row)}
    rows = [Row(**{key: read(line[key]) for key, read in kinds.items() if line.get(key)}) for line in records]
    return rows, {key: text for key, text in records[0].items() if key not in kinds}


def save_peer_plot(path: Path, rows: Sequence[Row], heading: str) -> None:
    if (figure := peer_figure(rows, heading)) is not None:
        _save(figure, path)


def save_plot(folder: Path, rows: Sequence[Row], heading: str) -> None:
    """Speed-up against sparsity, with a panel for each shape."""
    groups = _by_shape([row for row in rows if not row.name.startswith(PREFIX)])
    if not groups:
        return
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
        kind = " causal" if row.causal else " from the demo model" if row.name.startswith(PREFIX) else ""
        groups.setdefault(row.shape + kind, []).append(row)
    return groups
