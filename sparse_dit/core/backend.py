"""What a back end provides. Tensors are [batch, heads, tokens, head_dim] throughout."""

from torch import Tensor

from sparse_dit.core.blocks import GROUP_SIZE
from sparse_dit.core.operator import BlockShape, Operator
from sparse_dit.core.stages import Stages


class Backend(Operator):
    """An operator, with what it can serve, when it pays, and the stages that go with it."""

    name: str
    block_shape: BlockShape = (128, 128)
    """The (query, key) block sizes it is fastest at."""
    unit_size: int | None = GROUP_SIZE
    """The fewest keys that `clustered` can choose on it, or None if it takes whole blocks only."""
    min_tokens: int = 0
    has_lse: bool = True
    """Whether it is meant to return the log-sum-exp, which `clustered` needs."""
    precision: str = "native"
    """What its kernels compute in: the model's own precision, or "8bit"."""

    def missing(self) -> str | None:
        """Why it cannot run on this machine at all, with the way to install it; None if it can."""
        return None

    def refusal(
        self, query: Tensor, block_shape: BlockShape | None, causal: bool = False, return_lse: bool = False
    ) -> str | None:
        """Why it cannot serve this call, judged by the query's device, dtype and shape; None if it can."""
        return None

    def break_even(self, query: Tensor, ordered_calls: int | None) -> int:
        """The length below which dense attention beats a sparse call on such heads, at the default sparsity.

        `ordered_calls` is how many calls share the cost of a first token order, or None where no order is made.
        No number of calls may give a lower length than None does.
        """
        return self.min_tokens

    def eight_bit(self, query: Tensor) -> "Backend | str":
        """The same back end with 8-bit sparse and dense kernels for such a query, or why there is none."""
        return f"the {self.name} back end has no 8-bit kernels"

    def note(self, query: Tensor) -> str | None:
        """What the stats should say of its sparse calls on such a query, by either method."""
        return None

    def stages(self, query: Tensor) -> Stages:
        """The stages of a sparse call on such a query. A subclass of `Stages` may replace some and keep the rest."""
        return Stages()


def error_line(error: Exception) -> str:
    """An error as a reason for a report. Those of CANN and of compilers run to pages."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"
