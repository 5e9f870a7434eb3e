"""What a pickle or a `deepcopy` of an attached pipeline holds of us: a versioned config, and no class.

Pickles refer to the `restore` functions by name, so they stay in this module and keep their parameters.
"""

import copyreg
from typing import Any

from torch import nn

from sparse_dit.config import SparseConfig
from sparse_dit.pipelines.attachment import Attachment, warn_if_unattached
from sparse_dit.pipelines.generation import Generations
from sparse_dit.pipelines.layer import Layer
from sparse_dit.pipelines.progress import BarWatcher


def restore_settings(document: dict[str, Any]) -> Generations:
    return Generations(SparseConfig.from_dict(document))


def restore_attachment(model: nn.Module, settings: Generations, through_pipeline: bool) -> Attachment:
    """It finds its layers again in the model's first pass."""
    return Attachment(model, settings, through_pipeline)


def restore_progress_bar(pipe: Any, settings: Generations | None, overridden: Any) -> BarWatcher:
    return BarWatcher(pipe, settings, warn_if_unattached, overridden)


def restore_nothing() -> Any:
    return None


copyreg.pickle(Generations, lambda part: (restore_settings, (part.config.to_document(),)))
copyreg.pickle(Attachment, lambda part: (restore_attachment, (part.model, part.generations, part.through_pipeline)))
copyreg.pickle(BarWatcher, lambda part: (restore_progress_bar, (part.pipe, part.owner, part.overridden)))
copyreg.pickle(Layer, lambda _: (restore_nothing, ()))
