"""Both methods on a pretrained model: DINOv2's attention (arXiv 2304.07193) over one photograph."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from sparse_dit.api.functions import sparse_attention
from sparse_dit.config import METHODS
from sparse_dit.tools.measuring.baseline import Interceptor, SdpaCall

MODEL = "facebook/dinov2-small"
SIDE = 896
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@torch.no_grad()
def layer_errors(model: Any, photograph: Image.Image, sparsity: float, side: int = SIDE) -> Iterator[dict[str, float]]:
    """For each layer, each method's relative error on the dense model's own queries, keys and values.

    The class token stays in the sequence and no grid is given, so nothing is pinned but the ragged last block.
    """
    pixels = torch.from_numpy(np.array(photograph.convert("RGB").resize((side, side), Image.Resampling.BICUBIC))) / 255
    pixels = (pixels - torch.tensor(_MEAN)) / torch.tensor(_STD)
    calls: list[tuple[Tensor, Tensor, Tensor]] = []

    def record(call: SdpaCall) -> Tensor:
        calls.append((call.query, call.key, call.value))
        return call()

    with Interceptor(record):
        model(pixels.permute(2, 0, 1)[None].to(model.device, model.dtype))
    if not calls:
        raise ValueError(
            "the model made no call of scaled_dot_product_attention; load it with attn_implementation='sdpa'"
        )
    for inputs in calls:
        dense = scaled_dot_product_attention(*inputs)
        outputs = {
            method: sparse_attention(*inputs, sparsity=sparsity, method=method, min_tokens=0) for method in METHODS
        }
        yield {method: ((output - dense).norm() / dense.norm()).item() for method, output in outputs.items()}
