import pytest
import torch
from contract import Contract, random_mask
from torch.utils._python_dispatch import TorchDispatchMode

from sparse_dit import block_sparse_attention
from sparse_dit.backends import load


class TestReference(Contract):
    backend = "reference"


class TestTorch(Contract):
    backend = "torch"


class TestTorchInFloat32(Contract):
    """By plain products, as every device but a CPU attends."""

    backend, dtype = "torch", torch.float32

    @pytest.fixture(autouse=True)
    def without_the_cpus_kernel(self, monkeypatch):
        monkeypatch.setattr("sparse_dit.backends.portable.FUSED_DEVICES", ())


@pytest.mark.cuda
class TestReferenceOnCuda(Contract):
    backend, device = "reference", "cuda"


@pytest.mark.cuda
class TestTorchOnCuda(Contract):
    backend, device = "torch", "cuda"


class Work(TorchDispatchMode):
    largest = pairs = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            self.pairs += args[0].shape[:3].numel() * args[1].shape[2]
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


def test_it_skips_the_work_and_holds_no_square_tensor():
    tokens = 4096
    query, key, value = torch.randn(3, 1, 1, tokens, 16)
    mask = torch.eye(32, dtype=torch.bool) | torch.eye(32, dtype=torch.bool).roll(5, 1)
    with Work() as work:
        block_sparse_attention(query, key, value, mask[None, None], backend="torch", return_lse=True)
    assert work.pairs == tokens * 2 * 128
    assert work.largest <= tokens * tokens // 16


def test_a_device_that_cannot_be_read_needs_no_reading_when_the_width_is_known():
    query = torch.empty(1, 2, 300, 64, device="meta")
    output, lse = load("torch").attend(
        query, query, query, random_mask(1, 2, 300, 300).to("meta"), (128, 128), 0.1, return_lse=True, width=3
    )
    assert (output.shape, lse.shape) == (query.shape, query.shape[:3])
