"""`sparse-dit accuracy`: is the video still the same?"""

from __future__ import annotations

import argparse
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sparse_dit.cli import flags
from sparse_dit.cli.measuring import add_sweep_flag, announce, show, swept_configs, warnings_only, with_a_prompt
from sparse_dit.text.errors import InputError
from sparse_dit.tools.loading.request import Request
from sparse_dit.tools.output.digests import digest, file_digest

if TYPE_CHECKING:
    from sparse_dit.tools.accuracy.identity import Case
    from sparse_dit.tools.loading.checkpoints import Plan

_DEFAULT_SWEEP = "sparsity=0.7,0.85"
_OF_A_ROW = ("image", "last_image", "negative_prompt")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("comparing")
    flags.add_prompts_flag(group)
    group.add_argument("--seeds", metavar="N", nargs="+", help="make each prompt with each of these seeds")
    add_sweep_flag(group, f" (default: {_DEFAULT_SWEEP}, without --sparsity or --config)")
    group.add_argument("--lpips", action="store_true", help="also measure LPIPS; needs the lpips extra")
    group.add_argument("--per-layer", action="store_true", help="also find the layers and steps that lose the most")
    group.add_argument(
        "--min-psnr",
        metavar="DB",
        help="write as best.yaml the fastest config whose every clip, and its sound, reaches this; exit 1 if none does",
    )
    group.add_argument(
        "--output",
        metavar="FOLDER",
        help="where results go, and where a sweep resumes from (default: a folder under outputs/)",
    )
    flags.add_request_flags(parser)
    flags.add_setting_flags(parser)


def run(args: argparse.Namespace) -> int:
    is_chosen = args.sparsity is not None or args.config is not None
    configs = swept_configs(args, [] if is_chosen else [_DEFAULT_SWEEP])
    request = with_a_prompt(flags.request_from(args))
    configs = {flags.for_the_demo(config, request): name for config, name in configs.items()}
    requests = flags.requests_from(args, request, _seeds(args, request))
    if args.output is not None and not args.output.strip():
        raise InputError("--output is empty; give a folder")

    from sparse_dit.tools.accuracy import identity
    from sparse_dit.tools.accuracy.conclusion import conclude, parse_min_psnr
    from sparse_dit.tools.accuracy.metrics import load_lpips
    from sparse_dit.tools.accuracy.store import open_store
    from sparse_dit.tools.accuracy.summary import save_clip_rows
    from sparse_dit.tools.accuracy.sweep import Sweep
    from sparse_dit.tools.loading import checkpoints as loading
    from sparse_dit.tools.loading.devices import check_backend
    from sparse_dit.tools.measuring.runner import Runner
    from sparse_dit.tools.measuring.stacks import compile_blocks
    from sparse_dit.tools.output.environment import environment

    min_psnr, plan = parse_min_psnr("--min-psnr", args.min_psnr), loading.resolve(*requests)
    for config in configs:
        check_backend(config.backend)
    lpips, machine = load_lpips() if args.lpips else None, environment(plan.device)
    cases = {_case(each, request): each for each in plan.requests}
    fixed = identity.model_conditions(plan, _shared(plan, request)) | identity.machine_conditions(machine)
    name = f"accuracy-{Path(fixed['model']).name}-{digest(fixed)[:6]}"
    folder = Path(args.output or f"outputs/{name}").expanduser()
    with open_store(folder, fixed, machine) as store, warnings_only():
        sweep = Sweep(store, list(cases), configs, lpips, args.per_layer)
        store.note_reads(identity.other_model_files(plan))
        made = sum(len(sweep.clips(config)) for config in configs)
        if store.is_verified:
            announce(f"{made} of {len(cases) * len(configs)} sparse clips are already in {folder}")
        store.note_loading(identity.loading_digest(), has_setup=plan.setup is not None)
        if not sweep.is_finished():
            pipe = loading.load_pipeline(plan)
            store.note_reads(plan.setup.reads if plan.setup else ())
            if request.compile:
                compile_blocks(pipe)
            for _ in sweep.run({case: Runner(pipe, plan.device, each) for case, each in cases.items()}, announce):
                save_clip_rows(sweep)
        table = conclude(sweep, min_psnr)
    show(f"\n{table}")
    return int(min_psnr is not None and table.best is None)


def _case(request: Request, flagged: Request) -> Case:
    """The clip of one row. What the flags give to every row is among the folder's conditions instead."""
    from sparse_dit.tools.accuracy.identity import Case

    own = {name: getattr(request, name) for name in _OF_A_ROW if getattr(request, name) != getattr(flagged, name)}
    inputs = {name: file_digest(value) if name.endswith("image") else value for name, value in own.items()}
    image = Path(own["image"]).name if "image" in own else None
    return Case(request.prompt or "", request.seed, image, digest(inputs) if inputs else None)


def _shared(plan: Plan, flagged: Request) -> dict[str, Any]:
    """What all the clips are asked for. A row's own picture also sets its size, unless a flag does."""
    has_own_picture = any(each.image != flagged.image for each in plan.requests)
    as_flagged = [*_OF_A_ROW, *(["height", "width"] if has_own_picture else [])]
    return replace(plan.request, **{name: getattr(flagged, name) for name in as_flagged}).to_dict()


def _seeds(args: argparse.Namespace, request: Request) -> list[int]:
    if args.seeds is None:
        return [request.seed]
    if args.seed is not None:
        raise InputError("--seed and --seeds are both given; list every seed after --seeds")
    typed = re.split(r"[,\s]+", " ".join(args.seeds).strip(", "))
    return list(dict.fromkeys(replace(request, seed=seed).seed for seed in typed))  # type: ignore[arg-type]
