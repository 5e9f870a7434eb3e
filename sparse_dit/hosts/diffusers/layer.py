"""One attached self-attention layer: hands its calls to the run that the pass belongs to."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dit.core.backend import Backend
from sparse_dit.core.inputs import autocast_inputs
from sparse_dit.core.layout import Layout
from sparse_dit.hosts.diffusers import ulysses
from sparse_dit.hosts.diffusers.forward import Forward
from sparse_dit.hosts.diffusers.generation import Generations
from sparse_dit.hosts.diffusers.progress import current_loop
from sparse_dit.runtime import engine, reasons
from sparse_dit.runtime.handles import new_handle
from sparse_dit.runtime.run import Place, pairs_in_call, refuse_graph_capture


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


class PassState(threading.local):
    """The pass that this thread is making through a transformer. All its layers share one."""

    def __init__(self) -> None:
        self.forward: Forward | None = None
        self.short_below = 0
        """Shorter sequences are sure to go to the model's own attention. Compiled code guards this value."""


class Layer:
    def __init__(
        self, module: torch.nn.Module, place: Place, state: PassState, generations: Generations, call_per_sample: bool
    ) -> None:
        self.module, self.place, self.state = module, place, state
        self._generations, self._call_per_sample = generations, call_per_sample
        self.traced_short = False
        """Set by compiled code that left a short call to the model. Dynamo replays no write to a thread's own state."""
        self.handle = new_handle(self)

    def attend(self, call: LayerCall) -> Tensor | None:
        """The call's output, or None to leave it to the model's own attention back end."""
        forward = self.state.forward
        if forward is None or forward.checkpointed:
            self.count_dense(reasons.NO_FORWARD if forward is None else reasons.GRADIENTS, call.number)
            return None
        if forward.left_to_model:
            forward.calls_left += 1
            return None
        refuse_graph_capture(call.query)
        run, shard = forward.run, call.as_for_sdpa()
        ranks = ulysses.ranks(*call.parallel.values()) if call.parallel else 1
        query, tokens = autocast_inputs(*[shard.query[:, :, :0]] * 3)[0], shard.key.shape[2] * ranks
        reason = run.dense_reason(query, tokens, self.place)
        dense_backend = run.dense_backend(query, tokens, call.backend is not None)
        is_first_call, forward.is_first_call = forward.is_first_call, False
        if reason is not None:
            pairs = pairs_in_call(shard.query, shard.key) * ranks
            self.count_dense(reason, call.number, pairs)
            if dense_backend is None:
                # The first call speaks for the pass, unless a later one may have a longer sequence.
                may_grow = self._call_per_sample or forward.family.doubles_video
                if is_first_call and reason != reasons.DENSE_LAYER and not may_grow:
                    forward.left_to_model = reason, pairs
                return None

        def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor | None:
            query, key, value = autocast_inputs(query, key, value)
            whole = shard._replace(query=query, key=key, value=value, mask=mask)
            output = self._attend_sparse(forward, whole) if reason is None else None
            return _attend_dense(forward, whole, dense_backend) if output is None else output

        # The exchange may also have been made before this call, by the processor itself.
        leading = forward.tokens_sharded_first if forward.ranks > 1 else 0
        in_order = ulysses.in_natural_order(attend, leading, forward.ranks)
        if call.dispatcher is None or ranks == 1:
            output = in_order(*shard[:4])
        else:
            output = ulysses.exchange(call.dispatcher, *shard[:5], call.parallel, in_order)
        return output.transpose(1, 2) if call.dispatcher is not None and output is not None else output

    def count_dense(self, reason: str, number: int = 0, pairs: int | None = None) -> None:
        forward = self.state.forward
        run = self._generations.current(current_loop()).run if forward is None else forward.run
        run.count_dense(reason, pairs, counted=self._counts(number))

    def _counts(self, number: int) -> bool:
        return number == 0 or not self._call_per_sample

    def _attend_sparse(self, forward: Forward, call: LayerCall) -> Tensor | None:
        """None if the call turns out to be dense after all."""
        batch, _, tokens, _ = call.query.shape
        layouts = forward.layouts(batch, tokens, call.mask)
        if isinstance(layouts, str) or not forward.run.skips_something(call.query, layouts):
            reason = layouts if isinstance(layouts, str) else reasons.NOTHING_SKIPPED
            self.count_dense(reason, call.number, pairs_in_call(call.query, call.key))
            return None
        first_row = call.number if self._call_per_sample else 0
        return forward.run.attend(
            *call[:3],
            layouts,
            call.scale,
            self.place,
            lambda: forward.samples(first_row, batch),
            counted=self._counts(call.number),
        )


def _attend_dense(forward: Forward, call: LayerCall, backend: Backend | None) -> Tensor | None:
    """Dense attention on the back end's own kernel, where it has one and the mask allows."""
    if backend is None:
        return None
    batch, _, tokens, _ = call.query.shape
    layouts = [Layout(tokens)] * batch if call.mask is None else forward.layouts(batch, tokens, call.mask)
    if isinstance(layouts, str):
        return None
    return engine.attend_dense(*call[:3], layouts, backend, call.scale)
