"""Making a tensor's card the current one."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def on_device(tensor: Tensor) -> AbstractContextManager[object]:
    """Triton, Blitz and MindIE-SD all launch on the current card, wherever their tensors are."""
    device = tensor.device
    return torch.get_device_module(device.type).device(device) if device.type in ("cuda", "npu") else nullcontext()
