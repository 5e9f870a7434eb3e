"""Wraps one loaded pipeline: where a request starts and ends, its passes, and its attention layers."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import Tensor

from sparse_dit.config import SparseConfig
from sparse_dit.hosts.vllm_omni.families import FAMILIES, SPARSE_BACKENDS, Family, why_not_forecast, why_not_sparse
from sparse_dit.hosts.vllm_omni.layers import SparseLayer, find_layers
from sparse_dit.hosts.vllm_omni.requests import Request, Steps, logger
from sparse_dit.text.errors import InputError

_STATE_KEY = "sparse_dit"


def attach(pipeline: Any, od_config: Any, config: SparseConfig) -> None:
    """Raises, so that the server does not start, if its settings and ours cannot go together."""
    name = type(pipeline).__name__
    if (family := FAMILIES.get(name)) is None:
        logger.warning(
            "sparse_dit: %s runs as stock, because it is not known to publish its step and the layout of its video "
            "tokens. These do: %s",
            name,
            ", ".join(FAMILIES),
        )
        return
    if config.skip_steps and (reason := why_not_forecast(family, pipeline, od_config)):
        raise InputError(f"sparse_dit cannot skip steps, because {reason}. Name a config without skip_steps, as fast")
    transformers = {
        each: getattr(pipeline, each, None) for each in ("transformer", "transformer_2", "transformers_ref")
    }
    layers = [
        found
        for each, model in transformers.items()
        if model is not None
        for found in find_layers(each, model, family.layers)
    ]
    if not layers:
        raise InputError(f"sparse_dit does not know this release of vLLM-Omni: {name} has no {family.layers[0]}")
    for place, module in layers:
        config.check_dense_layers(place.layer_count)
        if (backend := module.attn_backend.get_name()) in SPARSE_BACKENDS:
            raise InputError(f"sparse_dit cannot go with {backend}, which is sparse attention too: choose one")
    attachment = _Attachment(pipeline, family, config)
    if reason := why_not_sparse(od_config):
        logger.warning("sparse_dit: attention runs as stock, because %s", reason)
    else:
        for place, module in layers:
            module.attention.forward = SparseLayer(module, place, lambda: attachment.current).forward
    logger.info("sparse_dit is on for %s: %s", name, config.changes())


class _Attachment:
    """Each of the wrapping methods takes the pipeline's own first, then its arguments."""

    def __init__(self, pipeline: Any, family: Family, config: SparseConfig) -> None:
        self._pipeline, self._family, self._config = pipeline, family, config
        self.current: Request | None = None
        """The one being computed. A worker computes one at a time, as its forward context is a global."""
        self._name: str | None = None
        """That of the batch of requests in `forward`."""
        self._negative_prompt: Tensor | None = None
        self._wrap("forward", self._forward)
        self._wrap("diffuse", self._diffuse)
        if config.skip_steps:
            self._wrap("predict_noise", self._predict_noise)
        if hasattr(pipeline, "denoise_step"):
            self._wrap("denoise_step", self._denoise_step)

    def _wrap(self, method: str, wrapper: Callable[..., Any]) -> None:
        stock = getattr(self._pipeline, method)
        setattr(self._pipeline, method, functools.update_wrapper(functools.partial(wrapper, stock), stock))

    @contextmanager
    def _computing(self, request: Request) -> Iterator[None]:
        self.current = request
        try:
            yield
        finally:
            self.current = self._negative_prompt = None

    def _forward(self, stock: Callable[..., Any], batch: Any, **kwargs: Any) -> Any:
        # The server's warm-up is too short and too small to go sparse, and would only cause warnings.
        self._name = None if batch.is_dummy_run() else ", ".join(batch.request_ids)
        return stock(batch, **kwargs)

    def _diffuse(self, stock: Callable[..., Any], **arguments: Any) -> Any:
        """A whole denoising loop. It ends before the VAE, so nothing is held while that runs."""
        if self._name is None:
            return stock(**arguments)
        steps = None if self._family.publishes_total else self._read_steps(arguments)
        self._negative_prompt = arguments.get("negative_prompt_embeds")
        with closing(Request(self._config, self._name, steps)) as request, self._computing(request):
            latents = stock(**arguments)
        request.report()
        return latents

    def _read_steps(self, arguments: dict[str, Any]) -> Steps:
        pipeline, timesteps, boundary = self._pipeline, arguments["timesteps"], arguments["boundary_timestep"]
        has_two = boundary is not None and pipeline.transformer is not None and pipeline.transformer_2 is not None
        sigmas = pipeline.scheduler.sigmas.tolist() if self._config.skip_steps else None
        return Steps(len(timesteps), sigmas, int((timesteps >= boundary).sum()) if has_two else None)

    def _predict_noise(self, stock: Callable[..., Tensor], **arguments: Any) -> Tensor:
        """One pass. Whether it is skipped depends on the schedule alone, so all ranks decide alike."""
        if self.current is None:
            return stock(**arguments)
        # Not by the order of the calls: under CFG parallelism a rank changes branch where guidance starts or stops.
        is_negative = arguments["encoder_hidden_states"] is self._negative_prompt
        is_second = arguments["current_model"] is self._pipeline.transformer_2
        return self.current.attention().forecast(lambda: stock(**arguments), branch=(is_second, is_negative))

    def _denoise_step(self, stock: Callable[..., Tensor], batch: Any, *, states: Sequence[Any]) -> Tensor:
        """One step of several requests, under step execution.

        Packed into one sequence they would have no layout, so each gets a pass of its own.
        """
        velocities = []
        for state in states:
            # Kept in the server's state, it goes when a cancelled request does.
            if _STATE_KEY not in state.extra:
                state.extra[_STATE_KEY] = Request(self._config, state.request_id)
            request = state.extra[_STATE_KEY]
            with self._computing(request):
                velocities.append(stock(batch, states=[state]))
            if state.step_index + 1 == state.total_steps:
                state.extra.pop(_STATE_KEY).close()
                request.report()
        return torch.cat(velocities)
