"""What the processor adds to a pass of Wan-1.3B that is too short to go sparse, eager and compiled. Needs a GPU."""

import argparse
import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Latent frames, height and width: 1,040, 4,680 and 10,920 tokens.
LATENTS = ((2, 40, 52), (3, 60, 104), (7, 60, 104))
STEP, STEPS = 20, 50
LEAST_PAIRS = 6


def paired_seconds(model: Any, timed_pass: Callable[[], float], duration_s: int) -> list[tuple[float, float]]:
    """(stock, attached) passes, each first in turn, so that a host's changing pace slows both alike."""
    from sparse_dit import SparseAttnProcessor

    processor = SparseAttnProcessor()

    def settled_pass() -> float:
        # Attaching and detaching change the processors' classes, which slows the next pass alone.
        timed_pass()
        return timed_pass()

    def attached_pass() -> float:
        processor.attach(model)
        processor.set_step(STEP, STEPS)
        seconds = settled_pass()
        processor.detach()
        if processor.stats().sparse_calls:
            raise ValueError("a pass went sparse on this device; take the longest of LATENTS out")
        return seconds

    sides = [settled_pass, attached_pass]
    for side in sides:
        side()
    samples: list[tuple[float, float]] = []
    deadline = time.monotonic() + duration_s
    while time.monotonic() < deadline or len(samples) < LEAST_PAIRS:
        seconds = {side: side() for side in sides}
        samples.append((seconds[settled_pass], seconds[attached_pass]))
        sides.reverse()
    return samples


def summary(samples: list[tuple[float, float]]) -> list[str]:
    """A row of the table. The interval is between the order statistics that hold the true median 95 times in 100."""
    costs = sorted(attached / stock - 1 for stock, attached in samples)
    outside = max(int(len(costs) / 2 - 0.98 * math.sqrt(len(costs))) - 1, 0)
    return [
        str(len(samples)),
        f"{statistics.median(stock for stock, _ in samples) * 1000:.1f} ms",
        f"{statistics.median(costs):+.1%}",
        f"{costs[outside]:+.1%} to {costs[-1 - outside]:+.1%}",
    ]


def measure(duration_s: int) -> str:
    import torch

    from sparse_dit.tools.loading.devices import choose_device
    from sparse_dit.tools.loading.random_weights import BLUEPRINTS, build_pipeline
    from sparse_dit.tools.measuring.stacks import compile_blocks
    from sparse_dit.tools.measuring.timing import clock
    from sparse_dit.tools.output.environment import describe, environment
    from sparse_dit.tools.output.tables import text_table

    device = choose_device(None)
    if device.type != "cuda":
        raise ValueError("this needs an NVIDIA GPU; on another device, use `sparse-dit latency --per-step`")
    model = build_pipeline(BLUEPRINTS["wan-1.3b"], device, torch.bfloat16).transformer
    text = torch.randn(1, 512, model.config.text_dim, device=device, dtype=torch.bfloat16)
    timestep = torch.tensor([500.0], device=device)

    @torch.no_grad()
    def timed_pass() -> float:
        start = clock(device)
        model(latents, timestep, text)
        return clock(device) - start

    rows = [["mode", "tokens", "pairs", "stock pass", "attached", "95% interval"]]
    for mode in ("eager", "compiled"):
        if mode == "compiled":
            compile_blocks(model)
        for size in LATENTS:
            # The graphs of earlier lengths would count towards torch.compile's limit.
            torch.compiler.reset()
            latents = torch.randn(1, model.config.in_channels, *size, device=device, dtype=torch.bfloat16)
            tokens = math.prod(size) // math.prod(model.config.patch_size)
            print(f"{mode}: {tokens:,} tokens", file=sys.stderr)
            rows.append([mode, f"{tokens:,}", *summary(paired_seconds(model, timed_pass, duration_s))])
    return f"Wan-1.3B with random weights\n{describe(environment(device))}\n\n{text_table(rows)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", default="20", metavar="N", help="of timing at each length (default: 20)")
    args = parser.parse_args()

    from sparse_dit.text.parsing import parse_at_least

    # These passes are meant to stay dense.
    warnings.filterwarnings("ignore", "sparse_dit: no call of the run was sparse")
    try:
        print(measure(parse_at_least("--seconds", args.seconds, 1)))
    except ValueError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    main()
