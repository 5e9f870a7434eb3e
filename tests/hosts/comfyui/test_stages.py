"""A stage's own steps, worked out from its noise levels."""

import pytest
from hosts.comfyui.clips import schedule
from hypothesis import given, settings
from hypothesis import strategies as st

from sparse_dit import SparseAttention, SparseConfig
from sparse_dit.hosts.comfyui.stages import read_stage


def stage(sigmas, shift=5.0):
    return read_stage(sigmas, lambda percent: shift * (1 - percent) / (1 + (shift - 1) * (1 - percent)))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    total=st.integers(2, 50),
    split=st.integers(0, 50),
    shift=st.sampled_from([1.0, 3.0, 8.0]),
    first=st.sampled_from([0, 3, "20%", "35%", "100%"]),
    last=st.sampled_from([0, 1, "25%"]),
)
def test_two_stages_do_what_the_whole_schedule_would(total, split, shift, first, last):
    config = SparseConfig(dense_steps=first, dense_last_steps=last, skip_steps="50%")
    sigmas, split = schedule(total, shift).tolist(), 1 + split % (total - 1)
    sparse, skipped = [], []
    for start, stop in ((0, split), (split, total)):
        part = stage(sigmas[start : stop + 1], shift)
        assert (len(part.before), len(part.after)) == (start, total - stop)
        own = part.settings(config)
        sparse += [start + step for step in own.sparse_steps(part.total)]
        skipped += [start + step for step in SparseAttention(own).skipped_steps(part.total, part.sigmas)]
    assert sparse == list(config.sparse_steps(total))
    assert skipped == SparseAttention(config).skipped_steps(total, sigmas, handover=split)


def test_a_level_between_two_steps_belongs_to_the_earlier():
    part = stage([1.0, 0.8, 0.5, 0.0])
    assert [part.step_at(sigma) for sigma in (1.0, 0.9, 0.8000001, 0.8, 0.6, 0.5, 0.01)] == [0, 0, 1, 1, 1, 2, 2]


@pytest.mark.parametrize("sigmas", [[14.6, 3.0, 0.0], [0.5, 0.9], [1.0, 0.5, 0.5, 0.0], [1.0, float("nan")]])
def test_levels_that_are_not_a_flows_make_no_stage(sigmas):
    assert stage(sigmas) is None


def test_a_stage_of_very_short_steps_implies_no_more_than_a_hundred_others():
    part = stage([0.5, 0.49999, 0.49998])
    assert len(part.before) == len(part.after) == 100
