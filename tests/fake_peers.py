"""The peers' entry points on a CPU, with the signatures and layouts of SageAttention 2.2.0, SpargeAttn 0.1.0 and
comfy-kitchen 0.2.44. Each is exact attention, scaled so that its relative error is known: `OFF` x the share skipped.
"""

from statistics import NormalDist
from types import SimpleNamespace

import torch
from torch.nn.functional import scaled_dot_product_attention

OFF = 0.1


def _attend(q, k, v, skipped=0.0):
    assert q.shape[1] < q.shape[2], "takes [batch, heads, tokens, head_dim]"
    return scaled_dot_product_attention(q, k, v) * (1 + OFF * skipped)


def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False, **kwargs):
    assert tensor_layout == "HND"
    return _attend(q, k, v)


def spas_sage2_attn_meansim_topk_cuda(
    q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, smooth_k=True, simthreshd1=-0.1,
    cdfthreshd=None, topk=0.5, pvthreshd=50, attention_sink=False, tensor_layout="HND", output_dtype=torch.float16,
    return_sparsity=False,
):  # fmt: skip
    assert {type(topk), type(cdfthreshd)} == {float, type(None)} and tensor_layout == "HND"
    return _attend(q, k, v, 0 if topk is None else 1 - topk)


def int8_attention(q, k, v, *, scale=None, attn_mask=None):
    return _attend(q, k, v)


def sol_attn(
    q, k, v, tau=1.0, scale=None, sink_blocks=None, sink_q=None, key_bias=None, topk_ratio=0.0, tail=True,
    block_len=None, coarse_gate=None, token_aug=0, q_offset=0, key_order_from=None,
):  # fmt: skip
    assert token_aug in range(0, 257, 64) and (key_order_from is None or not token_aug)
    skipped = 1 - topk_ratio if topk_ratio else NormalDist().cdf(tau)
    return _attend(*(x.transpose(1, 2) for x in (q, k, v)), skipped).transpose(1, 2)


def cuda_sol_attn(q, k, v, *options, order=None, **keywords):
    assert order.dtype == torch.int32 and order.shape == (q.shape[0], q.shape[2], q.shape[1])
    return sol_attn(q, k, v, *options, **keywords)


def sol_key_order(q, k, start=0):
    return torch.arange(q.shape[1], dtype=torch.int32).expand(q.shape[0], q.shape[2], -1)


def packages():
    return {
        "sageattention": SimpleNamespace(sageattn=sageattn),
        "spas_sage_attn": SimpleNamespace(spas_sage2_attn_meansim_topk_cuda=spas_sage2_attn_meansim_topk_cuda),
        "comfy_kitchen": SimpleNamespace(
            int8_attention=int8_attention,
            sol_attn=sol_attn,
            sol_attn_is_available=lambda device=None, head_dim=128: True,
            backends=SimpleNamespace(cuda=SimpleNamespace(sol_attn=cuda_sol_attn, sol_key_order=sol_key_order)),
        ),
    }
