"""Which config is fastest, where each clip was timed once on a machine that may have been busy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

Row = dict[str, Any]

EIGHT_BIT_GAIN = 2.0
"""The most that 8 bits can gain: a card multiplies them at twice the rate of 16."""
_KERNEL_GAIN = 1.15
"""How much faster our kernel can be than the dense one, on the same number of pairs."""
_LEAST_NOISE = 0.05
_SAME_WORK = 0.02


def work_left(stats: Mapping[str, Any]) -> float:
    """The share of the computed passes' attention that was not skipped, an 8-bit pair counting half."""
    return (1 - stats.get("run_sparsity", 0)) / (EIGHT_BIT_GAIN if stats.get("precision") == "8bit" else 1)


def forecast_share(stats: Mapping[str, Any]) -> float:
    """Of the run's passes."""
    forecast = stats.get("forecast_passes", 0)
    return forecast / (forecast + max(stats.get("computed_passes", 0), 1))


def time_left(stats: Mapping[str, Any], attention_s: float, dense_s: float) -> float:
    """An estimate of the run's time as a share of a dense one's, given the seconds of one dense attention call.

    A forecast saves the whole of a pass, and sparsity only its attention.
    """
    computed = 1 - forecast_share(stats)
    attention_share = min((stats["sparse_calls"] + stats["dense_calls"]) / computed * attention_s / dense_s, 1)
    return computed * (1 - attention_share * (1 - work_left(stats)))


def most_speedup(work: float, baseline: Mapping[str, Any]) -> float:
    """What the work skipped allows, if attention were all of a clip's time."""
    # A model that passes a mask runs a slower dense kernel than the one that ours keeps up with.
    mask_cost = baseline["call_s"] / baseline["best_call_s"] if baseline["best_call_s"] else 1
    return mask_cost / work


def is_impossible(row: Row) -> bool:
    return row["speedup"] > _KERNEL_GAIN * row["most_speedup"]


def has_skipped(row: Row) -> bool:
    return row["ran_sparse"] or row["forecast_share"] > 0


def lowest_psnr(row: Row) -> float:
    """Of any clip's picture, or of its sound."""
    return min(psnr for psnr in (row["worst_psnr_db"], row.get("worst_audio_psnr_db")) if psnr is not None)


def fastest_meeting(rows: Sequence[Row], min_psnr_db: float) -> tuple[Row, bool] | None:
    """The fastest config whose worst clip reaches the PSNR, and whether the times showed it to be the fastest.

    Where they are too noisy to, it is the one that computed the least. One that skipped nothing proves nothing.
    """
    passing = [row for row in rows if has_skipped(row) and lowest_psnr(row) >= min_psnr_db]
    if not passing:
        return None
    quickest, trusted = min(passing, key=lambda row: row["seconds"]), not any(map(is_impossible, rows))
    rivals = [row for row in passing if row is quickest or not (trusted and _is_clearly_faster(quickest, row))]
    if len(rivals) == 1:
        return quickest, trusted
    # Counts of attention calls can be compared only between configs that compute as many passes.
    share = min(rivals, key=lambda row: row["time_left"])["forecast_share"]
    rivals = [row for row in rivals if row["forecast_share"] == share]
    least = min(row["calls_computed"] for row in rivals)
    leanest = [row for row in rivals if row["calls_computed"] <= least * (1 + _SAME_WORK)]
    return min(leanest, key=lambda row: (is_impossible(row), row["seconds"])), False


def _is_clearly_faster(row: Row, other: Row) -> bool:
    """On every clip, by more than the gain differs between clips. One clip says nothing of the noise."""
    gains = [theirs / own for own, theirs in zip(row["clip_seconds"], other["clip_seconds"], strict=True)]
    return len(gains) > 1 and min(gains) > max(1 + _LEAST_NOISE, max(gains) / min(gains))
