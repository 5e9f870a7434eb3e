"""Reading a few of a device's numbers without waiting for the work that was queued after them."""

from typing import Any

import torch
from torch import Tensor


class HostCopy:
    """The copy starts at once, and is waited for only when it is read."""

    def __init__(self, *tensors: Tensor) -> None:
        device = tensors[0].device
        is_queued = device.type in ("cuda", "npu")
        self._copies = [each.to("cpu", non_blocking=is_queued and each.device == device) for each in tensors]
        self._copied: Any = None
        if is_queued:
            module = torch.get_device_module(device)
            self._copied = module.Event()
            self._copied.record(module.current_stream(device))

    @property
    def has_arrived(self) -> bool:
        return self._copied is None or self._copied.query()

    def read(self, number: int = 0) -> Tensor:
        if self._copied is not None:
            self._copied.synchronize()
            self._copied = None
        return self._copies[number]
