"""The table of back ends, and the choice among them."""

import functools
import importlib
import logging
import math
from collections.abc import Hashable

from torch import Tensor

from sparse_dit.backends.ascend import runtime
from sparse_dit.backends.ascend.adapter import AscendBackend, variant
from sparse_dit.backends.ascend.dense import FUSION
from sparse_dit.backends.ascend.fp8 import Fp8Backend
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
ONLY_POOLED = (
    "no operator of this NPU gives the log-sum-exp that clustered needs. method='pooled' runs without one, "
    "and is far less faithful"
)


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
    runtime.function(*Fp8Backend.source)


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


def at_precision(
    backend: Backend, query: Tensor, precision: str, block_shape: BlockShape | None = None
) -> tuple[Backend, str | None]:
    """The back end's form for a `precision` setting. If it has none: itself, and the text of a warning."""
    if precision == backend.precision:
        return backend, None
    eight_bit = backend.eight_bit(query)
    if isinstance(eight_bit, AscendBackend):
        eight_bit = (
            eight_bit.refusal(query, block_shape) or _failure(eight_bit, query, None, return_lse=True) or eight_bit
        )
    if isinstance(eight_bit, str):
        return backend, f"precision='8bit' is not used, and attention runs in the model's own precision: {eight_bit}"
    return eight_bit, None


def slower_than_dense(name: str, chosen: Backend, query: Tensor, block_shape: BlockShape | None) -> str | None:
    """Why a method should run dense rather than on what `auto` chose. Only on a CPU does `torch` beat dense."""
    if name != "auto" or chosen.name != "torch":
        return None
    without_lse, notes = _auto(query, block_shape, False, False)
    if AUTO_ORDER.get(query.device.type) == ASCEND:
        return NO_OPERATOR if without_lse.name == "torch" else ONLY_POOLED
    if query.device.type in ("cpu", "meta"):
        return None
    reason = f"no fast sparse kernel serves this {query.device.type} device, and backend='torch' is slower than dense"
    return "; ".join((reason, *notes))


def least_break_even(query: Tensor) -> int:
    """The length below which `auto` leaves such heads to the model's own attention, whatever the method and the run."""
    if dense_backend("auto", query) is not None:
        return 0
    return _auto(query, None, False, False)[0].break_even(query, None)


def _auto(
    query: Tensor, block_shape: BlockShape | None, causal: bool, return_lse: bool
) -> tuple[Backend, tuple[str, ...]]:
    notes: list[str] = []
    for candidate in AUTO_ORDER.get(query.device.type, ()):
        backend = load(candidate)
        reason = backend.missing() or backend.refusal(query, block_shape, causal, return_lse)
        if reason is None and isinstance(backend, AscendBackend):
            reason = _failure(backend, query, block_shape, causal, return_lse)
        if reason is None:
            return backend, tuple(notes)
        notes.append(f"passed over {candidate}: {reason}")
    return load("torch"), tuple(notes)


def tried_on_card(
    backend: Backend, query: Tensor, block_shape: BlockShape | None, method: str
) -> tuple[Backend, tuple[str, ...]]:
    """The best form of what `auto` chose that passes its trials, with a note if the stand-ins are the plain ones."""
    if not isinstance(backend, AscendBackend):
        return backend, ()
    needs_lse = method == "clustered"
    form = backend.best_form(lambda form, shape: not _failure(form, query, shape or block_shape, return_lse=needs_lse))
    operator = runtime.function("torch_npu", FUSION)
    if needs_lse and (problem := _stand_ins_problem(backend, operator, _trial(backend, query, block_shape, False))):
        return variant(form, fused_stand_ins=False), (f"the stand-ins are computed in plain torch: {problem}",)
    return form, ()


def dense_backend(name: str, query: Tensor) -> Backend | None:
    """The back end that takes this model's dense calls, or None to leave them to the model's own attention."""
    if name in ASCEND:
        return load(name)
    # On an NPU every back end's dense kernel is FIAS.
    return load("torch") if query.device.type == "npu" else None


def _trial(backend: Backend, query: Tensor, block_shape: BlockShape | None, causal: bool) -> Trial:
    return Trial(query.device, query.dtype, query.shape[3], block_shape or backend.block_shape, causal)


def _failure(
    backend: AscendBackend, query: Tensor, shape: BlockShape | None, causal: bool = False, return_lse: bool = False
) -> str | None:
    verdict = _verdict(backend, backend.operator(), _trial(backend, query, shape, causal))
    problem = verdict.problem or (verdict.lse_problem if return_lse else None)
    return problem and f"it failed its check ({problem})"


@functools.lru_cache(maxsize=64)
def _verdict(backend: Backend, operator: Hashable, trial: Trial) -> Verdict:
    """An operator can be there without its kernel, or ignore its blocks. Each is tried once for each kind of call."""
    try:
        return verify(backend, trial)
    except OPERATOR_ERRORS as error:
        raise_if_out_of_memory(error)
        return Verdict(math.inf, None, error_line(error))


@functools.lru_cache(maxsize=64)
def _stand_ins_problem(backend: Backend, operator: Hashable, trial: Trial) -> str | None:
    """Their operator is promised only on Huawei's training products."""
    return verify_stand_ins(backend, trial)


@functools.cache
def _announce(name: str, notes: tuple[str, ...]) -> None:
    logger.log(logging.WARNING if notes else logging.INFO, "; ".join((f"auto chose the {name} back end", *notes)))
