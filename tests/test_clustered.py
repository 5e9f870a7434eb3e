"""What `clustered` adds: the order, its reuse, and the stand-ins."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import clumped, error_of, local

from sparse_dit import SparseAttention, SparseConfig, sparse_attention
from sparse_dit.core.blocks import from_bits
from sparse_dit.core.compensation import lift
from sparse_dit.core.layout import Layout
from sparse_dit.core.ordering.boxes import box_order
from sparse_dit.core.ordering.clusters import cluster_order, metric_of
from sparse_dit.methods import clustered
from sparse_dit.methods.slot import Slot
from sparse_dit.runtime import engine
from sparse_dit.runtime.route import resolve
from sparse_dit.runtime.schedule import Schedule


def attend(inputs, layout, slot):
    config = SparseConfig()
    return engine.attend(*inputs, [layout], config, resolve(inputs[0], config), slots=[slot]).output


def errors(inputs):
    return [error_of(sparse_attention(*inputs, method=name, min_tokens=0), *inputs) for name in ("clustered", "pooled")]


def test_it_is_far_closer_to_dense_than_pooled_when_similar_tokens_are_scattered():
    ours, pooled = errors(clumped(4096))
    assert ours < 0.2 * pooled


def test_it_is_no_worse_than_pooled_when_attention_is_local():
    ours, pooled = errors(local(2048))
    assert ours <= pooled


def test_each_head_chooses_its_order_and_keeps_its_choice():
    inputs = [torch.cat(pair, dim=1) for pair in zip(clumped(2048, 1), local(2048, 1), strict=True)]
    slot = Slot()
    attend(inputs, Layout(2048), slot)
    assert slot.clustered_heads.tolist() == [True, False]
    first, slot.stale = slot.order, True
    attend(clumped(2048, seed=1), Layout(2048), slot)
    assert not torch.equal(slot.order.key[0], first.key[0])
    assert slot.order.key[1].tolist() == list(range(2048))


def test_stand_ins_are_exact_when_the_keys_of_each_group_are_equal():
    query, key, value = clumped(1536)
    key = key[:, :, ::64].repeat_interleave(64, 2)
    assert error_of(sparse_attention(query, key, value, sparsity=0.9, min_tokens=0), query, key, value) < 1e-5


def test_the_lift_gives_a_spread_out_group_its_true_mass():
    logits = torch.randn(20_000, 64, generator=torch.Generator().manual_seed(0))
    for variance, tolerance in ((0.5, 0.02), (2.0, 0.1)):
        true = ((logits * variance**0.5).logsumexp(1) - math.log(64)).mean().item()
        assert lift(torch.tensor(variance)).item() == pytest.approx(true, abs=tolerance)
    # Half the variance would give 200.
    assert lift(torch.tensor(400.0)).item() == pytest.approx(
        (logits * 20).logsumexp(1).mean().item() - math.log(64), rel=0.3
    )


def test_the_first_order_term_takes_out_most_of_what_is_left():
    generator = torch.Generator().manual_seed(0)
    query, key = torch.randn(2, 1, 1, 2048, 64, generator=generator)
    # With values equal to the keys, the output of a small query is its first-order term.
    inputs = 0.3 * query, key, key
    assert error_of(sparse_attention(*inputs, sparsity=0.9, min_tokens=0), *inputs) < 0.1


@pytest.mark.parametrize(("total", "renewed_at"), [(20, [4, 8, 12, 16]), (50, [10, 20, 30, 40]), (5, [1])])
def test_an_order_is_renewed_every_fifth_of_a_run_but_serves_four_steps(total, renewed_at):
    assert Schedule(SparseConfig(), total).renewals() == renewed_at


def test_branches_with_different_text_lengths_share_the_order_and_the_selection():
    slot = Slot()
    attend(clumped(4200), Layout(4200, (16, 16, 16), 104, ((10, 104),)), slot)
    order, selection = slot.order, slot.selection
    assert attend(clumped(4300, seed=1), Layout(4300, (16, 16, 16), 204), slot).isfinite().all()
    assert slot.order is order and slot.selection is selection


def test_an_order_made_for_another_shape_is_not_reused():
    attention, inputs = SparseAttention(min_tokens=0, dense_steps=0), clumped(1280)
    with attention.run():
        attention.set_step(0, 4)
        attention(*clumped(1024), layer=1, samples=[0])
        assert torch.equal(attention(*inputs, layer=1, samples=[0]), attend(inputs, Layout(1280), Slot()))


def test_pinned_keys_stay_in_their_blocks_and_what_wan_14b_holds_at_720p_is_under_1_5_gb():
    slot = Slot()
    attend(clumped(4096), Layout(4096, (16, 16, 16)), slot)
    assert slot.order.key[0, :256].tolist() == list(range(256))
    assert slot.order.key[0, -128:].tolist() == list(range(4096 - 128, 4096))
    selection = slot.selection
    scale = 75_600 / 4096
    linear = sum(x.untyped_storage().nbytes() for x in (*slot.order, selection.counts, *selection.limits)) * scale
    bits = 75_600**2 * selection.bits.nbytes / (4096 * (4096 - 384))
    assert 40 * 40 / 2 * (linear + bits) < 1.5e9


def test_torchs_default_device_plays_no_part():
    inputs = clumped(1290)
    with torch.device("meta"):
        output = sparse_attention(*inputs, (10, 3, 43), sparsity=0.5, min_tokens=0)
    assert torch.equal(output, sparse_attention(*inputs, (10, 3, 43), sparsity=0.5, min_tokens=0))


def test_it_repeats_and_leaves_the_global_random_state_alone():
    inputs, state = clumped(1100), torch.get_rng_state()
    assert torch.equal(sparse_attention(*inputs, min_tokens=0), sparse_attention(*inputs, min_tokens=0))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", ["constant", "zeros", "outlier channels", "outlier token"])
def test_hard_inputs_with_a_block_of_one_token_stay_finite(kind, dtype):
    query, key, value = clumped(1025)
    if kind == "outlier channels":
        query[..., 3], key[..., 3], value[..., 5] = query[..., 3] * 2000, key[..., 3] * 2000, value[..., 5] * 5000
    elif kind == "outlier token":
        query[:, :, 7], key[:, :, 300], value[:, :, 300] = 6e4, -6e4, 6e4
    else:
        query, key, value = (torch.full_like(query, 3.0 * (kind == "constant")) for _ in range(3))
    output = sparse_attention(*(x.to(dtype) for x in (query, key, value)), sparsity=0.9, min_tokens=0)
    assert output.isfinite().all()
    if kind in ("constant", "zeros"):
        torch.testing.assert_close(output, value.to(dtype))


@settings(max_examples=25, derandomize=True, deadline=None)
@given(tokens=st.integers(1, 1500), sizes=st.sampled_from([(128, 128), (128, 64), (512, 64)]))
def test_clusters_are_a_permutation_at_any_length(tokens, sizes):
    query, key, _ = (x[0] for x in clumped(tokens, head_dim=8))
    assert cluster_order(key, metric_of(query), *sizes).sort().values.tolist() == [list(range(tokens))] * 2


def test_clusters_ignore_what_the_other_side_cannot_see():
    tokens = torch.randn(1, 256, 2, generator=torch.Generator().manual_seed(0)) * torch.tensor([100.0, 1.0])
    order = cluster_order(tokens, torch.tensor([[[0.0, 0.0], [0.0, 1.0]]]), 128, 128)[0]
    seen = tokens[0, order, 1]
    assert seen[:128].max() < seen[128:].min() or seen[:128].min() > seen[128:].max()


def test_boxes_are_compact():
    order = box_order((8, 16, 16), 0, 2048, 128, 128, torch.device("cpu"))
    assert order.sort().values.tolist() == list(range(2048))
    for block in order.split(128):
        extents = [int(axis.max() - axis.min()) + 1 for axis in torch.unravel_index(block, (8, 16, 16))]
        assert math.prod(extents) == 128 and max(extents) <= 8


def test_a_selection_is_held_until_the_renewal_or_a_change_of_sparsity():
    attention, seen = SparseAttention(min_tokens=0, dense_layers=0, early_sparsity=0.4, dense_steps=2), []
    with mock.patch.object(clustered, "make_selection", wraps=clustered.make_selection) as selecting:
        for step in range(6):
            attention.set_step(step, 20)
            for branch in range(2):
                attention(*(tokens * (1 + 0.01 * (step + branch)) for tokens in clumped(1024)), layer=0)
                seen.append(selecting.call_count)
    assert seen == [1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3]


def flat_and_sharp():
    query, key, value = clumped(2048, heads=4)
    return query * torch.tensor([0.05, 0.05, 0.05, 1.0])[:, None, None], key, value


def test_a_layers_budget_goes_to_the_head_that_needs_it_at_the_same_sparsity():
    inputs, results = flat_and_sharp(), {}
    for budget in ("layer", "row"):
        config, slot = SparseConfig(sparsity=0.85, budget=budget), Slot()
        result = engine.attend(*inputs, [Layout(2048)], config, resolve(inputs[0], config), slots=[slot])
        selection = slot.selection
        assert from_bits(selection.bits, 32).sum() * 128 * 64 == result.kept_pairs == 4 * 2048 * 2 * 128
        results[budget] = error_of(result.output, *inputs), selection.counts.mean(1).tolist()
    assert results["row"][1] == [2] * 4
    assert results["layer"][1][3] > 4
    assert results["layer"][0] < 0.7 * results["row"][0]


def test_head_chunks_do_not_change_the_result(monkeypatch):
    inputs = flat_and_sharp()
    whole = sparse_attention(*inputs, min_tokens=0)
    monkeypatch.setattr("sparse_dit.core.call.CPU_CHUNK_TOKENS", 2048)
    torch.testing.assert_close(sparse_attention(*inputs, min_tokens=0), whole)
