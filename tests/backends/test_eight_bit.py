"""Attention in 8 bits: on the GPU if there is one, and otherwise in Triton's interpreter."""

import warnings

import pytest
import torch
from contract import Contract, masked_attention
from scenes import clumped, error_of

from sparse_dit import SparseAttention, block_sparse_attention, sparse_attention

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = 0.06
"""Of the relative error. On random inputs, rounding the weights and the values to FP8 gives 0.04."""
INTERPRETED = (
    "test_grouped_query_heads",
    "test_empty_and_full_rows",
    "test_skipped_blocks_leave_no_trace",
    "test_memory_beyond_the_inputs_is_never_used",
)


def dense(*inputs):
    return sparse_attention(*inputs, sparsity=0, precision="8bit", backend="triton", min_tokens=0)


class TestEightBit(Contract):
    backend, device, precision, lse_tolerance = "triton", DEVICE, "8bit", 0.05

    @pytest.fixture(autouse=True)
    def only_some_in_the_interpreter(self, request):
        is_inherited = request.node.originalname not in vars(TestEightBit)
        if DEVICE == "cpu" and is_inherited and request.node.originalname not in INTERPRETED:
            pytest.skip("needs an NVIDIA GPU: the interpreter would take minutes")

    def refusal(self, dtype, head_dim, block_shape, causal, return_lse):
        return None if head_dim in (64, 128) else "head sizes 64 and 128"

    def assert_matches(self, actual, expected):
        assert actual.shape == expected.shape
        assert (actual.float().cpu() - expected).norm() <= TOLERANCE * expected.norm()

    @pytest.mark.parametrize("block_shape", [(128, 128), (256, 512)], ids=str)
    def test_every_block_shape_on_ragged_unequal_lengths(self, block_shape):
        """The lists are those of the native kernels, which take all 16."""
        super().test_every_block_shape_on_ragged_unequal_lengths(block_shape)

    def test_large_logits(self):
        """A logit is off by about 1% of the logits' deviation, which is 16 here."""
        query, key, value = self.inputs()
        assert error_of(dense(query * 4, key * 4, value), query * 4, key * 4, value) < 0.16

    def test_outlier_channels(self):
        query, key, value = self.inputs()
        key[..., 5] += 100
        query[..., 9], key[..., 9], value[..., 3] = query[..., 9] * 6, key[..., 9] * 3, value[..., 3] * 1000
        output = dense(query, key, value).float().cpu()
        expected, _ = masked_attention(query, key, value, torch.ones(1, 2, 3, 3, dtype=torch.bool))
        assert ((output - expected).norm(dim=2) / expected.norm(dim=2)).max() < 1.5 * TOLERANCE

    def test_an_outlier_token_harms_only_its_own_block(self):
        query, key, value = self.inputs(heads=1)
        query[:, :, 300], key[:, :, 300], value[:, :, 300] = query[:, :, 0] * 300, key[:, :, 0] * 300, 3000
        mask = torch.tensor([[[[True, True, False]] * 3]])
        output = block_sparse_attention(query, key, value, mask.to(DEVICE), backend="triton", precision="8bit")
        others = torch.arange(384) != 300
        assert output.isfinite().all()
        self.assert_matches(output[:, :, others], masked_attention(query, key, value, mask)[0][:, :, others])

    def test_a_long_flat_tail_beside_one_large_logit_is_kept(self):
        """From the last key's origin every other weight would round to zero. Together they are a tenth of the sum."""
        query, key, value = (0.1 * x for x in self.inputs(heads=1, query_tokens=128, key_tokens=8192))
        gap = 11.3 * query.shape[3] ** 0.5
        query[..., 0], key[:, :, -1, 0], value[:, :, -1] = 8, gap / 8, 1
        expected = masked_attention(query, key, value, torch.ones(1, 1, 1, 64, dtype=torch.bool))[0]
        assert 0.85 < expected.mean() < 0.95
        assert dense(query, key, value).float().mean().item() == pytest.approx(expected.mean().item(), abs=0.01)

    @pytest.mark.parametrize("gain", [1e2, 1e4, 1e6])
    def test_huge_logits_give_the_value_of_the_nearest_key(self, gain):
        _, key, value = self.inputs(heads=1)
        self.assert_matches(dense(key * gain, key, value), value.float().cpu())

    def test_values_far_from_zero_keep_their_differences(self):
        query, key, value = self.inputs(dtype=torch.float16)
        expected, _ = masked_attention(query, key, value + 8, torch.ones(1, 2, 3, 3, dtype=torch.bool))
        self.assert_matches(dense(query, key, value + 8) - 8, expected - 8)

    @pytest.mark.parametrize("constant", [0.0, 3.0])
    def test_constant_inputs(self, constant):
        tokens = torch.full((1, 1, 300, 64), constant, dtype=self.dtype, device=DEVICE)
        assert torch.equal(dense(tokens, tokens, tokens), tokens)

    def test_padding_is_never_read(self):
        inputs = self.inputs(batch=2, heads=1, query_tokens=300)
        for tokens in inputs:
            tokens[0, :, 200:] = torch.nan
        options = {"sparsity": 0, "precision": "8bit", "backend": "triton", "min_tokens": 0}
        output = sparse_attention(*inputs, (1, 10, 10), lengths=[200, 300], **options)
        assert error_of(output[:1, :, :200], *(x[:1, :, :200] for x in inputs)) < TOLERANCE
        assert not output[0, :, 200:].any()

    @pytest.mark.filterwarnings("ignore::RuntimeWarning")
    @pytest.mark.parametrize("spoiled", range(3))
    def test_a_nan_is_not_hidden(self, spoiled):
        inputs = self.inputs(heads=1)
        inputs[spoiled][0, 0, 7, 3] = torch.nan
        assert not dense(*inputs)[0, 0, 7].isfinite().all()

    @pytest.mark.cuda
    def test_a_sum_over_240_000_keys_does_not_drift(self):
        query, key, value = self.inputs(heads=1, query_tokens=256, key_tokens=240_000)
        # Half the keys are favoured, and their values lie to one side, so the sum only grows.
        query, key[:, :, ::2, 0], value[:, :, ::2] = query * 0.2, 8, value[:, :, ::2] + 4
        query[..., 0] = 4
        assert error_of(dense(query, key, value), query, key, value) < 0.01


