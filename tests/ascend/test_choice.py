"""`auto` on an NPU. The CPU is given the NPU's order of candidates, and the fakes play the operators."""

import logging
import sys
from unittest import mock

import pytest
import torch
from ascend.fakes import A5, FUSION, SPARSE_OPERATORS
from contract import assert_matches
from scenes import clumped

from sparse_dit import backends, sparse_attention
from sparse_dit.config import BACKENDS, SparseConfig
from sparse_dit.runtime.route import resolve

QUERY = torch.zeros(1, 2, 256, 64, dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def npu_order(card, monkeypatch):
    monkeypatch.setitem(backends.AUTO_ORDER, "cpu", backends.AUTO_ORDER["npu"])
    # A registered operator is equal to its namesake of the test before.
    backends._verdict.cache_clear()
    backends._announce.cache_clear()


def choose(query=QUERY, block_shape=None, **options):
    backend, notes = backends.choose("auto", query, block_shape, **options)
    return backend.name, notes


def test_the_table_has_every_name_that_the_settings_allow():
    assert {"auto", *backends.TABLE} == set(BACKENDS)


def test_the_stock_operator_comes_first_and_is_checked_once(card):
    state = torch.get_rng_state()
    assert choose() == ("npu", ())
    assert set(card.operators()) == {SPARSE_OPERATORS["npu"]}
    assert min(call.key_tokens for call in card.calls) >= 8192
    assert torch.equal(torch.get_rng_state(), state)
    card.calls.clear()
    assert choose(QUERY[:, :1, :100]) == ("npu", ())
    assert not card.calls


def test_an_operator_without_its_kernel_is_passed_over_with_its_error(card, caplog):
    def no_kernel(*args, **kwargs):
        raise RuntimeError("aclnnBlockSparseAttention not in libopapi.so\n[ERROR] and a page more")

    card.torch_npu.npu_block_sparse_attention = no_kernel
    note = "passed over npu: it failed its check (RuntimeError: aclnnBlockSparseAttention not in libopapi.so)"
    with caplog.at_level(logging.INFO, "sparse_dit"):
        assert choose() == choose() == ("blitz", (note,))
    assert caplog.messages.count(f"auto chose the blitz back end; {note}") == 1


def test_a_blitz_that_ignores_its_sabi_is_passed_over(sabi_ignored):
    del sabi_ignored.torch_npu.npu_block_sparse_attention
    name, (npu, blitz) = choose()
    assert name == "mindie"
    assert "has no npu_block_sparse_attention" in npu
    assert "ignored the block selection" in blitz


def test_a_replaced_operator_is_checked_afresh(card, monkeypatch):
    monkeypatch.setitem(backends.AUTO_ORDER, "cpu", ("npu",))
    for wrong_output in (0.0, torch.nan):
        card.torch_npu.npu_block_sparse_attention = lambda query, *_, fill=wrong_output, **__: (query * fill, None)
        name, (note,) = choose()
        assert name == "torch"
        assert f"off masked attention by {'1' if wrong_output == 0 else 'inf'})" in note


def test_a_causal_call_goes_to_the_one_operator_that_has_it():
    name, notes = choose(causal=True)
    assert name == "mindie"
    assert ["causal" in note for note in notes] == [True, True]


def test_when_none_serves_it_is_torch_and_nothing_was_run(card, monkeypatch):
    name, notes = choose(QUERY.float())
    assert name == "torch"
    assert [note.split(":")[0] for note in notes] == ["passed over npu", "passed over blitz", "passed over mindie"]
    assert all("float32" in note for note in notes)

    card.soc_version = A5
    monkeypatch.setitem(sys.modules, "torch_bsa", None)
    name, notes = choose(QUERY[..., :48])
    assert name == "torch"
    assert all(word in note for word, note in zip(("head size", "not installed", "A5"), notes, strict=True))
    assert not card.calls


def test_asking_for_a_log_sum_exp_passes_over_those_without(old_blitz):
    del old_blitz.torch_npu.npu_block_sparse_attention
    name, notes = choose(return_lse=True)
    assert name == "torch"
    assert all("log-sum-exp" in note for note in notes[1:])


def test_a_full_card_is_not_held_against_the_operator(card):
    errors = iter(["NPU out of memory", "a later error"])

    def operator(*args, **kwargs):
        raise RuntimeError(next(errors))

    card.torch_npu.npu_block_sparse_attention = operator
    card.torch_bsa.blitz_sparse_attention = None
    with pytest.raises(RuntimeError, match="out of memory"):
        choose()
    assert "a later error" in choose(return_lse=True)[1][0]


def test_a_method_runs_dense_where_auto_finds_no_operator():
    route = resolve(QUERY.float(), SparseConfig())
    assert route.dense_reason == backends.NO_OPERATOR
    assert all("float32" in note for note in route.notes)
    assert resolve(QUERY, SparseConfig()).dense_reason is None
    assert resolve(QUERY.float(), SparseConfig(backend="torch")).dense_reason is None


def test_without_a_log_sum_exp_the_default_takes_the_next_operator_or_runs_dense(card):
    def operator(*args, softmax_lse_flag, **kwargs):
        if softmax_lse_flag:
            raise RuntimeError("not on this chip")
        return card.npu_block_sparse_attention(*args, **kwargs)

    card.torch_npu.npu_block_sparse_attention = operator
    route = resolve(QUERY, SparseConfig())
    assert (route.backend.name, route.method, route.dense_reason) == ("blitz", "clustered", None)
    assert "not on this chip" in route.notes[0]
    del card.torch_bsa.blitz_sparse_attention
    assert resolve(QUERY, SparseConfig()).dense_reason == backends.ONLY_POOLED
    route = resolve(QUERY, SparseConfig(method="pooled"))
    assert (route.backend.name, route.dense_reason) == ("npu", None)


@pytest.mark.parametrize("fault", ["raises", range(129, 1025), range(1025, 1 << 20)], ids=str)
def test_stand_ins_that_fail_their_trial_give_way_to_the_plain_ones(card, fault):
    def operator(query, key, *others, pse, **named):
        if fault == "raises":
            raise RuntimeError("not on an inference card")
        return card.npu_fusion_attention(query, key, *others, pse=pse * (key.shape[2] not in fault), **named)

    inputs = [tokens.bfloat16() for tokens in clumped(1500)]
    expected = sparse_attention(*inputs, min_tokens=0)
    card.torch_npu.npu_fusion_attention = operator
    route = resolve(QUERY, SparseConfig())
    assert (route.backend.name, route.method) == ("npu", "clustered")
    assert "the stand-ins are computed in plain torch" in route.notes[0]
    card.calls.clear()
    assert_matches(sparse_attention(*inputs, min_tokens=0), expected.float())
    assert FUSION not in card.operators()


@pytest.mark.parametrize(("is_newer", "mode", "key_block"), [(False, 4, 128), (True, 0, 64)])
def test_a_950_gets_the_float32_softmax_and_units_of_64_where_its_kernel_has_them(card, is_newer, mode, key_block):
    card.soc_version, card.has_newer_kernel = A5, is_newer
    card.torch_npu.npu_block_sparse_attention = operator = mock.Mock(wraps=card.npu_block_sparse_attention)
    inputs = [tokens.bfloat16() for tokens in clumped(1500)]
    output = sparse_attention(*inputs, min_tokens=0)
    assert (operator.call_args.kwargs["inner_precise"], operator.call_args.args[4]) == (mode, [128, key_block])
    whole_blocks = None if is_newer else (128, 128)
    assert_matches(output, sparse_attention(*inputs, min_tokens=0, backend="torch", block_shape=whole_blocks).float())


@pytest.mark.parametrize("soc_version", [220, 239, 250, 256, 259])
def test_every_a2_and_a3_chip_is_accepted(card, soc_version):
    card.soc_version = soc_version
    assert [backends.load(name).refusal(QUERY, None) for name in backends.ASCEND] == [None] * 3


def test_mindie_refuses_more_tokens_than_its_kernel_has_room_for():
    refusals = [backends.load("mindie").refusal(QUERY[:, :, :1].expand(1, 2, n, 64), None) for n in (131_072, 131_073)]
    assert refusals == [None, "it takes at most 131072 tokens, not 131073"]


@pytest.mark.parametrize(
    ("tokens", "steps", "is_sparse"), [(32_760, 40, True), (16_384, 3, False), (32_760, 3, True), (4096, 3, False)]
)
def test_the_default_is_clustered_where_that_gains_and_otherwise_dense(tokens, steps, is_sparse):
    route = resolve(QUERY[:, :, :1].expand(1, 2, tokens, 64), SparseConfig(backend="npu"), steps)
    assert (route.method, tokens >= route.min_tokens) == ("clustered", is_sparse)
