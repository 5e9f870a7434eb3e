"""Reading a few of a device's numbers without waiting for the work that was queued after them."""

from typing import Any

import torch
from torch import Tensor


class HostCopy:
    """On a GPU or an NPU the copy starts at once, and is waited for only when it is read."""

    def __init__(self, *tensors: Tensor) -> None:
        """They must not be changed afterwards."""
        self._tensors, device = tensors, tensors[0].device
        self._copied: Any = None
        if device.type in ("cuda", "npu"):
            module = torch.get_device_module(device)
            self._tensors = tuple(each.to("cpu", non_blocking=each.device == device) for each in tensors)
            self._copied = module.Event()
            self._copied.record(module.current_stream(device))

    @property
    def has_arrived(self) -> bool:
        return self._copied is None or self._copied.query()

    def read(self, number: int = 0) -> Tensor:
        if self._copied is not None:
            self._copied.synchronize()
            self._copied = None
        return self._tensors[number].cpu()
