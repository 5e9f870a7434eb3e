import sys

# Imported before any fake exists: these look for torch_npu on import, and would take one for the real thing.
import diffusers.pipelines.pipeline_utils  # noqa: F401
import pytest
import torch
from ascend.fakes import MINDIE_SCHEMA, SPARSE_OPERATORS, Card


@pytest.fixture
def card(monkeypatch):
    """Fakes for torch_npu, torch_bsa, cann_ops_transformer and MindIE-SD's operator, which take CPU tensors."""
    if hasattr(torch, "npu"):
        pytest.skip("the real torch_npu is loaded: the tests marked npu take the place of this one")
    card = Card()
    monkeypatch.setitem(sys.modules, "torch_npu", card.torch_npu)
    monkeypatch.setitem(sys.modules, "torch_bsa", card.torch_bsa)
    monkeypatch.setitem(sys.modules, "cann_ops_transformer", card.cann_ops_transformer)
    with torch.library._scoped_library("mindiesd", "FRAGMENT") as library:
        library.define(MINDIE_SCHEMA)
        for key in ("CPU", "Meta"):
            library.impl(SPARSE_OPERATORS["mindie"], card.ada_block_sparse_attention, key)
        yield card


@pytest.fixture
def old_blitz(card):
    card.install_blitz(card.old_blitz_sparse_attention)
    return card


@pytest.fixture
def sabi_ignored(card):
    """A Blitz build that attends to every key, whatever it is given."""

    def blitz(*args, sabi, **kwargs):
        """Takes a block_shape."""
        return card.blitz_sparse_attention(*args, **kwargs)

    card.install_blitz(blitz)
    return card
