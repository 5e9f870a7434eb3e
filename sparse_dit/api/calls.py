"""Translates one call of the public interface for a pass, and makes it dense where the pass leaves it to us."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit import backends
from sparse_dit.api.arguments import Arguments, Dense, checked_names, checked_place, make_layouts
from sparse_dit.core.operator import torch_sdpa
from sparse_dit.runtime import engine
from sparse_dit.runtime.passes import Details
from sparse_dit.runtime.run import Run
from sparse_dit.runtime.samples import PROJECTIONS, Rows
from sparse_dit.runtime.sketch import sketch_projections
from sparse_dit.runtime.unmarked import UnmarkedPasses


def attend_in_run(run: Run, query: Tensor, key: Tensor, value: Tensor, given: Arguments) -> Tensor:
    """The inputs are checked, and have their heads first. The output is in the caller's layout."""
    if given.mask is not None and given.lengths is not None:
        raise ValueError("mask and lengths both say which tokens are padding: pass only one")
    layouts = make_layouts(query, key, given.grid, given.video_start, given.lengths)
    place, names = checked_place(given, run.config), checked_names(given.samples, len(query))

    def describe() -> Rows:
        # Names are taken on trust only where no other request's call can come.
        if run.total is None or (run.is_declared and given.samples is not None):
            return Rows(given.transformer, names, None, PROJECTIONS)
        start, tokens = layouts[0].video_start, min(layout.video_tokens for layout in layouts)
        kind = given.transformer, place, layouts[0].grid, tokens, query.shape[1], key.shape[2] == query.shape[2]
        return Rows((kind, key.shape[3]), names, sketch_projections(query, key, value, start, tokens), PROJECTIONS)

    def attend_dense() -> Tensor:
        if given.dense is None and given.mask is not None:
            return torch_sdpa(
                query, key, value, given.mask, scale=given.scale, enable_gqa=query.shape[1] != key.shape[1]
            )
        kernel = backends.load("torch") if given.dense is None else _HostKernel(given.dense, given.layout)
        return engine.attend_dense(query, key, value, layouts, kernel, given.scale)

    passes = UnmarkedPasses.of(run)
    details = Details(lambda *_: passes.padded(layouts, given.mask), given.mask, given.scale, given.dense is not None)
    output = passes.attend(run, (query, key, value), given.transformer, place, details, names, describe, attend_dense)
    return _swapped(output, given.layout)


def attend_with_gradients(query: Tensor, key: Tensor, value: Tensor, given: Arguments) -> Tensor:
    """Dense attention that autograd can follow, on inputs in the caller's layout."""
    if given.dense is not None and given.lengths is None:
        return given.dense(query, key, value)
    query, key, value = (_swapped(each, given.layout) for each in (query, key, value))
    real = None
    if given.lengths is not None:
        stops = torch.as_tensor(given.lengths, device=key.device)[:, None, None, None]
        real = torch.arange(key.shape[2], device=key.device) < stops
    mask, grouped = given.mask if real is None else real, query.shape[1] != key.shape[1]
    output = torch_sdpa(query, key, value, mask, scale=given.scale, enable_gqa=grouped)
    return _swapped(output if real is None else output * real.mT, given.layout)


class _HostKernel(NamedTuple):
    function: Dense
    layout: str

    def dense(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query, key, value = (_swapped(each, self.layout) for each in (query, key, value))
        output = self.function(query, key, value)
        if getattr(output, "shape", None) != query.shape:
            found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise ValueError(f"dense returned {found}: return a tensor shaped as its query, {list(query.shape)}")
        return _swapped(output, self.layout)


def _swapped(tensor: Tensor, layout: str) -> Tensor:
    """From the caller's layout to ours, or back."""
    return tensor.transpose(1, 2) if layout == "bshd" else tensor
