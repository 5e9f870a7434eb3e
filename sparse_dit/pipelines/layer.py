"""One attached self-attention layer: decides whether a call is dense or sparse, runs it and counts it."""

import itertools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dit.core.inputs import autocast_inputs
from sparse_dit.core.layout import Layout
from sparse_dit.pipelines import ulysses
from sparse_dit.pipelines.forward import UNKNOWN_LAYOUT, UNSUPPORTED_MASK, Forward
from sparse_dit.pipelines.geometry import text_tokens
from sparse_dit.pipelines.run import Clock
from sparse_dit.runtime import engine

NO_SPARSITY = "sparsity is 0"
DENSE_STEP = "dense step"
DENSE_LAYER = "dense layer"
UNKNOWN_STEP = "the step is unknown"
GRADIENTS = "the call needs gradients"
NOT_PLAIN = "the call is causal or has dropout"
NO_FORWARD = "the transformer's hooks did not run"
BYPASSED = "the model's processor made no plain self-attention call"

_ADVICE = {
    UNKNOWN_STEP: "Call processor.set_step(index, total) before each step of your loop.",
    GRADIENTS: "For inference, run under torch.no_grad().",
    NO_FORWARD: "Call transformer(...), not its forward() or one of its blocks.",
    NOT_PLAIN: "",
    BYPASSED: "",
    UNKNOWN_LAYOUT: "",
    UNSUPPORTED_MASK: "",
}
"""The reasons that no setting asks for, which therefore get a warning."""

_LAYERS: "weakref.WeakValueDictionary[int, Layer]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


class LayerCall(NamedTuple):
    """One attention call, with its tensors as the processor passed them."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    scale: float | None
    number: int
    """How many came before it in the same call of the layer."""
    dispatched: bool
    """Made to diffusers' dispatcher, with [batch, tokens, heads, head_dim], and not to SDPA."""
    parallel_config: Any

    def as_for_sdpa(self) -> "LayerCall":
        """The same call with [batch, heads, tokens, head_dim] views and a four-dimensional key mask."""
        if not self.dispatched:
            return self
        mask = self.mask
        if mask is not None and mask.shape == self.key.shape[:2]:
            mask = mask[:, None, None]
        query, key, value = (tensor.transpose(1, 2) for tensor in self[:3])
        return self._replace(query=query, key=key, value=value, mask=mask, dispatched=False)


class Layer:
    def __init__(self, name: str, module: torch.nn.Module, depth: int, clock: Clock, call_per_sample: bool) -> None:
        self.name, self.module, self._depth = name, module, depth
        self._clock, self._call_per_sample = clock, call_per_sample
        self.forward: Forward | None = None
        config = clock.config
        self.short_below = 0
        """No run goes sparse below this length by default. Compiled code guards it, so it depends on no setting."""
        self.leaves_short_calls = config.min_tokens is None and config.backend == "auto"
        """Whether a sequence below `short_below` is sure to go to the model's own attention."""
        self.traced_short = False
        """Set by compiled code that has made such a call, for the end of the pass to count."""
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

    def _register(self) -> None:
        number = next(_NUMBERS)
        _LAYERS[number] = self
        # A tensor, because torch.compile would build a graph for each value of an int.
        self.handle = torch.tensor(number, device="cpu")

    @staticmethod
    def from_handle(handle: Tensor) -> "Layer":
        return _LAYERS[int(handle)]

    def attend(self, call: LayerCall) -> Tensor | None:
        """The call's output, or None to leave it to the model's own attention back end."""
        forward = self.forward
        if forward is None or forward.checkpointed:
            self.count_dense(NO_FORWARD if forward is None else GRADIENTS, call.number)
            return None
        if forward.left_to_model:
            self.count_dense(forward.left_to_model, call.number)
            return None
        if call.query.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "sparse attention cannot be captured in a CUDA graph, because it changes from step to step. Run the "
                "transformer outside the capture, or compile with mode='max-autotune-no-cudagraphs' or the default mode"
            )
        ranks = ulysses.ranks(call.parallel_config)
        first_of_pass = not forward.chosen
        if first_of_pass:
            forward.choose_backends(call.as_for_sdpa().query)
        tokens = call.query.shape[1 if call.dispatched else 2]
        reason = self._dense_reason(forward, tokens * ranks)
        if reason is not None:
            self.count_dense(reason, call.number)
            if forward.dense_backend is None:
                # No later layer has a longer sequence than the first, but a later sample of this call may.
                if first_of_pass and reason != DENSE_LAYER and not self._call_per_sample:
                    forward.left_to_model = reason
                return None
        shard = call.as_for_sdpa()

        def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor | None:
            query, key, value = autocast_inputs(query, key, value)
            whole = shard._replace(query=query, key=key, value=value, mask=mask)
            return self._attend_sparse(forward, whole) if reason is None else _attend_dense(forward, whole)

        if ranks == 1:
            output = attend(*shard[:4])
        else:
            text = text_tokens(forward.arguments) if forward.family.text_sharded_apart else 0
            output = ulysses.exchange(*shard[:5], call.parallel_config, text, attend)
        return output.transpose(1, 2) if call.dispatched and output is not None else output

    def count_dense(self, reason: str, number: int = 0) -> None:
        if self._counts(number):
            self._clock.tally.dense_reasons[reason] += 1
        if reason in _ADVICE:
            self._clock.warn_once(f"attention runs dense, because {reason}. {_ADVICE[reason]}".strip())

    def _counts(self, number: int) -> bool:
        return number == 0 or not self._call_per_sample

    def _dense_reason(self, forward: Forward, tokens: int) -> str | None:
        if forward.route is None:
            return NO_SPARSITY
        if tokens < forward.route.min_tokens:
            return f"fewer than min_tokens ({forward.route.min_tokens}) tokens"
        if forward.run.dense:
            return UNKNOWN_STEP if forward.run.total is None else DENSE_STEP
        return DENSE_LAYER if self._depth < forward.config.dense_layers else None

    def _attend_sparse(self, forward: Forward, call: LayerCall) -> Tensor | None:
        batch, _, tokens, _ = call.query.shape
        layouts = forward.layouts(batch, tokens, call.mask)
        if isinstance(layouts, str):
            self.count_dense(layouts, call.number)
            return _attend_dense(forward, call)
        route, orders = forward.route, None
        assert route is not None
        if route.method == "clustered":
            orders = forward.orders(self.name, call.number if self._call_per_sample else 0, batch)
        result = engine.attend(*call[:3], layouts, forward.config, route, call.scale, orders)
        forward.run.tally.add_work(route, result)
        forward.run.tally.sparse_calls += self._counts(call.number)
        return result.output


def _attend_dense(forward: Forward, call: LayerCall) -> Tensor | None:
    """Dense attention on the back end's own kernel, where it has one and the mask allows."""
    if forward.dense_backend is None:
        return None
    batch, _, tokens, _ = call.query.shape
    layouts = [Layout(tokens)] * batch if call.mask is None else forward.layouts(batch, tokens, call.mask)
    if isinstance(layouts, str):
        return None
    return engine.attend_dense(*call[:3], layouts, forward.dense_backend, call.scale)
