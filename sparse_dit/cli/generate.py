"""`sparse-dit generate`: a clip for each prompt, with its settings and stats beside it."""

from __future__ import annotations

import argparse
import os
import time
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sparse_dit.cli import flags
from sparse_dit.cli.measuring import show, with_a_prompt
from sparse_dit.config import SparseConfig
from sparse_dit.text import parsing
from sparse_dit.text.errors import InputError
from sparse_dit.tools.loading.request import Request, check_prompts

if TYPE_CHECKING:
    from sparse_dit.runtime.stats import Stats
    from sparse_dit.tools.output.destination import Destination
    from sparse_dit.tools.output.video import Clip

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        default="outputs/",
        metavar="PATH",
        help="a .mp4, .gif or .png file, or a folder (default: outputs/)",
    )
    parser.add_argument("--ulysses", default="1", metavar="N", help="split the clip over the N processes of a torchrun")
    flags.add_prompts_flag(parser)
    flags.add_request_flags(parser)
    flags.add_setting_flags(parser)


def run(args: argparse.Namespace) -> int:
    config, request, degree = flags.config_from(args), flags.request_from(args), _degree(args.ulysses)
    config = flags.for_the_demo(config, request)
    requests = flags.requests_from(args, with_a_prompt(request) if request.model is None else request)
    for each in requests:
        check_prompts(each)
    if request.model is not None and requests[0].prompt is None:
        raise InputError(f"say what {request.model} should show with --prompt TEXT, or --prompts FILE")

    from sparse_dit.hosts.diffusers.processor import SparseAttnProcessor
    from sparse_dit.tools.loading import calling, distributed
    from sparse_dit.tools.loading import checkpoints as loading
    from sparse_dit.tools.loading.arguments import input_files
    from sparse_dit.tools.loading.devices import check_backend
    from sparse_dit.tools.measuring.stacks import compile_blocks
    from sparse_dit.tools.output.destination import choose_destination

    if degree > 1:
        requests = [replace(each, device=distributed.device_of_this_process(each.device)) for each in requests]
    plan = loading.resolve(*requests)
    check_backend(config.backend)
    if degree > 1:
        for model_class, model_config in loading.transformer_configs(plan):
            distributed.check_splittable(model_class, model_config.get("num_attention_heads"), degree)
    # Every process ends up with the whole clip, and the first one speaks for all.
    destination = None
    if degree == 1 or os.environ["RANK"] == "0":
        one_frame = calling.makes_one_frame(plan.pipeline_class, plan.request)
        destination = choose_destination(args.output, one_frame, len(requests))
        show(f"Loading {request.model or 'the demo model'}, on {plan.device} in {plan.request.dtype}")

    pipe = loading.load_pipeline(plan)
    pipe.set_progress_bar_config(disable=destination is None)
    processor = SparseAttnProcessor(config)
    pipe.set_attn_processor(processor)
    if request.compile:
        compile_blocks(pipe)
    with distributed.ulysses(pipe, plan.device, degree) if degree > 1 else nullcontext():
        for each in plan.requests:
            if destination is not None:
                show(f"{each.prompt!r}, seed {each.seed}")
            began = time.perf_counter()
            clip = calling.generate_clip(pipe, each)
            seconds = time.perf_counter() - began
            if destination is not None:
                with destination.claimed(input_files(each)) as files:
                    _save(files, clip, each, config, processor.stats(), seconds, degree)
                _report(files, clip, config, processor.stats(), seconds)
    return 0


def _degree(typed: str) -> int:
    degree, processes = parsing.parse_at_least("--ulysses", typed, 1), int(os.environ.get("WORLD_SIZE", "1"))
    if degree > 1 and "LOCAL_RANK" not in os.environ:
        raise InputError(
            f"--ulysses {degree} needs {degree} processes; start them with "
            f"`torchrun --nproc-per-node {degree} -m sparse_dit generate --ulysses {degree}`"
        )
    if "LOCAL_RANK" in os.environ and degree != processes:
        raise InputError(f"torchrun started {processes} processes, so write --ulysses {processes}")
    return degree


def _save(
    destination: Destination,
    clip: Clip,
    request: Request,
    config: SparseConfig,
    stats: Stats,
    seconds: float,
    degree: int,
) -> None:
    from sparse_dit.tools.output.environment import environment
    from sparse_dit.tools.output.video import write_clip

    write_clip(destination.clip, clip)
    config.to_yaml(destination.settings, generation=_with_absolute_paths(request).to_dict())
    frames, height, width, _ = clip.frames.shape
    record = {
        "format_version": FORMAT_VERSION,
        "clip": {"file": destination.clip.name, "frames": frames, "height": height, "width": width, "fps": clip.fps},
        "stats": stats.to_dict(),
        "generation_s": seconds,
        "offload": request.offload,
        "ulysses": degree,
        "environment": environment(request.device or "cpu"),
    }
    destination.write_stats(record)


def _with_absolute_paths(request: Request) -> Request:
    """So that the saved settings work from any folder. A hub id stays as it is."""
    from sparse_dit.tools.loading.arguments import named_files
    from sparse_dit.tools.loading.loras import with_absolute_path

    def absolute(path: str | None) -> str | None:
        return os.path.abspath(path) if path is not None and os.path.exists(path) else path

    paths: dict[str, Any] = {name: absolute(getattr(request, name)) for name in ("model", "image", "last_image")}
    files = tuple(f"{name}={absolute(path)}" for name, path in named_files(request).items())
    return replace(request, **paths, lora=tuple(map(with_absolute_path, request.lora)), call=request.call + files)


def _report(destination: Destination, clip: Clip, config: SparseConfig, stats: Stats, seconds: float) -> None:
    from sparse_dit.runtime.route import skips_blocks

    frames, height, width, _ = clip.frames.shape
    print(f"\n{stats}\n")
    if skips_blocks(config) and stats.sparse_calls == 0:
        outcome = "only steps were skipped" if stats.forecast_passes else "this is the dense clip"
        print(f"No call was sparse, for the reasons above, so {outcome}.")
    if config.skip_steps and stats.forecast_passes == 0:
        print(f"No step was skipped, for the reason above: all {stats.computed_passes} passes were computed.")
    if clip.audio is not None and destination.clip.suffix.lower() != ".mp4":
        print("The sound was left out: only an MP4 holds it.")
    print(f"{frames} frame{'s' * (frames != 1)} of {width}x{height} in {seconds:.1f} s")
    show(f"clip      {destination.clip}\nsettings  {destination.settings}\nstats     {destination.stats}")
