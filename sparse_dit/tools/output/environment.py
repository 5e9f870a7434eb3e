"""What a measurement was made on. It names no host, user or path, so that results can be shared as they are."""

from __future__ import annotations

import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

_PACKAGES = ("sparse-dit", "diffusers", "transformers", "triton", "llvmlite", "torch-npu", "mindiesd", "torch_bsa")


def environment(device: torch.device | str) -> dict[str, Any]:
    """The device and the versions in use, as plain values. A package that is not installed has version None."""
    device = torch.device(device)
    record: dict[str, Any] = {
        "device": str(device),
        "device_name": _processor_name(),
        "device_memory_bytes": psutil.virtual_memory().total,
        "cpu_threads": torch.get_num_threads(),
        "platform": f"{platform.system()} {platform.machine()}",
        "versions": {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            **{name: _version(name) for name in _PACKAGES},
        },
    }
    if device.type not in ("cpu", "mps"):
        properties = getattr(torch, device.type).get_device_properties(device)
        record.update(device_name=properties.name, device_memory_bytes=properties.total_memory)
        if device.type == "cuda":
            record["compute_capability"] = f"{properties.major}.{properties.minor}"
            record["versions"].update(cuda=torch.version.cuda, cudnn=torch.backends.cudnn.version())
    return record


def describe(record: dict[str, Any]) -> str:
    """One line for the heading of a table, from `environment`'s record."""
    threads = f", {record['cpu_threads']} threads" if record["device"] == "cpu" else ""
    versions = record["versions"]
    return f"{record['device_name']}{threads}, torch {versions['torch']}, diffusers {versions['diffusers']}"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _processor_name() -> str:
    # On Linux, platform.processor() gives only the architecture, or nothing.
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
