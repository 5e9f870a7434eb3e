"""Draws the manual's pictures into docs/figures.

`demo` is the demo model's clip dense and sparse, and one head's blocks. `peers` is the plot of peers.csv there.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image

from sparse_dit import SparseAttnProcessor, SparseConfig, backends, sparse_attention
from sparse_dit.core.blocks import GROUP_SIZE, from_bits, stretch
from sparse_dit.core.budget import make_budget
from sparse_dit.core.call import Call
from sparse_dit.core.layout import Layout
from sparse_dit.core.packing import take
from sparse_dit.core.selection import with_pins
from sparse_dit.core.stages import Stages, select_pooled
from sparse_dit.demo.pipeline import FRAMES, HEIGHT, PATCH, WIDTH, DemoPipeline
from sparse_dit.methods.clustered import current_order
from sparse_dit.methods.selecting import make_selection
from sparse_dit.methods.slot import Slot
from sparse_dit.tools.kernels.report import read_rows, save_peer_plot
from sparse_dit.tools.measuring.baseline import intercept

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "figures"
STEP, LAYER, HEAD, BLOCK = 7, 5, 1, 128


def draw_blocks(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    layout = Layout(query.shape[1], (FRAMES, HEIGHT // PATCH, WIDTH // PATCH))
    budget = make_budget(layout, layout.tokens, SparseConfig(), (BLOCK, BLOCK), GROUP_SIZE)
    scale = query.shape[-1] ** -0.5
    call = Call(query, key, value, torch.empty_like(query), layout, layout, budget, backends.load("torch"), scale)
    order = current_order(call, Stages(), Slot())
    left, right = (pins * BLOCK // GROUP_SIZE for pins in budget.border[:2])
    groups = from_bits(make_selection(call, Stages(), order).bits, layout.tokens // GROUP_SIZE - left - right)
    panels = {
        "pooled": (query, key, stretch(select_pooled(query, key, call), BLOCK // GROUP_SIZE)),
        "clustered": (take(query, order.query), take(key, order.key), with_pins(groups, left, right)),
    }

    dense = (query @ key.mT * scale).softmax(-1) @ value
    figure = Figure(figsize=(9, 4.7), layout="constrained")
    for axes, (method, (queries, keys, mask)) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        attention = (queries[0] @ keys[0].T * scale).softmax(-1)
        mass = attention.view(budget.rows, BLOCK, -1, GROUP_SIZE).sum(3).mean(1)
        shade, kept = (mass.sqrt() * 4).clamp(max=1), mask[0, ..., None].numpy()
        colours = np.where(kept, colormaps["Oranges"](0.25 + 0.75 * shade), colormaps["Blues"](shade))
        axes.imshow(colours, aspect="auto", interpolation="nearest")
        output = sparse_attention(query[None], key[None], value[None], layout.grid, method=method, min_tokens=0)[0]
        error = float((output - dense).norm() / dense.norm())
        axes.set(title=f"{method}: output off by {error:.1%}", xlabel="Keys, by 64", ylabel="Queries, by 128")
    figure.savefig(FOLDER / "blocks.png", dpi=110)


def draw_peers() -> None:
    rows, conditions = read_rows(FOLDER / "peers.csv")
    heading = "One attention call on the demo model's inputs. {device}, {versions}, {dtype}".format_map(conditions)
    save_peer_plot(FOLDER / "peers.png", rows, heading)


def draw_demo() -> None:
    pipe, heads = DemoPipeline.load(), []

    def record(call: Any) -> torch.Tensor:
        if call.query.shape == call.key.shape:
            heads.append([x[0, HEAD, None].clone() for x in (call.query, call.key, call.value)])
        return call()

    with intercept(pipe, record):
        dense = pipe(generator=torch.Generator().manual_seed(0)).frames[0]
    draw_blocks(*heads[STEP * pipe.transformer.config.num_layers + LAYER])

    pipe.set_attn_processor(SparseAttnProcessor(sparsity=0.7, min_tokens=0))
    sparse = pipe(generator=torch.Generator().manual_seed(0)).frames[0]
    pairs = np.concatenate([dense, np.ones_like(dense[:, :, :4]), sparse], axis=2)
    frames = [Image.fromarray((pair * 255).round().astype(np.uint8).repeat(2, 0).repeat(2, 1)) for pair in pairs]
    frames[0].save(FOLDER / "dense-and-sparse.gif", save_all=True, append_images=frames[1:], duration=125, loop=0)


def main() -> None:
    figures = {"demo": draw_demo, "peers": draw_peers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(figures))
    only = parser.parse_args().only
    for name in [only] if only else figures:
        figures[name]()


if __name__ == "__main__":
    main()
