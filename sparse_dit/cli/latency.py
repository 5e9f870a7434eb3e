"""`sparse-dit latency`: how much faster is this model on this device?"""

from __future__ import annotations

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sparse_dit.cli import flags
from sparse_dit.cli.measuring import add_sweep_flag, announce, show, swept_configs, warnings_only, with_a_prompt
from sparse_dit.config import SparseConfig
from sparse_dit.text import parsing
from sparse_dit.text.errors import InputError
from sparse_dit.text.files import write_atomic
from sparse_dit.tools.latency.overview import overview_row, overview_text
from sparse_dit.tools.loading.random_weights import BLUEPRINTS, blueprint_name
from sparse_dit.tools.loading.request import Request
from sparse_dit.tools.measuring.grid import labels
from sparse_dit.tools.output.destination import check_output
from sparse_dit.tools.output.names import claim_free, set_aside
from sparse_dit.tools.output.tables import csv_text

if TYPE_CHECKING:
    from sparse_dit.tools.measuring.runner import Runner

_LEAST = {"repeats": 1, "per_step": 1, "warmup_blocks": 2, "project_steps": 1}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("measuring")
    group.add_argument(
        "--random-weights",
        nargs="?",
        const="",
        metavar="NAME",
        help=f"build a model at full size, with no download: {', '.join(BLUEPRINTS)}",
    )
    add_sweep_flag(group)
    group.add_argument("--also-eager", action="store_true", help="with --compile: measure without it first")
    group.add_argument("--repeats", metavar="N", default="2", help="timed trials of each side (default: %(default)s)")
    group.add_argument(
        "--per-step",
        nargs="?",
        const="2",
        metavar="N",
        help="time N dense steps and N sparse ones (default: %(const)s), in place of whole clips",
    )
    group.add_argument("--warmup-blocks", metavar="N", help="warm up on only the first N blocks, 2 or more")
    group.add_argument("--project-steps", metavar="N", help="also estimate a run of N steps from the timed ones")
    group.add_argument(
        "--output",
        metavar="PATH",
        default="outputs/",
        help="a .json file, or a folder in which to take the first free name (default: %(default)s)",
    )
    flags.add_request_flags(parser)
    flags.add_setting_flags(parser)


def run(args: argparse.Namespace) -> int:
    named, request = swept_configs(args), with_a_prompt(flags.request_from(args))
    counts = {name: _count(args, name) for name in _LEAST if getattr(args, name) is not None}
    if args.also_eager and not args.compile:
        raise InputError("--also-eager needs --compile; without it the run is eager already")
    modes = ("eager", "compiled") if args.also_eager else ("compiled" if args.compile else "eager",)
    blueprint = None if args.random_weights is None else _named_model(args, request)
    if blueprint is None:
        named = {flags.for_the_demo(config, request): name for config, name in named.items()}
    configs, (output, is_folder) = labels(named), check_output(args.output, [".json"])
    if len(configs) > 1 and not is_folder:
        raise InputError(f"--output names one file, and --sweep asks for {len(configs)} configs; give a folder")

    from sparse_dit.hosts.diffusers.processor import suspended
    from sparse_dit.tools.latency.text import heading, mode_text
    from sparse_dit.tools.latency.trials import Protocol, measure_latency
    from sparse_dit.tools.loading.devices import check_backend

    for config in configs:
        check_backend(config.backend)
    protocol = Protocol(modes=modes, random_weights=blueprint is not None, **counts)
    runner = _load(request) if blueprint is None else _build(blueprint, request)
    paths: dict[SparseConfig, Path] = {}
    rows: list[dict[str, Any]] = []
    with warnings_only(), suspended(runner.pipe):
        for config, results in measure_latency(runner, configs, protocol, announce):
            if config not in paths:
                paths[config] = _take(output, is_folder)
            write_atomic(paths[config], json.dumps(results, indent=1) + "\n")
            mode, trials = list(results["modes"].items())[-1]
            if len(trials["sparse"]) == protocol.repeats:
                if not rows:
                    show(f"\n{heading(results)}")
                title = f"{configs[config]}:\n" if args.sweep else ""
                show(f"\n{title}{mode_text(mode, trials)}\n")
                rows.append(overview_row(configs[config], mode, trials["summary"]) | {"file": paths[config].name})
    if len(configs) > 1:
        output = claim_free(output / "latency.csv")
        write_atomic(output, csv_text(rows))
        show(f"{overview_text(rows)}\n\nWrote {output}, and those files beside it")
    else:
        show(f"Wrote {paths[config]}")
    return 0


def _take(output: Path, is_folder: bool) -> Path:
    """The file for one config's results."""
    if is_folder:
        return claim_free(output / "latency.json")
    set_aside(output)
    return output


def _count(args: argparse.Namespace, name: str) -> int:
    return parsing.parse_at_least("--" + name.replace("_", "-"), getattr(args, name), _LEAST[name])


def _named_model(args: argparse.Namespace, request: Request) -> str:
    if args.random_weights and args.model:
        raise InputError("--random-weights NAME and --model both name a model; give one of them")
    if request.offload:
        raise InputError("--random-weights builds the model on the device; leave out --offload")
    typed = args.random_weights or args.model
    if not typed:
        raise InputError(f"--random-weights needs a model's name: {', '.join(BLUEPRINTS)}")
    return blueprint_name(typed)


def _load(request: Request) -> Runner:
    from sparse_dit.tools.loading.checkpoints import load_pipeline, resolve
    from sparse_dit.tools.measuring.runner import Runner

    plan = resolve(request)
    return Runner(load_pipeline(plan), plan.device, plan.request)


def _build(name: str, request: Request) -> Runner:
    import diffusers

    from sparse_dit.tools.loading.arguments import with_defaults
    from sparse_dit.tools.loading.checkpoints import customise, plan_for
    from sparse_dit.tools.loading.devices import choose_device, default_dtype, make_current
    from sparse_dit.tools.loading.random_weights import build_pipeline
    from sparse_dit.tools.measuring.runner import Runner

    blueprint, device = BLUEPRINTS[name], choose_device(request.device)
    size = {side: getattr(blueprint, side) for side in ("height", "width", "frames")}
    # These models are too large for float32, even on a CPU.
    dtype = request.dtype or ("bfloat16" if device.type == "cpu" else default_dtype(device))
    pipeline_class = getattr(diffusers, blueprint.pipeline)
    request = with_defaults(pipeline_class, replace(request, model=name, device=str(device), dtype=dtype), size)
    plan = plan_for([request], pipeline_class, ["transformer"])
    announce(f"building {name} with random weights")
    make_current(device)
    return Runner(customise(build_pipeline(blueprint, device, plan.dtype), plan), device, request)
