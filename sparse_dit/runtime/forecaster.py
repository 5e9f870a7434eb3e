"""The past outputs of each transformer, sample and guidance branch, from which its skipped passes are forecast."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree

from sparse_dit.cache.forecast import History, Step
from sparse_dit.runtime.schedule import Schedule


class Branch(NamedTuple):
    name: Hashable
    """The caller's name for it, or that of its transformer."""
    tracks: tuple[int, ...] = ()
    """The numbers of its rows' tracks, where it was recognised by its values."""


@dataclass(frozen=True)
class OnOwnLevels:
    """In an output, a tensor that is denoised on other noise levels than the run's, as sound may be."""

    velocity: Tensor
    sigmas: tuple[float, ...]


class _Past:
    """A history for each tensor of an output, which may be a tuple, a list or a dict of them."""

    def __init__(self, form: Hashable, structure: Any, leaves: list[Any]) -> None:
        self.form, self.structure = form, structure
        self.dtypes = [None if leaf is None else _tensor(leaf).dtype for leaf in leaves]
        self._own_levels = [leaf.sigmas if isinstance(leaf, OnOwnLevels) else None for leaf in leaves]
        self.histories = [History() for _ in leaves]
        self.step = -1
        """The latest that it was computed or forecast in."""

    def advance(self, index: int, schedule: Schedule) -> list[Step]:
        """Go on to a step. Returns it as each tensor takes it."""
        self.step, levels = index, [own or schedule.noise_levels for own in self._own_levels]
        return [Step(each[index], each[index + 1] - each[index]) for each in levels]


class Forecaster:
    def __init__(self) -> None:
        self._pasts: dict[Branch, _Past] = {}

    def has_seen(self, branch: Branch, index: int) -> bool:
        return branch in self._pasts and self._pasts[branch].step == index

    def forecast(self, branch: Branch, index: int, schedule: Schedule) -> Any:
        """The output of a skipped step, or None unless the branch has come through every step up to it."""
        past = self._pasts.get(branch)
        if past is None or past.step != index - 1:
            return None
        parts = list(zip(past.histories, past.dtypes, strict=True))
        if not all(history.can_forecast for history, dtype in parts if dtype):
            return None
        steps = past.advance(index, schedule)
        leaves = [
            dtype and history.forecast(step).to(dtype) for (history, dtype), step in zip(parts, steps, strict=True)
        ]
        return _pytree.tree_unflatten(leaves, past.structure)

    def record(self, branch: Branch, index: int, schedule: Schedule, output: Any) -> Any:
        """The output to use for a computed step: `output` itself, unless skipped steps have left a debt."""
        given, structure = _pytree.tree_flatten(output)
        leaves = list(map(_tensor, given))
        form = tuple(None if leaf is None else (leaf.shape, leaf.dtype, leaf.device) for leaf in leaves)
        past = self._pasts.get(branch)
        if past is None or past.step != index - 1 or (past.form, past.structure) != (form, structure):
            past = self._pasts[branch] = _Past(form, structure, given)
        repay = schedule.sigmas is not None
        parts = zip(past.histories, past.advance(index, schedule), leaves, strict=True)
        repaid = [None if leaf is None else history.record(step, leaf, repay) for history, step, leaf in parts]
        if index + 1 == schedule.total:
            del self._pasts[branch]
        if all(each is None for each in repaid):
            return output
        leaves = [each if each is None else each.to(leaf.dtype) for each, leaf in zip(repaid, leaves, strict=True)]
        return _pytree.tree_unflatten(leaves, structure)

    def drop(self, unwanted: Callable[[Branch], bool]) -> None:
        self._pasts = {branch: past for branch, past in self._pasts.items() if not unwanted(branch)}


def why_not_forecast(output: Any) -> str | None:
    """Why such an output cannot be forecast, or None if it can."""
    leaves = [_tensor(leaf) for leaf in _pytree.tree_leaves(output) if leaf is not None]
    if not leaves or not all(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in leaves):
        return "a pass returns something other than floating-point tensors"
    if torch.is_grad_enabled() and any(leaf.requires_grad for leaf in leaves):
        return "the passes need gradients; for inference, run under torch.no_grad()"
    return None


def _tensor(leaf: Any) -> Any:
    return leaf.velocity if isinstance(leaf, OnOwnLevels) else leaf
