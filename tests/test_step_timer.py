"""The stats say when sparse steps were slower than dense ones. The clock is a made-up one."""

import pytest
from scenes import clumped

from sparse_dit import SparseAttention


@pytest.mark.parametrize(("sparse_s", "expected"), [(0.5, None), (1.02, None), (1.5, "1.50 times as long")])
def test_slower_sparse_steps_are_reported_with_the_setting_to_change(monkeypatch, sparse_s, expected):
    now = [0.0]
    monkeypatch.setattr("sparse_dit.runtime.step_timer._now", lambda device: now[0])
    attention = SparseAttention(min_tokens=0, dense_layers=0, dense_steps=2)
    for step in range(6):
        attention.set_step(step, 6)
        attention(*clumped(512, heads=1), layer=0)
        # The first sparse step compiles, which says nothing of later runs.
        now[0] += 1 if step < 2 else 30 if step == 2 else sparse_s
    stats = attention.stats()
    if expected is None:
        assert stats.slower is None
    else:
        assert expected in stats.slower and "min_tokens above 512" in stats.slower
        assert stats.slower in str(stats)
