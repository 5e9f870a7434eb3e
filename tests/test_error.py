"""The error that every run measures, and the check of its kernels."""

import json
import pickle
import warnings
from unittest import mock

import pytest
import torch
from scenes import clumped, error_of, hard_head

from sparse_dit import SparseAttention
from sparse_dit.backends.reference import ReferenceBackend
from sparse_dit.methods import checking
from sparse_dit.runtime import checks, reasons
from sparse_dit.runtime.error import ErrorProbe

GRID = (6, 16, 16)
EVERY_CALL = {"dense_steps": 0, "dense_layers": 0, "min_tokens": 0}


def make(**settings):
    return SparseAttention(**EVERY_CALL | settings)


class Rounding(ReferenceBackend):
    """Plays an 8-bit back end, whose every output is `factor` times what it should be."""

    precision = "8bit"

    def __init__(self, factor):
        self.factor = factor

    def native(self):
        return ReferenceBackend()

    def attend(self, *arguments, **options):
        output, lse = super().attend(*arguments, **options)
        return output * self.factor, lse

    def dense(self, *arguments):
        return super().dense(*arguments) * self.factor


@pytest.fixture
def in_8_bits(monkeypatch):
    def make_rounding(factor, **settings):
        monkeypatch.setattr(ReferenceBackend, "eight_bit", lambda *_: Rounding(factor))
        return make(backend="reference", precision="8bit", **settings)

    return make_rounding


@pytest.mark.parametrize("method", ["clustered", "pooled"])
def test_each_layers_error_is_near_its_true_one(method):
    attention, true = make(method=method), {}
    for layer, clumps in ((2, 28), (7, 64)):
        inputs = clumped(1536, clumps=clumps, batch=2)
        true[layer] = error_of(attention(*inputs, layer=layer), *inputs)
    stats = attention.stats()
    assert stats.layer_errors == pytest.approx(true, rel=0.2)
    assert stats.error == pytest.approx(sum(stats.layer_errors.values()) / 2)
    assert stats.worst_error == max(stats.layer_errors.values())
    assert f"at worst {stats.worst_error:.3f}, in layer" in str(stats)


def test_padding_is_no_part_of_it():
    inputs, attention = clumped(1700, clumps=48), make()
    for each in inputs:
        each[:, :, 1600:] = torch.nan
    output = attention(*inputs, layer=0, grid=GRID, video_start=20, lengths=[1600])
    true = error_of(output[:, :, :1600], *(each[:, :, :1600] for each in inputs))
    assert attention.stats().error == pytest.approx(true, rel=0.2)


def test_a_dense_run_has_none():
    attention = make(sparsity=0)
    attention(*clumped(256), layer=0)
    assert (attention.stats().error, attention.stats().worst_error, attention.stats().layer_errors) == (None, None, {})


def test_measuring_changes_no_output_and_no_random_state(monkeypatch):
    inputs, state = clumped(1024), torch.get_rng_state()
    copies = [each.clone() for each in inputs]
    measured = make()(*inputs, layer=0)
    assert torch.equal(torch.get_rng_state(), state) and all(map(torch.equal, inputs, copies))
    monkeypatch.setattr(ErrorProbe, "wants", lambda *_: False)
    assert torch.equal(make()(*inputs, layer=0), measured)


def test_a_held_selection_is_measured_at_its_oldest():
    fresh, attention = clumped(1024, clumps=8), make()
    shuffled = [each.roll(1, 2) for each in fresh]
    with attention.run():
        for step in range(8):
            attention.set_step(step, 8)
            output = attention(*(shuffled if step == 7 else fresh), layer=0, samples=[0])
    errors = {each.step: each.error for each in attention.stats().measurements}
    assert list(errors) == [0, 3, 7]
    assert errors[7] == pytest.approx(error_of(output, *shuffled), rel=0.2) and errors[7] > 5 * errors[3]


def test_calls_with_no_step_are_measured_ever_more_rarely():
    attention, inputs = make(method="pooled"), clumped(1024, heads=1)
    for _ in range(9):
        attention(*inputs, layer=0)
    assert len(attention.stats().measurements) == 4


def test_dense_calls_in_8_bits_are_measured(in_8_bits):
    attention = in_8_bits(1.03, sparsity=0)
    attention(*clumped(300, batch=2), layer=4)
    assert attention.stats().layer_errors == {4: pytest.approx(0.03, rel=1e-3)}
    assert not attention.stats().notes


