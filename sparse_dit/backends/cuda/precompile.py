"""Shortens the first `clustered` call, by compiling all its kernels at once rather than as each is reached."""

import functools
import logging
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
import triton

from sparse_dit.backends.cuda import clustered
from sparse_dit.backends.cuda.blocks import attend_masked
from sparse_dit.backends.devices import on_device
from sparse_dit.backends.reference import ReferenceBackend
from sparse_dit.backends.triton.device import interpreting
from sparse_dit.backends.triton.jit import recording
from sparse_dit.backends.triton.keeping import keep_groups, share_blocks
from sparse_dit.backends.triton.limits import find_outlier_limits
from sparse_dit.backends.triton.ordering import cluster_orders
from sparse_dit.backends.triton.scoring import score
from sparse_dit.core.budget import Budget
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import OutlierLimits
from sparse_dit.core.layout import Border, Layout
from sparse_dit.core.ordering.clusters import Side
from sparse_dit.core.selection import Gains, Ranking, Selection

logger = logging.getLogger("sparse_dit")

_TOKENS = 256


@functools.cache
def precompile(device: torch.device, dtype: torch.dtype, head_dim: int, eight_bit: bool) -> None:
    """Kernels are compiled for a dtype, a head size and a precision, and for nothing else."""
    if interpreting():
        return
    tokens = torch.empty(1, _TOKENS, head_dim, dtype=dtype, device=device)
    with recording() as compilations:
        _smallest_call(tokens, eight_bit)

    def attempt(compile_kernel: Callable[[], None]) -> None:
        with on_device(tokens):
            compile_kernel()

    # Triton sets its driver up on first use, with no lock.
    triton.runtime.driver.active.get_current_device()
    # Its compiler saves and restores the warning filters, which threads would leave in disarray.
    with warnings.catch_warnings(), ThreadPoolExecutor(len(compilations)) as pool:
        futures = [pool.submit(attempt, compile_kernel) for compile_kernel in compilations.values()]
    for error in filter(None, (future.exception() for future in futures)):
        # The kernel's first launch compiles it again, and raises if the fault is real.
        logger.debug("a kernel did not compile ahead of its launch: %r", error)


def _smallest_call(tokens: torch.Tensor, eight_bit: bool) -> None:
    layout, budget = Layout(_TOKENS), Budget(_TOKENS, _TOKENS, (128, 128), Border(), keep=1)
    call = Call(tokens, tokens, tokens, tokens, layout, layout, budget, ReferenceBackend(), 1.0)
    index, floats = tokens.new_empty(1, _TOKENS, dtype=torch.int32), tokens.float()
    selection = Selection(
        index.new_empty(1, 2, 1, dtype=torch.uint8),
        floats[:, 0, :2],
        OutlierLimits(floats[:, 0, :4], floats, floats, floats[:, 0]),
        0,
    )
    clustered.attend(call, index, index, selection, eight_bit)
    cluster_orders(Side(tokens, 128, 128), Side(tokens, 128, 64))
    score(call, index, index)
    share_blocks(Gains(floats, floats), index, 1)
    keep_groups(Ranking(floats, floats, 1, None), floats, floats)
    find_outlier_limits(floats[0], floats, floats[0])
    if eight_bit:
        attend_masked(tokens[None], tokens[None], tokens[None], None, (128, 128), 1.0, False, False, eight_bit)
