"""The accuracy report: one HTML page that holds its own clips and plots."""

from __future__ import annotations

import base64
import secrets
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from sparse_dit.tools.accuracy import plots
from sparse_dit.tools.accuracy.comparison import DIFFERENCE_GAIN
from sparse_dit.tools.accuracy.ranking import Row
from sparse_dit.tools.accuracy.summary import findings, table
from sparse_dit.tools.accuracy.sweep import Sweep
from sparse_dit.tools.output.environment import describe

# Browsers stall on a page much over these, and Chromium gives a page only so many video players.
MAX_EMBEDDED_BYTES = 64 << 20
MAX_EMBEDDED_CLIPS = 60

_TYPES = {".mp4": "video/mp4", ".png": "image/png", ".svg": "image/svg+xml"}


def render_report(sweep: Sweep, rows: Sequence[Row], min_psnr_db: float | None, verdict: str | None) -> str:
    results, floor = sweep.store.results, sweep.floor
    assert floor is not None
    sections = []
    for config, row in zip(sweep.configs, rows, strict=True):
        clips = [
            {"flicker": None, "audio_psnr_db": None, **clip, **case._asdict(), "source": None}
            for case, clip in sweep.clips(config).items()
        ]
        layers = _data_url(plots.error_by_layer_and_step(row["layers"]), ".svg") if row["layers"] else None
        sections.append({"label": row["label"], "clips": sorted(clips, key=lambda c: c["psnr_db"]), "layers": layers})
    _embed(sections, sweep.store.folder)
    shared = {key: value for key, value in rows[0]["config"].items() if all(r["config"][key] == value for r in rows)}
    details = {**results["conditions"], "dense kernel": results["baseline"]["kernel"], **shared}
    template = resources.files("sparse_dit.tools.accuracy").joinpath("report.html").read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True).from_string(template)
    return page.render(
        model=results["conditions"]["model"],
        machine=describe(sweep.store.environment),
        table=table(rows, floor),
        verdict=verdict,
        has_audio=rows[0]["audio_psnr_db"] is not None,
        findings=findings(rows),
        plot=_data_url(plots.quality_against_speed(rows, floor["psnr_db"], min_psnr_db), ".svg"),
        sections=sections,
        gain=DIFFERENCE_GAIN,
        details={name: value for name, value in details.items() if value is not None},
        nonce=secrets.token_hex(8),
    )


def _embed(sections: Sequence[dict[str, Any]], folder: Path) -> None:
    """Give a `source` to every config's worst clip, then to every second worst, and so on while there is room."""
    room, count = MAX_EMBEDDED_BYTES, 0
    for equally_ranked in zip(*(section["clips"] for section in sections), strict=True):
        for clip in equally_ranked:
            path = folder / clip["file"]
            is_ours = path.parent == folder / "clips" and path.suffix in _TYPES and path.is_file()
            if is_ours and count < MAX_EMBEDDED_CLIPS and path.stat().st_size <= room:
                room, count = room - path.stat().st_size, count + 1
                clip["source"] = _data_url(path.read_bytes(), path.suffix)


def _data_url(data: bytes, suffix: str) -> str:
    return f"data:{_TYPES[suffix]};base64,{base64.b64encode(data).decode()}"
