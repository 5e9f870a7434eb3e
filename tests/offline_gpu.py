"""A stand-in for an NVIDIA GPU that compiles the kernels and runs nothing.

`python offline_gpu.py 90 bfloat16 128 8bit` makes every kind of call at several lengths, and prints what was compiled.
With `plain` after that, it compiles only the plain attention kernel, with stand-ins and without.
"""

import json
import os
import re
import sys
import threading
import types

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from sparse_dit import SparseConfig, backends
from sparse_dit.backends import cuda
from sparse_dit.backends.cuda import launch, precompile
from sparse_dit.backends.cuda.blocks import attend_masked
from sparse_dit.core.budget import make_budget
from sparse_dit.core.call import Call
from sparse_dit.core.layout import Layout
from sparse_dit.core.ordering.clusters import Side
from sparse_dit.core.ordering.order import Order
from sparse_dit.methods.bounding import bounded_selection
from sparse_dit.methods.selecting import make_selection


def install(arch, only=""):
    """From here on, a launch only compiles. Returns the compiled kernels by hash, filled as they come."""
    driver = types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        launcher_cls=lambda source, metadata: None,
    )
    triton.runtime.driver.set_active(driver)
    launch.capability = cuda.capability = lambda device: divmod(arch, 10)
    torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(multi_processor_count=132)
    compiled = {}

    def compile_only(self, grid):
        def record(*args, **kwargs):
            if only in self.__name__:
                kernel = self.run(*args, grid=grid, warmup=True, **kwargs)
                compiled[kernel.hash] = kernel
            return {(*grid, 1, 1)[:3]: lambda *_, stream: None}

        return record

    JITFunction.__getitem__ = compile_only
    return compiled


def call_everything(dtype, head_dim, precision, heads, layout, block_shape=(128, 128), **settings):
    """Returns the kernels of `clustered` that were compiled only as they were launched."""
    tokens = torch.zeros(layout.tokens, heads, head_dim, dtype=dtype).transpose(0, 1)
    backend, note = backends.at_precision(backends.load("triton"), tokens[None], precision)
    assert note is None
    stages = backend.stages(tokens)
    budget = make_budget(layout, layout.packed_tokens, SparseConfig(**settings), block_shape, 64)
    call = Call(tokens, tokens, tokens, tokens.clone(), layout, layout, budget, backend, 0.1)
    late = []

    def note_if_late(fn, **_):
        if threading.current_thread() is threading.main_thread():
            late.append(fn.name)

    triton.knobs.runtime.jit_cache_hook = note_if_late
    stages.cluster(Side(tokens, block_shape[0], 64), Side(tokens, block_shape[1], 64))
    order = Order(*[torch.arange(layout.video_tokens, dtype=torch.int32).repeat(heads + 1, 1)[1:]] * 2)
    stages.attend(call, order, make_selection(call, stages, order))
    if precision == "8bit":
        backend.dense(tokens[None], tokens[None], tokens[None], 0.1)
    triton.knobs.runtime.jit_cache_hook = None
    stages.pooled(call)
    bounded_selection(call, stages, order, 0.1, None)
    mask = torch.ones(1, heads, budget.rows, budget.columns, dtype=torch.bool)
    backend.attend(tokens[None], tokens[None], tokens[None], mask, block_shape, 0.1, causal=heads == 1)
    return late


def call_the_plain_kernel(dtype, head_dim, precision):
    launch.capability = lambda device: (8, 9)
    tokens, eight_bit = torch.zeros(1, 256, head_dim, dtype=dtype), precision == "8bit"
    precompile._smallest_call(tokens, eight_bit)
    attend_masked(tokens[None], tokens[None], tokens[None], None, (128, 128), 0.1, False, False, eight_bit)


if __name__ == "__main__":
    is_plain, report = sys.argv[5:] == ["plain"], {}
    kernels = install(int(sys.argv[1]), "_flash_attention" * is_plain)
    kind = getattr(torch, sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    if is_plain:
        call_the_plain_kernel(*kind)
    else:
        report["not_precompiled"] = call_everything(*kind, 2, Layout(2048, (8, 16, 16)))
        first = len(kernels)
        call_everything(*kind, 1, Layout(20_001), (256, 512), top_p=0.9)
        call_everything(*kind, 3, Layout(1000, (7, 11, 11), 100, ((50, 100),)), sparsity=0.2)
        report["compiled_later"] = len(kernels) - first
    report["shared_bytes"] = [(kernel.name, kernel.metadata.shared) for kernel in kernels.values()]
    report["unfused"] = [kernel.name for kernel in kernels.values() if not kernel.metadata.enable_fp_fusion]
    product = re.compile(r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync)\S+")
    report["products"] = sorted({name for kernel in kernels.values() for name in product.findall(kernel.asm["ptx"])})
    print(json.dumps(report))
