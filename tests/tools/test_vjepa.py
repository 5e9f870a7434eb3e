import statistics

import pytest
from PIL import Image
from skimage import data
from transformers import AutoModel

from sparse_dit.tools.accuracy import vjepa


def test_clustered_has_a_quarter_of_pooleds_error_on_a_pretrained_video_model_and_loses_in_no_layer():
    try:
        model = AutoModel.from_pretrained(vjepa.MODEL, attn_implementation="sdpa")
    except OSError as error:
        pytest.skip(f"{vjepa.MODEL} cannot be downloaded: {error}")
    layers = list(vjepa.layer_errors(model, vjepa.pan(Image.fromarray(data.astronaut()), 20), [1, 3], sink_frames=0))
    assert len(layers) == 2
    assert all(errors["clustered"] <= errors["pooled"] for errors in layers)
    clustered, pooled = (statistics.mean(errors[method] for errors in layers) for method in ("clustered", "pooled"))
    assert clustered <= pooled / 4
