"""What a sweep adds up to: one row for each config, and the rows of the CSV files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from sparse_dit.config import SparseConfig
from sparse_dit.tools.accuracy.identity import config_key
from sparse_dit.tools.accuracy.ranking import (
    Row,
    forecast_share,
    has_skipped,
    is_impossible,
    most_speedup,
    time_left,
    work_left,
)
from sparse_dit.tools.accuracy.sweep import Sweep
from sparse_dit.tools.output.tables import csv_text

_FIGURES = ("psnr_db", "ssim", "lpips", "worst_frame", "worst_frame_psnr_db")
_OPTIONAL_COLUMNS = (
    ("flicker", "flicker", ".2f"),
    ("LPIPS", "lpips", ".4f"),
    ("audio PSNR", "audio_psnr_db", ".1f"),
    ("worst audio", "worst_audio_psnr_db", ".1f"),
)
_LISTED = 3


def summarise(sweep: Sweep) -> list[Row]:
    """One row for each config of a finished sweep."""
    return [_row(sweep, config, label) for config, label in sweep.labels.items()]


def _row(sweep: Sweep, config: SparseConfig, label: str) -> Row:
    by_case = sweep.clips(config)
    clips = list(by_case.values())
    worst = sweep.worst_case(config)
    worst_frame = min(by_case, key=lambda case: by_case[case]["worst_frame_psnr_db"])
    dense_s = fmean(sweep.store.results["dense"][case.key]["seconds"] for case in by_case)
    seconds = fmean(clip["seconds"] for clip in clips)
    stats = [clip["stats"] for clip in clips]
    baseline, forecast = sweep.store.results["baseline"], fmean(map(forecast_share, stats))
    audio_psnr = _mean_if_measured(clips, "audio_psnr_db")
    worst_audio = None if audio_psnr is None else min(by_case, key=lambda case: by_case[case]["audio_psnr_db"])
    return {
        "label": label,
        "key": config_key(config),
        "config": config.to_dict(),
        "seconds": seconds,
        "dense_seconds": dense_s,
        "speedup": dense_s / seconds,
        "clip_seconds": [clip["seconds"] for clip in clips],
        "most_speedup": most_speedup(fmean(map(work_left, stats)) * (1 - forecast), baseline),
        "forecast_share": forecast,
        "time_left": fmean(time_left(each, baseline["call_s"], dense_s) for each in stats),
        # A step cache may skip more calls under one config than under another.
        "calls_computed": fmean(work_left(each) * (each["sparse_calls"] + each["dense_calls"]) for each in stats),
        "achieved_sparsity": fmean(each["achieved_sparsity"] for each in stats),
        "run_sparsity": fmean(each.get("run_sparsity", 0) for each in stats),
        "ran_sparse": any(each["sparse_calls"] and each["achieved_sparsity"] > 0 for each in stats),
        "dense_reasons": sorted({reason for clip in clips for reason in clip["stats"]["dense_reasons"]}),
        "notes": sorted({note for clip in clips for note in clip["stats"]["notes"]}),
        "psnr_db": fmean(clip["psnr_db"] for clip in clips),
        "ssim": fmean(clip["ssim"] for clip in clips),
        "lpips": _mean_if_measured(clips, "lpips"),
        "flicker": _mean_if_measured(clips, "flicker"),
        "worst_psnr_db": by_case[worst]["psnr_db"],
        "worst_clip": worst.described,
        "worst_frame_psnr_db": by_case[worst_frame]["worst_frame_psnr_db"],
        "worst_frame": {**worst_frame.described, "frame": by_case[worst_frame]["worst_frame"]},
        "audio_psnr_db": audio_psnr,
        "worst_audio_psnr_db": worst_audio and by_case[worst_audio]["audio_psnr_db"],
        "worst_audio": worst_audio and worst_audio.described,
        "layers": sweep.store.entry(config)["layers"].get(worst.key),
    }


def _mean_if_measured(clips: Sequence[Row], figure: str) -> float | None:
    return None if any(clip.get(figure) is None for clip in clips) else fmean(clip[figure] for clip in clips)


def table(rows: Sequence[Row], floor: Row) -> list[list[str]]:
    """The cells of the summary table, with the header first."""
    optional = [column for column in _OPTIONAL_COLUMNS if any(row[column[1]] is not None for row in rows)]

    def quality(figures: Row, worst_clip: str) -> list[str]:
        others = ["-" if figures.get(name) is None else format(figures[name], form) for _, name, form in optional]
        worst_frame = f"{figures['worst_frame_psnr_db']:.1f}"
        return [f"{figures['psnr_db']:.1f}", worst_clip, worst_frame, f"{figures['ssim']:.4f}", *others]

    forecasts = any(row["forecast_share"] for row in rows)
    work = ["achieved", "whole run", *["forecast"] * forecasts]
    header = ["config", *work, "seconds", "speed-up", "PSNR", "worst clip", "worst frame", "SSIM"]
    cells = [
        [*header, *(title for title, _, _ in optional)],
        ["dense (floor)", *["-"] * len(work), f"{rows[0]['dense_seconds']:.1f}", "1.00x", *quality(floor, "-")],
    ]
    for number, row in enumerate(rows, start=1):
        sparsity = [f"{row['achieved_sparsity']:.2f}" if row["ran_sparse"] else "dense", f"{row['run_sparsity']:.2f}"]
        sparsity += [f"{row['forecast_share']:.0%}"] * forecasts
        speed = [f"{row['seconds']:.1f}", f"{row['speedup']:.2f}x{' (!)' * is_impossible(row)}"]
        cells.append([f"{number}. {row['label']}", *sparsity, *speed, *quality(row, f"{row['worst_psnr_db']:.1f}")])
    return cells


def findings(rows: Sequence[Row]) -> list[str]:
    """For each config, in sentences: where it is worst, or why it stayed dense."""
    lines = []
    for number, row in enumerate(rows, start=1):
        if is_impossible(row):
            lines.append(
                f"{number}. A speed-up of {row['speedup']:.2f}x is impossible: the work "
                f"skipped allows {row['most_speedup']:.2f}x. The machine was busy during the dense clips, or a step "
                "cache skipped more in the sparse ones."
            )
        notes = [f"{number}. Note: {note}." for note in row["notes"]]
        if not row["ran_sparse"]:
            outcome = "only steps were skipped" if has_skipped(row) else "this row is dense too"
            lines.append(f"{number}. No call was sparse ({'; '.join(row['dense_reasons'])}), so {outcome}.")
        if not has_skipped(row):
            lines += notes
            continue
        clip, frame = row["worst_clip"], row["worst_frame"]
        where = "the same clip" if frame.items() >= clip.items() else _name(frame)
        lines.append(f"{number}. Worst clip: {_name(clip)}. Worst frame: {frame['frame']}, in {where}.")
        if row["worst_audio"]:
            lines.append(f"{number}. Worst audio: {_name(row['worst_audio'])}.")
        lines += notes
        if row["layers"]:
            lines.append(f"{number}. Layers with the largest attention error: {_largest(row['layers'], 'name')}.")
            lines.append(f"{number}. Steps with the largest attention error: {_largest(row['layers'], 'step')}.")
    return lines


def _name(case: Row) -> str:
    prompt = case["prompt"] if len(case["prompt"]) <= 80 else case["prompt"][:77] + "..."
    # Quoted with repr, so that control characters in a prompt cannot reach the terminal.
    return f"{prompt!r}, seed {case['seed']}" + (f", from {case['image']!r}" if "image" in case else "")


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
            "prompt": case.prompt,
            "seed": case.seed,
            **config.to_dict(),
            **{figure: clip[figure] for figure in _FIGURES},
            "seconds": clip["seconds"],
            "dense_seconds": sweep.store.results["dense"][case.key]["seconds"],
            **{name: clip["stats"][name] for name in ("achieved_sparsity", "sparse_calls", "dense_calls")},
            "method_used": clip["stats"]["method"],
            "backend_used": clip["stats"]["backend"],
            "file": clip["file"],
            "run_sparsity": clip["stats"].get("run_sparsity"),
            "flicker": clip.get("flicker"),
            "image": case.image,
            "audio_psnr_db": clip.get("audio_psnr_db"),
            **{name: clip["stats"].get(name) for name in ("computed_passes", "forecast_passes")},
        }
        for config in sweep.configs
        for case, clip in sweep.clips(config).items()
    ]


def save_clip_rows(sweep: Sweep) -> None:
    sweep.store.write("results.csv", csv_text(clip_rows(sweep)))


def layer_rows(sweep: Sweep, rows: Sequence[Row]) -> list[Row]:
    version = sweep.store.results["format_version"]
    return [
        {"format_version": version, "config": row["label"]}
        | {name: row["worst_clip"][name] for name in ("prompt", "seed")}
        | {name: cell[name] for name in ("layer", "name", "step", "error")}
        for row in rows
        for cell in row["layers"] or ()
    ]
