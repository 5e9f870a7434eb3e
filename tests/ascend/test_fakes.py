"""The fakes fail as the operators do. If they did not, passing through them would prove nothing."""

import pytest
import torch
from contract import assert_matches, masked_attention

SCALE = 128**-0.5


def tensors(batch=1, key_heads=2, tokens=256):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(batch, n, tokens, 128, generator=generator).bfloat16() for n in (2, key_heads, key_heads)]


def blitz(card, query, key, value, sabi, **changes):
    lengths = [query.shape[2]] * len(query)
    options = {"actual_seq_lengths": lengths, "actual_seq_lengths_kv": lengths, "num_key_value_heads": key.shape[1]}
    options |= {"num_heads": 2, "scale_value": SCALE, "input_layout": "BNSD", "softmax_lse_flag": True, **changes}
    return card.torch_bsa.blitz_sparse_attention(query, key, value, None, sabi.to(torch.uint16), **options)


def first_rows(query, key, value, keys=None, scale=SCALE):
    """Attention of the first 128 queries over the first `keys` keys."""
    everything = torch.ones(1, 1, 1, 1, dtype=torch.bool)
    return masked_attention(query[:, :, :128], key[:, :, :keys], value[:, :, :keys], everything, (128, 8192), scale)[0]


@pytest.mark.parametrize(
    ("shape", "changes", "honoured"),
    [
        ({}, {}, True),
        ({"batch": 2}, {}, False),
        ({"key_heads": 1}, {}, False),
        ({}, {"actual_seq_lengths": [255]}, False),
        ({}, {"actual_seq_lengths": None, "actual_seq_lengths_kv": None, "softmax_lse_flag": False}, True),
        (
            {"tokens": 8192},
            {"actual_seq_lengths": None, "actual_seq_lengths_kv": None, "softmax_lse_flag": False},
            False,
        ),
    ],
)
def test_when_blitz_drops_its_sabi(card, shape, changes, honoured):
    query, key, value = tensors(**shape)
    sabi = torch.zeros(len(query), 2, query.shape[2] // 128, 1)
    output, _ = blitz(card, query, key, value, sabi, **changes)
    assert_matches(output[:, :, :128], first_rows(query, key, value, 128 if honoured else None))


def test_blitz_ends_a_row_at_its_padding_and_runs_missing_heads_dense(card):
    query, key, value = tensors()
    output, lse = blitz(card, query, key, value, torch.tensor([[[[0, 65535, 1], [65535, 0, 1]]]]))
    assert_matches(output[:, :1, :128], first_rows(query, key, value, 128)[:, :1])
    assert_matches(output[:, 1:, :128], first_rows(query, key, value)[:, 1:])
    assert output[0, 0, 128:].isnan().all() and (lse[0, 0, 128:] == 1e12).all() and card.empty_rows == 1


def test_no_operator_defaults_to_the_usual_scale(card):
    query, key, value = tensors(tokens=128)
    npu, mask = card.torch_npu, torch.ones(1, 2, 1, 1, dtype=torch.int8)
    layouts = {"q_input_layout": "BNSD", "kv_input_layout": "BNSD", "num_key_value_heads": 2, "inner_precise": 0}
    for scale, (output, *_) in [
        (1, card.torch_bsa.blitz_sparse_attention(query, key, value, num_heads=2, input_layout="BNSD")),
        (0, npu.npu_block_sparse_attention(query, key, value, mask, [128, 128], **layouts)),
        (1, npu.npu_fused_infer_attention_score(query, key, value, num_heads=2, input_layout="BNSD")),
        (1, npu.npu_fusion_attention(query, key, value, 2, "BNSD")),
    ]:
        assert_matches(output, first_rows(query, key, value, scale=scale))
