import pytest
import torch
from contract import Contract, random_mask
from torch.utils._python_dispatch import TorchDispatchMode

from sparse_dit import sparse_attention
from sparse_dit.backends import load
from sparse_dit.backends.portable import CPU_CHUNK_KEYS, PortableBackend


class TestReference(Contract):
    backend = "reference"


class TestTorch(Contract):
    backend = "torch"


class TestTorchInFloat32(Contract):
    backend, dtype = "torch", torch.float32

    @pytest.fixture(autouse=True)
    def gathering(self, monkeypatch):
        monkeypatch.setattr(load("torch"), "chunk_keys", CPU_CHUNK_KEYS)


@pytest.mark.parametrize("chunk_keys", [None, CPU_CHUNK_KEYS])
@pytest.mark.parametrize("offset", [-200.0, -50.0, 0.0, 50.0, 200.0])
def test_logits_beyond_float32s_exponent_are_shifted(offset, chunk_keys):
    query, key, value = torch.randn(3, 1, 2, 700, 16, generator=torch.Generator().manual_seed(0))
    key[..., 0], query[..., 0], query[:, 1, 300:, 0] = 4, 0, offset
    mask = torch.ones(1, 2, 6, 6, dtype=torch.bool)
    output, lse = PortableBackend(chunk_keys).attend(query, key, value, mask, (128, 128), 0.25, return_lse=True)
    logits = query.double() @ key.double().mT / 4
    torch.testing.assert_close(output, (logits.softmax(-1) @ value.double()).float(), atol=1e-5, rtol=0)
    torch.testing.assert_close(lse, logits.logsumexp(-1).float())


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sharpness", [1.0, 40.0])
@pytest.mark.parametrize("chunk_keys", [None, 512, 1536, 1 << 16])
def test_rows_of_many_spans_and_uneven_lengths_are_exact(chunk_keys, sharpness, causal):
    generator = torch.Generator().manual_seed(0)
    query, key, value = torch.randn(3, 1, 1, 2500, 16, generator=generator)
    query *= sharpness
    mask = torch.rand(1, 1, 20, 40, generator=generator) < torch.linspace(0.1, 1, 20)[:, None] ** 2
    mask[..., 0] = True
    output, lse = PortableBackend(chunk_keys).attend(query, key, value, mask, (128, 64), 0.25, causal, return_lse=True)
    allowed = mask.repeat_interleave(128, 2).repeat_interleave(64, 3)[..., :2500, :2500]
    logits = (query.double() @ key.double().mT / 4).masked_fill(~(allowed.tril() if causal else allowed), -torch.inf)
    torch.testing.assert_close(output, (logits.softmax(-1) @ value.double()).float(), atol=2e-6 * sharpness, rtol=0)
    torch.testing.assert_close(lse, logits.logsumexp(-1).float())


@pytest.mark.parametrize(("head_dim", "tokens"), [(128, 9216), (64, 12_288), (32, 16_384)])
def test_a_single_call_that_would_be_slower_than_dense_runs_dense_and_says_so(head_dim, tokens):
    query = torch.randn(1, 1, tokens, head_dim)
    with pytest.warns(UserWarning, match=f"{tokens} tokens run dense"):
        output = sparse_attention(query, query, query)
    assert torch.equal(output, torch.nn.functional.scaled_dot_product_attention(query, query, query))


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
        if func is torch.ops.aten.exp2_.default:
            self.pairs += result.numel()
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


def test_it_skips_the_work_and_holds_no_square_tensor():
    tokens = 4096
    query, key, value = torch.randn(3, 1, 1, tokens, 16)
    mask = torch.eye(32, dtype=torch.bool) | torch.eye(32, dtype=torch.bool).roll(5, 1)
    with Work() as work:
        PortableBackend(chunk_keys=1024).attend(query, key, value, mask[None, None], (128, 128), 0.25, return_lse=True)
    assert work.pairs == tokens * 2 * 128
    assert work.largest <= tokens * tokens // 16


def test_a_device_that_cannot_be_read_needs_no_reading_when_the_width_is_known():
    query = torch.empty(1, 2, 300, 64, device="meta")
    output, lse = load("torch").attend(
        query, query, query, random_mask(1, 2, 300, 300).to("meta"), (128, 128), 0.1, return_lse=True, width=3
    )
    assert (output.shape, lse.shape) == (query.shape, query.shape[:3])
