"""`skip_steps` in pipelines, and in loops of the user's own."""

import copy
import pickle

import pytest
import torch
from tiny_pipes import run

from integration.harness import attach, bare_wan, build, make_processor
from integration.skipping_harness import count_passes
from sparse_dit import SparseAttention

SHORT = {"height": 64, "width": 64, "num_inference_steps": 12}


def test_a_skipped_step_runs_no_block_and_detaching_restores_the_stock_forward():
    pipe, kwargs = build("wan_t2v")
    stock, passes = run(pipe, kwargs | SHORT), count_passes(pipe)
    processor = attach(pipe, sparsity=0, skip_steps=4)
    found, stats = run(pipe, kwargs | SHORT), processor.stats()
    assert (len(passes), stats.computed_passes, stats.forecast_passes) == (16, 16, 8)
    assert 0 < (found - stock).norm() < 0.05 * stock.norm()
    processor.detach()
    assert "forward" not in vars(pipe.transformer) and torch.equal(run(pipe, kwargs | SHORT), stock)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda pipe: pickle.loads(pickle.dumps(pipe))])
def test_a_copy_skips_by_itself(duplicate):
    pipe, kwargs = build("wan_t2v")
    processor = attach(pipe, sparsity=0, skip_steps=4)
    expected, twin = run(pipe, kwargs | SHORT), duplicate(pipe)
    processor.detach()
    pipe.transformer.proj_out.weight.data.zero_()
    assert torch.equal(run(twin, kwargs | SHORT), expected)


@pytest.mark.parametrize("batched", [False, True])
def test_a_users_loop_gives_through_the_processor_what_it_does_through_forecast(batched):
    model = bare_wan()[0]
    levels, texts = torch.linspace(1, 0, 13), torch.randn(2, 1, 8, 32, generator=torch.Generator().manual_seed(1))

    @torch.no_grad()
    def sample(sparse, forecast):
        x = torch.randn(1, 16, 2, 8, 8, generator=torch.Generator().manual_seed(0))
        for index in range(12):
            sparse.set_step(index, 12, sigmas=levels)
            batches = [(x.repeat(2, 1, 1, 1, 1), texts[:, 0])] if batched else [(x, text) for text in texts]
            outputs = [
                forecast(lambda: model(latents, 1000 * levels[index].expand(len(text)), text).sample, number)  # noqa: B023
                for number, (latents, text) in enumerate(batches)
            ]
            wanted, unwanted = torch.cat(outputs)
            x = x - (unwanted + 5 * (wanted - unwanted)) / 12
        assert sparse.stats().forecast_passes == 5 * len(batches)
        return x

    with SparseAttention(skip_steps=5).run() as attention:
        expected = sample(attention, attention.forecast)
    with make_processor(sparsity=0, skip_steps=5).attached(model) as processor:
        assert torch.equal(sample(processor, lambda compute, branch: compute()), expected)
