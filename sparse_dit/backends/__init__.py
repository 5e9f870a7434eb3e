"""The table of back ends, and the choice among them."""

import functools
import importlib
import logging
import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, cast

from torch import Tensor

from sparse_dit.backends.verification import (
    OPERATOR_ERRORS,
    Trial,
    Verdict,
    raise_if_out_of_memory,
    verify,
    verify_stand_ins,
)
from sparse_dit.core.backend import Backend, error_line
from sparse_dit.core.operator import BlockShape
from sparse_dit.text.errors import InputError

if TYPE_CHECKING:
    from sparse_dit.backends.ascend.adapter import AscendBackend

logger = logging.getLogger("sparse_dit")

TABLE = {
    "reference": "reference.ReferenceBackend",
    "torch": "portable.PortableBackend",
    "triton": "cuda.TritonBackend",
    "npu": "ascend.StockBackend",
    "blitz": "ascend.BlitzBackend",
    "mindie": "ascend.MindieBackend",
}
ASCEND = ("npu", "blitz", "mindie")
AUTO_ORDER = {"cuda": ("triton",), "npu": ASCEND}
"""What `auto` tries on each type of device, before `torch`."""
NO_OPERATOR = "no block-sparse operator of this NPU serves the call, and the torch back end is slower than dense there"


@functools.cache
def load(name: str) -> Backend:
    if name not in TABLE:
        raise InputError(f"backend is {name!r}: use 'auto' or one of {', '.join(TABLE)}")
    module, cls = TABLE[name].rsplit(".", 1)
    return getattr(importlib.import_module(f"{__name__}.{module}"), cls)()


def import_operators() -> None:
    """Import the Ascend operators' packages. CANN looks for their kernels only once, when a card is first used."""
    for name in ASCEND:
        load(name).missing()


def check_installed(name: str) -> None:
    """Raise if a named back end cannot run on this machine at all."""
    if name != "auto" and (reason := load(name).missing()):
        raise RuntimeError(f"backend {name!r} cannot run here: {reason}")


def choose(
    name: str, query: Tensor, block_shape: BlockShape | None, causal: bool = False, return_lse: bool = False
) -> tuple[Backend, tuple[str, ...]]:
    """The back end for a call, and why `auto` passed over others. A named back end never falls back."""
    if name != "auto":
        check_installed(name)
        if reason := load(name).refusal(query, block_shape, causal, return_lse):
            raise InputError(f"backend {name!r} cannot serve this call: {reason}. Use backend='auto' or 'torch'")
        return load(name), ()
    backend, notes = _auto(query, block_shape, causal, return_lse)
    _announce(backend.name, notes)
    return backend, notes


def at_precision(backend: Backend, query: Tensor, precision: str) -> tuple[Backend, str | None]:
    """The back end's form for a `precision` setting. If it has none: itself, and the text of a warning."""
    if precision == backend.precision:
        return backend, None
    eight_bit = backend.eight_bit(query)
    if isinstance(eight_bit, str):
        return backend, f"precision='8bit' is not used, and attention runs in the model's own precision: {eight_bit}"
    return eight_bit, None


def slower_than_dense(name: str, chosen: Backend, query: Tensor) -> str | None:
    """Why a method should run dense rather than on what `auto` chose. On an NPU, `torch` takes longer than FIAS."""
    if name == "auto" and chosen.name == "torch" and AUTO_ORDER.get(query.device.type) == ASCEND:
        return NO_OPERATOR
    return None


def least_break_even(query: Tensor) -> int:
    """The length below which `auto` leaves such heads to the model's own attention, whatever the method and the run."""
    if dense_backend("auto", query) is not None:
        return 0
    return _auto(query, None, False, False)[0].break_even(query, None)


def _auto(
    query: Tensor, block_shape: BlockShape | None, causal: bool, return_lse: bool
) -> tuple[Backend, tuple[str, ...]]:
    notes = []
    for candidate in AUTO_ORDER.get(query.device.type, ()):
        backend = load(candidate)
        reason = backend.missing() or backend.refusal(query, block_shape, causal, return_lse)
        if reason is None and candidate in ASCEND:
            verdict = _check(backend, query, block_shape, causal)
            problem = verdict.problem or (verdict.lse_problem if return_lse else None)
            reason = problem and f"it failed its check ({problem})"
        if reason is None:
            break
        notes.append(f"passed over {candidate}: {reason}")
    else:
        backend = load("torch")
    return backend, tuple(notes)


def dense_backend(name: str, query: Tensor) -> Backend | None:
    """The back end that takes this model's dense calls, or None to leave them to the model's own attention."""
    if name in ASCEND:
        return load(name)
    # On an NPU every back end's dense kernel is FIAS.
    return load("torch") if query.device.type == "npu" else None


def why_not_clustered(name: str, chosen: Backend, query: Tensor, block_shape: BlockShape | None) -> str | None:
    """Why the back end that `choose` gave for this `name` can serve only `pooled`; None if it can serve both."""
    if not chosen.has_lse:
        return f"clustered needs a log-sum-exp, and {chosen.name} returns none"
    if name == "auto" and chosen.name in ASCEND and (problem := _check(chosen, query, block_shape, False).lse_problem):
        return f"clustered needs a log-sum-exp, and {chosen.name} failed that check ({problem})"
    return None


def _check(backend: Backend, query: Tensor, block_shape: BlockShape | None, causal: bool) -> Verdict:
    trial = Trial(query.device, query.dtype, query.shape[3], block_shape or backend.block_shape, causal)
    return _verdict(backend, cast("AscendBackend", backend).operator(), trial)


@functools.lru_cache(maxsize=64)
def _verdict(backend: Backend, operator: Hashable, trial: Trial) -> Verdict:
    """An operator can be there without its kernel, or ignore its blocks. Each is tried once for each kind of call."""
    try:
        verdict = verify(backend, trial)
    except OPERATOR_ERRORS as error:
        raise_if_out_of_memory(error)
        return Verdict(math.inf, None, error_line(error))
    if verdict.problem or verdict.lse_problem or trial.causal or not backend.has_lse:
        return verdict
    try:
        return verdict._replace(lse_problem=verify_stand_ins(backend, trial))
    except OPERATOR_ERRORS as error:
        raise_if_out_of_memory(error)
        return verdict._replace(lse_problem=f"its attention over stand-ins raised {error_line(error)}")


@functools.cache
def _announce(name: str, notes: tuple[str, ...]) -> None:
    logger.log(logging.WARNING if notes else logging.INFO, "; ".join((f"auto chose the {name} back end", *notes)))
