"""Measuring on Ascend: an operator that goes wrong after its trial is caught, and no operation is ruled out."""

import warnings

import pytest
import torch
from ascend.fakes import A5, FUSION, SPARSE_OPERATORS
from ascend.test_operations import Audit
from scenes import clumped, error_of, hard_head

from sparse_dit import SparseAttention, backends
from sparse_dit.core.host_copy import HostCopy
from sparse_dit.methods import bounding

GRID = (6, 16, 16)
EVERY_CALL = {"dense_steps": 0, "dense_layers": 0, "min_tokens": 0, "sink_frames": 0, "block_shape": 128}


def inputs(kind):
    if kind == "random":
        tensors = torch.randn(3, 1, 2, 1536, 64, generator=torch.Generator().manual_seed(0))
    else:
        tensors = clumped(1536) if kind == "clumped" else hard_head(kind, GRID, seed=0)
    return [each.bfloat16() for each in tensors]


def warnings_of_a_run(tensors, layers=(3, 5), **settings):
    attention = SparseAttention(**EVERY_CALL | settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with attention.run():
            attention.set_step(0, 1)
            for layer in layers:
                attention(*tensors, layer=layer, grid=GRID)
        stats = attention.stats()
    assert stats.sparse_calls == len(layers)
    return [str(each.message) for each in caught], stats


def drop_the_bias(card):
    healthy = getattr(card, FUSION)
    setattr(card.torch_npu, FUSION, lambda *args, pse, **kwargs: healthy(*args, pse=torch.zeros_like(pse), **kwargs))


def permute_the_mask(card):
    name = SPARSE_OPERATORS["npu"]
    healthy = getattr(card, name)
    setattr(card.torch_npu, name, lambda *args, **kwargs: healthy(*args[:3], args[3].roll(1, -1), *args[4:], **kwargs))


@pytest.mark.parametrize("kind", ["clumped", "random"])
@pytest.mark.parametrize(
    ("spoil", "method"), [(drop_the_bias, None), (permute_the_mask, None), (permute_the_mask, "pooled")]
)
def test_an_operator_that_goes_wrong_after_its_trial_is_named_in_one_warning(card, spoil, method, kind):
    spoil(card)
    (message,), stats = warnings_of_a_run(inputs(kind), backend="npu", method=method)
    assert "the npu back end computes wrong attention in layers 3, 5" in message and "such as 'torch'" in message
    assert message.removeprefix("sparse_dit: ") in stats.notes


def test_so_is_one_that_auto_has_tried_and_chosen(card, monkeypatch):
    monkeypatch.setitem(backends.AUTO_ORDER, "cpu", backends.AUTO_ORDER["npu"])
    healthy, tensors = getattr(card, FUSION), inputs("clumped")

    def wrong_beyond_the_trial(*args, pse=None, **kwargs):
        has_few_keys = pse is not None and pse.shape[-1] < 32
        return healthy(*args, pse=torch.zeros_like(pse) if has_few_keys else pse, **kwargs)

    setattr(card.torch_npu, FUSION, wrong_beyond_the_trial)
    (message,), stats = warnings_of_a_run(tensors, [3])
    assert stats.backend == "npu" and "wrong attention in layer 3:" in message


@pytest.mark.parametrize("backend", ["npu", "blitz", "mindie"])
@pytest.mark.parametrize("kind", ["random", "sharp", "outlier"])
def test_a_healthy_operator_gets_no_warning_however_hard_the_layer(card, backend, kind):
    messages, stats = warnings_of_a_run(inputs(kind), [0], backend=backend, sparsity=0.8)
    assert messages == []
    assert kind != "random" or stats.error > 0.3


@pytest.mark.parametrize("backend", ["npu", "blitz"])
def test_max_error_holds(card, backend):
    tensors = [each.bfloat16() for each in clumped(1536, clumps=36)]
    attention = SparseAttention(backend=backend, sparsity=0.9, max_error=0.1, **EVERY_CALL)
    assert 0.04 < error_of(attention(*tensors, layer=0, grid=GRID), *tensors) < 0.125
    assert 0.2 < attention.stats().achieved_sparsity < 0.8


def test_fp8_is_no_wrong_kernel_and_counts_against_max_error(card):
    card.soc_version, tensors = A5, [each.bfloat16() for each in clumped(1536, 1, 128, clumps=4)]
    settings = {"backend": "npu", "precision": "8bit", "block_shape": None, "sparsity": 0.5}
    messages, stats = warnings_of_a_run(tensors, [0], **settings)
    assert (messages, stats.precision) == ([], "8bit")
    attention = SparseAttention(**EVERY_CALL | settings, max_error=stats.error / 2)
    assert error_of(attention(*tensors, layer=0, grid=GRID), *tensors) < stats.error / 2
    assert attention.stats().dense_calls == 1


def test_max_error_is_refused_on_an_operator_that_has_only_pooled(card):
    with pytest.raises(ValueError, match="max_error needs method='clustered', and backend 'mindie'"):
        SparseAttention(backend="mindie", max_error=0.1, **EVERY_CALL)(*inputs("random"), layer=0)


@pytest.mark.parametrize("settings", [{}, {"method": "pooled"}, {"max_error": 0.1, "top_p": 0.9}], ids=str)
def test_measuring_and_checking_use_nothing_that_is_ruled_out(card, monkeypatch, settings):
    """On meta tensors any reading of the device raises. `max_error` is granted its one read for each renewal."""
    reads = []

    def choice(*tensors):
        reads.append(tensors)
        return HostCopy(*(torch.zeros(each.shape, dtype=each.dtype) for each in tensors))

    monkeypatch.setattr(bounding, "HostCopy", choice)
    query, key = (torch.empty(1, heads, 6440, 128, dtype=torch.bfloat16, device="meta") for heads in (4, 2))
    attention = SparseAttention(backend="npu", **EVERY_CALL | settings)
    with Audit() as seen:
        attention(query, key, key, layer=1, grid=(16, 20, 20), lengths=[6420])
    assert seen.faults == set()
    assert {"linalg_vector_norm", "maximum"} <= seen.names
    assert len(reads) == ("max_error" in settings)
