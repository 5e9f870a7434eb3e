"""`sparse-dit accuracy`: is the video still the same?"""

from __future__ import annotations

import argparse
import itertools
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sparse_dit.cli import flags
from sparse_dit.cli.measuring import announce, show, warnings_only, with_a_prompt
from sparse_dit.config import SparseConfig
from sparse_dit.text import parsing
from sparse_dit.text.files import write_atomic
from sparse_dit.tools.accuracy import grid
from sparse_dit.tools.loading.prompts import read_prompts
from sparse_dit.tools.loading.request import Request
from sparse_dit.tools.output.tables import csv_text, text_table

if TYPE_CHECKING:
    from sparse_dit.tools.accuracy.sweep import Sweep

_DEFAULT_SWEEP = "sparsity=0.7,0.85"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("comparing")
    group.add_argument("--prompts", metavar="FILE", help="one prompt on each line, or a CSV with a prompt column")
    group.add_argument("--seeds", metavar="N", nargs="+", help="make each prompt with each of these seeds")
    group.add_argument(
        "--sweep",
        metavar="SETTING=A,B",
        nargs="+",
        action="extend",
        help=f"try every combination of these values (default: {_DEFAULT_SWEEP}, without --sparsity or --config)",
    )
    group.add_argument("--lpips", action="store_true", help="also measure LPIPS; needs the lpips extra")
    group.add_argument("--per-layer", action="store_true", help="also find the layers and steps that lose the most")
    group.add_argument(
        "--min-psnr",
        metavar="DB",
        help="write the fastest config whose worst clip reaches this as best.yaml; exit 1 if none does",
    )
    group.add_argument(
        "--output",
        metavar="FOLDER",
        help="where results go, and where a sweep resumes from (default: a folder under outputs/)",
    )
    flags.add_request_flags(parser)
    flags.add_setting_flags(parser)


def run(args: argparse.Namespace) -> int:
    configs, request = _configs(args), with_a_prompt(flags.request_from(args))
    configs = [flags.for_the_demo(config, request) for config in configs]
    prompts, seeds = _prompts(args, request), _seeds(args, request)
    min_psnr = None if args.min_psnr is None else _decibels(args.min_psnr)
    if args.output is not None and not args.output.strip():
        raise ValueError("--output is empty; give a folder")

    from sparse_dit.tools.accuracy import summary as accuracy_summary
    from sparse_dit.tools.accuracy.metrics import load_lpips
    from sparse_dit.tools.accuracy.store import Case, conditions, digest, open_store
    from sparse_dit.tools.accuracy.sweep import Sweep
    from sparse_dit.tools.loading import checkpoints as loading
    from sparse_dit.tools.measuring.runner import Runner
    from sparse_dit.tools.output.environment import environment

    plan = loading.resolve(replace(request, prompt=prompts[0]))
    for prompt in prompts:
        loading.check_prompts(replace(plan.request, prompt=prompt))
    lpips = load_lpips() if args.lpips else None
    machine = environment(plan.device)
    fixed = conditions(plan.request, machine)
    folder = Path(args.output or f"outputs/accuracy-{Path(fixed['model']).name}-{digest(fixed)[:6]}").expanduser()
    cases = [Case(prompt, seed) for prompt in prompts for seed in seeds]
    with open_store(folder, fixed, machine) as store, warnings_only():
        sweep = Sweep(store, cases, configs, lpips, args.per_layer)
        made = sum(len(sweep.clips(config)) for config in configs)
        announce(f"{made} of {len(cases) * len(configs)} sparse clips are already in {folder}")
        if not sweep.is_finished():
            store.results["summary"] = None
            for _ in sweep.run(Runner(loading.load_pipeline(plan), plan.device, plan.request), announce):
                write_atomic(folder / "results.csv", csv_text(accuracy_summary.clip_rows(sweep)))
        return _conclude(sweep, min_psnr)


