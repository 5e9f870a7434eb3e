import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparse_dit import SparseConfig
from sparse_dit.core.budget import make_budget
from sparse_dit.core.layout import Layout


def budget_of(layout, block_shape=(128, 128), **settings):
    return make_budget(layout, layout.packed_tokens, SparseConfig(**settings), block_shape)


def test_the_packed_sequence_is_the_video_then_the_exact_tokens():
    layout = Layout(300, (2, 10, 10), video_start=60, padding=((20, 60), (290, 300)))
    assert layout.spans() == [(60, 260), (0, 20), (260, 290)]
    assert layout.packed_tokens == 250
    assert Layout(300, (2, 10, 10), padding=((250, 300),)).spans() == [(0, 250)]


@pytest.mark.parametrize(
    "arguments", [(100, (2, 10, 10)), (300, (2, 10, 10), 150), (300, (2, 10, 10), 0, ((150, 250),))]
)
def test_a_layout_that_cannot_be_is_refused(arguments):
    with pytest.raises(ValueError, match=r"does not fit|overlaps"):
        Layout(*arguments)


@pytest.mark.parametrize(
    ("layout", "settings", "border"),
    [
        (Layout(2560, (10, 16, 16)), {}, (2, 1, 0, 0)),
        (Layout(2560, (10, 16, 16)), {"sink_frames": 0, "recent_frames": 2}, (0, 4, 0, 0)),
        (Layout(2560, (10, 16, 16)), {"recent_frames": 1, "dense_frame_rows": True}, (2, 2, 2, 2)),
        (Layout(2760, (10, 16, 16), video_start=200), {}, (2, 3, 0, 2)),
        (Layout(2560, (1, 40, 64)), {"recent_frames": 1, "dense_frame_rows": True}, (0, 0, 0, 0)),
        (Layout(2560, (10, 16, 16)), {"sink_frames": 99, "recent_frames": 99}, (20, 0, 0, 0)),
        (Layout(2561), {}, (0, 1, 0, 0)),
    ],
)
def test_the_border(layout, settings, border):
    assert budget_of(layout, **settings).border == border


def test_pins_and_exact_rows_count_against_the_budget():
    assert budget_of(Layout(12_800)).keep == 30
    assert budget_of(Layout(12_800, (20, 20, 32))).keep == 30 - 5 - 1
    assert budget_of(Layout(12_800, (1, 97, 128))).width == round((30 * 100 - 3 * 100) / 97)


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        (Layout(10_240, (2, 64, 80)), {}),
        (Layout(10_240, (8, 16, 80)), {}),
        (Layout(10_240, (20, 16, 32)), {"sink_frames": 3, "recent_frames": 3}),
        (Layout(10_240, (20, 16, 32)), {"recent_frames": 1, "dense_frame_rows": True}),
        (Layout(20_992, (1, 80, 128)), {}),
        (Layout(12_000, (20, 16, 32), video_start=1760), {"sink_frames": 0}),
    ],
)
def test_costly_pins_and_exact_tokens_come_on_top_of_the_budget(layout, settings):
    assert (budget_of(Layout(10_240)).keep, budget_of(layout, **settings).keep) == (24, 24)


@pytest.mark.parametrize(
    ("grid", "default", "fast", "early"),
    [((21, 30, 52), 63, 37, 101), ((21, 45, 80), 148, 88, 236), ((33, 45, 80), 249, 139, 371)],
)
def test_a_long_clip_pays_for_its_pins_in_full(grid, default, fast, early):
    layout = Layout(grid[0] * grid[1] * grid[2], grid)
    assert budget_of(layout).keep == default
    assert [budget_of(layout, sparsity=sparsity, sink_frames=0).keep for sparsity in (0.85, 0.6)] == [fast, early]


def test_pins_are_paid_for_in_full_while_that_leaves_a_row_ample_keys():
    assert budget_of(Layout(12_800, (4, 40, 80)), sparsity=0.3).keep == 70 - 25 - 1


def test_a_higher_sparsity_never_keeps_more():
    keeps = [budget_of(Layout(33_000, (21, 30, 52)), sparsity=percent / 100).keep for percent in range(100)]
    assert keeps == sorted(keeps, reverse=True)


def test_a_sequence_too_long_to_index_exactly_is_refused():
    with pytest.raises(ValueError, match="split the clip"):
        budget_of(Layout(2**24 + 1))


@pytest.mark.parametrize("grid", [None, (10, 10, 10)])
def test_a_row_always_chooses_a_block(grid):
    assert budget_of(Layout(1000, grid), sparsity=0.99).keep == 1


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    grid=st.tuples(st.integers(1, 30), st.integers(1, 50), st.integers(1, 50)),
    text=st.integers(0, 300),
    sparsity=st.floats(0, 0.95),
    block_shape=st.tuples(*[st.sampled_from([128, 256, 512, 1024])] * 2),
    dense_rows=st.booleans(),
)
def test_the_sparsity_is_met_to_half_a_block_unless_rows_would_starve(grid, text, sparsity, block_shape, dense_rows):
    tokens = grid[0] * grid[1] * grid[2] + text
    budget = budget_of(Layout(tokens, grid), block_shape, sparsity=sparsity, dense_frame_rows=dense_rows)
    excess = (budget.kept_pairs - (1 - sparsity) * tokens**2) / tokens / block_shape[1]
    assert excess >= -0.5 - 1e-9
    usual = min(1 - sparsity, 0.3) * (tokens - text) / block_shape[1]
    assert budget.keep >= min(0.8 * usual - 0.5 - 1e-9, len(budget.free_columns))
    assert excess <= 0.5 + 1e-9 or budget.keep <= max(usual + 0.5 + 1e-9, 1)
    assert budget.free_keys.stop <= grid[0] * grid[1] * grid[2] or not budget.free_columns
