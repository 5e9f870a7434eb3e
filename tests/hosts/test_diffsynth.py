"""The example in docs/diffsynth.md, run as it stands."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest

from sparse_dit import SparseAttention

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("diffsynth"), reason="needs DiffSynth")


@pytest.fixture(scope="module")
def example():
    """Its variables, once it has run."""
    page = (Path(__file__).parents[2] / "docs" / "diffsynth.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(code, variables := {})
    return variables


def stock_pipe(example):
    from diffsynth.pipelines.wan_video import model_fn_wan_video

    pipe = example["pipe"]
    pipe.model_fn = model_fn_wan_video
    for block in pipe.dit.blocks:
        vars(block.self_attn.attn).pop("forward", None)
    return pipe


def test_the_example_goes_sparse_and_skips_steps(example):
    stats = example["attention"].stats()
    assert len(example["frames"]) == 17
    assert (stats.computed_passes, stats.forecast_passes, stats.sparse_calls) == (14, 6, 20)
    assert stats.achieved_sparsity == pytest.approx(0.4)


def test_at_sparsity_0_the_frames_are_stocks(example):
    request = example["request"] | {"num_inference_steps": 2, "height": 32, "width": 32}
    stock = np.stack(stock_pipe(example)(**request))
    attention = SparseAttention(sparsity=0)
    assert np.array_equal(np.stack(example["sparsify"](stock_pipe(example), attention)(**request)), stock)
    assert stock.std() > 0 and attention.stats().dense_calls == 12


@pytest.mark.usefixtures("batch_invariant_layers")
def test_guidance_branches_in_one_batch_give_the_same_frames(example):
    attention = SparseAttention(example["attention"].config)
    # Merged prompts must be equally long.
    request = example["request"] | {"num_inference_steps": 10, "negative_prompt": "a dog"}
    generate = example["sparsify"](stock_pipe(example), attention)
    apart, merged = (np.stack(generate(**request, cfg_merge=merge)).astype(int) for merge in (False, True))
    assert np.abs(apart - merged).max() <= 1
    assert (attention.stats().computed_passes, attention.stats().forecast_passes) == (7, 3)
