"""Groups attention calls into passes, for a host that does not say where a pass starts and ends."""

from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

from sparse_dit.core.layout import Layout
from sparse_dit.runtime.padding import padded
from sparse_dit.runtime.passes import Details, Pass, Place
from sparse_dit.runtime.run import Run
from sparse_dit.runtime.samples import Rows


class UnmarkedPasses:
    """A pass lasts until the step or the batch changes, or a place is called again."""

    def __init__(self) -> None:
        self._open: Pass | None = None
        self._batch: Hashable = None
        self._latest: Place | None = None
        self._lengths: dict[Hashable, int] = {}
        """The most calls that a pass has made, by its transformer and its first place."""
        self._mask: tuple[Tensor, Sequence[Layout], Sequence[Layout] | str] | None = None

    @classmethod
    def of(cls, run: Run) -> "UnmarkedPasses":
        if not isinstance(run.unmarked, cls):
            run.unmarked = cls()
        return run.unmarked

    def attend(
        self,
        run: Run,
        inputs: tuple[Tensor, Tensor, Tensor],
        transformer: Hashable,
        place: Place,
        details: Details,
        names: Hashable,
        describe: Callable[[], Rows],
        attend_dense: Callable[[], Tensor],
    ) -> Tensor:
        """As `Pass.attend`, with `attend_dense` for the host's kernel. `names` are those of the batch's rows."""
        # One place twice running may be one layer's branches, or its groups of heads. What follows is neither's.
        stands_alone = self._latest == place and self._batch == (transformer, names)
        if self._open is not None and (self._batch != (transformer, names) or place in self._open.visits):
            self.end()
        if self._open is None:
            self._open = Pass(run, transformer, describe, needs_past=not run.is_declared)
            run.count_pass()
        current = self._open
        current.describe, self._batch, self._latest = describe, (transformer, names), place
        try:
            # The end of the pass waits for its sketch, so the device must have its work by then.
            if (output := current.attend(*inputs, place, details)) is None:
                output = attend_dense()
        except BaseException:
            self.end(failed=True)
            raise
        finally:
            # It refers to the call's tensors, which must not outlive it.
            del current.describe
        # Nothing may follow the last step to end its pass, so it ends when it is as long as the passes before it.
        is_whole = run.index + 1 == run.total and len(current.visits) == self._lengths.get(_start(current))
        if run.total is None or stands_alone or is_whole:
            self.end()
            self._latest = place
        return output

    def padded(self, layouts: Sequence[Layout], mask: Tensor | None) -> Sequence[Layout] | str:
        """As `padding.padded`. The layers of a pass are mostly given one mask, which is then read only once."""
        if mask is None:
            return layouts
        known = self._mask
        if known is None or known[1] != layouts or not known[0].is_set_to(mask):
            known = self._mask = mask, layouts, padded(layouts, mask)
        return known[2]

    def end(self, failed: bool = False) -> None:
        current, self._open, self._latest, self._mask = self._open, None, None, None
        if current is not None:
            self._lengths[_start(current)] = max(self._lengths.get(_start(current), 0), len(current.visits))
            current.end(failed)


def _start(current: Pass) -> Hashable:
    return current.transformer, next(iter(current.visits), None)
