"""Context parallelism, diffusers' and cache-dit's, on two gloo ranks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from integration.harness import needs
from sparse_dit.hosts.diffusers.ulysses import in_natural_order
from sparse_dit.runtime import reasons

HERE = Path(__file__).parent


def test_uneven_shards_are_put_in_order_and_back():
    # Three ranks hold 3, 2 and 2 of the 7 text tokens, and 4, 4 and 3 of the 11 image tokens.
    arrived = torch.tensor([0, 1, 2, 7, 8, 9, 10, 3, 4, 11, 12, 13, 14, 5, 6, 15, 16, 17])
    tokens, seen = arrived.float().view(1, 1, -1, 1), []

    def attend(query, key, value, mask):
        seen.extend(tensor.flatten().tolist() for tensor in (query, key, value, mask))
        return value

    output = in_natural_order(attend, leading=7, ranks=3)(tokens, tokens, tokens, (arrived != 6)[None])
    assert seen == [list(range(18))] * 3 + [[token != 6 for token in range(18)]]
    assert torch.equal(output, tokens)


@needs(0, 36)
def test_two_ranks_match_one_process_and_ring_is_refused(tmp_path):
    paths = [str(HERE.parent), str(HERE.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": ""}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = [
        subprocess.Popen([sys.executable, HERE / "two_ranks.py", str(rank), tmp_path], env=environment)
        for rank in range(2)
    ]
    try:
        assert [rank.wait(timeout=900) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()

    for rank in range(2):
        results = torch.load(tmp_path / f"{rank}.pt")
        assert all("Use Ulysses" in message for message in results.pop("ring"))
        (alone, _), *skips = results.pop("skips")
        for shared, forecast_passes in skips:
            torch.testing.assert_close(shared, alone)
            assert forecast_passes == 4
        loose, bound, impossible = results.pop("bounds")
        assert 0.2 < bound["achieved_sparsity"] < loose["achieved_sparsity"]
        assert bound["worst_error"] < 0.9 * loose["worst_error"]
        assert impossible["sparse_calls"] == 0 and reasons.OVER_MAX_ERROR in impossible["dense_reasons"]
        assert {"wan", "flux", "cache-dit, cogvideox", "cache-dit, hunyuan"} <= set(results)
        for case, result in results.items():
            torch.testing.assert_close(result["shared"], result["alone"], msg=lambda text, case=case: f"{case}: {text}")
            assert not torch.allclose(result["shared"], result["dense"], atol=1e-4), case
            alone, shared = result["stats"]
            sparsities = {name: pytest.approx(alone[name]) for name in ("achieved_sparsity", "run_sparsity")}
            # A rank measures its own heads.
            errors = {name: pytest.approx(alone[name], rel=0.25) for name in ("error", "worst_error", "layer_errors")}
            assert shared == alone | sparsities | errors, case
