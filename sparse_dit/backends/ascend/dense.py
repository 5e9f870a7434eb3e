"""Attention with no block mask on Ascend: FIAS, or `npu_fusion_attention` for what FIAS does not take."""

import torch
from torch import Tensor

from sparse_dit.backends.ascend import runtime

FIAS = "npu_fused_infer_attention_score"
FUSION = "npu_fusion_attention"
MOST_HEADS = 256


def _operator_for(query: Tensor, key: Tensor) -> str | None:
    """The name of the fused operator that serves these inputs, by their documented limits; None if neither does."""
    batch, heads, _, head_dim = query.shape
    tokens = max(query.shape[2], key.shape[2])
    suits_fias = query.dtype in (torch.bfloat16, torch.float16) and head_dim <= 512 and head_dim % 16 == 0
    serves = {
        FIAS: suits_fias and batch <= 65_536 and tokens <= 20_971_520 and heads <= 64 * key.shape[1],
        FUSION: head_dim <= 768 and tokens <= 1_000_000,
    }
    if heads > MOST_HEADS:
        return None
    return next((name for name, fits in serves.items() if fits and runtime.function("torch_npu", name)), None)


def fused_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor | None:
    """Attention over every key, or None if no fused operator serves. Callers drop padded keys: no mask is built."""
    name = _operator_for(query, key)
    if name is None:
        return None
    operator, (_, heads, _, head_dim) = runtime.function("torch_npu", name), query.shape
    if name == FUSION:
        return operator(query.contiguous(), key.contiguous(), value.contiguous(), heads, "BNSD", scale=scale)[0]
    options = {"num_heads": heads, "num_key_value_heads": key.shape[1], "scale": scale}
    token_major = [tokens.transpose(1, 2) for tokens in (query, key, value)]
    # That is how a model's projections leave them, and FIAS takes it without a copy.
    if heads * head_dim < 65_535 and all(tokens.is_contiguous() for tokens in token_major):
        return operator(*token_major, input_layout="BSND", **options)[0].transpose(1, 2)
    return operator(query.contiguous(), key.contiguous(), value.contiguous(), input_layout="BNSD", **options)[0]


def biased_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Attention at scale 1 with a [batch, heads, 1, keys] bias, and its log-sum-exp. Inputs are contiguous."""
    operator = runtime.function("torch_npu", FUSION)
    output, row_max, row_sum = operator(query, key, value, query.shape[1], "BNSD", pse=bias, scale=1.0)[:3]
    # Each statistic comes eight times over.
    return output, row_max[..., 0] + row_sum[..., 0].log()
