import statistics

import pytest
from PIL import Image
from skimage import data
from transformers import AutoModel

from sparse_dit.tools.accuracy import dinov2


def test_clustered_at_least_halves_pooleds_error_on_a_pretrained_model_and_loses_in_no_layer():
    try:
        model = AutoModel.from_pretrained(dinov2.MODEL, attn_implementation="sdpa")
    except OSError as error:
        pytest.skip(f"{dinov2.MODEL} cannot be downloaded: {error}")
    layers = list(dinov2.layer_errors(model, Image.fromarray(data.astronaut()), 0.7))
    assert len(layers) == 12
    assert all(errors["clustered"] <= errors["pooled"] for errors in layers)
    clustered, pooled = (statistics.mean(errors[method] for errors in layers) for method in ("clustered", "pooled"))
    assert clustered <= pooled / 2
