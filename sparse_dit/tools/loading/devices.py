"""Which device a command runs on."""

from __future__ import annotations

import torch

from sparse_dit import backends
from sparse_dit.text.errors import InputError

_ACCELERATORS = ("npu", "cuda", "mps")
_HOW_TO_GET = {
    "npu": "install CANN and the npu extra",
    "cuda": "install a CUDA build of torch and check the driver",
    "mps": "use a Mac with Apple silicon",
}


def choose_device(name: str | None) -> torch.device:
    """The named device, if it is there. None gives the first accelerator present, or the CPU."""
    if hasattr(torch, "npu"):
        backends.import_operators()
    if name is None:
        return torch.device(next(filter(_count, _ACCELERATORS), "cpu"))
    kind, _, index = name.partition(":")
    if kind != "cpu":
        count = _count(kind)
        if count == 0:
            raise InputError(f"torch finds no {kind} device; {_HOW_TO_GET[kind]}, or leave out --device")
        if int(index or 0) >= count:
            raise InputError(f"there is no {name}; the last device on this machine is {kind}:{count - 1}")
    return torch.device(name)


def make_current(device: torch.device) -> None:
    """Custom kernels launch on the current card, whichever one holds their tensors."""
    if device.index is not None:
        getattr(torch, device.type).set_device(device)


def default_dtype(device: torch.device, half: str = "bfloat16") -> str:
    """float32 on a CPU. Elsewhere `half`, or float16 on a card that has no bfloat16."""
    return "float32" if device.type == "cpu" else half if has_bfloat16(device) else "float16"


def check_backend(name: str) -> None:
    """Refuse now a named back end that would be refused once the weights were loaded."""
    try:
        backends.check_installed(name)
    except RuntimeError as error:
        raise InputError(f"{error}. Leave out --backend to use the best one here") from error


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return device.type == "cpu" or getattr(torch, device.type).is_bf16_supported()


def _count(kind: str) -> int:
    # torch has `npu` only where torch_npu is installed, and then loads it by itself.
    module = getattr(torch, kind, None)
    return module.device_count() if module is not None and module.is_available() else 0
