"""One attached self-attention layer: translates its calls for the pass that they belong to."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dit.hosts.diffusers import ulysses
from sparse_dit.hosts.diffusers.inputs import Inputs
from sparse_dit.hosts.diffusers.sources import stock_attention
from sparse_dit.runtime import reasons
from sparse_dit.runtime.compiled import CompiledCall, new_handle
from sparse_dit.runtime.passes import Attend, Details, Pass, Place, Shards
from sparse_dit.runtime.run import Run


class LayerCall(NamedTuple):
    """One attention call, with its tensors as the processor passed them."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    scale: float | None
    number: int
    """How many came before it in the same call of the layer."""
    dispatcher: Callable[..., Tensor] | None
    """What it was made to, with [batch, tokens, heads, head_dim]. None for SDPA."""
    backend: Any
    """The dispatcher's back end, if the user has chosen one."""
    parallel: dict[str, Any]
    """The dispatcher's keyword for context parallelism and its value, if it was given one."""

    def as_for_sdpa(self) -> "LayerCall":
        """The same call with [batch, heads, tokens, head_dim] views and a four-dimensional key mask."""
        if self.dispatcher is None:
            return self
        mask = self.mask
        if mask is not None and mask.shape == self.key.shape[:2]:
            mask = mask[:, None, None]
        query, key, value = (tensor.transpose(1, 2) for tensor in self[:3])
        return self._replace(query=query, key=key, value=value, mask=mask)


class CurrentPass:
    """The runtime's pass, with what the layers need to translate their calls for it."""

    def __init__(self, pass_: Pass, inputs: Inputs, ranks: int, checkpointed: bool) -> None:
        self.pass_, self.inputs = pass_, inputs
        self.ranks = ranks
        """How many processes share the sequence."""
        self.checkpointed = checkpointed
        """Whether the backward pass will run its blocks again, which must then give the same values."""
        self.reached: set[Layer] = set()
        self.calls_left = 0
        """Those that went straight to the model's own attention. They are counted together when the pass ends."""
        self.forecast: Any = None
        """The output to give in place of running the transformer."""
        self._may_grow = inputs.family.call_per_sample or inputs.family.doubles_video

    def leave_to_model(self, layer: "Layer") -> bool:
        """Whether the pass's first call has spoken for this one. It has not if later calls may be longer."""
        self.reached.add(layer)
        is_left = self.pass_.all_dense is not None and not self._may_grow
        self.calls_left += is_left
        return is_left


class PassState(threading.local):
    """The pass that this thread is making through a transformer. All its layers share one."""

    def __init__(self) -> None:
        self.current: CurrentPass | None = None
        self.short_below = 0
        """Shorter sequences are sure to go to the model's own attention. Compiled code guards this value."""


class Layer:
    def __init__(
        self, module: torch.nn.Module, place: Place, state: PassState, find_run: Callable[[], Run], per_row: bool
    ) -> None:
        """`find_run` serves calls made outside any pass. `per_row` says that each batch row has a call of its own."""
        self.module, self.place, self.state = module, place, state
        self._find_run, self._per_row = find_run, per_row
        self.traced_short = False
        """Set by compiled code that left a short call to the model. Dynamo replays no write to a thread's own state."""
        self.handle = new_handle(self)

    def attend(self, call: LayerCall) -> Tensor | None:
        """The call's output, or None to leave it to the model's own attention back end."""
        current = self.state.current
        if current is None or current.checkpointed:
            self.count_dense(reasons.NO_FORWARD if current is None else reasons.GRADIENTS, call.number)
            return None
        if current.leave_to_model(self):
            return None
        shard, row = call.as_for_sdpa(), call.number if self._per_row else None
        shards = _shards(shard, current) if call.parallel or current.ranks > 1 else None
        details = Details(current.inputs.layouts, shard.mask, call.scale, call.backend is not None, row, shards)
        output = current.pass_.attend(*shard[:3], self.place, details)
        return output.transpose(1, 2) if call.dispatcher is not None and output is not None else output

    def attend_compiled(self, call: CompiledCall) -> Tensor:
        (number, enable_gqa), (source, backend, keyword) = call.numbers, call.text.split(" ")
        stock = stock_attention(source)
        parallel = {keyword: getattr(self.module.processor, f"_{keyword}")} if keyword else {}
        output = self.attend(
            LayerCall(*call[:5], number, stock if call.tokens_first else None, backend or None, parallel)
        )
        if output is not None:
            return output
        options = {"scale": call.scale, "backend": backend or None, "enable_gqa": bool(enable_gqa) or None, **parallel}
        given = {name: option for name, option in options.items() if option is not None}
        return stock(*call[:3], attn_mask=call.mask, **given)

    def count_dense(self, reason: str, number: int) -> None:
        current = self.state.current
        if current is not None:
            current.reached.add(self)
        run = self._find_run() if current is None else current.pass_.run
        run.count_dense(reason, counted=number == 0 or not self._per_row)


def _shards(shard: LayerCall, current: CurrentPass) -> Shards:
    ranks = ulysses.ranks(*shard.parallel.values()) if shard.parallel else 1

    def on_whole(attend: Attend) -> Tensor | None:
        # The exchange may also have been made before this call, by the processor itself.
        leading = current.inputs.tokens_sharded_first if current.ranks > 1 else 0
        in_order = ulysses.in_natural_order(attend, leading, current.ranks)
        if shard.dispatcher is None or ranks == 1:
            return in_order(*shard[:4])
        return ulysses.exchange(shard.dispatcher, *shard[:5], shard.parallel, in_order)

    return Shards(ranks, on_whole)
