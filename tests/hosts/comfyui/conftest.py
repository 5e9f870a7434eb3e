import functools
import logging
import os
from pathlib import Path

import pytest
from hosts.comfyui.fake import Fake
from hosts.comfyui.real import Real

from sparse_dit import SparseAttention


@functools.cache
def _host():
    return Real(Path(os.environ["COMFYUI_PATH"]).resolve()) if os.environ.get("COMFYUI_PATH") else Fake()


@pytest.fixture
def host():
    """The real ComfyUI if COMFYUI_PATH names a checkout, and otherwise the fake."""
    return _host()


@pytest.fixture
def real(host):
    if not isinstance(host, Real):
        pytest.skip("needs a ComfyUI checkout at COMFYUI_PATH")
    return host


@pytest.fixture
def reports(caplog):
    """A function that lists what the node has said."""
    caplog.set_level(logging.INFO, "sparse_dit")
    return lambda: [record.args[0] for record in caplog.records if record.name.startswith("sparse_dit.hosts")]


@pytest.fixture
def calls(monkeypatch):
    """The keywords of each call of `SparseAttention`, with its `value`."""
    seen, call = [], SparseAttention.__call__

    def record(attention, query, key, value, **keywords):
        seen.append(keywords | {"value": value})
        return call(attention, query, key, value, **keywords)

    monkeypatch.setattr(SparseAttention, "__call__", record)
    return seen
