import runpy
from pathlib import Path

import torch

from sparse_dit.backends.cuda import TritonBackend

SCRIPT = Path(__file__).parents[2] / "scripts" / "dense_overhead.py"


def test_every_length_that_the_script_times_stays_dense_on_a_gpu():
    longest = max(frames * height * width // 4 for frames, height, width in runpy.run_path(str(SCRIPT))["LATENTS"])
    wan_query = torch.empty(1, 12, longest, 128, device="meta")
    assert longest < TritonBackend().break_even(wan_query, ordered_calls=None)
