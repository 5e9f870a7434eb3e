"""The accuracy report's two figures, as SVG."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def quality_against_speed(rows: Sequence[dict[str, Any]], floor_db: float, min_psnr_db: float | None) -> bytes:
    """One numbered point for each config at its mean PSNR, with a line down to its worst clip."""
    figure = Figure(figsize=(8, 3.8 + 0.2 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for number, row in enumerate(rows, start=1):
        point = row["speedup"], row["psnr_db"]
        drop = [[max(row["psnr_db"] - row["worst_psnr_db"], 0)], [0]]
        axes.errorbar(*point, yerr=drop, fmt="o", capsize=4, label=f"{number}. {row['label']}")
        axes.annotate(str(number), point, xytext=(7, 2), textcoords="offset points")
    axes.axvline(1, color="0.6", linewidth=1)
    if min_psnr_db is not None:
        axes.axhline(min_psnr_db, color="firebrick", linestyle="--", linewidth=1, label="--min-psnr")
    # In float32 the floor lies so far above the points that drawing it would flatten them.
    if floor_db < max(row["psnr_db"] for row in rows) + 15:
        axes.axhline(floor_db, color="0.3", linestyle=":", linewidth=1, label="dense against dense")
    axes.set(xlabel="Speed-up over dense, whole clip", ylabel="PSNR (dB): mean, and worst clip")
    axes.margins(0.12)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower left", frameon=False)
    return _svg(figure)


def error_by_layer_and_step(cells: Sequence[dict[str, Any]]) -> bytes:
    """A heat map of the attention error. Calls that ran dense are blank."""
    errors = np.full([max(cell[axis] for cell in cells) + 1 for axis in ("layer", "step")], np.nan)
    for cell in cells:
        errors[cell["layer"], cell["step"]] = cell["error"]
    figure = Figure(figsize=(8, 2.4 + 0.05 * len(errors)), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(errors, aspect="auto", cmap="viridis", interpolation="none", vmin=0)
    figure.colorbar(image, label="Relative error")
    axes.set(xlabel="Step", ylabel="Layer", title="Attention error by layer and step (blank: dense or forecast)")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    return _svg(figure)


def _svg(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="svg")
    return image.getvalue()
