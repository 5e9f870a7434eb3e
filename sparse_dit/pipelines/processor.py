"""`SparseAttnProcessor`: the one object that a user of diffusers handles."""

import inspect
import logging
import numbers
import weakref
from typing import Any, NoReturn

from torch import nn

from sparse_dit import backends
from sparse_dit.config import SparseConfig
from sparse_dit.pipelines.attachment import Attachment, denoisers, warn_if_unattached
from sparse_dit.pipelines.progress import BarWatcher
from sparse_dit.pipelines.run import Clock
from sparse_dit.runtime.stats import Stats

logger = logging.getLogger("sparse_dit")

_RIGHT_CALL = "pipe.set_attn_processor(processor), or processor.attach(transformer) for a bare transformer"


class SparseAttnProcessor:
    """Makes the video self-attention of a diffusers pipeline or transformer sparse.

        processor = SparseAttnProcessor(sparsity=0.7)
        pipe.set_attn_processor(processor)

    Takes a `SparseConfig`, its settings as keywords, or both, in which case the keywords win.
    """

    def __init__(self, config: SparseConfig | None = None, **settings: Any) -> None:
        if config is not None and not isinstance(config, SparseConfig):
            raise TypeError(
                f"expected a SparseConfig, got {config!r}. Write SparseAttnProcessor(sparsity=0.7), or "
                "SparseAttnProcessor(SparseConfig.from_yaml(path))"
            )
        self._clock = Clock((config or SparseConfig()).replace(**settings))
        # Weak, so that keeping the processor for its stats does not keep a deleted model in memory.
        self._installed: weakref.WeakSet[Attachment | BarWatcher] = weakref.WeakSet()

    @property
    def config(self) -> SparseConfig:
        return self._clock.config

    def attach(self, target: Any) -> None:
        """Attach to a pipeline, or to a bare transformer, in place of any `SparseAttnProcessor` that it has.

        If this raises, `target` is as it was.
        """
        models = denoisers(target)
        if not models:
            raise ValueError(
                f"{type(target).__name__} has no transformer. Pass a diffusers DiT pipeline with its transformer "
                "loaded, or the transformer itself; UNet pipelines are not supported"
            )
        backends.check_installed(self.config.backend)
        attachments = [Attachment(model, self._clock) for model in models]
        for attachment in attachments:
            attachment.install()
            self._installed.add(attachment)
        if not isinstance(target, nn.Module) and hasattr(target, "progress_bar"):
            self._installed.add(BarWatcher(target, self._clock, warn_if_unattached))
        layers = sum(len(attachment.layers) for attachment in attachments)
        logger.info("sparsity %g on %d layers of %s", self.config.sparsity, layers, type(target).__name__)

    def detach(self) -> None:
        """Restore everything that it is attached to. The stats of the latest run remain."""
        for part in list(self._installed):
            part.remove()
        self._installed.clear()
        self._clock.end(self._clock.run)

    def set_step(self, index: int, total: int) -> None:
        """Say which of `total` steps comes next, in a loop of your own. Index 0 starts a new run."""
        whole = all(isinstance(n, numbers.Integral) and not isinstance(n, bool) for n in (index, total))
        if not whole or not 0 <= index < total:
            raise ValueError(
                f"set_step({index!r}, {total!r}): pass the step's number, counted from 0, and the number of steps, "
                "as integers with 0 <= index < total"
            )
        self._clock.set_step(int(index), int(total))

    def stats(self) -> Stats:
        """What the latest run did, or the current one has done so far. Waits for the device."""
        return self._clock.tally.summary(self.config.sparsity)

    def __repr__(self) -> str:
        defaults = SparseConfig().to_dict()
        settings = self.config.to_dict().items()
        shown = (f"{name}={value!r}" for name, value in settings if name == "sparsity" or value != defaults[name])
        return f"{type(self).__name__}({', '.join(shown)})"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # A transformer's own `set_attn_processor` throws away the processors that we need, adapter weights included.
        # Its `isinstance(processor, dict)` reads this attribute, and is the only chance to stop it before it does.
        frame = inspect.currentframe()
        caller = frame and frame.f_back
        in_setter = caller and caller.f_code.co_name == "set_attn_processor"
        if caller and in_setter and isinstance(caller.f_locals.get("self"), nn.Module):
            raise TypeError(f"a transformer's set_attn_processor would discard its own processors. Use {_RIGHT_CALL}")
        return type(self)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "SparseAttnProcessor was put in place of a layer's own processor, which it needs. Load the transformer "
            f"again, then use {_RIGHT_CALL}"
        )
