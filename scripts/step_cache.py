"""What cache-dit's block cache adds to sparse attention, on the demo model under guidance. Needs cache-dit."""

import argparse
import statistics
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

STEPS, GUIDANCE = 20, 3.0


def enable_cache(pipe: Any, threshold: float) -> None:
    import cache_dit

    # cache-dit knows pipelines by name, so it has to be told where this one's blocks are.
    adapter = cache_dit.BlockAdapter(
        pipe=pipe,
        transformer=pipe.transformer,
        blocks=pipe.transformer.blocks,
        forward_pattern=cache_dit.ForwardPattern.Pattern_2,
        has_separate_cfg=True,
    )
    config = cache_dit.DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=4, residual_diff_threshold=threshold)
    cache_dit.enable_cache(adapter, cache_config=config)


def measure(clips: int, threshold: float) -> str:
    from sparse_dit import SparseConfig
    from sparse_dit.tools.accuracy.metrics import compare
    from sparse_dit.tools.loading.checkpoints import load_pipeline, resolve
    from sparse_dit.tools.loading.prompts import read_prompts
    from sparse_dit.tools.loading.request import Request
    from sparse_dit.tools.measuring.runner import Runner
    from sparse_dit.tools.output.environment import describe, environment
    from sparse_dit.tools.output.tables import text_table

    rows = read_prompts(Path(__file__).parents[1] / "configs" / "demo-prompts.txt")[:clips]
    plan = resolve(*(Request(**row, seed=seed, steps=STEPS, guidance=GUIDANCE) for seed, row in enumerate(rows)))
    pipe, config = load_pipeline(plan), SparseConfig(min_tokens=0)
    pipe.set_progress_bar_config(disable=True)
    runners = [Runner(pipe, plan.device, request) for request in plan.requests]
    runners[0].warm_up_sparse(config)
    passes: list[None] = []
    pipe.transformer.blocks[-1].register_forward_hook(lambda *_: passes.append(None))

    table, dense = [["", "whole passes", "seconds", "speed-up", "PSNR", "worst clip"]], None
    for name in ("dense", "sparse", "cache", "sparse and cache"):
        if name == "cache":
            enable_cache(pipe, threshold)
        passes.clear()
        with runners[0].sparse(config) if "sparse" in name else nullcontext():
            made = [runner.clip() for runner in runners]
        dense = dense or made
        seconds, dense_s = (statistics.fmean(time for _, time in side) for side in (made, dense))
        psnr = [compare(a.frames, b.frames)["psnr_db"] for (a, _), (b, _) in zip(dense, made, strict=True)]
        figures = f"{len(passes) / len(made):.1f}", f"{seconds:.2f}", f"{dense_s / seconds:.2f}x"
        table.append([name, *figures, f"{statistics.fmean(psnr):.1f}", f"{min(psnr):.1f}"])
    return f"{describe(environment(plan.device))}, {plan.request.dtype}, {len(runners)} clips\n{text_table(table)}"


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, choices=range(1, 9), default=8, help="default: %(default)s")
    parser.add_argument("--threshold", type=float, default=0.08, help="cache-dit's, and its default: %(default)s")
    args = parser.parse_args()
    print(measure(args.clips, args.threshold))
