"""A finished sweep's table, and the files that present it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from sparse_dit.config import SparseConfig
from sparse_dit.text import parsing
from sparse_dit.text.errors import InputError
from sparse_dit.tools.accuracy import summary
from sparse_dit.tools.accuracy.ranking import Row, fastest_meeting
from sparse_dit.tools.accuracy.report import render_report
from sparse_dit.tools.accuracy.sweep import Sweep
from sparse_dit.tools.output.environment import describe
from sparse_dit.tools.output.names import set_aside
from sparse_dit.tools.output.tables import csv_text, text_table


class Table(list[Row]):
    """One dict for each config. Printed, it is the table that `sparse-dit accuracy` shows."""

    def __init__(self, rows: Sequence[Row], text: str, report: Path, best: SparseConfig | None) -> None:
        super().__init__(rows)
        self._text, self.report, self.best = text, report, best

    def __repr__(self) -> str:
        return self._text


def parse_min_psnr(key: str, typed: str | float | None) -> float | None:
    if typed is None:
        return None
    expected = "a number of decibels above 0, such as 30"
    value = parsing.parse_number(key, str(typed).lower().removesuffix("db"), expected)
    if value <= 0 or parsing.is_percentage(typed):
        raise InputError(f"{key} must be {expected}, got {parsing.shown(typed)}")
    return float(value)


def conclude(sweep: Sweep, min_psnr: float | None) -> Table:
    """Write the report, the CSV files and, given a `min_psnr`, best.yaml."""
    store, rows = sweep.store, summary.summarise(sweep)
    assert sweep.floor is not None
    store.results["summary"] = [{key: value for key, value in row.items() if key != "layers"} for row in rows]
    store.save()
    best, verdict = (None, None) if min_psnr is None else _record_best(store.folder / "best.yaml", rows, min_psnr)
    files = {"results.csv": csv_text(summary.clip_rows(sweep))}
    if layers := summary.layer_rows(sweep, rows):
        files["layers.csv"] = csv_text(layers)
    files["report.html"] = render_report(sweep, rows, min_psnr, verdict)
    for name, text in files.items():
        store.write(name, text)

    report = store.folder / "report.html"
    paragraphs = [
        f"{store.results['conditions']['model']} on {describe(store.environment)}",
        text_table(summary.table(rows, sweep.floor)),
        "\n".join([*summary.findings(rows), *filter(None, [verdict])]),
        f"Wrote {report}, with {', '.join(['results.json', *list(files)[:-1]])} beside it",
    ]
    return Table(rows, "\n\n".join(paragraphs), report, best)


def _record_best(path: Path, rows: Sequence[Row], min_psnr: float) -> tuple[SparseConfig | None, str]:
    """Write the winner to `path`, and say what happened."""
    # Left in place, an earlier winner would pass for this sweep's. It may have been edited, so it is kept.
    set_aside(path)
    found = fastest_meeting(rows, min_psnr)
    clips = "every clip" if rows[0]["audio_psnr_db"] is None else "every clip's picture and sound"
    if found is None:
        fewer = ", fewer skip_steps" * any(row["forecast_share"] for row in rows)
        return (
            None,
            f"No sparse config reaches {min_psnr:g} dB on {clips}; try a lower sparsity{fewer} or more dense_steps.",
        )
    best, by_time = found
    config = SparseConfig.from_dict(best["config"])
    config.to_yaml(path)
    if not by_time:
        skipped = f"{best['run_sparsity']:.0%} of the run's attention"
        if best["forecast_share"]:
            skipped = (
                f"{best['forecast_share']:.0%} of the passes and {best['run_sparsity']:.0%} of the others' attention"
            )
        return config, (
            f"Least work with {min_psnr:g} dB on {clips}: {best['label']}, which skips {skipped}, in {path}. "
            "The times are too noisy or too few to rank by; "
            "`sparse-dit latency` times a config with care."
        )
    slower = "" if best["speedup"] > 1 else " It is no faster than dense attention here."
    verdict = f"Fastest with {min_psnr:g} dB on {clips}: {best['label']}, at {best['speedup']:.2f}x, in {path}."
    return config, verdict + slower
