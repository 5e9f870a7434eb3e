"""The repeated blocks of a pipeline's transformers: compiling them, and running only the first few."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sparse_dit.hosts.diffusers.attachment import denoisers
from sparse_dit.hosts.diffusers.families import family_of
from sparse_dit.text.errors import InputError


def _stacks(pipe: Any) -> list[tuple[torch.nn.Module, str, torch.nn.ModuleList]]:
    """(parent, name, list of blocks) of each stack that holds video self-attention."""
    stacks = []
    for transformer in denoisers(pipe):
        for path in dict.fromkeys(pattern.partition(".*")[0] for pattern in family_of(transformer).layers):
            parent, _, name = path.rpartition(".")
            owner = transformer.get_submodule(parent)
            if isinstance(stack := getattr(owner, name, None), torch.nn.ModuleList):
                stacks.append((owner, name, stack))
    return stacks


def compile_blocks(pipe: Any) -> None:
    """Compile each block in place. Blocks of one class share a graph, so this costs about one block's compilation."""
    # diffusers' own `compile_repeated_blocks` refuses models that do not list theirs, CogVideoX among them.
    blocks = [block for _, _, stack in _stacks(pipe) for block in stack]
    if not blocks:
        raise InputError(f"{type(pipe).__name__} has no repeated blocks to compile; leave out --compile")
    for block in blocks:
        block.compile(dynamic=False)


def compiled_graphs() -> int:
    """How many graphs torch.compile has made in this process."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@contextmanager
def first_blocks(pipe: Any, count: int | None) -> Iterator[float]:
    """Shorten every stack of blocks to its first `count`, which run the same kernels as the rest. None keeps all.

    Yields the share of the blocks that is kept.
    """
    stacks = _stacks(pipe) if count is not None else []
    lengths = [len(stack) for _, _, stack in stacks]
    try:
        for transformer, name, stack in stacks:
            setattr(transformer, name, stack[:count])
        yield sum(min(length, count) for length in lengths) / sum(lengths) if count and lengths else 1.0
    finally:
        for transformer, name, stack in stacks:
            setattr(transformer, name, stack)
