"""Both methods on a pretrained video transformer: the attention of V-JEPA 2 (arXiv 2506.09985) over one clip."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from sparse_dit.api.functions import sparse_attention
from sparse_dit.config import METHODS
from sparse_dit.text.errors import InputError
from sparse_dit.tools.measuring.baseline import Interceptor, SdpaCall

MODEL = "facebook/vjepa2-vitl-fpc64-256"
SIDE = 256
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def pan(photograph: Image.Image, frames: int) -> list[Image.Image]:
    """A clip that moves across a photograph from one corner to the other."""
    side = min(photograph.size) * 2 // 3
    corners = np.linspace((0, 0), (photograph.width - side, photograph.height - side), frames).round()
    return [photograph.crop((left, top, left + side, top + side)) for left, top in corners]


@torch.no_grad()
def layer_errors(
    model: Any, frames: Sequence[Image.Image], layers: Sequence[int], **settings: Any
) -> Iterator[dict[str, float]]:
    """For each of the `layers`, each method's relative error on the dense model's own queries, keys and values."""
    squares = [np.array(ImageOps.fit(frame.convert("RGB"), (SIDE, SIDE))) for frame in frames]
    pixels = (torch.from_numpy(np.stack(squares)) / 255 - torch.tensor(_MEAN)) / torch.tensor(_STD)
    grid = len(frames) // model.config.tubelet_size, *[SIDE // model.config.patch_size] * 2
    calls: list[tuple[SdpaCall, Tensor]] = []

    def record(call: SdpaCall) -> Tensor:
        calls.append((call, call()))
        return calls[-1][1]

    encoder = copy.copy(model.encoder)
    encoder._modules = encoder._modules | {"layer": encoder.layer[: max(layers) + 1]}
    with Interceptor(record):
        encoder(pixels.permute(0, 3, 1, 2)[None].to(model.device, model.dtype))
    if not calls:
        raise InputError(
            "the model made no call of scaled_dot_product_attention; load it with attn_implementation='sdpa'"
        )
    for call, dense in (calls[layer] for layer in layers):
        inputs = call.query, call.key, call.value, grid
        outputs = {method: sparse_attention(*inputs, method=method, min_tokens=0, **settings) for method in METHODS}
        yield {method: ((output - dense).norm() / dense.norm()).item() for method, output in outputs.items()}
