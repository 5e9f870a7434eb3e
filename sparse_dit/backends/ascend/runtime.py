"""Finding Huawei's packages and the chip. Nothing that is found is kept, so a module can be replaced at any time."""

import importlib
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sparse_dit.core.backend import error_line

CHIPS = {"A2": range(220, 240), "A3": range(250, 260), "A5": range(260, 261)}
"""The SoC versions of each family: 910B, 910_93 and 950."""

_import_failures: dict[str, str] = {}


def module(name: str) -> ModuleType | None:
    """The module, imported if need be. A failed import is not tried again."""
    if name not in sys.modules and name not in _import_failures:
        try:
            importlib.import_module(name)
        except Exception as error:  # noqa: BLE001 (without CANN, these packages raise classes of their own)
            absent = isinstance(error, ModuleNotFoundError) and error.name == name
            _import_failures[name] = "is not installed" if absent else f"fails to import ({error_line(error)})"
    return sys.modules.get(name)


def function(module_name: str, name: str) -> Any:
    """A module's function, or None if either is absent."""
    return getattr(module(module_name), name, None)


def why_absent(module_name: str, name: str) -> str:
    if module(module_name) is not None:
        return f"this {module_name} has no {name}"
    return f"{module_name} {_import_failures.get(module_name, 'is not installed')}"


def chip() -> str | None:
    """The family of the card, or its SoC version if it is of none that we know. None if torch_npu does not tell."""
    read = getattr(function("torch_npu", "npu"), "get_soc_version", None)
    if read is None:
        return None
    version = read()
    return next((name for name, versions in CHIPS.items() if version in versions), f"SoC version {version}")


def vector_cores(device: torch.device) -> int:
    """The card's, or a 910B2's 48 if torch_npu does not tell."""
    read = getattr(function("torch_npu", "npu"), "get_device_properties", None)
    return getattr(read and read(device), "vector_core_num", None) or 48


def misplaced(tensor: Tensor) -> str | None:
    """Why the operators must not be given this tensor. Blitz would take a host address for one on the card."""
    if tensor.device.type == "npu" or torch._C._get_privateuse1_backend_name() != "npu":
        return None
    return f"the tensors are on {tensor.device}, not on an NPU"
