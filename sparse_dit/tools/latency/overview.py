"""The configs of a latency sweep side by side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sparse_dit.tools.output.tables import text_table

Row = dict[str, Any]


def overview_row(name: str, mode: str, summary: dict[str, Any]) -> Row:
    """One config's whole run: the estimate, if one was asked for, or else as it was timed."""
    row = {"config": name, "mode": mode, "covers": None, "dense_s": None, "sparse_s": None, "speedup": None}
    if projection := summary["projection"]:
        part = "end to end" if projection["covers"] == "total" else "denoising"
        row |= {key: projection[key] for key in ("dense_s", "sparse_s", "speedup")}
        row["covers"] = f"{part}, estimated for {projection['steps']} steps"
    elif "total" in summary["speedup"]:
        row |= {f"{side}_s": summary[side]["total"]["median_s"] for side in ("dense", "sparse")}
        row |= {"covers": "end to end", "speedup": summary["speedup"]["total"]}
    else:
        row["covers"] = "nothing was skipped"
    return row | {f"{side}_peak_gib": size / 2**30 for side, size in summary["peak_memory_bytes"].items()}


def overview_text(rows: Sequence[Row]) -> str:
    figures = {"dense_s": "{:.1f} s", "sparse_s": "{:.1f} s", "speedup": "{:.2f}x", "sparse_peak_gib": "{:.2f} GiB"}
    table = [["config", "mode", "dense", "sparse", "speed-up", "peak memory", "covers", "file"]]
    for row in rows:
        cells = ("" if row[key] is None else form.format(row[key]) for key, form in figures.items())
        table.append([row["config"], row["mode"], *cells, row["covers"], row["file"]])
    return text_table(table)
