"""The adapters against the schemas in the torch-npu wheel, so that torch itself rejects a wrong argument.

The wheel is only read. Installed without CANN, it would break `import torch`.
"""

import inspect
import os
import subprocess
import sys
import zipfile

import pytest
import torch
import yaml
from ascend.fakes import FIAS, FUSION, SPARSE_OPERATORS
from contract import assert_matches, masked_attention, random_mask

from sparse_dit import backends, block_sparse_attention

STOCK = SPARSE_OPERATORS["npu"]
VERSIONS = ["2.9.0.post2", "2.13.0"]
"""One of the first line with the block-sparse operator, and the newest that the adapters were written from."""
SCHEMA_FILE = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
# The same wheel on every machine: only its schemas matter.
WHEEL_TAGS = ["--only-binary=:all:", "--python-version=3.11", "--platform=manylinux_2_28_x86_64"]


@pytest.fixture(scope="module", params=VERSIONS)
def schemas(request, tmp_path_factory):
    cache, key = getattr(request.config, "cache", None), f"torch-npu/{request.param}"
    found = cache and cache.get(key, None)
    if not found:
        found = download_schemas(request.param, tmp_path_factory.mktemp("wheel"))
        if cache:
            cache.set(key, found)
    return found


def download_schemas(version, folder):
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--retries=1", *WHEEL_TAGS, f"--dest={folder}"]
    result = subprocess.run([*command, f"torch-npu=={version}"], capture_output=True, text=True, timeout=600)
    if result.returncode:
        give_up = pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip
        give_up(f"cannot download torch-npu {version}: {result.stderr.strip()[-300:]}")
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        functions = [entry["func"] for entry in yaml.safe_load(archive.read(SCHEMA_FILE))["custom"]]
    wheel.unlink()
    by_name = {schema.partition("(")[0]: schema for schema in functions}
    return {name: by_name[name] for name in (STOCK, FIAS, FUSION)}


@pytest.fixture
def registered(card, schemas):
    """The card, with each of torch_npu's functions behind its real schema."""
    with torch.library._scoped_library("npu", "FRAGMENT") as library:
        for name, schema in schemas.items():
            library.define(schema)
            library.impl(name, getattr(card, name), "CPU")
            setattr(card.torch_npu, name, getattr(torch.ops.npu, name))
        yield card


def inputs(dtype):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(2, heads, 300, 64, generator=generator).to(dtype) for heads in (4, 2, 2)]


def test_the_sparse_call(registered):
    tensors, mask = inputs(torch.bfloat16), random_mask(2, 4, 300, 300, (128, 256))
    expected, expected_lse = masked_attention(*tensors, mask, (128, 256))
    assert_matches(block_sparse_attention(*tensors, mask, (128, 256), backend="npu"), expected)
    _, lse = block_sparse_attention(*tensors, mask, (128, 256), return_lse=True, backend="npu")
    torch.testing.assert_close(lse, expected_lse)
    assert registered.operators() == [STOCK] * 2


@pytest.mark.parametrize(("dtype", "operator"), [(torch.bfloat16, FIAS), (torch.float32, FUSION)])
def test_the_dense_calls(registered, dtype, operator):
    expected, _ = masked_attention(*inputs(dtype), torch.ones(1, 1, 3, 3, dtype=torch.bool))
    assert_matches(backends.load("npu").dense(*inputs(dtype), 64**-0.5), expected)
    assert registered.operators() == [operator]


def test_torch_rejects_a_wrong_keyword(registered):
    with pytest.raises(RuntimeError, match="scale_value"):
        registered.torch_npu.npu_fused_infer_attention_score(*inputs(torch.bfloat16), scale_value=1.0)
    assert not registered.calls


@pytest.mark.parametrize("name", [STOCK, FIAS, FUSION])
def test_the_fakes_have_the_real_names_order_and_defaults(card, schemas, name):
    real = {argument.name: argument for argument in torch._C.parse_schema(schemas[name]).arguments}
    for position, parameter in enumerate(inspect.signature(getattr(card, name)).parameters.values()):
        argument = real[parameter.name]
        assert argument.kwarg_only == (parameter.kind is parameter.KEYWORD_ONLY)
        assert argument.kwarg_only or list(real)[position] == parameter.name
        assert parameter.default == (argument.default_value if argument.has_default_value() else parameter.empty)
