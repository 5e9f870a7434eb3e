"""The boundary with torch.compile: an attention call is one opaque operator, which chooses dense or sparse as it runs.

Choosing in traced code would double the number of graphs.
"""

import secrets
import weakref
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from sparse_dit.core.inputs import traced_autocast
from sparse_dit.text.errors import InputError


class CompiledCall(NamedTuple):
    """A call as the operator hands it to its owner, who also chose what the last three fields mean."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    scale: float | None
    tokens_first: bool
    """The tensors are [batch, tokens, heads, head_dim], not [batch, heads, tokens, head_dim]."""
    tensor: Tensor | None
    numbers: list[int]
    text: str


class Owner(Protocol):
    def attend_compiled(self, call: CompiledCall) -> Tensor:
        """The output, in the layout of the inputs."""

    def count_dense(self, reason: str, number: int) -> None:
        """Count a call that the graph itself makes dense."""


_OWNERS: "weakref.WeakValueDictionary[int, Owner]" = weakref.WeakValueDictionary()


def new_handle(owner: Owner) -> Tensor:
    """A tensor that names `owner`. With an int, torch.compile would build a graph for each value."""
    # Random, so that a graph from another process cannot reach an owner in this one.
    number = secrets.randbits(62)
    _OWNERS[number] = owner
    return torch.tensor(number, device="cpu")


def attend(handle: Tensor, call: CompiledCall) -> Tensor:
    """For traced code: the call's output, made by the handle's owner when the graph runs."""
    query, key, value = traced_autocast(call.query, call.key, call.value)
    output = torch.ops.sparse_dit.attention(
        handle, query, key, value, call.mask, call.scale, call.tokens_first, call.tensor, call.numbers, call.text
    )
    return output if call.tokens_first else output.transpose(1, 2)


def refuse_export() -> None:
    if getattr(torch.compiler, "is_exporting", bool)():
        raise InputError(
            "sparse attention cannot be exported, because it chooses its blocks in Python as the run goes. "
            "Export the model without it, or use torch.compile"
        )


def _owner_of(handle: Tensor) -> Owner:
    if (owner := _OWNERS.get(int(handle))) is None:
        raise InputError("this graph was built for a sparse attention that no longer exists: compile the model again")
    return owner


def _attention(handle: Tensor, *fields: Any) -> Tensor:
    call = CompiledCall(*fields)
    output = _owner_of(handle).attend_compiled(call)
    return (output if call.tokens_first else output.transpose(1, 2)).contiguous()


def _attention_shape(handle: Tensor, *fields: Any) -> Tensor:
    refuse_export()
    call = CompiledCall(*fields)
    batch, tokens, heads, _ = (call.query if call.tokens_first else call.query.transpose(1, 2)).shape
    return call.query.new_empty(batch, tokens, heads, call.value.shape[-1])


# The tag, where torch has it, makes Inductor leave an operator out of its CUDA graphs.
_TAGS = tuple(getattr(torch.Tag, name) for name in ("cudagraph_unsafe",) if hasattr(torch.Tag, name))
_LIBRARY = torch.library.Library("sparse_dit", "DEF")
_LIBRARY.define(
    "attention(Tensor handle, Tensor query, Tensor key, Tensor value, Tensor? mask, float? scale, bool tokens_first, "
    "Tensor? tensor, SymInt[] numbers, str text) -> Tensor",
    tags=_TAGS,
)
_LIBRARY.impl("attention", _attention, "CompositeExplicitAutograd")
torch.library.register_fake("sparse_dit::attention", _attention_shape, lib=_LIBRARY)

# Declared as writing to the handle, or the compiler would drop a call that returns nothing.
_LIBRARY.define("count_dense(Tensor(a!) handle, str reason, int number) -> ()", tags=_TAGS)
_LIBRARY.impl("count_dense", lambda handle, *rest: _owner_of(handle).count_dense(*rest), "CPU")
torch.library.register_fake("sparse_dit::count_dense", lambda *_: refuse_export(), lib=_LIBRARY)
