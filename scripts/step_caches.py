"""`skip_steps` beside the other step caches, each in its own code, on the demo model. Needs cache-dit.

Each cache is tried in several forms. A gate's threshold is searched for until it runs a half, and then a third, of the
blocks. Every trial goes into a CSV and a plot, and each cache's best at those two costs is printed.
"""

import argparse
import ast
import contextlib
import copy
import functools
import io
import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import numpy as np
import torch
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from sparse_dit import SparseAttnProcessor, SparseConfig
from sparse_dit.demo import pipeline as demo
from sparse_dit.runtime.schedule import Schedule
from sparse_dit.tools.output.environment import describe, environment
from sparse_dit.tools.output.tables import csv_text, text_table

Row = dict[str, Any]
STEPS, SHIFT, GUIDANCE = 50, 5.0, 3.0
TARGETS = (25, 17)
"""Costs, in whole steps' blocks."""
OURS, FEWER = "skip_steps", "fewer steps"
TRIES = 4


class Form(NamedTuple):
    peer: str
    options: dict[str, Any]
    strengths: Sequence[Any] | float
    """Those to try, or the threshold that a search starts from."""


def sea_cache(pipe: Any, threshold: float, **options: Any) -> None:
    def noisy_clips(module: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
        return list(kwargs["hidden_states"][:, :3])

    def with_the_step(name: str) -> Any:
        index = pipe.scheduler.step_index or 0
        return context(name, step_index=index, sigma=float(pipe.scheduler.sigmas[index]), num_inference_steps=STEPS)

    context, pipe.transformer.cache_context = pipe.transformer.cache_context, with_the_step
    pipe.transformer.enable_cache(diffusers.SeaCacheConfig(threshold, raw_vision_callback=noisy_clips, **options))


def mag_cache(pipe: Any, threshold: float, **options: Any) -> None:
    pipe.transformer.enable_cache(diffusers.MagCacheConfig(threshold, num_inference_steps=STEPS, **options))


def taylor_seer(pipe: Any, interval: int, opening: int = 5, **options: Any) -> None:
    # Its own patterns match no module of Wan's.
    modules = None if options["use_lite_mode"] else [r"blocks\.\d+\.(attn1|attn2|ffn)"]
    fixed = {"disable_cache_before_step": opening, "disable_cache_after_step": STEPS - 1, "cache_identifiers": modules}
    config = diffusers.TaylorSeerCacheConfig(interval, taylor_factors_dtype=torch.float32, **fixed, **options)
    pipe.transformer.enable_cache(config)


def first_block_cache(pipe: Any, threshold: float) -> None:
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold))


def db_cache(pipe: Any, strength: float, calibrator: str | None, on_our_steps: bool = False) -> None:
    import cache_dit

    options: dict[str, Any] = {"residual_diff_threshold": strength}
    if on_our_steps:
        skipped = Schedule(SparseConfig(skip_steps=int(strength)), STEPS).skipped
        mask = [int(step not in skipped) for step in range(STEPS)]
        options = {"steps_computation_mask": mask, "steps_computation_policy": "static"}
    # cache-dit knows pipelines by name, so it has to be told where this one's blocks are.
    blocks = {"blocks": pipe.transformer.blocks, "forward_pattern": cache_dit.ForwardPattern.Pattern_2}
    cache_dit.enable_cache(
        cache_dit.BlockAdapter(pipe=pipe, transformer=pipe.transformer, has_separate_cfg=True, **blocks),
        cache_config=cache_dit.DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=4, **options),
        calibrator_config=calibrator and getattr(cache_dit, f"{calibrator}CalibratorConfig")(),
    )


PEERS: dict[str, Callable[..., None]] = {
    "cache-dit": db_cache,
    "SeaCache": sea_cache,
    "MagCache": mag_cache,
    "TaylorSeer": taylor_seer,
    "FirstBlockCache": first_block_cache,
    FEWER: lambda pipe, steps: None,
    OURS: lambda pipe, skipped: SparseAttnProcessor(sparsity=0, skip_steps=skipped).attach(pipe),
}
FORMS = [
    # DMD's decompositions take too long for a search.
    Form("cache-dit", {"calibrator": "DMD"}, (0.1, 0.25)),
    *(Form("cache-dit", {"calibrator": name}, 0.1) for name in (None, "TaylorSeer")),
    *(Form("cache-dit", {"calibrator": name, "on_our_steps": True}, (30, 40)) for name in ("TaylorSeer", "FoCa")),
    Form("SeaCache", {"max_consecutive_cached": 2}, (0.15, 0.19, 0.25)),
    *(Form("SeaCache", {"max_consecutive_cached": 0, "retention_steps": first}, 0.25) for first in (1, 6)),
    Form("SeaCache", {"max_consecutive_cached": 4, "retention_steps": 3, "cache_end_steps": 2}, 0.25),
    *(Form("MagCache", {"max_skip_steps": n, "retention_ratio": share}, 0.06) for n, share in ((6, 0.2), (3, 0.06))),
    *(Form("TaylorSeer", {"use_lite_mode": lite, "max_order": n}, (2, 3, 4)) for lite in (False, True) for n in (1, 2)),
    Form("TaylorSeer", {"use_lite_mode": False, "max_order": 1, "opening": 11}, (3, 8)),
    Form("FirstBlockCache", {}, 0.1),
    Form(FEWER, {}, (33, 25, 17, 14)),
    Form(OURS, {}, (17, 25, 33, 36)),
]


