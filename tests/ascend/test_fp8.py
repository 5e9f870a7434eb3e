"""8 bits on the Ascend 950, with the fake of its operator."""

import sys

import pytest
import torch
from ascend.fakes import A2, A5, FP8_OPERATOR
from contract import masked_attention, random_mask
from scenes import clumped, error_of

from sparse_dit import SparseAttention, SparseConfig, block_sparse_attention
from sparse_dit.runtime.route import resolve

TOLERANCE = 0.06
"""Of the relative error. On random inputs, rounding queries, keys and values to E4M3 gives 0.046."""
QUERY = torch.zeros(1, 2, 256, 64, dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def a_950(card):
    card.soc_version = A5


def inputs(dtype=torch.float16):
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 300, 4, 64), (2, 1100, 2, 64), (2, 1100, 2, 64)
    return [torch.randn(shape, generator=generator).to(dtype).transpose(1, 2) for shape in shapes]


def attend(query, key, value, mask, block_shape=(128, 256)):
    return block_sparse_attention(
        query, key, value, mask, block_shape, return_lse=True, backend="npu", precision="8bit"
    )


@pytest.mark.parametrize(
    ("block_shape", "dtype"), [((128, 256), torch.bfloat16), ((256, 1024), torch.float16)], ids=str
)
def test_a_batch_of_ragged_grouped_heads_with_an_empty_row(card, block_shape, dtype):
    mask = random_mask(2, 4, 300, 1100, block_shape)
    mask[0, 1, 0] = False
    expected, expected_lse = masked_attention(*inputs(dtype), mask, block_shape)
    output, lse = attend(*inputs(dtype), mask, block_shape)
    assert 0.01 < (output - expected).norm() / expected.norm() < TOLERANCE
    assert not output[0, 1, : block_shape[0]].any()
    torch.testing.assert_close(lse, expected_lse, atol=0.06, rtol=0)
    assert (set(card.operators()), card.empty_rows) == ({FP8_OPERATOR}, 0)


def test_keys_and_values_far_from_zero_keep_their_differences():
    query, key, value = inputs()
    key[..., 5] += 100
    mask = random_mask(2, 4, 300, 1100, (128, 256))
    expected, expected_lse = masked_attention(query, key, value + 8, mask, (128, 256))
    output, lse = attend(query, key, value + 8, mask)
    assert (output - expected).norm() / (expected - 8).norm() < TOLERANCE
    torch.testing.assert_close(lse, expected_lse, atol=0.06, rtol=0)


def test_a_skipped_block_of_outliers_leaves_no_trace():
    query, key, value = inputs()
    key[:, :, 256:512], value[:, :, 256:512] = 100, 1e4
    mask = (torch.arange(5) != 1).expand(2, 4, 3, 5)
    expected, _ = masked_attention(query, key, value, mask, (128, 256))
    assert (attend(query, key, value, mask)[0] - expected).norm() / expected.norm() < TOLERANCE


def test_fast_computes_its_dense_and_its_sparse_steps_in_8_bits(card):
    tokens = [x.bfloat16() for x in clumped(4200, heads=1, clumps=4)]
    attention = SparseAttention("fast", backend="npu", min_tokens=0, dense_layers=0)
    # Every query of the dense step, and in the sparse one the video's, reach the operator.
    for step, queries in enumerate([4200, 4096]):
        attention.set_step(step, 5)
        assert error_of(attention(*tokens, layer=0, grid=(16, 16, 16)), *tokens) < TOLERANCE
        assert [call for call in card.calls if call.operator == FP8_OPERATOR][-1] == (FP8_OPERATOR, queries, 4200)
    stats = attention.stats()
    assert (stats.precision, stats.backend, stats.method, stats.sparse_calls) == ("8bit", "npu", "clustered", 1)


def why_native(**settings):
    route = resolve(QUERY, SparseConfig(backend="npu", precision="8bit", **settings))
    assert (route.backend.precision, route.block_shape) == ("native", (128, 128))
    return route.precision_note


def test_what_rules_8_bits_out_is_named(card, monkeypatch):
    assert "256 keys or more" in why_native(block_shape=128)
    with pytest.warns(UserWarning, match="256 keys or more"):
        attend(*inputs(), random_mask(2, 4, 300, 1100), (128, 128))
    monkeypatch.setitem(sys.modules, "cann_ops_transformer", None)
    assert "Install the cann_ops_transformer extension" in why_native()
    card.soc_version = A2
    assert "only the 950" in why_native()


@pytest.mark.parametrize("scales", ["q_dequant_scale", "k_dequant_scale", "v_dequant_scale"])
def test_an_operator_that_mixes_up_its_scales_fails_the_trial(card, scales):
    def operator(*args, **kwargs):
        return card.block_sparse_attention(*args, **kwargs | {scales: kwargs[scales].flip(2)})

    card.cann_ops_transformer.block_sparse_attention = operator
    assert "failed its check (its output is off" in why_native()
