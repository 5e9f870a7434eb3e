"""Looking up what a family's record says about a checkpoint, a pipeline's class or a loaded pipeline."""

from __future__ import annotations

from typing import Any

from sparse_dit.tools.families.record import Checkpoint, Recipe
from sparse_dit.tools.families.table import recipe_for


def published_values(checkpoint: Checkpoint) -> dict[str, Any]:
    """Fields of `Request`."""
    return dict(recipe_for(checkpoint).published)


def class_recipe(pipeline_class: type) -> Recipe:
    """For what all the checkpoints of a class share."""
    return recipe_for(Checkpoint(pipeline_class.__name__))


def pipeline_recipe(pipe: Any) -> Recipe:
    """A loaded pipeline has its checkpoint's configuration, but not its name."""
    index, transformer = (getattr(part, "config", {}) for part in (pipe, getattr(pipe, "transformer", None)))
    return recipe_for(Checkpoint(type(pipe).__name__, "", index, transformer))
