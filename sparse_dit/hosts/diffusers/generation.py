"""Gives each request its own `SparseAttention`, however many share a processor or a transformer."""

import itertools
import threading
from typing import Any

from sparse_dit.api.attention import SparseAttention
from sparse_dit.config import SparseConfig
from sparse_dit.hosts.diffusers.progress import Loop, current_loop, notes_of_pipeline_call
from sparse_dit.runtime.run import Observer, Run, Warner
from sparse_dit.runtime.samples import Samples
from sparse_dit.runtime.stats import Stats, Tally

_TICKS = itertools.count()


class Generation:
    """One call of a pipeline, or one loop of the user's own: a `SparseAttention`, and what feeds it its arguments."""

    def __init__(self, config: SparseConfig, warn: Warner, observer: Observer | None) -> None:
        self.attention = SparseAttention(config)
        self.run.warn, self.run.observer = warn, observer
        self.by_hand = False
        """Whether `set_step` drives it, rather than a progress bar."""
        self.loop: Loop | None = None
        self.samples = Samples()
        self.located: tuple[Any, ...] | None = None
        """The latest geometry that had to be read from the device, with what it was read from."""
        self.started_at = next(_TICKS)
        self.ended_at: int | None = None
        self._chunk: int | None = None

    @property
    def run(self) -> Run:
        return self.attention.run

    def join(self, loop: Loop) -> None:
        self.loop, self._chunk, self.by_hand, self.ended_at = loop, None, False, None
        loop.on_end.append(self.end)

    def follow_loop(self) -> None:
        """Take the step from the progress bar. Each chunk of a long video starts afresh, and the stats go on."""
        if self.loop is None or self.by_hand:
            return
        chunk, index, total = self.loop.position()
        if chunk != self._chunk:
            self.release()
            self._chunk, self.attention.run = chunk, self.run.next_chunk(total, index)
        self.run.seek(index)

    def set_step(self, index: int, total: int) -> None:
        previous, self.by_hand = self.run, True
        self.attention.set_step(index, total)
        if self.run is not previous:
            self.release()
            self.started_at, self.ended_at = next(_TICKS), None

    def end_pass(self, failed: bool) -> None:
        if failed or self.run.total is None:
            self.release()
        elif self.by_hand and self.run.looks_finished:
            self.run.finish()
            self.release()
            self.ended_at = next(_TICKS)

    def end(self) -> None:
        self.release()
        self.loop, self.ended_at = None, next(_TICKS)
        self.run.finish()

    def release(self) -> None:
        """Free what the run holds, and every tensor kept to find it."""
        self.run.held.clear()
        self.samples.clear()
        self.located = None


class Generations:
    """What the transformers of one processor share: the settings, and a generation for each request."""

    def __init__(self, config: SparseConfig) -> None:
        self.config, self.warn = config, Warner()
        self.observer: Observer | None = None
        """Sees each sparse call of the generations that start from now on."""
        self._thread = threading.local()
        self._latest: Generation | None = None
        self._latest_by_hand: Generation | None = None

    def current(self, loop: Loop | None) -> Generation:
        """The generation that a pass through a transformer belongs to, given the `current_loop`."""
        if loop is not None:
            generation = self._of_loop(loop)
        else:
            # A host may name the step in one thread, and run the model in another.
            generation = getattr(self._thread, "by_hand", None) or self._latest_by_hand or self._without_step()
        generation.follow_loop()
        self._report(generation)
        return generation

    def set_step(self, index: int, total: int) -> None:
        loop = current_loop()
        if loop is not None:
            generation = self._of_loop(loop)
        else:
            generation = getattr(self._thread, "by_hand", None) or self._new()
            self._thread.by_hand = self._latest_by_hand = generation
        generation.set_step(index, total)
        self._report(generation)

    def stats(self) -> Stats:
        """Those of this thread's latest generation, unless a later one has run from start to end since."""
        latest = self._latest
        if latest is None:
            return Tally().summary(self.config.sparsity)
        own = getattr(self._thread, "latest", latest)
        superseded = own.ended_at is not None and latest.ended_at is not None and latest.started_at > own.ended_at
        return (latest if superseded else own).attention.stats()

    def end(self) -> None:
        """Free what the user's own loops hold, and forget their steps."""
        for generation in filter(None, {getattr(self._thread, "by_hand", None), self._latest_by_hand}):
            generation.end()
        self._thread, self._latest_by_hand = threading.local(), None

    def _new(self) -> Generation:
        return Generation(self.config, self.warn, self.observer)

    def _report(self, generation: Generation) -> None:
        self._thread.latest = self._latest = generation

    def _without_step(self) -> Generation:
        generation = getattr(self._thread, "without_step", None)
        if generation is None or generation is not self._thread.latest:
            generation = self._thread.without_step = self._new()
        return generation

    def _of_loop(self, loop: Loop) -> Generation:
        if self not in loop.followers:
            # A pipeline that opens a bar for each chunk is still one generation.
            notes = notes_of_pipeline_call()
            generation = notes.get(self)
            if generation is None or generation.loop is not None:
                generation = self._new()
                notes.setdefault(self, generation)
            generation.join(loop)
            loop.on_end.append(lambda: self._report(generation))
            loop.followers[self] = generation
        return loop.followers[self]
