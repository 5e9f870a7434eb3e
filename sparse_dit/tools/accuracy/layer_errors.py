"""The error that each sparse attention call adds by itself, by layer and step."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_dit.config import SparseConfig
from sparse_dit.core.layout import Layout
from sparse_dit.core.packing import pack
from sparse_dit.runtime.run import SparseCall
from sparse_dit.tools.measuring.runner import Runner

_ROWS = 512


def measure_layers(runner: Runner, config: SparseConfig) -> list[dict[str, Any]]:
    """Denoise once, and compare each sparse call with exact attention over the same query, key and value.

    The error is the L2 norm of the difference over that of the exact output, on a sample of the video's query rows.
    """
    squares: dict[tuple[int, str, int], Tensor] = defaultdict(lambda: torch.zeros(2))

    def compare(call: SparseCall) -> None:
        for sample, layout in enumerate(call.layouts):
            squares[call.place.layer, call.place.name, call.step] += _squares(call, sample, layout)

    with runner.sparse(config) as processor:
        processor.generations.observer = compare
        runner.run(stop_after=runner.request.steps)
    return [
        {"layer": index, "name": name, "step": step, "error": float((error / exact.clamp_min(1e-30)).sqrt())}
        for (index, name, step), (error, exact) in sorted(squares.items())
    ]


def _squares(call: SparseCall, sample: int, layout: Layout) -> Tensor:
    """The summed squares of one sample's error, and of its exact output."""
    output = call.output
    # Random rows: evenly spaced ones could all fall in one column of the picture.
    rows = torch.randperm(layout.video_tokens, generator=torch.Generator().manual_seed(0))[:_ROWS]
    rows = (rows + layout.video_start).to(output.device)
    heads, sums = output.shape[1], torch.zeros(2, device=output.device)
    # Head by head, so that the float32 copies stay small.
    for head in range(heads):
        shared = head * call.key.shape[1] // heads
        key, value = (pack(tensor[sample, shared, None], layout)[None].float() for tensor in (call.key, call.value))
        query = call.query[sample, head, rows][None, None].float()
        exact = F.scaled_dot_product_attention(query, key, value, scale=call.scale)[0, 0]
        sums += torch.stack([(output[sample, head, rows] - exact).square().sum(), exact.square().sum()])
    return sums.cpu()
