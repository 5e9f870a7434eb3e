"""`clustered` is never much worse than `pooled`, on any kind of head."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import error_of, hard_head
from torch.nn.functional import scaled_dot_product_attention

from sparse_dit import SparseAttention, sparse_attention

GRID = (8, 16, 24)
SETTINGS = [{"sparsity": 0.7}, {"sparsity": 0.85, "sink_frames": 0}]
BACKENDS = [("torch", "cpu", torch.float32), pytest.param("triton", "cuda", torch.float16, marks=pytest.mark.cuda)]


@pytest.mark.parametrize(("backend", "device", "dtype"), BACKENDS)
@pytest.mark.parametrize("kind", ["sharp", "flat", "positional", "outlier"])
@settings(max_examples=6, derandomize=True, deadline=None)
@given(seed=st.integers(0, 10_000), chosen=st.sampled_from(SETTINGS))
def test_the_error_stays_near_pooleds_or_below_and_no_row_is_lost(backend, device, dtype, kind, seed, chosen):
    inputs = [x.to(device, dtype) for x in hard_head(kind, GRID, seed)]
    ours, pooled = (
        sparse_attention(*inputs, GRID, method=method, backend=backend, min_tokens=0, **chosen)
        for method in ("clustered", "pooled")
    )
    assert error_of(ours, *inputs) <= max(2 * error_of(pooled, *inputs), 0.02)
    if kind == "sharp":
        dense = scaled_dot_product_attention(*inputs).float()
        assert ((ours - dense).norm(dim=-1) > 0.3 * dense.norm(dim=-1)).float().mean() < 0.001


@pytest.mark.parametrize(("backend", "device", "dtype"), BACKENDS)
def test_an_outlier_that_appears_between_renewals_does_not_spoil_its_head(backend, device, dtype):
    query, key, value = (x.to(device, dtype) for x in hard_head("outlier", GRID, seed=0))
    token = key[0, 0].float().norm(dim=-1).argmax()
    tame_key, tame_value = key.clone(), value.clone()
    tame_key[:, :, token], tame_value[:, :, token] = key[:, :, token - 1], value[:, :, token - 1]
    attention = SparseAttention(backend=backend, min_tokens=0, dense_steps=0, dense_layers=0)
    errors = []
    for step, inputs in enumerate([(query, tame_key, tame_value), (query, key, value)]):
        attention.set_step(step, 20)
        errors.append(error_of(attention(*inputs, layer=0, grid=GRID), *inputs))
    assert errors[1] < 1.5 * errors[0]
