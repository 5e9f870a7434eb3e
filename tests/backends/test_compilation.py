"""The kernels compile ahead of time for each family of GPUs, with no GPU present."""

import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

TESTS = Path(__file__).parents[1]
# What is compiled for sm_80 must also fit sm_86, which has less.
SHARED_KB = {80: 99, 89: 99, 90: 227, 100: 227, 120: 99}


def compile_for(arch, *kind):
    """Every kernel must fit, and must fuse its multiplies and adds even where that is not Triton's default."""
    path = os.pathsep.join(filter(None, [str(TESTS.parent), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, TESTS / "offline_gpu.py", *map(str, (arch, *kind))]
    environment = {**os.environ, "PYTHONPATH": path, "TRITON_DEFAULT_FP_FUSION": "0"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    report = json.loads(result.stdout.splitlines()[-1])
    assert [kernel for kernel in report["shared_bytes"] if kernel[1] > SHARED_KB[arch] * 1024] == []
    assert report["unfused"] == []
    return report


@pytest.mark.parametrize(
    ("arch", "dtype", "head_dim", "precision"),
    [
        (80, "float32", 128, "native"),
        (80, "float16", 64, "8bit"),
        (90, "bfloat16", 128, "native"),
        (90, "float16", 64, "8bit"),
        (100, "bfloat16", 64, "8bit"),
        (120, "bfloat16", 128, "8bit"),
    ],
)
def test_kernels_fit_shared_memory_and_a_new_length_compiles_nothing(arch, dtype, head_dim, precision):
    report = compile_for(arch, dtype, head_dim, precision)
    assert ("_hopper_attention" if arch == 90 else "_flash_attention") in dict(report["shared_bytes"])
    assert report["not_precompiled"] == []
    assert report["compiled_later"] == 0


@pytest.mark.parametrize(("arch", "precision"), list(itertools.product(SHARED_KB, ("native", "8bit"))))
def test_the_plain_kernel_fits_every_target_in_half_precision_and_in_8_bits(arch, precision):
    report = compile_for(arch, "bfloat16", 128, precision, "plain")
    assert [name for name, _ in report["shared_bytes"]] == ["_flash_attention"] * 2
    if precision == "8bit":
        assert report["products"] and all(re.search(r"\.s8\.s8|kind::i8", name) for name in report["products"])
