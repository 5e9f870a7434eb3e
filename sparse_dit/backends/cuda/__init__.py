"""The `triton` back end. Triton itself is imported only once a call arrives."""

import functools
import importlib
import math

import torch
from torch import Tensor

from sparse_dit.backends.triton.device import capability, interpreting
from sparse_dit.core.backend import Backend, error_line
from sparse_dit.core.operator import BlockShape
from sparse_dit.core.stages import Stages

HEAD_SIZES = (64, 128)
FEW_QUERIES = 256
INSTALLATION = (
    "Install torch 2.10 or later, which brings Triton on Linux. On Windows, also `pip install triton-windows`"
)


class TritonBackend(Backend):
    name = "triton"
    min_tokens = 8192

    def break_even(self, query: Tensor, ordered_calls: int | None) -> int:
        # Measured on an H200, where dense attention over 12 heads x 128 x 16,384 tokens takes 2.7 ms. It has to outlast
        # our launches, whose time is fixed, and our passes over the tokens, whose time grows only with the length.
        # Hosts differ threefold in how fast they launch, and these times are for a slow one.
        first_order_share = 0 if ordered_calls is None else 1 / ordered_calls
        launches_ms = 2.0 if ordered_calls is None else 2.2 + 7.5 * first_order_share
        for_launches = 16_384 * math.sqrt(launches_ms / 2.7 * 12 * 128 / (query.shape[1] * query.shape[3]))
        return round(max(self.min_tokens, for_launches, 4000 + 15_000 * first_order_share))

    def missing(self) -> str | None:
        if not interpreting() and (not torch.cuda.is_available() or torch.version.hip):
            return "it needs an NVIDIA GPU and a CUDA build of torch"
        version = _triton_version()
        if isinstance(version, str):
            return f"{version}. {INSTALLATION}"
        if version < (3, 6):
            return "it needs Triton 3.6 or later, and this is {}.{}. {}".format(*version, INSTALLATION)
        return None

    def refusal(
        self, query: Tensor, block_shape: BlockShape | None, causal: bool = False, return_lse: bool = False
    ) -> str | None:
        if query.shape[-1] not in HEAD_SIZES:
            return f"its kernels take head sizes 64 and 128, not {query.shape[-1]}"
        if interpreting():
            return None
        if not query.is_cuda:
            return f"the tensors are on {query.device}, not on a CUDA device"
        if capability(query.device) < (8, 0):
            return "its kernels need compute capability 8.0 (Ampere) or later"
        return None

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        block_shape: BlockShape,
        scale: float,
        causal: bool = False,
        return_lse: bool = False,
        width: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        from sparse_dit.backends.cuda.blocks import attend_masked

        return attend_masked(query, key, value, mask, block_shape, scale, causal, return_lse, self.precision == "8bit")

    def dense(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # Probes are too few to fill the GPU. FlashAttention splits their keys, and is then twice as fast as cuDNN.
        if query.is_cuda and query.shape[2] <= FEW_QUERIES and scale > 0:
            inputs = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, False, True)
            if torch.backends.cuda.can_use_flash_attention(inputs):
                return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, scale=scale)[0]
        return super().dense(query, key, value, scale)

    def eight_bit(self, query: Tensor) -> Backend | str:
        if query.dtype == torch.float32:
            return "the 8-bit kernels take bfloat16 or float16, not float32"
        if interpreting():
            return _EIGHT_BIT
        card = capability(query.device)
        # On both, INT8 would compile to the older matrix instructions, and bf16 to the newer and faster ones.
        if card == (10, 3):
            return "the fast matrix instructions of compute capability 10.3 (B300) have no INT8"
        if card == (10, 0) and _triton_version() == (3, 6):
            return "Triton 3.6 has no fast INT8 for compute capability 10.0 (B200): install a newer Triton"
        return _EIGHT_BIT

    def stages(self, query: Tensor) -> Stages:
        from sparse_dit.backends.cuda.stages import FusedStages

        return FusedStages(eight_bit=self.precision == "8bit")


class EightBitBackend(TritonBackend):
    """INT8 logits, and values in FP8 on Hopper and in INT8 elsewhere: see `triton.quantise`."""

    precision = "8bit"

    def native(self) -> Backend:
        return TritonBackend()

    def dense(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        from sparse_dit.backends.cuda.blocks import attend_masked
        from sparse_dit.backends.cuda.precompile import precompile

        precompile(query.device, query.dtype, query.shape[3], eight_bit=True)
        return attend_masked(query, key, value, None, self.block_shape, scale, False, False, eight_bit=True)[0]


_EIGHT_BIT = EightBitBackend()


@functools.cache
def _triton_version() -> tuple[int, ...] | str:
    """The major and minor numbers, or why Triton cannot be imported."""
    try:
        return tuple(map(int, importlib.import_module("triton").__version__.split(".")[:2]))
    except Exception as error:  # noqa: BLE001 (a library that cannot load raises all kinds)
        absent = isinstance(error, ModuleNotFoundError) and error.name == "triton"
        return "Triton is not installed" if absent else f"Triton fails to import ({error_line(error)})"