class Bench:
    """Makes the clips under one cache at a time."""

    def __init__(self, clips: int, batch: int, size: tuple[int, int, int], device: str) -> None:
        self.prompts = (Path(__file__).parents[1] / "configs" / "demo-prompts.txt").read_text().splitlines()[:clips]
        self.batch, self.size = batch, size
        dtype = torch.float32 if device == "cpu" else torch.float16
        self.model = demo.DemoPipeline.load(torch_dtype=dtype).transformer.to(device)
        self.uncached = self._clips(self._pipeline(), STEPS)

    def trial(self, form: Form, strength: Any) -> Row:
        pipe, ran = self._pipeline(), []
        for number, block in enumerate(pipe.transformer.blocks):
            block.attn1.to_q.register_forward_hook(lambda *_, n=number: ran.append((n, pipe.scheduler.step_index or 0)))
        PEERS[form.peer](pipe, strength, **form.options, **self._calibration if form.peer == "MagCache" else {})
        clips = self._clips(pipe, strength if form.peer == FEWER else STEPS)
        psnr = 10 * torch.log10(4 / (clips - self.uncached).square().flatten(1).mean(1).clamp(min=4e-10))
        calls, blocks = 2 * len(range(0, len(self.prompts), self.batch)), len(self.model.blocks)
        whole = [step for number, step in ran if number == blocks - 1]
        return {
            "peer": form.peer,
            "form": " ".join(f"{name}={value}" for name, value in form.options.items()),
            "strength": strength,
            "blocks_run": len(ran) / calls,
            "cost_in_steps": len(ran) / calls / blocks,
            "psnr_db": psnr.mean().item(),
            "worst_psnr_db": psnr.min().item(),
            "steps_mostly_computed": " ".join(str(step) for step in range(STEPS) if 2 * whole.count(step) >= calls),
        }

    @functools.cached_property
    def _calibration(self) -> dict[str, Any]:
        """MagCache prints its ratios, for each branch of each call. It is calibrated on the very clips of the test."""
        pipe = self._pipeline()
        mag_cache(pipe, 0, calibrate=True)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            self._clips(pipe, STEPS)
        lists = [ast.literal_eval(line) for line in printed.getvalue().splitlines() if line.startswith("[1.0")]
        return {"mag_ratios": np.mean(lists, axis=0).tolist()}

    def _pipeline(self) -> Any:
        # cache-dit patches a pipeline's class.
        own_class = type("DemoPipeline", (demo.DemoPipeline,), {})
        pipe = own_class(copy.deepcopy(self.model), diffusers.FlowMatchEulerDiscreteScheduler(shift=SHIFT))
        pipe.set_progress_bar_config(disable=True)
        return pipe

    def _clips(self, pipe: Any, steps: int) -> torch.Tensor:
        request: dict[str, Any] = dict(zip(("num_frames", "height", "width"), self.size, strict=True))
        request |= {"num_inference_steps": steps, "guidance_scale": GUIDANCE, "output_type": "latent"}
        clips = []
        for first in range(0, len(self.prompts), self.batch):
            prompts = self.prompts[first : first + self.batch]
            generators = [torch.Generator().manual_seed(first + number) for number in range(len(prompts))]
            clips.append(pipe(prompts, generator=generators, **request).frames)
        return torch.cat(clips).clamp(-1, 1)


bench_for = functools.cache(Bench)


def try_form(setting: tuple[Any, ...], form: Form) -> list[Row]:
    trial = functools.partial(bench_for(*setting).trial, form)
    return list(search(trial, form.strengths) if isinstance(form.strengths, float) else map(trial, form.strengths))


