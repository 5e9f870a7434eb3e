"""The record of a model family, and its parts."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sparse_dit.core.layout import Grid, Layout


class Checkpoint(NamedTuple):
    """One class serves many checkpoints. Their configuration tells them apart, or their name where that is the same."""

    pipeline: str
    """The name of the class that will run it."""
    name: str = ""
    model_index: Mapping[str, Any] = {}
    transformer: Mapping[str, Any] = {}
    """Its first transformer's config.json."""

    def is_named(self, pattern: str) -> bool:
        return re.search(pattern, self.name, re.IGNORECASE) is not None


@dataclass(frozen=True)
class Recipe:
    """How a checkpoint is meant to be loaded, called and played."""

    fps: int = 24
    size_multiple: int = 16
    dtype: str = "bfloat16"
    float32_parts: tuple[str, ...] = ()
    float16_parts: tuple[str, ...] = ()
    """Parts that stay in float16 beside a bfloat16 transformer."""
    tiled_vae: bool = False
    sliced_vae: bool = False
    scheduler: Part | None = None
    """Takes the place of the checkpoint's own, whose configuration it inherits."""
    guidance_argument: str = "guidance_scale"
    one_size: bool = False
    """Its positions are learned, so it cannot follow a picture's proportions."""
    short_side: int | None = None
    """In pixels, where a clip from a picture must have it. The long side is then at most the published width."""
    largest_size: Callable[[Checkpoint], Mapping[str, int]] = lambda _: {}
    """The most `height` and `width` that it has positions for."""
    image_pipeline: str | None = None
    """The class that runs the same weights from a picture, where the checkpoint names one that takes only text."""
    needs_last_image: bool = False
    refuses_last_image: bool = False
    published: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `Request`, where the publisher gives other values than the pipeline's class."""


class Variant:
    """The checkpoints of a family whose class name starts with `pipeline` and that pass `when`, and how they differ."""

    def __init__(self, pipeline: str, when: Callable[[Checkpoint], Any] = lambda _: True, **changes: Any) -> None:
        self.pipeline, self.when, self.changes = pipeline, when, changes

    def applied(self, recipe: Recipe, checkpoint: Checkpoint) -> Recipe:
        if not (checkpoint.pipeline.startswith(self.pipeline) and self.when(checkpoint)):
            return recipe
        published = {**recipe.published, **self.changes.get("published", {})}
        return replace(replace(recipe, **self.changes), published=published)


@dataclass(frozen=True)
class Shape:
    """Of a model's self-attention call."""

    heads: int
    grid: Grid
    head_dim: int
    text_tokens: int = 0
    text_first: bool = False

    @property
    def tokens(self) -> int:
        return math.prod(self.grid) + self.text_tokens

    @property
    def layout(self) -> Layout:
        return Layout(self.tokens, self.grid, self.text_tokens if self.text_first else 0)

    def __str__(self) -> str:
        return f"{self.heads}x{self.tokens}x{self.head_dim}"


@dataclass(frozen=True)
class Part:
    """A class of diffusers or transformers, and where its configuration differs from that class's defaults."""

    name: str
    config: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Blueprint:
    """A published pipeline's parts at their full size, from which it can be built with random weights."""

    pipeline: str
    transformer: Part
    text_encoders: tuple[Part, ...]
    vae: Part
    scheduler: Part
    # The size that the model is usually run at, under the names of the command's flags.
    height: int
    width: int
    frames: int


@dataclass(frozen=True)
class Family:
    prefix: str
    """How the names of its pipeline classes start."""
    recipe: Recipe = Recipe()
    variants: tuple[Variant, ...] = ()
    """A later one overrides an earlier one."""
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    """By the names that `kernels --shape` takes."""
    blueprints: Mapping[str, Blueprint] = field(default_factory=dict)
    """By the names that `latency --random-weights` takes."""
