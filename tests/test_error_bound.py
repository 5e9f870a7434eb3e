"""`max_error`: each layer is as sparse as its measured error allows."""

import pytest
import torch
import torch.nn.functional as F
from scenes import clumped, error_of

from sparse_dit import SparseAttention, sparse_attention
from sparse_dit.runtime import reasons
from sparse_dit.runtime.error import measuring_every_step
from sparse_dit.runtime.sketch import Sketch

TOKENS, BOUND = 2048, 0.08


def make(**settings):
    usual = {"sparsity": 0.9, "max_error": BOUND, "dense_steps": 0, "dense_layers": 0, "min_tokens": 0}
    return SparseAttention(**usual | settings)


def layer(seed=0, tokens=TOKENS, heads=2):
    return clumped(tokens, heads, clumps=48, seed=seed)


def noise(seed=0):
    """No sparsity suits it."""
    return torch.randn(3, 1, 2, TOKENS, 64, generator=torch.Generator().manual_seed(seed)).unbind()


def drifting(step):
    """In each step a few more tokens change places. The layer gets no harder, but a held selection goes stale."""
    places, moved = torch.arange(TOKENS), 32 * step
    places[:moved] = places[:moved].view(step, 32).flip(1).flatten()
    return [each[:, :, places] for each in layer()]


def outputs_of_a_run(attention, inputs_at, steps=6, **options):
    outputs = []
    with attention.run():
        for step in range(steps):
            attention.set_step(step, 12)
            outputs.append(attention(*inputs_at(step), layer=0, **options))
    return torch.stack(outputs)


@pytest.mark.parametrize(
    "settings", [{}, {"budget": "row"}, {"block_shape": "256x128"}, {"backend": "reference"}, {"top_p": 0.99}], ids=str
)
def test_the_bound_is_met_and_a_block_fewer_would_miss_it(settings):
    inputs, attention = layer(), make(**settings)
    assert error_of(attention(*inputs, layer=0), *inputs) < 1.15 * BOUND
    sparser = attention.stats().achieved_sparsity + 128 / TOKENS
    assert error_of(make(**settings, max_error=None, sparsity=sparser)(*inputs, layer=0), *inputs) > 0.85 * BOUND


def test_a_layer_of_many_heads_meets_it_with_fewer_probes_of_each():
    inputs, attention = layer(heads=12), make()
    assert 0.6 * BOUND < error_of(attention(*inputs, layer=0), *inputs) < 1.15 * BOUND
    assert attention.stats().sparse_calls == 1


def test_a_looser_bound_skips_more_until_sparsity_caps_it():
    inputs, found = layer(), []
    for bound in (0.03, 0.08, 1):
        attention = make(max_error=bound, sparsity=0.8)
        output = attention(*inputs, layer=0)
        found.append(attention.stats().achieved_sparsity)
    assert found[0] < found[1] < found[2]
    assert torch.equal(output, make(max_error=None, sparsity=0.8)(*inputs, layer=0))


def test_text_padding_pins_and_grouped_heads():
    query, key, value = layer(tokens=2200, heads=1)
    inputs, attention = (torch.cat([query, 1.5 * query], 1), key, value), make()
    output = attention(*inputs, layer=0, grid=(10, 14, 14), video_start=30, lengths=[2100])
    assert 0.3 * BOUND < error_of(output[:, :, :2100], *(each[:, :, :2100] for each in inputs)) < 1.15 * BOUND


def test_a_layer_that_cannot_meet_it_goes_to_the_hosts_kernel_until_a_renewal_finds_that_it_can():
    attention, dense_calls = make(), []

    def dense(*inputs):
        dense_calls.append(inputs)
        return F.scaled_dot_product_attention(*inputs)

    outputs = outputs_of_a_run(attention, lambda step: layer() if step > 1 else noise(), dense=dense, samples=[0])
    stats = attention.stats()
    assert (stats.dense_reasons, len(dense_calls), stats.sparse_calls) == ({reasons.OVER_MAX_ERROR: 4}, 4, 2)
    assert torch.equal(outputs[0], F.scaled_dot_product_attention(*noise()))


