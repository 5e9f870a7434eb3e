"""A stand-in for an NVIDIA GPU that compiles kernels and runs nothing. Import it before Triton."""

import os

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction


class Driver:
    def __init__(self, arch):
        self.arch = arch

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return self.arch

    def get_current_stream(self, device):
        return 0


def install(arch):
    """From here on a launch on CPU tensors only compiles, for `arch`. Returns {hash: kernel}, which fills as it does."""
    from sparse_dit.backends.cuda import launch

    triton.runtime.driver.set_active(Driver(arch))
    launch.capability = lambda device: divmod(arch, 10)
    torch.cuda.get_device_properties = lambda device: type("Properties", (), {"multi_processor_count": 132})
    compiled = {}

    def compile_only(self, grid):
        def record(*args, **kwargs):
            kernel = self.run(*args, grid=grid, warmup=True, **kwargs)
            compiled[kernel.hash] = kernel

        return record

    JITFunction.__getitem__ = compile_only
    return compiled
