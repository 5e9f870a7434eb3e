"""`pipe.set_attn_processor`, whether importing sparse_dit adds it or the diff in patches/ does."""

import shutil
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest

import sparse_dit

ROOT = Path(__file__).parents[2]


def python(code, folder=ROOT):
    subprocess.run([sys.executable, "-c", code], cwd=folder, check=True)


def test_the_public_names():
    assert sorted(sparse_dit.__all__) == [
        "SparseAttention",
        "SparseAttnProcessor",
        "SparseConfig",
        "block_sparse_attention",
        "compare",
        "register_model",
        "sparse_attention",
    ]
    assert all(getattr(sparse_dit, name).__name__ == name for name in sparse_dit.__all__)
    with pytest.raises(AttributeError, match="missing"):
        _ = sparse_dit.missing


def test_importing_loads_only_what_is_used_and_the_method_arrives_with_diffusers():
    python("""
import inspect, sys
from sparse_dit import SparseConfig
assert not {"torch", "diffusers"} & set(sys.modules)
from sparse_dit import block_sparse_attention
from sparse_dit import sparse_attention
assert "diffusers" not in sys.modules
from diffusers import DiffusionPipeline, ModularPipeline
assert DiffusionPipeline.set_attn_processor is ModularPipeline.set_attn_processor
assert "class DiffusionPipeline" in inspect.getsource(DiffusionPipeline)
""")


def test_the_method_is_added_when_diffusers_came_first():
    python("""
from diffusers import DiffusionPipeline, ModularPipeline
import sparse_dit
assert DiffusionPipeline.set_attn_processor is ModularPipeline.set_attn_processor
""")


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_the_diff_applies_and_its_method_is_left_in_place(tmp_path):
    shutil.copytree(Path(diffusers.__file__).parent, tmp_path / "src/diffusers")
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    subprocess.run(["git", "apply", ROOT / "patches/diffusers-set-attn-processor.patch"], cwd=tmp_path, check=True)
    code = f"""
import sys
from unittest import mock
sys.path.append({str(ROOT)!r})
import sparse_dit
from diffusers import DiffusionPipeline, ModularPipeline
for cls in (DiffusionPipeline, ModularPipeline):
    assert cls.set_attn_processor.__module__ == cls.__module__
    processor = mock.Mock()
    cls.set_attn_processor("pipe", processor)
    processor.attach.assert_called_once_with("pipe")
"""
    python(code, tmp_path / "src")
