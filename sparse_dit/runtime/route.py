"""Settles what the settings leave open: the back end, the method, the block shape and the least length."""

import functools
import logging
from typing import NamedTuple

from torch import Tensor

from sparse_dit import backends
from sparse_dit.config import SparseConfig
from sparse_dit.core.backend import Backend
from sparse_dit.core.operator import BlockShape
from sparse_dit.text.errors import InputError


class Route(NamedTuple):
    """The settings that were left open, resolved for one kind of input."""

    backend: Backend
    method: str
    block_shape: BlockShape
    min_tokens: int
    notes: tuple[str, ...]
    """Why `auto` passed over other back ends, why the method is `pooled`, or what is slower than it could be."""
    dense_reason: str | None = None
    """Set where no sparse back end would beat dense attention. Every call then runs dense, for this reason."""
    precision_note: str | None = None
    """Why 8 bits were asked for and are not used."""
    unit_size: int | None = None
    """How many keys `clustered` chooses at a time. None for whole blocks, which a `block_shape` setting asks for."""


def skips_blocks(config: SparseConfig) -> bool:
    """Whether the settings ask for anything to be skipped. At sparsity 0, `top_p` still does."""
    return config.sparsity > 0 or config.top_p is not None


def resolve(query: Tensor, config: SparseConfig, sparse_steps: int = 1) -> Route:
    """`sparse_steps` is how many the run has: the more there are, the sooner ordering the tokens pays."""
    # `pooled` is far less faithful, so it runs only if it is named, or a back end that has nothing else is.
    is_auto = config.backend == "auto"
    needs_lse = config.method == "clustered" or (config.method is None and is_auto)
    backend, notes = backends.choose(config.backend, query, config.block_shape, return_lse=needs_lse)
    method = config.method or ("clustered" if backend.has_lse else "pooled")
    if config.max_error is not None and method == "pooled":
        raise InputError(
            f"max_error needs method='clustered', and backend {backend.name!r} returns no log-sum-exp for it. "
            "Use backend='auto', or unset max_error"
        )
    if config.method is None and method == "pooled":
        notes = (
            *notes,
            _announced(f"the method is pooled: clustered needs a log-sum-exp, and {backend.name} returns none"),
        )
    if is_auto:
        backend, trial_notes = backends.tried_on_card(backend, query, config.block_shape, method)
        notes = (*notes, *trial_notes)
    min_tokens = config.min_tokens
    if min_tokens is None:
        min_tokens = backend.break_even(query, max(sparse_steps, 1) if method == "clustered" else None)
    notes = (
        *notes,
        *filter(None, (backend.note(query), backend.stages(query).note if method == "clustered" else None)),
    )
    dense_reason = backends.slower_than_dense(config.backend, backend, query, config.block_shape)
    backend, precision_note = backends.at_precision(backend, query, config.precision, config.block_shape)
    block_shape = config.block_shape or backend.block_shape
    unit_size = None if config.block_shape else backend.unit_size
    return Route(backend, method, block_shape, min_tokens, notes, dense_reason, precision_note, unit_size)


@functools.cache
def _announced(note: str) -> str:
    logging.getLogger("sparse_dit").warning(note)
    return note
