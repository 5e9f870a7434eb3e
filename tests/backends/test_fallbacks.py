"""What happens where a fast kernel, a compiler or memory is lacking."""

import sys
import types

import pytest
import torch
from scenes import clumped

from sparse_dit import SparseAttention, SparseConfig, backends, sparse_attention
from sparse_dit.backends import cuda, x86
from sparse_dit.core import memory
from sparse_dit.runtime.route import resolve

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def gpu(monkeypatch):
    """An RTX 4090 with Triton 3.6, which a test may then change."""
    machine = types.SimpleNamespace(capability=(8, 9))
    monkeypatch.setattr(cuda, "interpreting", lambda: False)
    monkeypatch.setattr(cuda, "capability", lambda device: machine.capability)
    monkeypatch.setattr(cuda, "_triton_version", cuda._triton_version.__wrapped__)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setitem(sys.modules, "triton", types.SimpleNamespace(__version__="3.6.0"))
    return machine


def example(device="cuda", head_dim=128):
    class OnDevice(torch.Tensor):
        is_cuda = device == "cuda"

    OnDevice.device = torch.device(device)
    return torch.empty(1, 12, 32_760, head_dim, dtype=torch.bfloat16, device="meta").as_subclass(OnDevice)


def dense_reason(query, **settings):
    return resolve(query, SparseConfig(**settings), 40).dense_reason


@pytest.mark.parametrize("method", [None, "pooled"])
def test_a_gpu_that_triton_cannot_serve_runs_dense_and_hears_why(gpu, monkeypatch, method):
    assert "head sizes 64 and 128" in dense_reason(example(head_dim=96), method=method)
    gpu.capability = 7, 5
    assert "Ampere" in dense_reason(example(), method=method)
    for triton in (types.SimpleNamespace(__version__="3.4.0"), None):
        monkeypatch.setitem(sys.modules, "triton", triton)
        assert "torch 2.10 or later" in dense_reason(example(), method=method)
        assert "pip install triton-windows" in dense_reason(example(), method=method)
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert "NVIDIA" in dense_reason(example(), method=method)


def test_a_mac_runs_dense_unless_the_back_end_is_named():
    assert "no fast sparse kernel serves this mps device" in dense_reason(example("mps"))
    assert dense_reason(example("mps"), backend="torch") is None
    assert dense_reason(example("cpu")) is None


@pytest.mark.parametrize(
    ("capability", "version", "precision"),
    [
        ((8, 0), "3.9.0", "8bit"),
        ((8, 9), "3.6.0", "8bit"),
        ((10, 0), "3.6.0", "native"),
        ((10, 0), "3.9.0", "8bit"),
        ((10, 3), "3.9.0", "native"),
        ((12, 0), "3.6.0", "8bit"),
    ],
)
def test_8_bits_are_used_only_where_the_card_has_fast_instructions_for_them(gpu, capability, version, precision):
    gpu.capability, sys.modules["triton"].__version__ = capability, version
    backend, note = backends.at_precision(backends.load("triton"), example(), "8bit")
    assert (backend.precision, note is None) == (precision, precision == "8bit")


@pytest.mark.parametrize("method", ["clustered", "pooled"])
def test_without_llvmlite_a_cpu_gives_the_same_result_and_the_stats_name_the_extra(monkeypatch, method):
    def call():
        attention = SparseAttention(method=method, min_tokens=0, dense_steps=0, dense_layers=0)
        attention.set_step(0, 4)
        return attention(*inputs, layer=0), attention.stats().notes

    inputs = clumped(1100)
    if not x86.serves(inputs[0]):
        pytest.skip("this machine cannot run the x86 kernels")
    expected, no_notes = call()
    monkeypatch.setattr(x86, "_has_compiler", x86._has_compiler.__wrapped__)
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    output, (note,) = call()
    torch.testing.assert_close(output, expected, atol=1e-4, rtol=1e-4)
    assert no_notes == () and "slower" in note and 'pip install ".[cpu]"' in note


@pytest.fixture
def room_for(monkeypatch):
    """Makes a function run out of memory on more than so many heads. Returns the heads of each of its calls."""
    monkeypatch.setattr(memory, "_limits", {})

    def limit(heads, owner, name, heads_of):
        function, seen = getattr(owner, name), []

        def limited(*args, **kwargs):
            seen.append(heads_of(*args))
            if seen[-1] > heads:
                raise RuntimeError("NPU out of memory. Tried to allocate 2.00 GiB")
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, limited)
        return seen

    return limit


@pytest.mark.parametrize("method", ["pooled", "clustered"])
def test_a_call_that_runs_out_of_memory_takes_fewer_heads_for_a_while(room_for, monkeypatch, method):
    inputs, settings = clumped(1100, heads=5), {"method": method, "backend": "reference", "min_tokens": 0}
    expected = sparse_attention(*inputs, **settings)
    seen = room_for(2, type(backends.load("reference")), "attend", lambda self, query, *_: query.shape[1])
    for _ in range(2):
        torch.testing.assert_close(sparse_attention(*inputs, **settings), expected)
    assert seen == [5, 2, 2, 1, 2, 2, 1]
    later = memory.time.monotonic() + memory.PATIENCE_S
    monkeypatch.setattr(memory, "time", types.SimpleNamespace(monotonic=lambda: later))
    sparse_attention(*inputs, **settings)
    assert seen[7] == 5


def test_with_no_room_for_one_head_the_error_is_raised(room_for):
    seen = room_for(0, type(backends.load("reference")), "attend", lambda self, query, *_: query.shape[1])
    with pytest.raises(RuntimeError, match="out of memory"):
        sparse_attention(*clumped(1100, heads=4), method="pooled", backend="reference", min_tokens=0)
    assert seen == [4, 2, 1]


def test_a_dense_call_in_8_bits_takes_fewer_heads_too(room_for):
    pytest.importorskip("triton")
    from sparse_dit.backends.cuda import blocks

    query, key, value = (x.to(DEVICE, torch.float16) for x in clumped(130, heads=4))
    inputs, settings = (query, key[:, :2], value[:, :2]), {"backend": "triton", "precision": "8bit", "min_tokens": 0}
    expected = sparse_attention(*inputs, sparsity=0, **settings)
    seen = room_for(2, blocks, "_in_eight_bits", lambda query, *_: len(query))
    assert torch.equal(sparse_attention(*inputs, sparsity=0, **settings), expected)
    assert seen == [4, 2, 2]
