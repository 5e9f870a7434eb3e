import pytest
import torch

from sparse_dit.core.budget import Budget
from sparse_dit.core.layout import Border
from sparse_dit.core.selection import count_pairs, pooled_log_mass, select


def kept(masses, keep, left=0, right=0, top_p=None):
    log_mass = torch.tensor([[masses]]).log()
    budget = Budget(128, 128 * len(masses), (128, 128), Border(left, right), keep, top_p)
    mask = select(log_mass[..., left : len(masses) - right], log_mass, budget)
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
    query, key = torch.ones(1, 130, 4, dtype=torch.bfloat16), torch.ones(1, 160, 4, dtype=torch.bfloat16)
    log_mass = pooled_log_mass(query, key, (128, 128), 0.5)
    torch.testing.assert_close(log_mass, 2 + torch.tensor([[[1, 0.25], [1, 0.25]]]).log())
