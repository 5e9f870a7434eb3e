import pytest

from integration.harness import SparseCall
from sparse_dit.runtime import engine


@pytest.fixture
def sparse_calls(monkeypatch):
    """Every sparse call made during the test."""
    calls, attend = [], engine.attend

    def record(query, key, value, layouts, config, route, scale=None, slots=None):
        result = attend(query, key, value, layouts, config, route, scale, slots)
        calls.append(SparseCall(query, key, value, list(layouts), slots, result.output))
        return result

    monkeypatch.setattr(engine, "attend", record)
    return calls
