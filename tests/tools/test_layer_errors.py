import pytest
import saved_pipes
import torch

from sparse_dit.config import SparseConfig
from sparse_dit.runtime import engine
from sparse_dit.tools.accuracy.layer_errors import measure_layers
from sparse_dit.tools.loading.request import Request
from sparse_dit.tools.measuring.runner import Runner


@pytest.mark.parametrize("family", ["hunyuan_video", "cogvideox"])
def test_a_planted_error_is_found_at_its_layer_and_step(family, monkeypatch):
    """Each call is exact but one, with padding after the video in one family and text before it in the other."""
    factors = iter([1, 1, 1, 1.25])

    def attend(query, key, value, layouts, config, route, scale, orders):
        return engine.Result(
            engine.attend_dense(query, key, value, layouts, route.backend, scale) * next(factors), 1, 1
        )

    monkeypatch.setattr(engine, "attend", attend)
    pipe = saved_pipes.BUILDERS[family]()
    for model in (pipe.transformer, pipe.text_encoder):
        model.eval()
    request = Request(prompt="a cat", height=256, width=256, frames=9, steps=3)
    cells = measure_layers(
        Runner(pipe, torch.device("cpu"), request),
        SparseConfig(min_tokens=0, sparsity=0.3, sink_frames=0, dense_layers=0),
    )
    errors = {(cell["layer"], cell["step"]): cell["error"] for cell in cells}
    assert errors == pytest.approx({(0, 1): 0, (0, 2): 0, (1, 1): 0, (1, 2): 0.25}, abs=1e-5)