def test_one_call_says_why_it_is_dense():
    with pytest.warns(UserWarning, match="dense, because no sparsity keeps"):
        assert error_of(sparse_attention(*noise(), max_error=BOUND, min_tokens=0), *noise()) < 1e-6


def test_a_selection_that_went_stale_makes_the_next_one_leave_room():
    errors = [error_of(output, *drifting(step)) for step, output in enumerate(outputs_of_a_run(make(), drifting, 8))]
    assert errors[0] < BOUND < errors[3]
    assert 0 < errors[4] < 0.8 * errors[0] and errors[7] < 0.8 * errors[3]


def test_the_last_step_chooses_afresh_and_once():
    attention = make()
    with attention.run():
        for step in range(3):
            attention.set_step(step, 3)
            output = attention(*layer(seed=step // 2), layer=0, samples=[0])
        attention(*noise(), layer=0, samples=[0])
    assert error_of(output, *layer(seed=1)) < 1.15 * BOUND
    assert attention.stats().sparse_calls == 4


def test_results_repeat_and_depend_on_neither_the_batch_nor_what_the_stats_measure(monkeypatch):
    def batch(step):
        return [torch.cat(parts) for parts in zip(noise(), drifting(step), strict=True)]

    alone = outputs_of_a_run(make(), drifting)
    monkeypatch.setattr(Sketch, "has_arrived", False)
    with measuring_every_step():
        together = outputs_of_a_run(make(), batch)
    assert torch.equal(together[:, 1:], alone)
    assert torch.equal(together[0, :1], F.scaled_dot_product_attention(*noise()))


def test_a_sample_learns_of_its_own_error_when_another_is_called_first():
    alone, attention = outputs_of_a_run(make(), drifting, 5, samples=["b"]), make()
    with attention.run():
        for step in range(5):
            attention.set_step(step, 12)
            attention(*layer(seed=3), layer=0, samples=["a"])
            assert torch.equal(attention(*drifting(step), layer=0, samples=["b"]), alone[step])


def test_guidance_branches_share_the_choice():
    first, both = make(), make()
    first(*layer(), layer=0)
    with both.run():
        both.set_step(0, 12)
        for inputs in (layer(), noise()):
            both(*inputs, layer=0, samples=[0])
    assert (both.stats().sparse_calls, both.stats().achieved_sparsity) == (2, first.stats().achieved_sparsity)


def test_a_nan_in_a_query_reaches_no_other_output():
    query, key, value = layer()
    query[0, 0, ::50] = torch.nan
    attention = make()
    output = attention(query, key, value, layer=0)
    assert torch.equal(output.isnan().any(-1), query.isnan().any(-1))
    assert 0.2 < attention.stats().achieved_sparsity < 0.85


def test_a_compiled_call_gives_the_same_output_and_stats():
    eager, traced = make(), make()
    compiled = torch.compile(lambda *inputs: traced(*inputs, layer=0), backend="eager", fullgraph=True)
    assert torch.equal(compiled(*layer()), eager(*layer(), layer=0))
    assert traced.stats() == eager.stats() and eager.stats().error


@pytest.mark.cuda
@pytest.mark.parametrize("bound", [0.002, 0.2])
def test_8_bits_count_against_it(bound):
    inputs = [each.to("cuda", torch.float16) for each in clumped(640, heads=1, clumps=4)]
    attention = make(max_error=bound, backend="triton", precision="8bit")
    error, stats = error_of(attention(*inputs, layer=0), *inputs), attention.stats()
    assert error < bound and stats.sparse_calls == (bound == 0.2)
    assert not any("wrong" in note for note in stats.notes)
    assert stats.error == (pytest.approx(error, rel=0.2) if stats.sparse_calls else None)
