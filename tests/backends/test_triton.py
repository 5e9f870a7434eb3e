"""The Triton kernels: on the GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
import torch
from contract import BLOCK_SHAPES, Contract, assert_matches, masked_attention, random_mask

from sparse_dit import block_sparse_attention

pytest.importorskip("triton")


class TestTriton(Contract):
    backend = "triton"
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def refusal(self, dtype, head_dim, block_shape, causal, return_lse):
        return None if head_dim in (64, 128) else "head sizes 64 and 128"

    # The interpreter takes minutes over all 16, so it gets each size once on either side.
    @pytest.mark.parametrize("block_shape", BLOCK_SHAPES if device == "cuda" else BLOCK_SHAPES[3:13:3], ids=str)
    def test_every_block_shape_on_ragged_unequal_lengths(self, block_shape):
        super().test_every_block_shape_on_ragged_unequal_lengths(block_shape)


@pytest.mark.cuda
class TestPlainKernelOnAnyGpu(TestTriton):
    @pytest.fixture(autouse=True)
    def as_if_ampere(self, monkeypatch):
        monkeypatch.setattr("sparse_dit.backends.cuda.launch.capability", lambda device: (8, 0))


@pytest.mark.cuda
@pytest.mark.parametrize("causal", [False, True])
def test_many_rows_of_uneven_length_give_the_same_bits_every_time(causal):
    query, key, value = torch.randn(3, 2, 6, 4000, 128, device="cuda", dtype=torch.bfloat16)
    mask = random_mask(2, 6, 4000, 4000)
    mask[:, :, 3], mask[:, :, 7] = False, True
    outputs = [block_sparse_attention(query, key, value, mask, causal=causal, backend="triton") for _ in range(10)]
    assert_matches(outputs[0], masked_attention(query, key, value, mask, causal=causal)[0])
    assert all(torch.equal(output, outputs[0]) for output in outputs)
