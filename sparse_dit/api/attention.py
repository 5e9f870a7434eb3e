"""`SparseAttention`: sparse attention over a whole run, for any host."""

import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dit import backends
from sparse_dit.api.arguments import Lengths, heads_first, make_layouts, whole_number
from sparse_dit.config import ConfigSource, SparseConfig, make_config
from sparse_dit.core.inputs import traced_autocast
from sparse_dit.core.operator import torch_sdpa
from sparse_dit.pickling import pickled_by_name
from sparse_dit.runtime import engine, reasons
from sparse_dit.runtime.handles import OPERATOR_TAGS, new_handle, owner_of
from sparse_dit.runtime.run import Place, Run, Warner, pairs_in_call, refuse_graph_capture
from sparse_dit.runtime.stats import Stats, Tally


@pickled_by_name
class SparseAttention:
    """Owns one run at a time: its step, which calls are dense, what is held between steps, and the stats.

        attention = SparseAttention(sparsity=0.7)
        for index in range(total):
            attention.set_step(index, total)
            output = attention(query, key, value, layer=3, grid=(21, 30, 52))

    Takes a `SparseConfig`, a config's name or path, settings as keywords, or both, in which case the keywords win.
    Requests that run at the same time need one each.
    """

    def __init__(self, config: ConfigSource | None = None, **settings: Any) -> None:
        config = make_config(config, **settings) if settings or not isinstance(config, SparseConfig) else config
        backends.check_installed(config.backend)
        self.run = Run(config, None, 0, Tally(), Warner())
        """Shared with the package's own adapters. It is not part of the public interface."""
        self._handle = new_handle(self)
        self._layers_seen: dict[Hashable, int] = {}
        self._layer_counts: dict[Hashable, int] = {}

    @property
    def config(self) -> SparseConfig:
        return self.run.config

    def set_step(self, index: int, total: int) -> None:
        """Say which of `total` steps comes next. Index 0 starts a new run."""
        index, total = checked_step(index, total)
        if index == 0 or total != self.run.total or index < self.run.index:
            self._begin(total, index)
        self._layer_counts |= self._layers_seen if index != self.run.index else {}
        self.run.seek(index)

    def stats(self) -> Stats:
        """What the latest run did, or the current one has done so far. Waits for the device."""
        return self.run.tally.summary(self.config.sparsity)

    def reset(self) -> None:
        """End the run: free what it holds, and forget its step and its stats."""
        self._begin(None, 0)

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
            samples: A name for each batch row; by default its number. Rows and calls that share a name in a step
                are guidance branches, and share their choice of blocks.
            layout: "bhsd", or "bshd" for [batch, tokens, heads, head_dim], for the inputs and the output.
            scale: Multiplies the logits; 1 / sqrt(head_dim) by default.
            transformer: A name for the model that makes the call, where a run has several.
            layer_count: The model's number of blocks, for `dense_layers` that count from the end. Without it they
                are counted during the first step.
        """
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in (query, key, value)):
            return self._with_gradients(query, key, value, lengths, layout, scale)
        if not torch.compiler.is_compiling():
            place = transformer, layer, layer_count
            return self._attend(query, key, value, place, grid, video_start, lengths, samples, layout, scale)
        listed, tensor = (None, lengths) if isinstance(lengths, Tensor) else (lengths, None)
        names = None if samples is None else [_as_number(sample) for sample in samples]
        return torch.ops.sparse_dit.run_attention(
            *traced_autocast(query, key, value),
            *(self._handle, _as_number(transformer), layer, layer_count),
            *(grid, video_start, listed, tensor, names, layout, scale),
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.config.changes()})"

    def __getstate__(self) -> dict[str, Any]:
        return self.config.to_document()

    def __setstate__(self, document: dict[str, Any]) -> None:
        SparseAttention.__init__(self, SparseConfig.from_dict(document))

    def _begin(self, total: int | None, index: int) -> None:
        previous = self.run
        previous.finish()
        self.run = Run(self.config, total, index, Tally(), previous.warn)
        self.run.observer = previous.observer
        self._layers_seen, self._layer_counts = {}, {}

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        where: tuple[Hashable, int, int | None],
        grid: Sequence[int] | None,
        video_start: int,
        lengths: Lengths | None,
        samples: Sequence[Hashable] | None,
        layout: str,
        scale: float | None,
    ) -> Tensor:
        query, key, value = heads_first(query, key, value, layout)
        layouts = make_layouts(query, key, grid, video_start, lengths)
        names = _checked_samples(samples, len(query))
        run, place, tokens = self.run, self._place(*where), key.shape[2]
        refuse_graph_capture(query)
        reason = run.dense_reason(query, tokens, place)
        if reason is None and run.skips_something(query, layouts):
            output = run.attend(query, key, value, layouts, scale, place, lambda: names)
        else:
            run.count_dense(reason or reasons.NOTHING_SKIPPED, pairs_in_call(query, key))
            backend = run.dense_backend(query, tokens) or backends.load("torch")
            output = engine.attend_dense(query, key, value, layouts, backend, scale)
        if run.total is None or run.looks_finished:
            run.finish()
        return output.transpose(1, 2) if layout == "bshd" else output

    def _place(self, transformer: Hashable, layer: int, layer_count: int | None) -> Place:
        layer = whole_number("layer", layer)
        self._layers_seen[transformer] = max(self._layers_seen.get(transformer, 0), layer + 1)
        if layer_count is not None:
            if layer >= whole_number("layer_count", layer_count):
                raise ValueError(f"layer is {layer} and layer_count is {layer_count}: count the layers from 0")
            self.config.check_dense_layers(layer_count)
        return Place(transformer, layer, layer_count or self._layer_counts.get(transformer))

    def _with_gradients(
        self, query: Tensor, key: Tensor, value: Tensor, lengths: Lengths | None, layout: str, scale: float | None
    ) -> Tensor:
        """Dense attention that autograd can follow."""
        torch.ops.sparse_dit.count_gradients(self._handle)
        if layout == "bshd":
            query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        real = None
        if lengths is not None:
            stops = torch.as_tensor(lengths, device=key.device)[:, None, None, None]
            real = torch.arange(key.shape[2], device=key.device) < stops
        grouped = query.shape[1] != key.shape[1]
        output = torch_sdpa(query, key, value, real, scale=scale, enable_gqa=grouped)
        output = output if real is None else output * real.mT
        return output.transpose(1, 2) if layout == "bshd" else output


def checked_step(index: int, total: int) -> tuple[int, int]:
    whole = all(isinstance(n, numbers.Integral) and not isinstance(n, bool) for n in (index, total))
    if not whole or not 0 <= index < total:
        raise ValueError(
            f"set_step({index!r}, {total!r}): pass the step's number, counted from 0, and the number of steps, "
            "as integers with 0 <= index < total"
        )
    return int(index), int(total)


def _checked_samples(samples: Sequence[Hashable] | None, batch: int) -> Sequence[Hashable]:
    if samples is None:
        return range(batch)
    # A tensor hashes by identity, so each step would look like a new sample.
    names = samples.tolist() if isinstance(samples, Tensor) else samples
    if isinstance(names, str) or not isinstance(names, Sequence) or len(names) != batch:
        raise ValueError(f"samples is {samples!r}: pass a list of {batch} names, one for each batch row")
    if not all(isinstance(name, Hashable) and not isinstance(name, Tensor) for name in names):
        raise ValueError(f"samples is {samples!r}: name each sample by a number, a string or a tuple of them")
    return names


def _as_number(name: Hashable) -> int:
    """An operator takes only numbers for names."""
    return name if isinstance(name, int) else _hash(name)


@torch.compiler.assume_constant_result
def _hash(name: Hashable) -> int:
    return hash(name)


def _run_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    handle: Tensor,
    transformer: int,
    layer: int,
    layer_count: int | None,
    grid: list[int] | None,
    video_start: int,
    lengths: list[int] | None,
    length_tensor: Tensor | None,
    samples: list[int] | None,
    layout: str,
    scale: float | None,
) -> Tensor:
    given = lengths if length_tensor is None else length_tensor
    output = owner_of(handle)._attend(
        query, key, value, (transformer, layer, layer_count), grid, video_start, given, samples, layout, scale
    )
    return output.contiguous() if layout == "bshd" else output.transpose(1, 2).contiguous().transpose(1, 2)


def _run_attention_shape(query: Tensor, *rest: Any) -> Tensor:
    """Token-major in memory, in either layout."""
    layout = rest[-2]
    return (
        query.new_empty(query.shape)
        if layout == "bshd"
        else query.new_empty(query.transpose(1, 2).shape).transpose(1, 2)
    )


# Under torch.compile a call is one opaque operator, which chooses dense or sparse as it runs.
_LIBRARY = torch.library.Library("sparse_dit", "FRAGMENT")
_LIBRARY.define(
    "run_attention(Tensor query, Tensor key, Tensor value, Tensor handle, SymInt transformer, SymInt layer, "
    "SymInt? layer_count, SymInt[]? grid, SymInt video_start, SymInt[]? lengths, Tensor? length_tensor, "
    "SymInt[]? samples, str layout, float? scale) -> Tensor",
    tags=OPERATOR_TAGS,
)
_LIBRARY.impl("run_attention", _run_attention, "CompositeExplicitAutograd")
torch.library.register_fake("sparse_dit::run_attention", _run_attention_shape, lib=_LIBRARY)

# Declared as writing to the handle, or the compiler would drop a call that returns nothing.
_LIBRARY.define("count_gradients(Tensor(a!) handle) -> ()", tags=OPERATOR_TAGS)
_LIBRARY.impl("count_gradients", lambda handle: owner_of(handle).run.count_dense(reasons.GRADIENTS), "CPU")
torch.library.register_fake("sparse_dit::count_gradients", lambda _: None, lib=_LIBRARY)
