"""The fastest dense attention kernel on a device, found by trying them."""

import functools
import warnings
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from sparse_dit.backends import dense_backend, load, x86
from sparse_dit.core.blocks import count_blocks
from sparse_dit.tools.measuring.timing import measure

CUDA_KERNELS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}

Kernel = Callable[[], Tensor]


def fastest_dense(query: Tensor, key: Tensor, value: Tensor, causal: bool = False) -> tuple[str, Kernel]:
    """Its name, and a call of it. It gets the inputs as they are or contiguous, whichever it is faster on."""
    given = (query, key, value)
    contiguous = (query.contiguous(), key.contiguous(), value.contiguous())
    trials = []
    for inputs in (given,) if all(x.is_contiguous() for x in given) else (given, contiguous):
        kernels = _kernels(*inputs, causal)
        trials += [(seconds, name, kernels[name]) for name, seconds in time_kernels(kernels, query.device, 1).items()]
    return min(trials, key=lambda trial: trial[0])[1:]


def time_kernels(kernels: Mapping[str, Kernel], device: torch.device, repeats: int) -> dict[str, float]:
    """Seconds for each, but for those of CUDA's that cannot take the call."""
    seconds = {}
    for name, kernel in kernels.items():
        # Such a kernel says why in warnings, and then raises.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                seconds[name] = measure(kernel, device, repeats=repeats).median_s
            except RuntimeError:
                if name not in CUDA_KERNELS:
                    raise
    return seconds


def on_cuda_kernels(sdpa: Kernel) -> dict[str, Kernel]:
    """A call of SDPA, held to each of torch's fused kernels in turn."""
    return {name: functools.partial(_under, kernel, sdpa) for name, kernel in CUDA_KERNELS.items()}


def _kernels(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> dict[str, Kernel]:
    sdpa = functools.partial(scaled_dot_product_attention, query, key, value, is_causal=causal)
    if query.is_cuda:
        return on_cuda_kernels(sdpa)
    kernels: dict[str, Kernel] = {"sdpa": sdpa}
    if not causal and (backend := dense_backend("auto", query)) is not None:
        kernels["fias"] = functools.partial(backend.dense, query, key, value, query.shape[-1] ** -0.5)
    if x86.serves(query):
        kernels["x86"] = functools.partial(_every_block, query, key, value, causal)
    return kernels


def _every_block(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
    """Our own kernel with nothing skipped, which can be faster than SDPA."""
    backend = load("torch")
    blocks = map(count_blocks, (query.shape[2], key.shape[2]), backend.block_shape)
    mask = query.new_ones(*query.shape[:2], *blocks, dtype=torch.bool)
    return backend.attend(query, key, value, mask, backend.block_shape, query.shape[-1] ** -0.5, causal)[0]


def _under(backend: SDPBackend, sdpa: Kernel) -> Tensor:
    with sdpa_kernel(backend):
        return sdpa()
