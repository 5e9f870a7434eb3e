"""One denoising loop of the server, with a `SparseAttention` of its own, so that no two can share anything."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from vllm_omni.diffusion.forward_context import get_forward_context

from sparse_dit.api.attention import SparseAttention
from sparse_dit.config import SparseConfig

# Named so that it writes to the server's log.
logger = logging.getLogger("vllm_omni.sparse_dit")


class Steps(NamedTuple):
    """What `SparseAttention.set_step` takes after the index."""

    total: int
    sigmas: Sequence[float] | None = None
    handover: int | None = None


class Request:
    """It may be dropped without `close`, as a cancelled one is. That frees what it holds too."""

    def __init__(self, config: SparseConfig, name: str, steps: Steps | None = None) -> None:
        """Without `steps`, the forward context must have their number."""
        self.name, self._steps, self._index = name, steps, -1
        self._attention, self._run = SparseAttention(config), ExitStack()
        self._run.enter_context(self._attention.run())

    def attention(self) -> SparseAttention:
        """Told of the step that the server is at."""
        context = get_forward_context()
        if context.denoise_step_idx != self._index:
            self._index = context.denoise_step_idx
            self._attention.set_step(self._index, *self._steps or Steps(context.total_denoise_steps))
        return self._attention

    def close(self) -> None:
        self._run.close()

    def report(self) -> None:
        """Log what it did. Waits for the device."""
        stats = self._attention.stats()
        logger.info("sparse_dit, request %s:\n%s", self.name, stats, extra={"request": self.name, "stats": stats})
