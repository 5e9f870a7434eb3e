import json
import mmap
import types

import pytest
import torch

from sparse_dit.tools.measuring import timing
from sparse_dit.tools.output.environment import describe, environment


class QueuedDevice:
    """An accelerator on which time passes only when it is waited for."""

    def __init__(self):
        self.now = self.queued = 0.0
        self.allocated = self.peak = 0

    def synchronize(self, device=None):
        self.now, self.queued = self.now + self.queued, 0.0

    def reset_peak_memory_stats(self, device):
        self.peak = self.allocated

    def memory_allocated(self, device):
        return self.allocated

    def max_memory_allocated(self, device):
        return self.peak


@pytest.fixture
def card(monkeypatch):
    card = QueuedDevice()
    monkeypatch.setattr(timing, "torch", types.SimpleNamespace(device=device_named, cuda=card, npu=card, mps=card))
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: card.now))
    return card


def device_named(name):
    return types.SimpleNamespace(type=name) if isinstance(name, str) else name


@pytest.mark.parametrize("device", ["cuda", "npu", "mps"])
def test_queued_work_is_counted_and_warm_up_is_not(card, device):
    costs = iter([50, 1, 1, 2, 2, 6, 6])

    def launch():
        card.queued += next(costs)

    result = timing.measure(launch, device, warmup=1, repeats=3, calls=2)
    assert result.to_dict() == {"median_s": 2, "spread": 2.5, "samples_s": [1, 2, 6]}


def test_one_sample_has_no_spread():
    assert timing.Timing((1.0,)).spread is None


@pytest.mark.parametrize("device", ["cuda", "npu"])
def test_an_earlier_peak_is_forgotten(card, device):
    card.allocated, card.peak = 10, 99
    with timing.peak_memory(device) as use:
        card.peak = max(card.peak, 30)
    assert (use.start_bytes, use.peak_bytes) == (10, 30)


def test_cpu_memory_is_seen():
    with timing.peak_memory("cpu") as use:
        # Mapped afresh: the allocator could serve a tensor from pages that earlier tests left resident.
        held = torch.frombuffer(mmap.mmap(-1, 2**27), dtype=torch.uint8).fill_(1)
    assert use.peak_bytes - use.start_bytes > held.nbytes / 2


def test_the_environment_is_plain_data():
    record = json.loads(json.dumps(environment("cpu")))
    assert record["versions"]["torch"] == torch.__version__
    assert record["device_name"] in describe(record)
