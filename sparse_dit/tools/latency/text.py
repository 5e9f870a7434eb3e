"""Latency results as the command prints them."""

from __future__ import annotations

from typing import Any

from sparse_dit.runtime.stats import Stats
from sparse_dit.tools.output.environment import describe
from sparse_dit.tools.output.tables import text_table

_ROWS = {
    "encoding": "text encoding",
    "denoising": "denoising",
    "all_pairs_step": "  a dense step",
    "early_step": "  an early step",
    "early_ordering_step": "    ordering the tokens",
    "sparse_step": "  a sparse step",
    "ordering_step": "    ordering the tokens",
    "reusing_step": "    reusing the order",
    "forecast_step": "  a forecast step",
    "decoding": "decoding",
    "total": "end to end",
}


def heading(results: dict[str, Any]) -> str:
    generation, baseline = results["generation"], results["baseline"]
    weights = " with random weights" if results["protocol"]["random_weights"] else ""
    given = ", ".join(
        f"{key} {generation[key]}"
        for key in ("height", "width", "frames", "steps", "guidance", "dtype")
        if generation[key] is not None
    )
    kernel = "Dense attention runs on the back end that the model was given"
    if baseline["shape"]:
        shape = " x ".join(map(str, baseline["shape"]))
        kernel = (
            f"Fastest dense kernel for it: {baseline['kernel']}, {baseline['call_s'] * 1000:.1f} ms a call at {shape}"
        )
    return f"{generation['model'] or 'The demo model'}{weights}: {given}\n{describe(results['environment'])}\n{kernel}"


def mode_text(mode: str, trials: dict[str, Any]) -> str:
    """The table and the notes of one mode, eager or compiled."""
    summary, last = trials["summary"], trials["sparse"][-1]
    rows = [[mode, "dense", "spread", "sparse", "spread", "speed-up"]]
    for part, label in _ROWS.items():
        dense, sparse = (summary[side].get(part) for side in ("dense", "sparse"))
        if (dense or sparse) and (part != "reusing_step" or last["ordering_steps"]):
            speedup = summary["speedup"].get(part)
            rows.append([label, *_cells(dense), *_cells(sparse), f"{speedup:.2f}x" if speedup else ""])
    dense_gib, sparse_gib = (f"{size / 2**30:.2f} GiB" for size in summary["peak_memory_bytes"].values())
    rows.append(["peak memory", dense_gib, "", sparse_gib, "", ""])
    return "\n\n".join([text_table(rows), "\n".join(_notes(trials)), str(Stats(**last["stats"]))])


def _cells(timing: dict[str, Any] | None) -> list[str]:
    if timing is None:
        return ["", ""]
    return [f"{timing['median_s']:.3f} s", "-" if timing["spread"] is None else f"{timing['spread']:.1%}"]


def _notes(trials: dict[str, Any]) -> list[str]:
    summary, last = trials["summary"], trials["sparse"][-1]
    notes = [f"Medians over trials, {len(trials['sparse'])} a side; the spread is their range over the median."]
    if last["sparse_steps"]:
        first, *_, final = last["sparse_steps"] * 2
        ordered = f"; tokens are ordered at {', '.join(map(str, last['ordering_steps']))}"
        notes.append(
            f"Sparse steps timed: {first}{f' to {final}' if final > first else ''}, counting from 0, "
            f"of {last['planned_steps']}{ordered if last['ordering_steps'] else ''}."
        )
    elif not last["stats"]["sparse_calls"]:
        outcome = "any gain is from forecast steps" if last["forecast_steps"] else "both columns time dense attention"
        notes.append(f"No call was sparse, so {outcome}. The reasons are listed below.")
    if last["forecast_steps"]:
        notes.append(f"Forecast steps timed: {len(last['forecast_steps'])} of {len(last['step_s'])}.")
    for part, name in (("step", "a dense step"), ("total", "a dense clip")):
        if summary["ceiling"].get(part):
            share, ceiling = summary["attention_share"][part], summary["ceiling"][part]
            without = " with no step skipped" if part == "total" and last["forecast_steps"] else ""
            notes.append(
                f"Attention is {share:.0%} of {name}, so the best speed-up possible{without} is {ceiling:.2f}x."
            )
        elif part in summary["ceiling"]:
            notes.append(f"Attention alone took longer than {name}: the machine is too busy to tell its share.")
    if over_best := summary["step_speedup_over_best"]:
        notes.append(
            "The stock model cannot use the fastest dense kernel, because it passes a mask or torch lacks that kernel. "
            f"Against it, a sparse step's speed-up would be {over_best:.2f}x."
        )
    if projection := summary["projection"]:
        forecast = f" and {projection['forecast_steps']} forecast" if projection["forecast_steps"] else ""
        notes.append(
            f"Estimate for {projection['steps']} steps, {projection['early_steps'] + projection['sparse_steps']} of "
            f"them sparse{forecast} "
            f"({_ROWS[projection['covers']]}): {projection['dense_s']:.1f} s dense, {projection['sparse_s']:.1f} s "
            f"sparse, {projection['speedup']:.2f}x."
        )
    if any(trial["compiled_during_run"] for side in ("dense", "sparse") for trial in trials[side]):
        notes.append("torch.compile kept compiling during the timed trials, and its time is in these figures.")
    return notes
