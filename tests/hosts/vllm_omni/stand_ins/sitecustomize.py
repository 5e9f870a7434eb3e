"""PyPI's torchvision cannot load its operators beside a CPU build of torch. Its import needs only their names."""

import torch

for name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
