"""Gives each request its own `Run`, however many share one object."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from sparse_dit.config import SparseConfig
from sparse_dit.runtime.checks import Kind
from sparse_dit.runtime.holdings import Holdings
from sparse_dit.runtime.run import Run, Warner
from sparse_dit.runtime.scopes import Scope, find_caller, innermost
from sparse_dit.runtime.stats import Stats, Tally
from sparse_dit.runtime.steps import NamedStep


class Block(Scope):
    """A `with ....run():` block."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.caller = run, find_caller()


class _Recent:
    """The runs that calls outside any block may belong to."""

    bare: Run | None = None
    """That of the loop which only calls `set_step`."""
    stepped: Run | None = None
    """The latest to be told its step."""
    stepless: Run | None = None
    reported: Run | None = None


class _RecentInThread(_Recent, threading.local):
    pass


class Requests:
    def __init__(self, config: SparseConfig, by_thread: bool) -> None:
        """`by_thread` gives each thread a bare loop and stats of its own."""
        self.config, self.warn, self._by_thread = config, Warner(), by_thread
        self.blocks: list[Block] = []
        self._passed: set[Kind] = set()
        self._anywhere = _Recent()
        self._own = _RecentInThread() if by_thread else self._anywhere

    def new_run(self) -> Run:
        """For a host that knows where a run starts, and will close it."""
        return Run(self.config, self.warn, passed=self._passed)

    @contextmanager
    def block(self) -> Iterator[Run]:
        block = Block(self.report(self.new_run()))
        self.blocks.append(block)
        try:
            yield block.run
        finally:
            self.blocks.remove(block)
            for recent in (self._own, self._anywhere):
                recent.stepped = recent.bare if recent.stepped is block.run else recent.stepped
            self.report(block.run).close()

    def set_step(self, step: NamedStep, restart: bool = False) -> None:
        """Name the step of the enclosing block, or else of the bare loop, which `restart` starts anew."""
        if block := innermost(self.blocks) or self._block_left_open():
            self._step(block.run, step)
        else:
            self.step_bare_loop(step, restart)

    def step_bare_loop(self, step: NamedStep, restart: bool) -> Run:
        run = self._own.bare
        if run is None or restart or _starts_anew(run, step):
            if run is not None:
                run.conclude()
            run = self._own.bare = self._anywhere.bare = Run(
                self.config, self.warn, run.holdings if run else Holdings(), passed=self._passed
            )
        return self._step(run, step)

    def current(self) -> Run:
        """The run that a call made now belongs to."""
        block = innermost(self.blocks) if self.blocks else None
        # A host may name the step in one thread, and run the model in another.
        return self.report(block.run if block else self._own.stepped or self._anywhere.stepped or self._stepless())

    def report(self, run: Run) -> Run:
        """Make `stats` speak of this run."""
        self._own.reported = self._anywhere.reported = run
        return run

    def stats(self) -> Stats:
        """The enclosing block's; else those of this thread's latest run, unless a later one has come and gone."""
        block, latest = innermost(self.blocks), self._anywhere.reported
        if latest is None:
            return Tally().summary(self.config.sparsity)
        own = block.run if block else self._own.reported or latest
        superseded = own.ended_at is not None and latest.ended_at is not None and latest.started_at > own.ended_at
        return (latest if superseded else own).stats()

    def end(self, forget_stats: bool = False) -> None:
        """Close the runs that no block or host will, and forget their steps."""
        loose = [run for recent in (self._own, self._anywhere) for run in (recent.bare, recent.stepless) if run]
        reported = None if forget_stats else self._anywhere.reported
        self._anywhere = _Recent()
        self._own = _RecentInThread() if self._by_thread else self._anywhere
        self._anywhere.reported = reported
        for run in loose:
            run.close()

    def _block_left_open(self) -> Block | None:
        """One whose function has returned without closing it, as through an `ExitStack`. A paused one is not ours."""
        own = (block for block in reversed(self.blocks) if not self._by_thread or block.thread == threading.get_ident())
        return next((block for block in own if block.caller and not block.caller.can_pause), None)

    def _step(self, run: Run, step: NamedStep) -> Run:
        run.step(step)
        self._own.stepped = self._anywhere.stepped = run
        return self.report(run)

    def _stepless(self) -> Run:
        run = self._own.stepless
        if run is None or run is not self._own.reported:
            run = self._own.stepless = self.new_run()
        return run


def _starts_anew(run: Run, step: NamedStep) -> bool:
    """A guess, which only splits the stats: what is held serves a pass only if its values continue the same clip."""
    index, total = step[:2]
    if total != run.total or total == 1:
        return True
    has_ended = run.ended_at is not None and not run.has_gone_back
    return index < run.index and (index <= run.first_index or has_ended)