@pytest.mark.cuda
class TestPlainKernelOnAnyGpu(TestEightBit):
    @pytest.fixture(autouse=True)
    def as_if_ada(self, monkeypatch):
        monkeypatch.setattr("sparse_dit.backends.cuda.launch.capability", lambda device: (8, 9))


def one_call(inputs, **settings):
    attention = SparseAttention(precision="8bit", **settings)
    attention.set_step(0, 10)
    return attention(*inputs, layer=0), attention.stats()


def test_dense_steps_are_in_8_bits_but_a_short_sequence_is_not():
    inputs = [x.to(DEVICE, torch.float16) for x in clumped(300, heads=1)]
    output, stats = one_call(inputs, backend="triton", min_tokens=0)
    assert (stats.precision, stats.dense_calls) == ("8bit", 1)
    assert 2e-3 < error_of(output, *inputs) < TOLERANCE
    output, stats = one_call(inputs, backend="triton", min_tokens=1000)
    assert stats.precision == "native"
    assert error_of(output, *inputs) < 2e-3


@pytest.mark.parametrize(("backend", "reason"), [("torch", "no 8-bit kernels"), ("triton", "not float32")])
def test_without_an_8_bit_path_the_call_is_native_with_one_warning_and_a_note(backend, reason):
    inputs = [x.to(DEVICE) for x in clumped(300, heads=1)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        output, stats = one_call(inputs, backend=backend, min_tokens=0)
    assert [reason in str(warning.message) for warning in caught] == [True]
    assert stats.precision == "native" and reason in stats.notes[0]
    assert error_of(output, *inputs) < 1e-5
