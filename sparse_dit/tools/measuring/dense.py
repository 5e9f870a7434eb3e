"""The fastest dense attention kernel on a device, found by trying them."""

import functools
import warnings
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from sparse_dit.backends import dense_backend, load, x86
from sparse_dit.core.backend import Backend
from sparse_dit.core.blocks import count_blocks
from sparse_dit.tools.measuring.timing import measure

CUDA_KERNELS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}

TRIAL_QUERIES = 8192
"""Enough query rows to fill a large GPU many times over; all of them would take a second per trial at 720p."""

Kernel = Callable[[], Tensor]


def fastest_dense(query: Tensor, key: Tensor, value: Tensor, causal: bool = False) -> tuple[str, Kernel]:
    """Its name, and a call of it."""
    return next(iter(ranked_dense(query, key, value, causal).items()))


def ranked_dense(query: Tensor, key: Tensor, value: Tensor, causal: bool = False) -> dict[str, Kernel]:
    """A call of each kernel, the fastest first. Each gets the inputs as they are or contiguous, as suits it best."""
    given = (query, key, value)
    contiguous = (query.contiguous(), key.contiguous(), value.contiguous())
    rows = slice(TRIAL_QUERIES if query.is_cuda and not causal else None)
    trials = []
    for inputs in (given,) if all(x.is_contiguous() for x in given) else (given, contiguous):
        kernels = _kernels(*inputs, causal)
        timings = time_kernels(_kernels(inputs[0][:, :, rows], *inputs[1:], causal), query.device, 1)
        trials += [(seconds, name, kernels[name]) for name, seconds in timings.items()]
    ranked: dict[str, Kernel] = {}
    for _, name, kernel in sorted(trials, key=lambda trial: trial[0]):
        ranked.setdefault(name, kernel)
    return ranked


def time_kernels(kernels: Mapping[str, Kernel], device: torch.device, repeats: int) -> dict[str, float]:
    """Seconds for each, but for those of CUDA's that cannot take the call."""
    seconds = {}
    for name, kernel in kernels.items():
        # One of torch's says why in warnings, and then raises. Triton raises where there is no C compiler.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                seconds[name] = measure(kernel, device, repeats=repeats).median_s
            except RuntimeError:
                if name not in (*CUDA_KERNELS, "triton"):
                    raise
    return seconds


def on_cuda_kernels(sdpa: Kernel) -> dict[str, Kernel]:
    """A call of SDPA, held to each of torch's fused kernels in turn."""
    return {name: functools.partial(_under, kernel, sdpa) for name, kernel in CUDA_KERNELS.items()}


def other_kernels(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> dict[str, Kernel]:
    """Those that SDPA cannot reach: a vendor's, and our own with nothing skipped. Each can be faster than it."""
    kernels: dict[str, Kernel] = {}
    if not causal and (backend := dense_backend("auto", query)) is not None:
        kernels["fias"] = functools.partial(backend.dense, query, key, value, scale)
    if x86.serves(query):
        kernels["x86"] = functools.partial(_every_block, load("torch"), query, key, value, causal, scale)
    if query.is_cuda and not (triton := load("triton")).missing() and not triton.refusal(query, None):
        kernels["triton"] = functools.partial(_every_block, triton, query, key, value, causal, scale)
    return kernels


def _kernels(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> dict[str, Kernel]:
    sdpa = functools.partial(scaled_dot_product_attention, query, key, value, is_causal=causal)
    torchs = on_cuda_kernels(sdpa) if query.is_cuda else {"sdpa": sdpa}
    return {**torchs, **other_kernels(query, key, value, causal, query.shape[-1] ** -0.5)}


def _every_block(backend: Backend, query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> Tensor:
    blocks = map(count_blocks, (query.shape[2], key.shape[2]), backend.block_shape)
    mask = query.new_ones(*query.shape[:2], *blocks, dtype=torch.bool)
    return backend.attend(query, key, value, mask, backend.block_shape, scale, causal)[0]


def _under(backend: SDPBackend, sdpa: Kernel) -> Tensor:
    with sdpa_kernel(backend):
        return sdpa()
