"""Lowers the Triton kernels of an Ascend call for the 910B2, with Huawei's triton-ascend first on the path.

The compiler's last stage comes only with CANN, so it always exits with an error. A kernel has passed, on-chip memory
included, if the stage before that left its file.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from triton._C.libtriton import ir
from triton.backends.ascend import compiler
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from sparse_dit.backends.ascend.stages import TritonMoves, has_triton_ascend
from sparse_dit.core.budget import Budget
from sparse_dit.core.call import Call
from sparse_dit.core.compensation import find_value_range
from sparse_dit.core.layout import Border, Layout
from sparse_dit.core.ordering.order import Order

POINTERS = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32", torch.int32: "*i32"}
FLAGS = ["auto-multi-buffer", "auto-bind-sub-block", "hfusion-compile", "hivm-compile", "triton-kernel-compile"]


def kind(parameter, value):
    if torch.is_tensor(value):
        return POINTERS[value.dtype]
    return "fp32" if isinstance(value, float) else "i64" if parameter.name.endswith("stride") else "i32"


def lower(function, arguments):
    signature = {each.name: kind(each, arguments[each.name]) for each in function.params if not each.is_constexpr}
    constants = {each.name: arguments[each.name] for each in function.params if each.is_constexpr}
    backend = compiler.AscendBackend(GPUTarget("npu", "Ascend910B2", 0))
    options, context = backend.parse_options({}), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    source = ASTSource(function, signature, constants)
    module = source.make_ir(options, backend.get_codegen_implementation(), backend.get_module_map(), context)
    metadata = {**vars(options), "hash": "0"}
    text = compiler.ttir_to_linalg(compiler.make_ttir(module, metadata, options), metadata, options, named_ops=True)
    text, _ = compiler._parse_linalg_metadata(text, metadata)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(text)
        command = [Path(sys.argv[1], "ascendnpuir/bin/bishengir-compile"), "kernel.mlir", "--target=Ascend910B2"]
        command += [*(f"--enable-{flag}=true" for flag in FLAGS), f"--save-temps={folder}", "-o", "kernel"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        return "ok" if Path(folder, "module.hivm.opt.mlir").exists() else result.stderr[-2000:]


results = {}


def lower_in_place_of_launch(function, grid):
    def record(**arguments):
        first = arguments[function.params[0].name]
        results[f"{function.__name__} {first.dtype} {arguments['HEAD_DIM']}"] = lower(function, arguments)

    return record


JITFunction.__getitem__ = lower_in_place_of_launch
assert has_triton_ascend()
for dtype, head_dim in ((torch.bfloat16, 128), (torch.float16, 64)):
    tokens, index, layout = torch.zeros(2, 256, head_dim, dtype=dtype), torch.zeros(2, 256).int(), Layout(256)
    call = Call(tokens, tokens, tokens, tokens, layout, layout, Budget(256, 256, (128, 128), Border(), 1), None, 1.0)
    TritonMoves().gather_groups(tokens, index, slice(0, 256))
    TritonMoves().merge_and_scatter(
        call, Order(index, index), tokens, index.float(), tokens, index.float(), find_value_range(tokens)
    )
print(json.dumps(results))
