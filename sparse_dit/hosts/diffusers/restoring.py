"""What a pickle or a `deepcopy` of an attached pipeline holds of us: a versioned config, and no class."""

import copyreg
from typing import Any

from torch import nn

from sparse_dit.config import SparseConfig
from sparse_dit.hosts.diffusers.attachment import Attachment, warn_if_unattached
from sparse_dit.hosts.diffusers.following import PipelineRequests
from sparse_dit.hosts.diffusers.layer import Layer
from sparse_dit.hosts.diffusers.progress import BarWatcher
from sparse_dit.pickling import pickled_by_name


@pickled_by_name
def restore_settings(document: dict[str, Any]) -> PipelineRequests:
    return PipelineRequests(SparseConfig.from_dict(document))


@pickled_by_name
def restore_attachment(model: nn.Module, settings: PipelineRequests, through_pipeline: bool) -> Attachment:
    """It finds its layers again in the model's first pass."""
    return Attachment(model, settings, through_pipeline)


@pickled_by_name
def restore_progress_bar(pipe: Any, settings: PipelineRequests | None, overridden: Any) -> BarWatcher:
    return BarWatcher(pipe, settings, warn_if_unattached, overridden)


@pickled_by_name
def restore_nothing() -> Any:
    return None


copyreg.pickle(PipelineRequests, lambda part: (restore_settings, (part.config.to_document(),)))
copyreg.pickle(Attachment, lambda part: (restore_attachment, (part.model, part.requests, part.through_pipeline)))
copyreg.pickle(BarWatcher, lambda part: (restore_progress_bar, (part.pipe, part.owner, part.overridden)))
copyreg.pickle(Layer, lambda _: (restore_nothing, ()))
