"""The torch operations around an Ascend operator: none that the card lacks or runs slowly, and none that waits.

The calls run on meta tensors, which hold no values, so any reading of the device from the host raises.
"""

import pytest
import torch
from ascend.fakes import A5, FP8_OPERATOR, SPARSE_OPERATORS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sparse_dit import SparseConfig, backends
from sparse_dit.core.layout import Layout
from sparse_dit.methods.slot import Slot
from sparse_dit.runtime import engine
from sparse_dit.runtime.route import resolve

BANNED_PREFIXES = ("scatter", "nonzero", "masked_select", "unique", "_unique", "repeat_interleave", "linalg", "_linalg")
ALLOWED = {"linalg_vector_norm"}
BANNED = {"_local_scalar_dense", "cholesky", "bincount", "equal", "index_put", "index_put_"}
FLOAT32_ONLY = {"sort", "argsort", "topk", "kthvalue"}
NO_BFLOAT16 = {"cumsum", "gather", "logsumexp"}


class Audit(TorchDispatchMode):
    """Collects what is ruled out. Tables that the host builds and keeps to itself are not the card's concern."""

    def __init__(self):
        super().__init__()
        self.names, self.faults, self.largest = set(), set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given, made = ([x for x in tree_leaves(tree) if torch.is_tensor(x)] for tree in ((args, kwargs), result))
        if any(x.is_meta for x in given + made):
            name = func.overloadpacket.__name__
            self.names.add(name)
            self.faults |= {f"{name}: {fault}" for fault in faults(name, args, kwargs or {}, given, made)}
            self.largest = max(self.largest, *(x.untyped_storage().nbytes() for x in made), 0)
        return result


def faults(name, args, kwargs, given, made):
    first = given[0].dtype if given else None
    if name in BANNED or (name.startswith(BANNED_PREFIXES) and name not in ALLOWED):
        yield "unsupported, or waits for the device"
    if any(x.dtype == torch.float64 or x.is_complex() for x in given + made):
        yield "float64 or complex"
    if any(x.dtype == torch.uint16 for x in given):
        yield "uint16 input"
    if any(x.dtype == torch.uint16 for x in made) and (name, first) != ("_to_copy", torch.int32):
        yield "uint16 other than by a cast of int32"
    if name in FLOAT32_ONLY and first != torch.float32:
        yield first
    if name == "topk" and not kwargs.get("sorted", args[4] if len(args) > 4 else True):
        yield "unsorted"
    if name in NO_BFLOAT16 and first == torch.bfloat16:
        yield first
    if name.startswith("masked_fill") and first not in (torch.float16, torch.float32, torch.int64, torch.bool):
        yield first
    if name == "index" and any(x.dtype == torch.bool for x in given[1:]):
        yield "indexing by a mask waits for the device"
    from_host = any(x.device.type == "cpu" and x.ndim for x in given)
    if from_host and not (name == "_to_copy" and kwargs.get("non_blocking")):
        yield "a blocking copy from the host"


def audit(layout, calls=1, **settings):
    """A call with grouped heads; further ones reuse its order, then renew it."""
    query, key = (torch.empty(1, n, layout.tokens, 128, dtype=torch.bfloat16, device="meta") for n in (2, 1))
    config, slot = SparseConfig(**settings), Slot()
    with Audit() as seen:
        for call in range(calls):
            slot.stale = call == 2
            engine.attend(query, key, key, [layout], config, resolve(query, config), slots=[slot])
    return seen


@pytest.mark.parametrize(
    ("backend", "method", "settings"),
    [
        ("npu", "clustered", {}),
        ("npu", "pooled", {"top_p": 0.9}),
        ("blitz", "clustered", {"top_p": 0.9, "dense_frame_rows": True}),
        ("blitz", "pooled", {}),
        ("mindie", "pooled", {"dense_frame_rows": True}),
    ],
    ids=str,
)
def test_a_sparse_call_uses_nothing_that_is_ruled_out(card, backend, method, settings):
    layout = Layout(16 * 20 * 20 + 40, (16, 20, 20), padding=((6420, 6440),))
    seen = audit(layout, calls=3, sparsity=0.5, backend=backend, method=method, **settings)
    assert seen.faults == set()
    assert "sort" in seen.names
    assert SPARSE_OPERATORS[backend] in card.operators()


def test_nor_does_rounding_to_8_bits(card):
    card.soc_version, query = A5, torch.empty(1, 2, 1000, 128, dtype=torch.bfloat16, device="meta")
    backend, mask = backends.load("npu").eight_bit(query), query.new_empty(1, 2, 8, 4, dtype=torch.bool)
    with Audit() as seen:
        backend.attend(query, query[:, :1], query[:, :1], mask, (128, 256), 0.1, return_lse=True)
        backend.dense(query, query, query, 0.1)
    assert (seen.faults, card.operators()) == (set(), [FP8_OPERATOR] * 2)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.int().sort(),
        lambda x: x.bfloat16().cumsum(0),
        lambda x: x.scatter(0, x.long(), 1.0),
        lambda x: x.double(),
        lambda x: torch.linalg.cholesky(x),
        lambda x: x.int().to(torch.uint16).clone(),
        lambda x: x.topk(1, sorted=False),
        lambda x: torch.ones(2).to(x.device),
    ],
)
def test_the_audit_sees_what_is_ruled_out(operation):
    with Audit() as seen:
        operation(torch.empty(2, 2, device="meta"))
    assert seen.faults


def test_no_temporary_grows_with_the_square_of_the_length(card):
    layout = Layout(21 * 30 * 52, (21, 30, 52))
    twice = Layout(2 * layout.tokens, (42, 30, 52))
    short, long = (audit(each, backend="npu", method="clustered").largest for each in (layout, twice))
    assert long <= 2.2 * short
    assert long <= 4 * (2 * twice.tokens * 128 * 4), "more than four float32 copies of the query"
