"""vLLM-Omni's real server, and two real ranks. Each process takes a while to import it."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests
import torch
import yaml
from hosts.vllm_omni import one_of_two_ranks, real
from hosts.vllm_omni.serving import needs_vllm_omni
from scenarios import SETTINGS

pytestmark = needs_vllm_omni


def test_the_server_makes_sparse_clips_over_http_and_a_request_leaves_no_trace(tmp_path):
    settings, log, port = tmp_path / "settings.yaml", tmp_path / "log", real.free_port()
    settings.write_text(yaml.safe_dump(SETTINGS | {"skip_steps": 2}))
    command = [sys.executable, "-m", "vllm_omni.entrypoints.cli.main", "serve", real.saved("wan", tmp_path), "--omni"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--dtype", "float32"]
    form = {"prompt": "a", "width": 256, "height": 128, "num_frames": 17, "num_inference_steps": 8}
    with log.open("w") as output, requests.Session() as session:
        session.trust_env = False
        variables = real.environment(SPARSE_DIT_CONFIG=str(settings))
        server = subprocess.Popen(command, env=variables, stdout=output, stderr=output)
        try:
            deadline = time.monotonic() + 600
            while "Application startup complete" not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(1)
            url = f"http://127.0.0.1:{port}/v1/videos/sync"
            replies = [session.post(url, form | {"seed": seed}, timeout=200) for seed in (0, 1, 0)]
        finally:
            server.terminate()
            server.wait()
    assert [reply.headers["content-type"] for reply in replies] == ["video/mp4"] * 3
    assert replies[0].content == replies[2].content != replies[1].content
    said = " ".join(log.read_text().split())
    assert said.count("sparse calls 16") == said.count("12 computed, 4 forecast") == 3


@pytest.mark.parametrize(
    "parallel",
    [{"ulysses_degree": 2}, {"ulysses_degree": 2, "mask_sp_padding": True}, {"cfg_parallel_size": 2}],
    ids=["Ulysses", "Ulysses with its padding masked", "CFG"],
)
def test_two_ranks_agree_with_each_other_and_with_one(parallel, tmp_path):
    with real.installed(tmp_path):
        alone = one_of_two_ranks.results(parallel)
    arguments = [str(real.free_port()), tmp_path, json.dumps(parallel)]
    commands = [[sys.executable, Path(one_of_two_ranks.__file__), str(rank), *arguments] for rank in range(2)]
    ranks = [subprocess.Popen(command, env=real.environment()) for command in commands]
    try:
        assert [rank.wait(280) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in range(2))
    for grid, (latents, stats) in first.items():
        stock, at_sparsity_0, sparse = latents
        assert all(map(torch.equal, latents, second[grid][0])) and torch.equal(stock, at_sparsity_0)
        assert stats.sparse_calls == second[grid][1].sparse_calls > 0
        assert stats.forecast_passes == second[grid][1].forecast_passes > 0
        # Unmasked padding is attended to, by stock too, so that run has no equal on one rank.
        if (parallel, grid) != ({"ulysses_degree": 2}, one_of_two_ranks.ODD_GRID):
            assert (sparse - alone[grid][0][2]).norm() < 0.01 * (sparse - stock).norm()
