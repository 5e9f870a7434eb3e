import pytest
import torch

from sparse_dit.core.blocks import from_bits, to_bits
from sparse_dit.core.budget import Budget
from sparse_dit.core.layout import Border
from sparse_dit.core.selection import count_pairs, find_gains, keep_best, pooled_log_mass, rank, select, shared_counts


def kept(masses, keep, left=0, right=0, top_p=None):
    log_mass = torch.tensor([[masses]]).log()
    budget = Budget(128, 128 * len(masses), (128, 128), Border(left, right), keep, top_p)
    mask = select(log_mass, budget)
    assert count_pairs(mask, budget) == mask.sum() * 128 * 128
    return mask.flatten().nonzero().flatten().tolist()


def test_a_row_keeps_its_pins_and_its_best_blocks():
    assert kept([0.01, 0.1, 0.5, 0.08, 0.3, 0.01], keep=2, left=1, right=1) == [0, 2, 4, 5]
    assert kept([0.01, 0.9, 0.09], keep=0, left=1) == [0]


def test_ties_and_nan_never_stretch_the_budget():
    assert kept([0.2] * 5, keep=2) == [0, 1]
    assert len(kept([float("nan")] * 5, keep=2)) == 2


@pytest.mark.parametrize(
    ("top_p", "keep", "expected"),
    [(0.05, 3, [0]), (0.5, 3, [0, 2]), (0.8, 3, [0, 2, 4]), (0.99, 3, [0, 1, 2, 4]), (1.0, 4, [0, 1, 2, 3, 4])],
)
def test_top_p_counts_the_pins_and_stays_under_the_cap(top_p, keep, expected):
    assert kept([0.1, 0.06, 0.5, 0.04, 0.3], keep, left=1, top_p=top_p) == expected


def test_a_ragged_block_is_pooled_by_its_true_count():
    query, key = torch.ones(1, 2, 4), torch.ones(1, 160, 4, dtype=torch.bfloat16)
    log_mass = pooled_log_mass(query, key, 128, 0.5)
    torch.testing.assert_close(log_mass, 2 + torch.tensor([[[1, 0.25], [1, 0.25]]]).log())


def shared(errors, keep, queries=256, chunks=1, units=1):
    errors = torch.tensor(errors)
    budget = Budget(queries, 128 * errors.shape[2] // units, (128, 128), Border(), keep, shared=True)
    rankings = [rank(chunk, None, budget, units) for chunk in errors.chunk(chunks)]
    return torch.cat(
        [
            keep_best(*pair)
            for pair in zip(
                rankings,
                shared_counts(rankings, find_gains(rankings, budget), torch.tensor([budget.keep]).int()),
                strict=True,
            )
        ]
    ).int()


@pytest.mark.parametrize("chunks", [1, 2])
def test_a_layers_blocks_go_where_the_error_is_but_every_row_keeps_its_best(chunks):
    errors = [[[9.0, 8, 7, 6], [0.1, 5, 0.2, 4]], [[0.0, 0.1, 0.3, 0.2], [1.0, 0, 0, 3]]]
    assert shared(errors, 2, chunks=chunks).tolist() == [[[1, 1, 1, 1], [0, 1, 0, 1]], [[0, 0, 1, 0], [0, 0, 0, 1]]]


def test_a_block_is_filled_from_the_best_units_wherever_they_are():
    errors = [[[5.0, 0, 0, 5, 0, 1], [1.0, 3, 3, 3, 3, 3]]]
    assert shared(errors, 2, units=2).tolist() == [[[1, 0, 0, 1, 0, 0], [1, 1, 1, 1, 1, 1]]]


@pytest.mark.parametrize("error", [0.0, 1.0, float("nan"), float("inf")])
def test_ties_never_stretch_a_shared_budget(error):
    assert shared([[[error] * 5] * 2] * 3, 2).sum() == 3 * 2 * 2


def test_a_ragged_row_keeps_the_average_so_that_the_total_is_known():
    assert shared([[[1.0, 1, 1], [0.1, 0.1, 0.1], [9.0, 9, 9]]], 2, queries=300).sum(-1).tolist() == [[3, 1, 2]]


def test_a_mask_survives_being_packed_into_bits():
    mask = torch.rand(2, 3, 29, generator=torch.Generator().manual_seed(0)) < 0.5
    assert to_bits(mask).shape == (2, 3, 4)
    assert torch.equal(from_bits(to_bits(mask), 29), mask)
