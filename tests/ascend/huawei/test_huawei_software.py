"""Huawei's own packages, as far as they run without a card. Each is installed in a folder of its own under `.venv`."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
EMPTY_LIBRARIES = ("hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel")
WORKING = {
    "aclrtGetDeviceCount": "int aclrtGetDeviceCount(unsigned *count) { *count = 1; return 0; }",
    "aclrtGetDevice": "int aclrtGetDevice(int *device) { *device = 0; return 0; }",
    **{
        f"aclrt{name}": f"int aclrt{name}() {{ return 0; }}"
        for name in ("SetDevice", "GetCurrentContext", "SetCurrentContext")
    },
    **{name: f"void *{name}() {{ return 0; }}" for name in ("aclGetRecentErrMsg", "aclrtGetSocName")},
}

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or hasattr(torch, "npu"),
    reason="the wheels are for x86-64 Linux, and a real card has better tests",
)


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def install(*requirements):
    folder = ROOT / ".venv" / requirements[0].replace("==", "-")
    if not (folder / "installed").exists():
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade", "--target", folder]
        result = subprocess.run([*command, *requirements], capture_output=True, text=True)
        if result.returncode:
            unavailable(f"{requirements} cannot be installed: {result.stderr[-300:]}")
        (folder / "installed").touch()
    return folder


def run(script, folder, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": os.pathsep.join(map(str, (folder, ROOT))), **variables}
    result = subprocess.run([sys.executable, HERE / script, folder], env=environment, capture_output=True, text=True)
    assert result.stdout.strip().endswith("}"), result.stderr[-4000:]
    return json.loads(result.stdout.splitlines()[-1])


def build_placeholder_cann(package, folder):
    """The libraries that torch-npu links against. Nearly every function in them returns an error."""
    libraries = [*package.glob("*.so"), *package.glob("lib/*.so")]
    listed = subprocess.run(["nm", "-D", "--undefined-only", *libraries], capture_output=True, text=True, check=True)
    names = {word for word in listed.stdout.split() if word.startswith(("acl", "rt", "Msprof")) and word.isidentifier()}
    functions = {name: f"int {name}() {{ return 100000; }}" for name in names} | WORKING
    for library, source in {"ascendcl": "\n".join(functions.values()), **dict.fromkeys(EMPTY_LIBRARIES, "")}.items():
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / f"lib{library}.so"]
        subprocess.run(command, input=source, text=True, check=True)


def test_torch_npu_traces_both_methods_and_a_wan_and_nothing_falls_back_to_the_host(tmp_path):
    if torch.version.cuda:
        pytest.skip("torch-npu does not import beside a CUDA build of torch")
    if not (shutil.which("cc") and shutil.which("nm")):
        unavailable("a C compiler and binutils are needed")
    folder = install(f"torch-npu=={torch.__version__.partition('+')[0]}")
    build_placeholder_cann(folder / "torch_npu", tmp_path)
    report = run("trace_calls.py", folder, LD_LIBRARY_PATH=str(tmp_path))
    for operator in ("npu_block_sparse_attention", "npu_fusion_attention", "npu_fused_infer_attention_score"):
        assert f"npu::{operator}" in report["operations"]
    assert report["on_the_host"] == []


def test_triton_ascend_lowers_the_kernels_for_the_910b2_within_its_memory(tmp_path):
    folder = install("triton-ascend==3.2.0", "ascendnpu-ir==1.2.0", "pybind11")
    report = run("lower_kernels.py", folder, TRITON_HOME=str(tmp_path))
    assert list(report.values()) == ["ok"] * 4, report
