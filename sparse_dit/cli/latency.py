"""`sparse-dit latency`: how much faster is this model on this device?"""

from __future__ import annotations

import argparse
import json
from dataclasses import replace
from typing import TYPE_CHECKING

from sparse_dit.cli import flags
from sparse_dit.cli.measuring import announce, show, warnings_only, with_a_prompt
from sparse_dit.text import parsing
from sparse_dit.text.errors import InputError
from sparse_dit.text.files import write_atomic
from sparse_dit.tools.loading.random_weights import BLUEPRINTS, blueprint_name
from sparse_dit.tools.loading.request import Request
from sparse_dit.tools.output.destination import check_output
from sparse_dit.tools.output.names import claim_free, set_aside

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
    config, request = flags.config_from(args), with_a_prompt(flags.request_from(args))
    counts = {name: _count(args, name) for name in _LEAST if getattr(args, name) is not None}
    if args.also_eager and not args.compile:
        raise InputError("--also-eager needs --compile; without it the run is eager already")
    modes = ("eager", "compiled") if args.also_eager else ("compiled" if args.compile else "eager",)
    blueprint = None if args.random_weights is None else _named_model(args, request)
    config = flags.for_the_demo(config, request) if blueprint is None else config
    path, is_folder = check_output(args.output, [".json"])

    from sparse_dit.hosts.diffusers.processor import suspended
    from sparse_dit.tools.latency.text import heading, mode_text
    from sparse_dit.tools.latency.trials import Protocol, measure_latency
    from sparse_dit.tools.loading.devices import check_backend

    check_backend(config.backend)
    protocol = Protocol(modes=modes, random_weights=blueprint is not None, **counts)
    runner = _load(request) if blueprint is None else _build(blueprint, request)
    with warnings_only(), suspended(runner.pipe):
        for number, results in enumerate(measure_latency(runner, config, protocol, announce)):
            if number == 0 and is_folder:
                path = claim_free(path / "latency.json")
            elif number == 0:
                set_aside(path)
            write_atomic(path, json.dumps(results, indent=1) + "\n")
            mode, trials = list(results["modes"].items())[-1]
            if len(trials["sparse"]) == protocol.repeats:
                if mode == modes[0]:
                    show(f"\n{heading(results)}")
                show(f"\n{mode_text(mode, trials)}\n")
    show(f"Wrote {path}")
    return 0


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
