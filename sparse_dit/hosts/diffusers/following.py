"""Finds the run that a pass belongs to: that of the pipeline's progress bar, or of a loop of the user's own."""

from collections.abc import Callable
from typing import NamedTuple

from sparse_dit.config import SparseConfig
from sparse_dit.hosts.diffusers.progress import Loop, current_loop, notes_of_pipeline_call
from sparse_dit.hosts.diffusers.sampling import Sampling, handover_of, has_made_one_step, read_sampling
from sparse_dit.runtime.requests import Requests
from sparse_dit.runtime.run import Run
from sparse_dit.runtime.scopes import Caller, caller_of, find_caller, frames
from sparse_dit.runtime.steps import NamedStep


class StepByHand(NamedTuple):
    step: NamedStep
    caller: Caller


class Follower:
    """Keeps the run of one pipeline call at the step of its progress bar."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.loop: Loop | None = None
        self.named: StepByHand | None = None
        """What `set_step` has said under the bar since the last pass."""
        self.nested: StepByHand | None = None
        """The latest step of a loop that runs inside this one."""
        self._by_hand = False
        self._chunk: int | None = None

    def join(self, loop: Loop, report: Callable[[Run], Run]) -> None:
        """A pipeline that opens a bar for each chunk is still one run."""
        self.loop, self._chunk, self._by_hand = loop, None, False

        def leave() -> None:
            self.loop = self.named = None
            report(self.run).close()

        loop.on_end.append(leave)

    def follow(self) -> Run:
        """Each chunk of a long video starts afresh. Once `set_step` has named a step, the bar no longer does."""
        assert self.loop is not None
        named, self.named, self.nested = self.named, None, None
        self._by_hand = self._by_hand or named is not None
        chunk, index, total = self.loop.position()
        if chunk != self._chunk:
            self._chunk = chunk
            if not self._by_hand:
                self.run.next_chunk()
            if self.run.config.skip_steps:
                self.loop.sampling = read_sampling(self.loop.pipe(), total)
            else:
                self.loop.sampling = Sampling(handover=handover_of(self.loop.pipe(), total))
        by_bar = NamedStep(index, total, self.loop.sampling.sigmas, self.loop.sampling.handover)
        if self._by_hand and named is None:
            return self.run
        step = by_bar if named is None or named.step == NamedStep(index, total) else named.step
        # Whoever gives the noise levels by hand vouches for the sampler.
        if self.run.config.skip_steps and (named is None or named.step.sigmas is None):
            self._check_sampler(self.loop, step == by_bar)
        self.run.step(step)
        return self.run

    def _check_sampler(self, loop: Loop, follows_bar: bool) -> None:
        _, index, total = loop.position()
        if loop.sampling.refusal:
            self.run.compute_every_step(loop.sampling.refusal)
        elif not follows_bar:
            self.run.compute_every_step("set_step names other steps than the pipeline's own, and gives no sigmas")
        elif index == 1 and not has_made_one_step(loop.pipe(), total):
            self.run.compute_every_step("the loop does not follow the pipeline's scheduler. Give set_step its sigmas")


class PipelineRequests(Requests):
    """What the transformers of one processor share: the settings, and a run for each request."""

    def __init__(self, config: SparseConfig) -> None:
        super().__init__(config, by_thread=True)

    def name_step(self, step: NamedStep) -> None:
        if (loop := current_loop(self.blocks)) is None:
            self.set_step(step, restart=step.number == 0)
        else:
            self._follower(loop).named = StepByHand(step, find_caller())

    def run_in(self, loop: Loop | None) -> tuple[Run, Loop | None]:
        """The run of a pass made now, given the `current_loop`; and that loop, unless the pass is no part of it."""
        if loop is None:
            return self.current(), None
        follower = self._follower(loop)
        named = follower.named or follower.nested
        # A function that names a step and then makes the pass itself, such as a callback's preview, is its own loop.
        if named is None or named.caller == loop.caller or named.caller not in map(caller_of, frames()):
            return self.report(follower.follow()), loop
        if follower.named is not None:
            follower.nested, follower.named = named, None
            return self.step_bare_loop(named.step, restart=named.step.number == 0), None
        return self.current(), None

    def _follower(self, loop: Loop) -> Follower:
        if self not in loop.followers:
            notes = notes_of_pipeline_call()
            follower = notes.get(self)
            if follower is None or follower.loop is not None:
                follower = Follower(self.new_run())
                notes.setdefault(self, follower)
            follower.join(loop, self.report)
            loop.followers[self] = follower
        return loop.followers[self]
