"""`SparseAttention`: sparse attention over a whole run, for any host."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparse_dit import backends
from sparse_dit.api import tracing
from sparse_dit.api.arguments import Arguments, Dense, Lengths, check_name, heads_first
from sparse_dit.api.calls import attend_in_run, attend_with_gradients
from sparse_dit.config import ConfigSource, SparseConfig, make_config
from sparse_dit.pickling import pickled_by_name
from sparse_dit.runtime import compiled, reasons
from sparse_dit.runtime.forecaster import Branch
from sparse_dit.runtime.requests import Requests
from sparse_dit.runtime.schedule import Schedule
from sparse_dit.runtime.stats import Stats
from sparse_dit.runtime.steps import Sigmas, checked_step

_Output = TypeVar("_Output")


@pickled_by_name
class SparseAttention:
    """Decides which calls are dense, holds the token orders between steps, and keeps the stats.

        attention = SparseAttention(sparsity=0.7)
        with attention.run():
            for index in range(total):
                attention.set_step(index, total)
                output = attention(query, key, value, layer=3, grid=(21, 30, 52))

    Takes a `SparseConfig`, a config's name or path, settings as keywords, or both, in which case the keywords win.
    """

    def __init__(self, config: ConfigSource | None = None, **settings: Any) -> None:
        config = make_config(config, **settings) if settings or not isinstance(config, SparseConfig) else config
        backends.check_installed(config.backend)
        self._requests = Requests(config, by_thread=False)
        self._graphs = _Graphs(self._requests)
        self._handle = compiled.new_handle(self._graphs)

    @property
    def config(self) -> SparseConfig:
        return self._requests.config

    @contextmanager
    def run(self) -> Iterator["SparseAttention"]:
        """One request, from start to end. Nothing comes in from another run, and the stats outlive it.

        Inside it `set_step` may repeat, fall or start anywhere. Leaving it, by an error too, frees what is held.
        """
        with self._requests.block():
            yield self

    def set_step(self, index: int, total: int, sigmas: Sigmas | None = None, handover: int | None = None) -> None:
        """Say which of `total` steps comes next. Outside `run`, going back to the first step starts a new run.

        `sigmas` are the `total + 1` noise levels of a flow schedule, which `skip_steps` goes by. `handover` is the step
        at which a second transformer takes over: the steps around it are computed, and the first one's orders freed.
        """
        self._requests.set_step(checked_step(index, total, sigmas, handover))

    def skipped_steps(self, total: int, sigmas: Sigmas | None = None, handover: int | None = None) -> list[int]:
        """The steps that `skip_steps` picks in a run of `total`, for a host that runs one schedule in stages.

        `handover` is the step that a second stage starts at. Each stage computes its first two steps and its last.
        """
        step = checked_step(0 if handover is None else handover, total, sigmas)
        return sorted(Schedule(self.config, step.total, step.sigmas, handover).skipped)

    def forecast(self, compute: Callable[[], _Output], branch: Hashable = 0) -> _Output:
        """The velocity to use in this step: what `compute()` returns, or on a skipped step a forecast of that.

        It may be a tensor, or a tuple or list of them. Each pass of a step needs a `branch` name of its own, which
        tells apart guidance branches, windows and transformers. Under `skip_steps` it must be called inside `run`.
        """
        check_name("branch", branch)
        run = self._requests.current()
        if self.config.skip_steps and not run.is_declared:
            raise RuntimeError(
                "under skip_steps, forecast() must be called inside `with attention.run():`. It sees no latents, so "
                "nothing else tells one request's past outputs from another's"
            )
        if (output := run.forecast(Branch(branch))) is not None:
            return output
        with run.own_pass():
            output = compute()
        return run.record(Branch(branch), output)

    def stats(self) -> Stats:
        """What the latest run did, or the current one has done so far. Waits for the device."""
        return self._requests.stats()

    def reset(self) -> None:
        """End a loop that has no `run` around it: free what it holds, and forget its step and its stats."""
        self._requests.end(forget_stats=True)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        layer: int,
        grid: Sequence[int] | None = None,
        video_start: int = 0,
        lengths: Lengths | None = None,
        samples: Sequence[Hashable] | None = None,
        layout: str = "bhsd",
        scale: float | None = None,
        transformer: Hashable = 0,
        layer_count: int | None = None,
        module: Hashable = None,
        mask: Tensor | None = None,
        dense: Dense | None = None,
    ) -> Tensor:
        """The attention's output, shaped as `query`, whether this call is sparse or dense.

        Args:
            query: [batch, heads, tokens, head_dim], in bf16, fp16 or fp32, with any strides.
            key: Shaped as `query`, or with fewer heads that divide the query's.
            value: Shaped as `key`.
            layer: The block's number, from 0.
            grid: (frames, height, width) of the video's tokens, in raster order. Without it no frame is pinned.
            video_start: The video's first token. Tokens before and after the video stay exact.
            lengths: Real tokens in each batch row. The rest is padding: never attended to, and its output is zero.
            samples: A name for each batch row. Rows and calls that share a name in a step are guidance branches, and
                share their choice of blocks. Without names, the calls' values show which belong together.
            layout: "bhsd", or "bshd" for [batch, tokens, heads, head_dim], for the inputs and the output.
            scale: Multiplies the logits; 1 / sqrt(head_dim) by default.
            transformer: A name for the model that makes the call, where a run has several.
            layer_count: The model's number of blocks, for `dense_layers` that count from the end. Without it they
                are counted during the first step.
            module: Tells apart attention calls that have one `layer` number.
            mask: As SDPA's `attn_mask`, in place of `lengths`. The call is sparse only if it marks nothing but padding.
            dense: The host's own kernel, called as `dense(query, key, value)` in the caller's layout for a call that
                stays dense in the model's precision. It must apply `scale` and `mask` itself.
        """
        arguments = Arguments(
            layer, module, layer_count, transformer, grid, video_start, lengths, samples, layout, scale, mask, dense
        )
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in (query, key, value)):
            torch.ops.sparse_dit.count_dense(self._handle, reasons.GRADIENTS, 0)
            return attend_with_gradients(query, key, value, arguments)
        if torch.compiler.is_compiling():
            return compiled.attend(self._handle, tracing.pack(query, key, value, arguments))
        return attend_in_run(self._requests.current(), *heads_first(query, key, value, layout), arguments)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.config.changes()})"

    def __getstate__(self) -> dict[str, Any]:
        return self.config.to_document()

    def __setstate__(self, document: dict[str, Any]) -> None:
        SparseAttention.__init__(self, SparseConfig.from_dict(document))


class _Graphs:
    """Takes the calls that compiled graphs make."""

    def __init__(self, requests: Requests) -> None:
        self._requests = requests

    def attend_compiled(self, call: compiled.CompiledCall) -> Tensor:
        arguments = tracing.unpack(call)
        return attend_in_run(self._requests.current(), *heads_first(*call[:3], arguments.layout), arguments)

    def count_dense(self, reason: str, number: int) -> None:
        self._requests.current().count_dense(reason)
