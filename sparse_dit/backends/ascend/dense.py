"""Unmasked attention on Ascend: FIAS, or `npu_fusion_attention` for the inputs that FIAS does not take."""

import torch
from torch import Tensor

from sparse_dit.backends.ascend import runtime

FIAS = "npu_fused_infer_attention_score"
FUSION = "npu_fusion_attention"


def _operator_for(query: Tensor, key: Tensor) -> str | None:
    """The name of the fused operator that serves these inputs, by their documented limits; None if neither does."""
    batch, heads, _, head_dim = query.shape
    tokens = max(query.shape[2], key.shape[2])
    is_half = query.dtype in (torch.bfloat16, torch.float16)
    serves = {
        FIAS: is_half and batch <= 65_536 and head_dim <= 512 and tokens <= 20_971_520 and heads <= 64 * key.shape[1],
        FUSION: head_dim <= 768 and tokens <= 1_000_000,
    }
    if heads > 256:
        return None
    return next((name for name, fits in serves.items() if fits and runtime.function("torch_npu", name)), None)


def fused_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor | None:
    """Attention over every key, or None if no fused operator serves. Callers drop padded keys: no mask is built."""
    name = _operator_for(query, key)
    if name is None:
        return None
    operator, heads = runtime.function("torch_npu", name), query.shape[1]
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    if name == FUSION:
        return operator(query, key, value, heads, "BNSD", scale=scale)[0]
    return operator(
        query, key, value, num_heads=heads, num_key_value_heads=key.shape[1], input_layout="BNSD", scale=scale
    )[0]
