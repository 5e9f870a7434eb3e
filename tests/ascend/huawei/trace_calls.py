"""Traces sparse calls through the real torch-npu, on fake `npu` tensors, and prints the operations that they made.

This checks schemas, devices, shapes and the meta kernels' rules. It computes nothing, and CANN's tiling is not run.
"""

import json
import sys
import time

import torch
import torch_npu
from diffusers import WanTransformer3DModel
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sparse_dit import SparseAttention, SparseAttnProcessor
from sparse_dit.runtime import checks, sketch, step_timer

A2 = 223
for module in (torch_npu.npu, *(each for name, each in sys.modules.items() if name.startswith("torch_npu."))):
    if "get_soc_version" in getattr(module, "__dict__", ()):
        module.get_soc_version = lambda: A2
torch.npu.is_current_stream_capturing = lambda: False
step_timer._now = lambda device: time.perf_counter()
# A fake tensor has no values to copy to the host.
sketch.Sketch.__init__ = lambda self, *tensors: None
checks.KernelChecks.add = lambda *_: None
sketch.Sketch.has_arrived = True
sketch.Sketch.distance = lambda *_: 0.0
sketch.Sketch.has_prompt_of = lambda *_: True
# torch-npu's own `argsort` rejects fake storage. On a card it is this same sort.
torch.Tensor.argsort = lambda self, dim=-1, stable=False: self.sort(dim=dim, stable=stable).indices


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(torch.is_tensor(x) and x.device.type == "npu" for x in tree_leaves((args, kwargs))):
            self.seen.add(func)
        return func(*args, **kwargs or {})


def falls_back(operation):
    keys = (
        "PrivateUse1",
        "CompositeImplicitAutograd",
        "CompositeExplicitAutograd",
        "CompositeExplicitAutogradNonFunctional",
    )
    return operation.namespace != "prim" and not any(
        torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), key) for key in keys
    )


def run_layer(dtype, key_heads, **settings):
    attention = SparseAttention(backend="npu", dense_layers=0, min_tokens=0, **settings)
    query, key = (torch.empty(1, 2100, heads, 128, dtype=dtype, device="npu:0") for heads in (4, key_heads))
    for step in (0, 4, 5, 8):
        attention.set_step(step, 20)
        output = attention(query, key, key, layer=0, grid=(8, 16, 16), layout="bshd")
        assert (output.shape, output.dtype, output.device) == (query.shape, dtype, query.device)
    assert attention._requests.current().tally.sparse_calls == 3


def run_wan():
    with torch.device("npu:0"):
        model = WanTransformer3DModel(num_attention_heads=2, num_layers=2, ffn_dim=64, text_dim=32, rope_max_seq_len=32)
        latents, text, timestep = torch.empty(1, 16, 8, 32, 32), torch.empty(1, 8, 32), torch.empty(1)
    processor = SparseAttnProcessor(sparsity=0.7, backend="npu", min_tokens=0)
    processor.attach(model)
    for step in (0, 4, 5):
        processor.set_step(step, 20)
        assert model(latents, timestep, text).sample.shape == latents.shape
    tally = processor._requests.current().tally
    assert (tally.sparse_calls, list(tally._routes)) == (2, [("npu", "clustered")])


with torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True), Operations() as operations:
    run_layer(torch.bfloat16, 4, method="clustered")
    run_layer(torch.float16, 2, method="clustered", top_p=0.9)
    run_layer(torch.bfloat16, 2, method="pooled")
    torch.set_default_dtype(torch.bfloat16)
    run_wan()
names = sorted({operation.name() for operation in operations.seen})
print(json.dumps({"operations": names, "on_the_host": [each.name() for each in operations.seen if falls_back(each)]}))
