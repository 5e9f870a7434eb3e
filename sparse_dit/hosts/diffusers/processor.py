"""`SparseAttnProcessor`: the one object that a user of diffusers handles."""

import inspect
import logging
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import nn

from sparse_dit import backends
from sparse_dit.config import ConfigSource, SparseConfig, make_config
from sparse_dit.hosts.diffusers import restoring  # noqa: F401 (says how an attached pipeline is pickled)
from sparse_dit.hosts.diffusers.attachment import Attachment, denoisers, warn_if_unattached
from sparse_dit.hosts.diffusers.following import PipelineRequests
from sparse_dit.hosts.diffusers.hooks import ATTACHMENT
from sparse_dit.hosts.diffusers.progress import BarWatcher
from sparse_dit.pickling import pickled_by_name
from sparse_dit.runtime.stats import Stats
from sparse_dit.runtime.steps import Sigmas, checked_step
from sparse_dit.text.errors import InputError

logger = logging.getLogger("sparse_dit")

_RIGHT_CALL = "pipe.set_attn_processor(processor), or processor.attach(transformer) for a bare transformer"


@contextmanager
def suspended(target: Any) -> Iterator[None]:
    """Within the block, `target` is stock. Afterwards it has the processor that it had before, if any."""
    attachments = [vars(model)[ATTACHMENT] for model in denoisers(target) if ATTACHMENT in vars(model)]
    watcher = getattr(target, "__dict__", {}).get("progress_bar")
    watchers = [(watcher, watcher.owner)] if isinstance(watcher, BarWatcher) and watcher.is_installed else []
    for part in [*attachments, *(watcher for watcher, _ in watchers)]:
        part.remove()
    try:
        yield
    finally:
        for attachment in attachments:
            attachment.install()
        for watcher, owner in watchers:
            watcher.owner = owner
            watcher.install()


@pickled_by_name
class SparseAttnProcessor:
    """Makes the video self-attention of a diffusers pipeline or transformer sparse.

        processor = SparseAttnProcessor(sparsity=0.7)
        pipe.set_attn_processor(processor)

    Takes a `SparseConfig`, a config's name or path, settings as keywords, or both, in which case the keywords win.
    """

    def __init__(self, config: ConfigSource | None = None, **settings: Any) -> None:
        self._requests = PipelineRequests(make_config(config, **settings))
        # Weak, so that keeping the processor for its stats does not keep a deleted model in memory.
        self._installed: weakref.WeakSet[Attachment | BarWatcher] = weakref.WeakSet()

    @property
    def config(self) -> SparseConfig:
        return self._requests.config

    def attach(self, target: Any) -> None:
        """Attach to a pipeline, or to a bare transformer, in place of any `SparseAttnProcessor` that it has.

        If this raises, `target` is as it was.
        """
        self._attach(target)

    @contextmanager
    def attached(self, target: Any) -> Iterator["SparseAttnProcessor"]:
        """Attach for the length of a `with` block. Afterwards `target` has whatever processor it had before."""
        with suspended(target):
            parts = self._attach(target)
            try:
                yield self
            finally:
                for part in parts:
                    part.remove()
                if not any(part.is_installed for part in self._installed):
                    self._requests.end()

    def detach(self) -> None:
        """Restore everything that it is attached to. The stats of the latest run remain."""
        for part in list(self._installed):
            part.remove()
        self._installed.clear()
        self._requests.end()

    @contextmanager
    def run(self) -> Iterator["SparseAttnProcessor"]:
        """One request in a loop of your own, as `SparseAttention.run`. A pipeline's call is a run already."""
        with self._requests.block():
            yield self

    def set_step(self, index: int, total: int, sigmas: Sigmas | None = None) -> None:
        """Say which of `total` steps comes next, in a loop of your own. Outside `run`, index 0 starts a new run.

        `sigmas` are the `total + 1` noise levels of a flow schedule, which `skip_steps` goes by.
        """
        self._requests.name_step(checked_step(index, total, sigmas))

    def stats(self) -> Stats:
        """What the latest run did, or the current one has done so far. Waits for the device.

        Where threads share the processor, each gets the stats of its own run.
        """
        return self._requests.stats()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.config.changes()})"

    def __getstate__(self) -> dict[str, Any]:
        return self.config.to_document()

    def __setstate__(self, document: dict[str, Any]) -> None:
        SparseAttnProcessor.__init__(self, SparseConfig.from_dict(document))

    def _attach(self, target: Any) -> list[Attachment | BarWatcher]:
        models = denoisers(target)
        if not models:
            raise InputError(
                f"{type(target).__name__} has no transformer. Pass a diffusers DiT pipeline with its transformer "
                "loaded, or the transformer itself; UNet pipelines are not supported"
            )
        backends.check_installed(self.config.backend)
        is_pipeline = not isinstance(target, nn.Module) and hasattr(target, "progress_bar")
        attachments = [Attachment(model, self._requests, is_pipeline) for model in models]
        for attachment in attachments:
            attachment.prepare()
        parts: list[Attachment | BarWatcher] = [*attachments]
        if is_pipeline:
            parts.append(BarWatcher(target, self._requests, warn_if_unattached, None))
        for part in parts:
            part.install()
            self._installed.add(part)
        layers = sum(len(attachment.layers) for attachment in attachments)
        logger.info("sparsity %g on %d layers of %s", self.config.sparsity, layers, type(target).__name__)
        return parts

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
