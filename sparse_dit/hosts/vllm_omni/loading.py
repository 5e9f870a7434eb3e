"""Reads the settings, and catches each pipeline that a worker loads."""

import functools
from typing import Any

from vllm_omni.diffusion.worker.diffusion_model_runner import DiffusionModelRunner

from sparse_dit.config import SparseConfig, layer_configs
from sparse_dit.hosts.vllm_omni.attachment import attach
from sparse_dit.text.errors import InputError


def named_config(variable: str, names: str) -> SparseConfig:
    try:
        return layer_configs(name.strip() for name in names.split(","))
    except InputError as error:
        raise InputError(f"{variable}={names}: {error}") from None


def attach_to_each_pipeline(config: SparseConfig) -> None:
    """vLLM-Omni has no hook for a loaded pipeline, so its runner's `load_model` is wrapped, and only once."""
    stock = getattr(DiffusionModelRunner.load_model, "without_sparse_dit", DiffusionModelRunner.load_model)

    @functools.wraps(stock)
    def load_model(runner: Any, *args: Any, **kwargs: Any) -> None:
        stock(runner, *args, **kwargs)
        # The "dummy" format loads nothing.
        if runner.pipeline is not None:
            attach(runner.pipeline, runner.od_config, config)

    vars(load_model)["without_sparse_dit"] = stock
    DiffusionModelRunner.load_model = load_model
