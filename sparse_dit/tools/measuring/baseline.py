"""The dense side of a comparison: the model's own attention call, on the fastest kernel that takes it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from sparse_dit.core.inputs import checked_inputs, checked_scale
from sparse_dit.hosts.diffusers.attachment import denoisers
from sparse_dit.tools.measuring.dense import CUDA_KERNELS, TRIAL_QUERIES, on_cuda_kernels, other_kernels, time_kernels
from sparse_dit.tools.measuring.stacks import first_blocks
from sparse_dit.tools.measuring.timing import measure

_DEFAULT, _MODELS_OWN = "torch default", "the model's own"
_NOISE = 1.03
_SUSTAINED_S = 0.3


@dataclass(frozen=True)
class SdpaCall:
    """The arguments of one call of `scaled_dot_product_attention`, in its order."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def __call__(self) -> Tensor:
        return F.scaled_dot_product_attention(**vars(self))

    @property
    def pairs(self) -> int:
        return self.query.shape[:-1].numel() * self.key.shape[-2]

    def first_queries(self, count: int) -> SdpaCall:
        mask = None if self.attn_mask is None else self.attn_mask[..., :count, :]
        return replace(self, query=self.query[..., :count, :], attn_mask=mask)

    def with_keys_reversed(self) -> SdpaCall:
        """The same attention, summed in the opposite order, so that only its rounding differs."""
        if self.is_causal:
            return self
        mask = None if self.attn_mask is None else self.attn_mask.flip(-1)
        return replace(self, key=self.key.flip(-2), value=self.value.flip(-2), attn_mask=mask)


class Interceptor(TorchFunctionMode):
    """Within it, `handle` answers every call of `scaled_dot_product_attention`."""

    def __init__(self, handle: Callable[[SdpaCall], Tensor]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            return self._handle(SdpaCall(*args, **kwargs or {}))
        return func(*args, **kwargs or {})


@contextmanager
def intercept(pipe: Any, handle: Callable[[SdpaCall], Tensor]) -> Iterator[None]:
    """Have `handle` answer the attention calls of the pipeline's transformers, but not of its encoders or VAE."""
    forward = ExitStack()

    def enter(*_: Any) -> None:
        forward.enter_context(Interceptor(handle))

    # Compiled code would trace `handle`, and keep its answers in the graph.
    with torch.compiler.set_stance("force_eager"), ExitStack() as hooks, forward:
        for transformer in denoisers(pipe):
            hooks.enter_context(transformer.register_forward_pre_hook(enter))
            hooks.enter_context(transformer.register_forward_hook(lambda *_: forward.close()))
        yield


@dataclass(frozen=True)
class Baseline:
    kernel: str
    shape: tuple[int, ...]
    """[batch, heads, tokens, head_dim] of the model's largest attention call. Empty if no call reached torch's SDPA."""
    calls_per_step: float
    """A step's self-attention, in calls of that size."""
    call_s: float
    best_call_s: float
    """The same shape on the fastest dense kernel of all. A mask can rule that one out, or torch can lack it."""
    trials_s: dict[str, float]

    def use(self) -> AbstractContextManager[Any]:
        """Within this context, dense attention runs on `kernel` wherever it can."""
        return _prefer(self.kernel)


def find_baseline(pipe: Any, run_one_step: Callable[[], object], blocks: int | None = None) -> Baseline:
    """Catch the stock pipeline's largest self-attention call, and time it on each of torch's fused kernels.

    With `blocks`, only that many of each stack are run, and the rest are taken to be like them.
    """
    largest: list[SdpaCall] = []
    pairs: list[int] = []

    def record(call: SdpaCall) -> Tensor:
        if call.query.shape[-2] == call.key.shape[-2]:
            pairs.append(call.pairs)
            if not largest or call.pairs > largest[0].pairs:
                largest[:] = [call]
        return call.query.new_zeros(*call.query.shape[:-1], call.value.shape[-1])

    with first_blocks(pipe, blocks) as share_run, intercept(pipe, record):
        run_one_step()
    if not largest:
        # The user has chosen an attention back end outside torch, which is then the one to beat.
        return Baseline(_MODELS_OWN, (), 0.0, 0.0, 0.0, {})
    call = largest.pop()
    kernel, call_s, trials_s = _fastest(call)
    best_call_s = min([call_s, *_time_out_of_reach(call)])
    calls_per_step = sum(pairs) / call.pairs / share_run
    return Baseline(kernel, tuple(call.query.shape), calls_per_step, call_s, best_call_s, trials_s)


def _time_out_of_reach(call: SdpaCall) -> Iterator[float]:
    """Seconds for the call on dense kernels that the stock model cannot use."""
    if call.attn_mask is not None:
        yield _fastest(replace(call, attn_mask=None))[1]
    try:
        query, key, value = checked_inputs(call.query, call.key, call.value)
    except ValueError:
        # Only SDPA takes other ranks, a broadcast batch, or values of another size.
        return
    kernels = other_kernels(query, key, value, call.is_causal, checked_scale(call.scale, query))
    for name in time_kernels(kernels, query.device, repeats=1):
        yield _sustained(kernels[name], query.device)


def _fastest(call: SdpaCall) -> tuple[str, float, dict[str, float]]:
    device = call.query.device
    trials_s = _try_kernels(call.first_queries(TRIAL_QUERIES)) if device.type == "cuda" else {}
    kernel = min(trials_s, key=trials_s.__getitem__, default=_DEFAULT)
    if trials_s and trials_s[_DEFAULT] <= _NOISE * trials_s[kernel]:
        kernel = _DEFAULT
    with _prefer(kernel):
        return kernel, _sustained(call, device), trials_s


def _sustained(function: Callable[[], object], device: torch.device) -> float:
    # A GPU runs one short burst faster than it can sustain, so short calls are timed many at a time.
    once_s = measure(function, device, repeats=1).median_s
    calls = min(int(_SUSTAINED_S / once_s), 100)
    return measure(function, device, warmup=0, repeats=3, calls=calls).median_s if calls else once_s


def _try_kernels(call: SdpaCall) -> dict[str, float]:
    return time_kernels({_DEFAULT: call, **on_cuda_kernels(call)}, call.query.device, repeats=3)


def _prefer(kernel: str) -> AbstractContextManager[Any]:
    if kernel not in CUDA_KERNELS:
        return nullcontext()
    others = [backend for name, backend in CUDA_KERNELS.items() if name != kernel]
    return sdpa_kernel([CUDA_KERNELS[kernel], *others, SDPBackend.MATH], set_priority=True)
