"""Settles what the settings leave open: the back end, the method, the block shape and the least length."""

from typing import NamedTuple

from torch import Tensor

from sparse_dit import backends
from sparse_dit.config import SparseConfig
from sparse_dit.core.backend import Backend
from sparse_dit.core.operator import BlockShape


class Route(NamedTuple):
    """The settings that were left open, resolved for one kind of input."""

    backend: Backend
    method: str
    block_shape: BlockShape
    min_tokens: int
    notes: tuple[str, ...]
    """Why `auto` passed over other back ends, or the method became `pooled`."""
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
    if config.max_error is not None:
        config = config.replace(method="clustered")
    backend, notes = backends.choose(config.backend, query, config.block_shape, return_lse=config.method == "clustered")
    steps, method = max(sparse_steps, 1), config.method or "clustered"
    if config.method is None and (
        reason := backends.why_not_clustered(config.backend, backend, query, config.block_shape)
    ):
        method, notes = "pooled", (*notes, f"the method is pooled: {reason}")
    elif config.method is None and config.min_tokens is None and backend.pooled_when_short:
        least = backend.break_even(query, steps)
        if backend.break_even(query, None) <= query.shape[2] < least:
            reason = f"over {steps} sparse steps, clustered is estimated to gain nothing below {least} tokens"
            method, notes = "pooled", (*notes, f"the method is pooled: {reason}")
    min_tokens = config.min_tokens
    if min_tokens is None:
        min_tokens = backend.break_even(query, steps if method == "clustered" else None)
    if method == "clustered" and (note := backend.stages(query).note):
        notes = (*notes, note)
    dense_reason = backends.slower_than_dense(config.backend, backend, query)
    backend, precision_note = backends.at_precision(backend, query, config.precision)
    block_shape = config.block_shape or backend.block_shape
    unit_size = None if config.block_shape else backend.unit_size
    return Route(backend, method, block_shape, min_tokens, notes, dense_reason, precision_note, unit_size)
