"""A call that replays an earlier call's launches gives what it would have given by itself."""

import ctypes
from unittest import mock

import pytest
import torch
from scenes import clumped

from sparse_dit import sparse_attention

pytest.importorskip("triton")

from sparse_dit.backends.triton import replay
from sparse_dit.backends.triton.jit import Kernel, intercepting
from sparse_dit.backends.triton.windows import gather_windows

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Interpreted:
    """Plays a compiled kernel, which takes addresses where its first launch took tensors."""

    def __init__(self, kernel, arguments, named):
        self.jitted = kernel.jitted
        self.first = *arguments, *(named[name] for name in kernel.jitted.arg_names[len(arguments) :])

    def __getitem__(self, grid):
        return lambda *arguments, stream: self.jitted[grid](*as_tensors(arguments, self.first))


def as_tensors(argument, first):
    if isinstance(first, tuple):
        return getattr(first, "_make", tuple)(map(as_tensors, argument, first))
    if torch.is_tensor(first) and isinstance(argument, int):
        return torch.frombuffer((ctypes.c_char * 4).from_address(argument), dtype=first.dtype)
    return argument


@pytest.fixture
def through_triton(monkeypatch):
    """The kernels that were launched by way of Triton's own choice, and not replayed."""
    launched, launch = [], Kernel.launch

    def counted(kernel, grid, *arguments, **named):
        launched.append(kernel.jitted.fn.__name__)
        compiled = launch(kernel, grid, *arguments, **named)
        return compiled if DEVICE == "cuda" else Interpreted(kernel, arguments, named)

    monkeypatch.setattr(Kernel, "launch", counted)
    if DEVICE == "cpu":
        monkeypatch.setattr(replay, "interpreting", lambda: False)
        monkeypatch.setattr(replay, "triton", mock.Mock())
        monkeypatch.setattr("sparse_dit.methods.probing.PROBES", 1)
        monkeypatch.setattr("sparse_dit.methods.bounding.PROBES", 2)
    return launched


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "8bit"},
        {"precision": "8bit", "sparsity": 0},
        {"max_error": 1},
        pytest.param({"precision": "8bit", "max_error": 0.3, "sparsity": 0.9}, marks=pytest.mark.cuda),
        pytest.param({"precision": "8bit", "method": "pooled"}, marks=pytest.mark.cuda),
    ],
    ids=str,
)
def test_a_replayed_call_changes_no_bit(through_triton, settings):
    tokens, heads = (5000, 3) if DEVICE == "cuda" else (256, 1)

    def attend(seed):
        inputs = (each.to(DEVICE, torch.float16) for each in clumped(tokens, heads, seed=seed))
        return sparse_attention(*inputs, backend="triton", min_tokens=0, **settings)

    attend(seed=0)
    through_triton.clear()
    replayed = attend(seed=1)
    assert not {"_gather_queries", "_to_int8", "find_directions", "_merge_groups"} & set(through_triton)
    with intercepting(Kernel.launch):
        assert torch.equal(replayed, attend(seed=1))


def test_other_types_strides_alignments_settings_and_sharing_each_have_their_own_plan(through_triton):
    @replay.replayed
    def copy_both(sources, index, window, targets):
        for source, target in zip(sources, targets, strict=True):
            gather_windows(source, index, window, target, replay.scratch(source, 2, 128 // window, 64))

    generator = torch.Generator().manual_seed(0)

    def kinds():
        first, second = (torch.randn(2, 2, 128, 64, generator=generator).to(DEVICE) for _ in range(2))
        index = torch.rand(2, 129, generator=generator).argsort().int().clamp(max=127).to(DEVICE)
        yield (first[0], first[0]), index[:, :128], 64
        yield (first[0], first[1]), index[:, :128], 64
        yield (first[0], second[0]), index[:, :128], 64
        yield (first[0], second[0]), index[:, :128], 32
        yield (first[0], second[0]), index[:, 1:], 64
        yield (first[0], second[:, 0]), index[:, :128], 64
        yield (first[0].half(), second[0].half()), index[:, :128], 64

    for launches in (2, 0):
        for sources, index, window in kinds():
            targets = tuple(source.new_zeros(2, 128, 64) for source in sources)
            through_triton.clear()
            copy_both(sources, index, window, targets)
            assert len(through_triton) == launches
            for source, target in zip(sources, targets, strict=True):
                assert torch.equal(target, source.take_along_dim(index.long()[..., None], 1))
