"""What a sweep adds up to: one row for each config, the config to pick, and the rows of the CSV files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from sparse_dit.config import SparseConfig
from sparse_dit.tools.accuracy.grid import labels
from sparse_dit.tools.accuracy.store import config_key
from sparse_dit.tools.accuracy.sweep import Sweep

Row = dict[str, Any]

_FIGURES = ("psnr_db", "ssim", "lpips", "worst_frame", "worst_frame_psnr_db")
_LISTED = 3


def summarise(sweep: Sweep) -> list[Row]:
    """One row for each config of a finished sweep."""
    return [_row(sweep, config, label) for config, label in zip(sweep.configs, labels(sweep.configs), strict=True)]


def _row(sweep: Sweep, config: SparseConfig, label: str) -> Row:
    by_case = sweep.clips(config)
    clips = list(by_case.values())
    worst = sweep.worst_case(config)
    worst_frame = min(by_case, key=lambda case: by_case[case]["worst_frame_psnr_db"])
    dense_s = fmean(sweep.store.results["dense"][case.key]["seconds"] for case in by_case)
    seconds = fmean(clip["seconds"] for clip in clips)
    distances = [clip["lpips"] for clip in clips]
    return {
        "label": label,
        "key": config_key(config),
        "config": config.to_dict(),
        "seconds": seconds,
        "dense_seconds": dense_s,
        "speedup": dense_s / seconds,
        "achieved_sparsity": fmean(clip["stats"]["achieved_sparsity"] for clip in clips),
        "ran_sparse": any(clip["stats"]["sparse_calls"] for clip in clips),
        "dense_reasons": sorted({reason for clip in clips for reason in clip["stats"]["dense_reasons"]}),
        "notes": sorted({note for clip in clips for note in clip["stats"]["notes"]}),
        "psnr_db": fmean(clip["psnr_db"] for clip in clips),
        "ssim": fmean(clip["ssim"] for clip in clips),
        "lpips": None if None in distances else fmean(distances),
        "worst_psnr_db": by_case[worst]["psnr_db"],
        "worst_clip": worst._asdict(),
        "worst_frame_psnr_db": by_case[worst_frame]["worst_frame_psnr_db"],
        "worst_frame": {**worst_frame._asdict(), "frame": by_case[worst_frame]["worst_frame"]},
        "layers": sweep.store.entry(config)["layers"].get(worst.key),
    }


def fastest_meeting(rows: Sequence[Row], min_psnr_db: float) -> Row | None:
    """The fastest config whose worst clip reaches the PSNR. One that never ran sparse proves nothing."""
    passing = [row for row in rows if row["ran_sparse"] and row["worst_psnr_db"] >= min_psnr_db]
    return min(passing, key=lambda row: row["seconds"], default=None)


def table(rows: Sequence[Row], floor: Row) -> list[list[str]]:
    """The cells of the summary table, with the header first."""

    def quality(figures: Row, worst_clip: str) -> list[str]:
        lpips = [f"{figures['lpips']:.4f}" if figures["lpips"] is not None else "-"] if has_lpips else []
        worst_frame = f"{figures['worst_frame_psnr_db']:.1f}"
        return [f"{figures['psnr_db']:.1f}", worst_clip, worst_frame, f"{figures['ssim']:.4f}", *lpips]

    has_lpips = any(row["lpips"] is not None for row in rows)
    header = ["config", "achieved", "seconds", "speed-up", "PSNR", "worst clip", "worst frame", "SSIM"]
    cells = [
        [*header, *(["LPIPS"] if has_lpips else [])],
        ["dense (floor)", "-", f"{rows[0]['dense_seconds']:.1f}", "1.00x", *quality(floor, "-")],
    ]
    for number, row in enumerate(rows, start=1):
        achieved = f"{row['achieved_sparsity']:.2f}" if row["ran_sparse"] else "dense"
        speed = [f"{row['seconds']:.1f}", f"{row['speedup']:.2f}x"]
        cells.append([f"{number}. {row['label']}", achieved, *speed, *quality(row, f"{row['worst_psnr_db']:.1f}")])
    return cells


def findings(rows: Sequence[Row]) -> list[str]:
    """For each config, in sentences: where it is worst, or why it stayed dense."""
    lines = []
    for number, row in enumerate(rows, start=1):
        if not row["ran_sparse"]:
            lines.append(f"{number}. No call was sparse ({'; '.join(row['dense_reasons'])}), so this row is dense too.")
            continue
        clip, frame = row["worst_clip"], row["worst_frame"]
        where = "the same clip" if frame.items() >= clip.items() else _name(frame)
        lines.append(f"{number}. Worst clip: {_name(clip)}. Worst frame: {frame['frame']}, in {where}.")
        lines += [f"{number}. Note: {note}." for note in row["notes"]]
        if row["layers"]:
            lines.append(f"{number}. Layers with the largest attention error: {_largest(row['layers'], 'name')}.")
            lines.append(f"{number}. Steps with the largest attention error: {_largest(row['layers'], 'step')}.")
    return lines


def _name(case: Row) -> str:
    prompt = case["prompt"] if len(case["prompt"]) <= 80 else case["prompt"][:77] + "..."
    # Quoted with repr, so that control characters in a prompt cannot reach the terminal.
    return f"{prompt!r}, seed {case['seed']}"


def _largest(cells: Sequence[Row], axis: str) -> str:
    errors = defaultdict(list)
    for cell in cells:
        errors[cell[axis]].append(cell["error"])
    ranked = sorted(errors, key=lambda name: fmean(errors[name]), reverse=True)
    return ", ".join(f"{name} ({fmean(errors[name]):.3f})" for name in ranked[:_LISTED])


def clip_rows(sweep: Sweep) -> list[Row]:
    """One flat row for each sparse clip made so far."""
    return [
        {
            "format_version": sweep.store.results["format_version"],
            **case._asdict(),
            **config.to_dict(),
            **{figure: clip[figure] for figure in _FIGURES},
            "seconds": clip["seconds"],
            "dense_seconds": sweep.store.results["dense"][case.key]["seconds"],
            **{name: clip["stats"][name] for name in ("achieved_sparsity", "sparse_calls", "dense_calls")},
            "method_used": clip["stats"]["method"],
            "backend_used": clip["stats"]["backend"],
            "file": clip["file"],
        }
        for config in sweep.configs
        for case, clip in sweep.clips(config).items()
    ]


def layer_rows(sweep: Sweep, rows: Sequence[Row]) -> list[Row]:
    version = sweep.store.results["format_version"]
    return [
        {"format_version": version, "config": row["label"], **row["worst_clip"], **cell}
        for row in rows
        for cell in row["layers"] or ()
    ]
