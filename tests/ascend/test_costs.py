"""What the cost model of the 910B2 makes of a call. Nothing here is timed."""

import pytest
import torch

from sparse_dit import SparseConfig
from sparse_dit.tools.kernels.ascend_costs import Ledger, speedup, trace_calls
from sparse_dit.tools.kernels.shapes import PRESETS


@pytest.mark.parametrize(("name", "least_speedup"), [("wan-1.3b", 2.2), ("wan-14b", 2.5)])
def test_a_call_between_renewals_moves_at_most_53_times_the_querys_bytes(name, least_speedup):
    shape, config = PRESETS[name], SparseConfig()
    ledgers = trace_calls(shape, config)
    assert 10 < ledgers["steady"].bytes / (2 * shape.heads * shape.tokens * shape.head_dim) <= 53
    assert speedup(shape, config, ledgers, 50) >= least_speedup


def test_an_operation_pays_for_its_inputs_and_outputs_and_for_a_copy_of_a_strided_input():
    tokens = torch.empty(1000, 1000, device="meta")
    with Ledger() as plain:
        tokens + 1
    with Ledger() as strided:
        tokens.T + 1
    assert (plain.bytes, strided.bytes) == (8e6, 16e6)
