"""Shortens the first call: a thread compiles the plan's and attention's kernels while ordering compiles its own."""

import functools
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from sparse_dit.backends.cuda import TritonBackend, interpreting
from sparse_dit.backends.cuda.launch import on_device
from sparse_dit.backends.cuda.planning import make_plan
from sparse_dit.budget import Budget
from sparse_dit.layout import Border, Layout
from sparse_dit.methods.call import Call


def start_rehearsal(like: Tensor) -> None:
    if not interpreting():
        _rehearsal(like.device, like.dtype, like.shape[-1])


def finish_rehearsal(like: Tensor) -> None:
    if not interpreting():
        _rehearsal(like.device, like.dtype, like.shape[-1]).result()


@functools.cache
def _rehearsal(device: torch.device, dtype: torch.dtype, head_dim: int) -> Future[None]:
    pool = ThreadPoolExecutor(1)
    future = pool.submit(_rehearse, device, dtype, head_dim)
    pool.shutdown(wait=False)
    return future


def _rehearse(device: torch.device, dtype: torch.dtype, head_dim: int) -> None:
    """The smallest sparse call. Kernels are compiled for a dtype and a head size, and for nothing else."""
    tokens, layout = torch.zeros(1, 256, head_dim, dtype=dtype, device=device), Layout(256)
    budget = Budget(256, 256, (128, 128), Border(), keep=1)
    call = Call(tokens, tokens, tokens, torch.empty_like(tokens), layout, layout, budget, TritonBackend(), 1.0)
    index = torch.arange(256, dtype=torch.int32, device=device)[None]
    with on_device(tokens):
        make_plan(call, index, index, budget.free_rows).run(call.output)
