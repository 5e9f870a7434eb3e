"""One of two gloo ranks: runs each case alone and under Ulysses, and saves what it saw.

python two_ranks.py RANK FOLDER
"""

import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
from diffusers import ContextParallelConfig
from tiny_pipes import is_available, run

from integration.harness import attach, build
from integration.skipping_harness import build_least, skipping


def spread(model, **degrees):
    # diffusers divides the rank by the number of accelerators, which is 0 here.
    with mock.patch("torch.accelerator.device_count", return_value=1):
        model.enable_parallelism(config=ContextParallelConfig(**degrees))


def spread_by_diffusers(pipe):
    spread(pipe.transformer, ulysses_degree=2)


def spread_by_cache_dit(pipe):
    import cache_dit

    with mock.patch("torch.accelerator.device_count", return_value=1):
        cache_dit.enable_cache(pipe, parallelism_config=cache_dit.ParallelismConfig(ulysses_size=2))


CASES = {
    "wan": ("wan_t2v", "ours first"),
    "wan, compiled": ("wan_t2v", "compiled"),
    "flux": ("flux", "ours last"),
    "flux2": ("flux2", "ours first"),
    "minimax": ("minimax_h3", "ours first"),
    "qwen": ("qwen_image", "ours first"),
    # These come last, because cache-dit patches diffusers' classes for good.
    "cache-dit, cogvideox": ("cogvideox", "ours first", spread_by_cache_dit),
    "cache-dit, cogvideox, ours last": ("cogvideox", "ours last", spread_by_cache_dit),
    "cache-dit, hunyuan": ("hunyuan_video", "ours first", spread_by_cache_dit),
    "cache-dit, wan": ("wan_t2v", "ours last", spread_by_cache_dit),
}


def ulysses(name, set_up, spread_pipeline=spread_by_diffusers):
    pipe, kwargs = build(name)
    kwargs["num_inference_steps"] = 2 + (name == "minimax_h3")
    dense = run(pipe, kwargs)
    processor = attach(pipe, budget="row")
    alone, alone_stats = run(pipe, kwargs), processor.stats().to_dict() | {"slower": None}
    if set_up == "ours last":
        processor.detach()
    spread_pipeline(pipe)
    if set_up == "ours last":
        pipe.set_attn_processor(processor)
    if set_up == "compiled":
        for block in pipe.transformer.blocks:
            block.attn1.compile(backend="eager", fullgraph=True)
    shared = run(pipe, kwargs)
    return {
        "dense": dense,
        "alone": alone,
        "shared": shared,
        "stats": [alone_stats, processor.stats().to_dict() | {"slower": None}],
    }


def skipped_steps(spread_pipeline=lambda pipe: None):
    pipe, kwargs = build_least("wan_t2v", 8)
    processor = skipping(pipe, skip_steps=2)
    spread_pipeline(pipe)
    return run(pipe, kwargs), processor.stats().forecast_passes


def bounded():
    """The stats under three bounds: one that never binds, one that does, and one that no layer can meet."""
    pipe, kwargs = build("wan_t2v")
    kwargs["num_inference_steps"] = 2
    spread_by_diffusers(pipe)

    def stats_under(bound):
        processor = attach(pipe, sparsity=0.8, sink_frames=0, max_error=bound)
        run(pipe, kwargs)
        processor.detach()
        return processor.stats().to_dict()

    loose = stats_under(1)
    return [loose, stats_under(0.8 * loose["worst_error"]), stats_under(1e-6)]


def ring(ours_first):
    pipe, kwargs = build("wan_t2v")
    try:
        if ours_first:
            attach(pipe)
        spread(pipe.transformer, ring_degree=2)
        if not ours_first:
            attach(pipe)
        run(pipe, kwargs)
    except ValueError as error:
        return str(error)
    return "no error"


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), timedelta(minutes=5), 2, rank)
    refusals = [ring(True), ring(False)]
    # cache-dit patches Wan's processor class, after which no Wan runs in one process.
    bounds, skips = bounded(), [skipped_steps(), skipped_steps(spread_by_diffusers)]
    results = {case: ulysses(*arguments) for case, arguments in CASES.items() if is_available(arguments[0])}
    skips.append(skipped_steps(spread_by_cache_dit))
    torch.save(results | {"ring": refusals, "bounds": bounds, "skips": skips}, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()
