"""Arguments: the rank, the port, a folder, and the parallel settings as JSON. Saves what `test_processes` compares."""

import json
import sys
from pathlib import Path

import torch
from hosts.vllm_omni import real
from hosts.vllm_omni.serving import Worker
from scenarios import GRID, Request

ODD_GRID = (5, 9, 15)
"""Two ranks need a token of padding."""
SETTINGS = {"method": "pooled", "skip_steps": 2, "min_computed_steps": 0}


def results(parallel):
    """By grid: the latents as stock, at sparsity 0, and sparse with skipped steps; and the last one's stats."""
    # Of the Wan models, only VACE builds a mask that Ulysses accepts.
    model, grids = ("wan_vace", [ODD_GRID]) if "mask_sp_padding" in parallel else ("wan", [GRID, ODD_GRID])
    workers = [Worker(real, model, **each) for each in ({"stock": True}, {"sparsity": 0}, SETTINGS)]
    return {grid: ([each.generate(Request(0), grid=grid) for each in workers], workers[-1].stats) for grid in grids}


if __name__ == "__main__":
    rank, port, folder, parallel = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), json.loads(sys.argv[4])
    with real.installed(folder, rank, port, **parallel):
        torch.save(results(parallel), folder / f"{rank}.pt")