def test_8_bits_count_against_max_error(in_8_bits):
    inputs, found = clumped(1536, clumps=36), []
    for factor in (1.0, 1.07):
        attention = in_8_bits(factor, sparsity=0.9, max_error=0.08)
        assert error_of(attention(*inputs, layer=0), *inputs) < 1.15 * 0.08
        found.append(attention.stats().achieved_sparsity)
    assert found[0] > found[1] > 0
    attention = in_8_bits(1.07, max_error=0.06)
    assert error_of(attention(*inputs, layer=0), *inputs) < 1e-6
    assert attention.stats().dense_reasons == {reasons.OVER_MAX_ERROR: 1}


@pytest.mark.parametrize("spoiled", range(3))
def test_a_nan_in_the_inputs_is_noted_and_breaks_nothing(spoiled):
    inputs, attention = clumped(1024), make()
    attention(*inputs, layer=0)
    inputs[spoiled][0, 0] = torch.nan
    attention(*inputs, layer=1)
    stats = attention.stats()
    assert list(stats.layer_errors) == [0] and stats.error == stats.worst_error > 0
    assert [note for note in stats.notes if "layer" in note] == [
        "layer 1 had a NaN or an infinity in a call, which its error leaves out"
    ]
    assert json.loads(json.dumps(stats.to_dict(), allow_nan=False))["layer_errors"] == {"0": stats.error}


def test_pickled_stats_keep_their_errors_and_name_no_inner_module():
    attention = make()
    attention(*clumped(1024), layer=0)
    pickled = pickle.dumps(attention.stats())
    assert pickle.loads(pickled) == attention.stats() and b"runtime" not in pickled


@pytest.mark.parametrize(
    ("backend", "device"), [("torch", "cpu"), pytest.param("triton", "cuda", marks=pytest.mark.cuda)]
)
@pytest.mark.parametrize("kind", ["sharp", "flat", "positional", "outlier"])
def test_no_hard_head_passes_for_a_wrong_kernel(backend, device, kind):
    query, key, value = (each.to(device, torch.bfloat16) for each in hard_head(kind, GRID, seed=0))
    for settings in (
        {"sparsity": 0.9},
        {"method": "pooled"},
        {"block_shape": 256, "dense_frame_rows": True, "sparsity": 0.4},
    ):
        attention = make(backend=backend, **settings)
        attention(4 * query, key + 3, value, layer=0, grid=GRID)
        assert attention.stats().sparse_calls and not any("wrong" in note for note in attention.stats().notes)


@pytest.mark.parametrize("sparsity", [0, 0.5])
@pytest.mark.parametrize(("factor", "words"), [(2, "is off by up to"), (torch.nan, "is not finite")])
def test_a_wrong_8_bit_kernel_is_told_of_once(in_8_bits, factor, words, sparsity):
    attention = in_8_bits(factor, sparsity=sparsity)
    attention(*clumped(1024, clumps=8), layer=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        attention.stats()
        stats = attention.stats()
    (message,) = (str(each.message) for each in caught)
    assert words in message and "Use precision='native'" in message
    assert json.dumps(stats.to_dict(), allow_nan=False)


@pytest.mark.filterwarnings("ignore:.*computes wrong attention")
@pytest.mark.parametrize(("factor", "expected"), [(1, [1, 1, 2]), (2, [1, 2, 3])], ids=["right", "wrong"])
def test_a_kernel_is_checked_at_each_size_until_it_has_passed(in_8_bits, monkeypatch, factor, expected):
    check, attention, counts = mock.Mock(wraps=checking.check_dense), in_8_bits(factor, sparsity=0), []
    monkeypatch.setattr(checking, "check_dense", check)
    for tokens in (300, 300, 400):
        with attention.run():
            attention(*clumped(tokens), layer=0)
        counts.append(check.call_count)
        assert bool(attention.stats().notes) == (factor == 2)
    assert counts == expected


def test_a_bare_loop_tells_at_its_end_without_waiting(in_8_bits, monkeypatch):
    waits, fault = [], checks.KernelChecks.fault
    monkeypatch.setattr(checks.KernelChecks, "fault", lambda self, wait: waits.append(wait) or fault(self, wait))
    attention, inputs = in_8_bits(2, sparsity=0), clumped(300)
    with pytest.warns(UserWarning, match="computes wrong attention"):
        for step in range(3):
            attention.set_step(step, 3)
            attention(*inputs, layer=0)
    assert waits == [False]