def search(trial: Callable[[float], Row], start: float) -> Iterator[Row]:
    """Trials whose thresholds close in on each target. A higher threshold runs fewer blocks."""
    yield (row := trial(start))
    costs = {start: row["cost_in_steps"]}
    for target in TARGETS:
        for _ in range(TRIES):
            dearer = max((each for each in costs if costs[each] > target), default=None)
            cheaper = min((each for each in costs if costs[each] <= target), default=None)
            if cheaper is not None and costs[cheaper] > target - 1:
                break
            if dearer is None or cheaper is None:
                threshold = min(costs) / 3 if dearer is None else max(costs) * 3
            else:
                share = (costs[dearer] - target + 0.5) / (costs[dearer] - costs[cheaper])
                threshold = dearer * (cheaper / dearer) ** min(max(share, 0.2), 0.8)
            yield (row := trial(threshold := float(f"{threshold:.3g}")))
            is_stuck, costs[threshold] = row["cost_in_steps"] in costs.values(), row["cost_in_steps"]
            if is_stuck:
                break


def best_at(rows: Sequence[Row], peer: str, cost: float) -> tuple[float, Row] | None:
    """The most that a peer gives at that cost or less, or between two trials of one form; and the nearest trial."""
    own = [row for row in rows if row["peer"] == peer]
    found = [(row["psnr_db"], row) for row in own if row["cost_in_steps"] <= cost]
    for form in {row["form"] for row in own}:
        line = sorted((row for row in own if row["form"] == form), key=lambda row: row["cost_in_steps"])
        costs, psnrs = ([row[name] for row in line] for name in ("cost_in_steps", "psnr_db"))
        if costs[0] <= cost <= costs[-1]:
            found.append((np.interp(cost, costs, psnrs), min(line, key=lambda row: abs(row["cost_in_steps"] - cost))))
    return max(found, key=lambda pair: pair[0], default=None)


def on_the_leaders_steps(rows: Sequence[Row], cost: float) -> Form | None:
    """Ours on the steps of the best other cache, which tells its schedule apart from its forecast."""
    others = [best_at(rows, peer, cost) for peer in PEERS if peer not in (OURS, FEWER)]
    if (leader := max(filter(None, others), key=lambda pair: pair[0], default=None)) is None:
        return None
    computed = set(map(int, leader[1]["steps_mostly_computed"].split()))
    return Form(OURS, {}, [[step for step in range(STEPS) if step not in computed]])


def save(rows: Sequence[Row], folder: Path) -> None:
    (folder / "step-caches.csv").write_text(csv_text(rows), encoding="utf-8")
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for peer in dict.fromkeys(row["peer"] for row in rows):
        points = sorted((row["cost_in_steps"] / STEPS, row["psnr_db"]) for row in rows if row["peer"] == peer)
        front = [point for point in points if all(x > point[0] or y <= point[1] for x, y in points)]
        (line,) = axes.plot(*zip(*front, strict=True), "o-", label=peer, linewidth=3 if peer == OURS else 1.2)
        axes.plot(*zip(*points, strict=True), ".", color=line.get_color(), alpha=0.3)
    axes.set(xlabel="Share of the blocks run", ylabel="PSNR against the uncached clip (dB)", xlim=(0.2, 0.7))
    axes.set_ylim(15, max(row["psnr_db"] for row in rows if row["cost_in_steps"] <= 0.7 * STEPS) + 3)
    axes.grid(alpha=0.25)
    axes.legend()
    figure.savefig(folder / "step-caches.png", dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--clips", type=int, choices=range(1, 9), default=8)
    parser.add_argument("--batch", type=int, choices=range(1, 9), default=1, help="clips that share a gate's decisions")
    parser.add_argument("--size", type=int, nargs=3, default=[demo.FRAMES, demo.HEIGHT, demo.WIDTH], metavar="N")
    parser.add_argument("--jobs", type=int, default=1, help="processes that share the device")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, default=Path("outputs"), help="a folder")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    work = functools.partial(try_form, (args.clips, args.batch, tuple(args.size), args.device))
    rows: list[Row] = []
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        forms = [form for form in reversed(FORMS) if form.peer in args.only]
        for future in as_completed([pool.submit(work, form) for form in forms]):
            rows += future.result()
            save(rows, args.output)
        leaders = filter(None, (on_the_leaders_steps(rows, cost) for cost in TARGETS if OURS in args.only))
        extra = [row | {"peer": f"{OURS} on the best peer's steps"} for (row,) in pool.map(work, leaders)]
    save(rows + extra, args.output)
    table = [["PSNR, dB", *(f"at {cost} steps' blocks" for cost in TARGETS)]]
    for peer in args.only:
        table.append([peer, *(f"{best[0]:.1f}" if (best := best_at(rows, peer, cost)) else "-" for cost in TARGETS)])
    if extra:
        table.append([extra[0]["peer"], *(f"{row['psnr_db']:.1f} at {row['cost_in_steps']:g}" for row in extra)])
    print(f"{describe(environment(args.device))}; {args.clips} clips of {args.size}\n{text_table(table)}")


if __name__ == "__main__":
    main()