def _configs(args: argparse.Namespace) -> list[SparseConfig]:
    chosen = args.sparsity is not None or args.config is not None
    axes = grid.parse_axes(args.sweep or ([] if chosen else [_DEFAULT_SWEEP]))
    configs = grid.expand(flags.config_from(args), axes)
    for name in axes:
        if getattr(args, name) is not None:
            raise ValueError(f"{name} is both swept and set by --{name.replace('_', '-')}; give one of them")
    return configs


def _prompts(args: argparse.Namespace, request: Request) -> list[str]:
    if args.prompts is None:
        return [request.prompt or ""]
    if args.prompt is not None:
        raise ValueError("--prompt and --prompts are both given; add the prompt to the file, or leave one out")
    if not Path(args.prompts).expanduser().exists():
        raise ValueError(f"--prompts: there is no file {args.prompts!r}; to give a prompt itself, use --prompt")
    return read_prompts(args.prompts)


def _seeds(args: argparse.Namespace, request: Request) -> list[int]:
    if args.seeds is None:
        return [request.seed]
    if args.seed is not None:
        raise ValueError("--seed and --seeds are both given; list every seed after --seeds")
    typed = re.split(r"[,\s]+", " ".join(args.seeds).strip(", "))
    return list(dict.fromkeys(replace(request, seed=seed).seed for seed in typed))  # type: ignore[arg-type]


def _decibels(typed: str) -> float:
    expected = "a number of decibels above 0, such as 30"
    value = parsing.parse_number("--min-psnr", typed.lower().removesuffix("db"), expected)
    if value <= 0 or parsing.is_percentage(typed):
        raise ValueError(f"--min-psnr must be {expected}, got {parsing.shown(typed)}")
    return float(value)


def _conclude(sweep: Sweep, min_psnr: float | None) -> int:
    from sparse_dit.tools.accuracy import summary as accuracy_summary
    from sparse_dit.tools.accuracy.report import render_report
    from sparse_dit.tools.output.environment import describe

    store, rows = sweep.store, accuracy_summary.summarise(sweep)
    assert sweep.floor is not None
    store.results["summary"] = [{key: value for key, value in row.items() if key != "layers"} for row in rows]
    store.save()
    best = None if min_psnr is None else accuracy_summary.fastest_meeting(rows, min_psnr)
    verdict = None if min_psnr is None else _record_best(store.folder / "best.yaml", best, min_psnr)
    files = {"results.csv": csv_text(accuracy_summary.clip_rows(sweep))}
    if layers := accuracy_summary.layer_rows(sweep, rows):
        files["layers.csv"] = csv_text(layers)
    files["report.html"] = render_report(sweep, rows, min_psnr, verdict)
    for name, text in files.items():
        write_atomic(store.folder / name, text)

    show(f"\n{store.results['conditions']['model']} on {describe(store.results['environment'])}\n")
    show(text_table(accuracy_summary.table(rows, sweep.floor)) + "\n")
    show("\n".join([*accuracy_summary.findings(rows), *filter(None, [verdict])]))
    show(f"\nWrote {store.folder / 'report.html'}, with {', '.join(['results.json', *list(files)[:-1]])} beside it")
    return int(min_psnr is not None and best is None)


def _record_best(path: Path, best: dict[str, Any] | None, min_psnr: float) -> str:
    """Write the winner to `path`, and say what happened."""
    # Left in place, an earlier winner would pass for this sweep's. It may have been edited, so it is kept.
    if path.exists():
        names = (path.with_name(f"best-earlier-{number}.yaml") for number in itertools.count(1))
        path.replace(next(name for name in names if not name.exists() or name.read_bytes() == path.read_bytes()))
    if best is None:
        return f"No sparse config reaches {min_psnr:g} dB on every clip; try a lower sparsity or more dense_steps."
    SparseConfig.from_dict(best["config"]).to_yaml(path)
    slower = "" if best["speedup"] > 1 else " It is no faster than dense attention here."
    return f"Fastest with {min_psnr:g} dB on every clip: {best['label']}, at {best['speedup']:.2f}x, in {path}.{slower}"
