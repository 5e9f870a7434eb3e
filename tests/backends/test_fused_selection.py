"""The fused stages of a renewal compute what the plain ones define."""

from dataclasses import replace

import pytest
import torch
from backends.test_fused_stages import CASES, DEVICE, on_device
from scenes import clumped

from sparse_dit import SparseConfig, backends
from sparse_dit.core.budget import Budget, make_budget
from sparse_dit.core.call import Call
from sparse_dit.core.ladder import Ladder
from sparse_dit.core.layout import Border
from sparse_dit.core.ordering.order import Order
from sparse_dit.core.sampled_rows import pick_probes, probe_places
from sparse_dit.core.selection import ScoredHeads, find_gains, find_rungs, rank
from sparse_dit.core.stages import Stages
from sparse_dit.methods.selecting import rank_rows, score_heads, select_best


def call_and_its_float32(case, heads, head_dim, dtype, unit_size):
    layout, settings = CASES[case]
    query, key, value = (x[0] for x in on_device(clumped(layout.tokens, heads, head_dim), dtype))
    config, backend = SparseConfig(**settings), backends.load("triton")
    budget = make_budget(layout, layout.packed_tokens, config, config.block_shape or (128, 128), unit_size)
    call = Call(query, key, value, torch.empty_like(query), layout, layout, budget, backend, head_dim**-0.5)
    return call, replace(call, query=query.float(), key=key.float(), value=value.float())


@pytest.mark.parametrize(
    ("case", "dtype", "head_dim"),
    [
        ("text and padding", torch.float32, 64),
        ("no grid", torch.float16, 128),
        pytest.param("video", torch.bfloat16, 128, marks=pytest.mark.cuda),
        pytest.param("large blocks", torch.float16, 64, marks=pytest.mark.cuda),
    ],
    ids=str,
)
def test_scores_are_the_plain_ones(case, dtype, head_dim):
    call, exact = call_and_its_float32(case, 1, head_dim, dtype, 64)
    layout, budget, backend, query = call.key_layout, call.budget, call.backend, call.query
    # Two orders at once, as the probes give them.
    order = torch.rand(2, layout.video_tokens, generator=torch.Generator().manual_seed(0)).argsort().int().to(DEVICE)
    index = order.flip(0)[:, budget.free_queries] + layout.video_start
    plain, fused = rank_rows(exact, Stages(), index, order), rank_rows(call, backend.stages(query), index, order)
    tolerance = 1e-3 if dtype == torch.float32 else 3e-2
    torch.testing.assert_close(fused.scores, plain.scores, atol=1e-6, rtol=tolerance)
    torch.testing.assert_close(fused.ranking.scores, plain.ranking.scores, atol=1e-6, rtol=tolerance)


@pytest.mark.parametrize(
    ("case", "dtype", "head_dim"),
    [
        ("text and padding", torch.float32, 64),
        ("large blocks", torch.float16, 128),
        pytest.param("video", torch.bfloat16, 128, marks=pytest.mark.cuda),
        pytest.param("no grid", torch.bfloat16, 64, marks=pytest.mark.cuda),
    ],
    ids=str,
)
def test_a_ladders_errors_are_the_plain_ones(case, dtype, head_dim):
    call, exact = call_and_its_float32(case, 2, head_dim, dtype, None if "block_shape" in CASES[case][1] else 64)
    generator, probes = torch.Generator().manual_seed(0), pick_probes(call, 100 if DEVICE == "cuda" else 5)
    order = Order(*torch.rand(2, 2, call.key_layout.video_tokens, generator=generator).argsort().int().to(DEVICE))
    scored = score_heads(exact, Stages(), order)
    keeps = torch.tensor([1, 2, len(call.budget.free_columns) - 1], dtype=torch.int32, device=DEVICE)
    ladder = Ladder(scored, find_gains([scored.ranking], call.budget), probes, keeps)
    for each in (call, exact):
        each.query[0, probe_places(call, order, probes)[0, 0], 3] = torch.nan
    plain = Stages().ladder_errors(exact, order, ladder)
    fused = call.backend.stages(call.query).ladder_errors(call, order, ladder)
    assert plain[0] > plain[2] > 0
    torch.testing.assert_close(fused, plain, atol=0, rtol=1e-3 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize(
    ("rows", "blocks", "units_per_block", "keep", "top_p"),
    [
        (5, 3, 2, 1, None),
        (3, 291, 2, 150, None),
        (3, 7, 1, 4, 0.3),
        pytest.param(1100, 9, 2, 4, None, marks=pytest.mark.cuda),
    ],
)
def test_the_selection_and_the_rungs_are_the_plain_ones_with_many_ties(rows, blocks, units_per_block, keep, top_p):
    from sparse_dit.backends.triton import keeping

    generator, groups = torch.Generator().manual_seed(0), 2 * blocks
    budget = Budget(128 * rows - 5, 128 * blocks + 1, (128, 128), Border(right=1), keep, top_p, shared=True)
    scores = torch.randint(3, (2, rows, blocks * units_per_block), generator=generator)
    sizes = (2, rows, groups), (2, groups, 64), (2, groups)
    scores, shares, key_variance, value_squares = on_device(
        [scores, *(torch.rand(size, generator=generator) for size in sizes)]
    )
    key_variance[:, 1] *= 100
    rankings = [rank(head, head / head.sum(-1, keepdim=True), budget, units_per_block) for head in scores.split(1)]
    chunks = zip(rankings, *(each.split(1) for each in (shares, key_variance, value_squares)), strict=True)
    scored = [ScoredHeads(ranking, share.clone(), *sizes, None) for ranking, share, *sizes in chunks]
    keeps, probed = (
        torch.tensor(each, dtype=torch.int32, device=DEVICE) for each in ([keep, 1, blocks], [rows - 1, 1])
    )
    gains = find_gains(rankings, budget)
    last_gains = gains._replace(of_rows=gains.of_rows[1:].clone())
    plain, fused = (
        [
            select_best(scored, gains, stages, keeps[:1]),
            *(find(rankings[1], own, probed, keeps) for own in (last_gains, None)),
        ]
        for stages, find in ((Stages(), find_rungs), (backends.load("triton").stages(scores), keeping.find_rungs))
    )
    torch.testing.assert_close(fused, plain)


@pytest.mark.cuda
@pytest.mark.parametrize("key_heads", [2, 4])
def test_dense_attention_of_a_few_probes(key_heads):
    query, key, value = on_device(clumped(9000, heads=4), torch.bfloat16)
    inputs = query[:, :, :256], key[:, :key_heads], value[:, :key_heads]
    expected = backends.load("torch").dense(*(each.float() for each in inputs), 0.1)
    assert (backends.load("triton").dense(*inputs, 0.1) - expected).norm() < 0.01 * expected.norm()
