"""What only the real vLLM-Omni can show, within one process."""

import diffusers
import pytest
import torch
from hosts.vllm_omni import real
from hosts.vllm_omni.serving import Worker, logged, needs_vllm_omni, switched_on
from scenarios import GRID, SETTINGS, Request

from sparse_dit import SparseAttnProcessor

pytestmark = needs_vllm_omni


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    with real.installed(folder):
        yield folder


def test_it_is_discovered_through_its_entry_point(folder, monkeypatch):
    from vllm_omni import plugins

    monkeypatch.setattr(plugins, "omni_plugins_loaded", False)
    with switched_on(real, "fast", plugins.load_omni_general_plugins), logged() as records:
        real.load("wan")
    assert "sparse_dit is on for Wan22Pipeline" in records[0].getMessage()


def test_a_request_gives_what_the_same_weights_and_settings_give_in_diffusers(folder):
    """With `pooled`, since the hosts round differently, and on random weights that is enough to change a clustering."""
    settings = {"method": "pooled", "skip_steps": 3, "min_computed_steps": 0}
    worker, request = Worker(real, "wan", **settings), Request(0, total=10)
    found, stock = worker.generate(request), Worker(real, "wan", stock=True).generate(request)

    pipe = diffusers.WanPipeline.from_pretrained(real.saved("wan", folder))
    sigmas, set_timesteps = worker.pipeline.scheduler.sigmas, pipe.scheduler.set_timesteps

    def use_the_servers_schedule(*arguments, **keywords):
        set_timesteps(*arguments, **keywords)
        pipe.scheduler.sigmas, pipe.scheduler.timesteps = sigmas, worker.pipeline.scheduler.timesteps

    pipe.scheduler.set_timesteps = use_the_servers_schedule
    pipe.set_attn_processor(processor := SparseAttnProcessor(**SETTINGS | settings))
    size = {"num_frames": 4 * GRID[0] - 3, "height": 16 * GRID[1], "width": 16 * GRID[2], "max_sequence_length": 8}
    sampling = {"num_inference_steps": 10, "guidance_scale": 2, "generator": torch.Generator().manual_seed(0)}
    expected = pipe("b", "a", **size, **sampling, output_type="latent").frames

    assert (found - expected).norm() < 0.01 * (found - stock).norm()
    ours, theirs = ((each.sparse_calls, each.forecast_passes) for each in (worker.stats, processor.stats()))
    assert ours == theirs == (20, 6)


def test_attention_goes_sparse_under_the_servers_own_step_cache(folder):
    worker = Worker(real, "wan", cache_backend="cache_dit")
    assert worker.generate(Request(0)).isfinite().all() and worker.stats.sparse_calls
