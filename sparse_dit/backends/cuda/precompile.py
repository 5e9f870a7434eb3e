"""Shortens the first `clustered` call, by compiling all its kernels at once rather than as each is reached."""

import functools
import logging
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
import triton

from sparse_dit.backends.cuda.launch import on_device
from sparse_dit.backends.cuda.planning import make_plan
from sparse_dit.backends.cuda.probes import probe_errors
from sparse_dit.backends.reference import ReferenceBackend
from sparse_dit.backends.triton.device import interpreting
from sparse_dit.backends.triton.jit import recording
from sparse_dit.backends.triton.ordering import cluster_orders
from sparse_dit.core.budget import Budget
from sparse_dit.core.call import Call
from sparse_dit.core.layout import Border, Layout
from sparse_dit.core.ordering.clusters import Side

logger = logging.getLogger("sparse_dit")

_TOKENS = 256


@functools.cache
def precompile(device: torch.device, dtype: torch.dtype, head_dim: int) -> None:
    """Kernels are compiled for a dtype and a head size, and for nothing else."""
    if interpreting():
        return
    tokens = torch.empty(1, _TOKENS, head_dim, dtype=dtype, device=device)
    with recording() as compilations:
        _smallest_call(tokens)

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


def _smallest_call(tokens: torch.Tensor) -> None:
    layout, budget = Layout(_TOKENS), Budget(_TOKENS, _TOKENS, (128, 128), Border(), keep=1)
    call = Call(tokens, tokens, tokens, tokens, layout, layout, budget, ReferenceBackend(), 1.0)
    index = tokens.new_empty(1, _TOKENS, dtype=torch.int32)
    make_plan(call, index, index, budget.free_rows).run(call.output)
    cluster_orders(Side(tokens, 128, 128), Side(tokens, 128, 64))
    probe_errors(call, index, index, tokens.new_empty(budget.rows, dtype=torch.int64))
