"""Applying a family's record to a checkpoint, a pipeline's class or a loaded pipeline."""

from __future__ import annotations

from functools import partial
from typing import Any

from sparse_dit.tools.families.record import Checkpoint, Recipe
from sparse_dit.tools.families.table import recipe_for
from sparse_dit.tools.loading.pictures import size_by_short_side


def published_values(checkpoint: Checkpoint) -> dict[str, Any]:
    """Fields of `Request`, and under `size_for` the function from a picture to the `height` and `width` of its clip.

    That is left out where the clip simply has the picture's proportions at the usual number of pixels.
    """
    recipe = recipe_for(checkpoint)
    values = dict(recipe.published)
    if recipe.short_side is not None:
        largest = recipe.largest_size(checkpoint)
        most = {side: min(values["width"], largest.get(side, values["width"])) for side in ("height", "width")}
        values["size_for"] = partial(size_by_short_side, short=recipe.short_side, most=most, step=recipe.size_multiple)
    return values


def prepare_vae(vae: Any, recipe: Recipe) -> None:
    if recipe.tiled_vae:
        vae.enable_tiling()
    if recipe.sliced_vae:
        vae.enable_slicing()


def class_recipe(pipeline_class: type) -> Recipe:
    """For what all the checkpoints of a class share."""
    return recipe_for(Checkpoint(pipeline_class.__name__))


def pipeline_recipe(pipe: Any) -> Recipe:
    """A loaded pipeline has its checkpoint's configuration, but not its name."""
    index, transformer = (getattr(part, "config", {}) for part in (pipe, getattr(pipe, "transformer", None)))
    return recipe_for(Checkpoint(type(pipe).__name__, "", index, transformer))
