"""One generation over the processes of a `torchrun`, through diffusers' own Ulysses context parallelism."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import diffusers
import torch
import torch.distributed as dist

from sparse_dit.hosts.diffusers.attachment import denoisers
from sparse_dit.text.errors import InputError
from sparse_dit.tools.loading.devices import choose_device, make_current

_COLLECTIVES = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}


def device_of_this_process(name: str | None) -> str:
    """The card whose number is this process's local rank, or the CPU."""
    if not hasattr(diffusers, "ContextParallelConfig"):
        raise InputError(f"--ulysses needs diffusers 0.36 or newer, and this is {diffusers.__version__}; upgrade it")
    device = choose_device(name)
    if device.type not in _COLLECTIVES:
        raise InputError(f"--ulysses runs on {', '.join(_COLLECTIVES)}, but not on {device.type}; leave it out")
    if device.index is not None:
        raise InputError(f"with --ulysses each process takes its own card; write --device {device.type}")
    return "cpu" if device.type == "cpu" else f"{device.type}:{os.environ['LOCAL_RANK']}"


def check_splittable(model_class: Any, heads: int | None, degree: int) -> None:
    if getattr(model_class, "_cp_plan", None) is None:
        raise InputError(f"diffusers has no context parallelism for {model_class.__name__}; leave out --ulysses")
    if heads is not None and heads % degree:
        divisors = ", ".join(str(count) for count in range(1, heads + 1) if heads % count == 0)
        raise InputError(f"--ulysses {degree} does not divide the model's {heads} heads; use one of {divisors}")


@contextmanager
def ulysses(pipe: Any, device: torch.device, degree: int) -> Iterator[None]:
    """Split the pipeline's transformers over the processes. It cannot be used after the block."""
    make_current(device)
    dist.init_process_group(_COLLECTIVES[device.type])
    try:
        mesh = dist.device_mesh.init_device_mesh(device.type, (1, degree), mesh_dim_names=("ring", "ulysses"))
        takes_mesh = "mesh" in diffusers.ContextParallelConfig.__dataclass_fields__
        transformers: list[Any] = denoisers(pipe)
        for transformer in transformers:
            config = diffusers.ContextParallelConfig(ulysses_degree=degree, **({"mesh": mesh} if takes_mesh else {}))
            with _one_accelerator() if device.type == "cpu" else nullcontext():
                transformer.enable_parallelism(config=config)
        yield
    except AssertionError as error:
        if "divisible" not in str(error):
            raise
        raise InputError(
            f"the clip's tokens do not divide evenly among {degree} processes; change --height, --width or --frames"
        ) from error
    finally:
        dist.destroy_process_group()


def _one_accelerator() -> Any:
    # diffusers takes the rank modulo the number of accelerators, even where there are none.
    return mock.patch.object(torch.accelerator, "device_count", return_value=1)
