"""What runs the kernels. Does not import Triton."""

import functools
import os

import torch


def interpreting() -> bool:
    """Whether Triton's interpreter runs the kernels, as it can on a CPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
