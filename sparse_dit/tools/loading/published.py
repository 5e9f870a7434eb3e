"""The size, length, steps and guidance that a checkpoint's publisher gives, where its pipeline class has others.

One class serves many checkpoints, so they are told apart by their configuration, and by name where that is the same.
The figures are from the publishers' own code and from the examples in diffusers' documentation.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple


class Checkpoint(NamedTuple):
    pipeline: str
    """The name of the class that will run it."""
    name: str
    model_index: dict[str, Any]
    transformer: dict[str, Any]
    """Its first transformer's config.json."""

    def is_named(self, pattern: str) -> bool:
        return re.search(pattern, self.name, re.IGNORECASE) is not None

    @property
    def needs_last_image(self) -> bool:
        """Wan 2.1 FLF2V has positions for the features of two pictures."""
        return self.pipeline == "WanImageToVideoPipeline" and bool(self.transformer.get("pos_embed_seq_len"))

    @property
    def refuses_last_image(self) -> bool:
        """Wan 2.1 I2V would fail on a second picture, and Wan 2.2 TI2V would ignore it."""
        takes_one = self.transformer.get("image_dim") or self.model_index.get("expand_timesteps")
        return self.pipeline == "WanImageToVideoPipeline" and bool(takes_one) and not self.needs_last_image


_720P = {"height": 720, "width": 1280}

# (start of the pipeline's class name, which of its checkpoints, their values). A later match overrides an earlier one.
_RULES: list[tuple[str, Callable[[Checkpoint], Any], dict[str, Any]]] = [
    ("WanPipeline", lambda c: c.transformer.get("num_attention_heads") == 40 or c.is_named("14B"), _720P),
    ("WanVACE", lambda c: c.transformer.get("num_attention_heads") == 40 or c.is_named("14B"), _720P),
    ("WanImageToVideo", lambda c: not c.needs_last_image, {"steps": 40}),
    ("WanImageToVideo", lambda c: c.needs_last_image or c.is_named("720P"), _720P),
    ("WanImageToVideo", lambda c: c.model_index.get("boundary_ratio"), {**_720P, "guidance": 3.5}),
    (
        "WanPipeline",
        lambda c: c.model_index.get("boundary_ratio"),
        {**_720P, "steps": 40, "guidance": 4.0, "call": ("guidance_scale_2=3.0",)},
    ),
    (
        "Wan",
        lambda c: c.model_index.get("expand_timesteps"),
        {"height": 704, "width": 1280, "frames": 121, "steps": 50},
    ),
    ("SkyReelsV2", lambda c: c.is_named("720P"), {**_720P, "frames": 121}),
    ("ChronoEdit", lambda c: True, {"frames": 5}),
    ("HeliosPyramid", lambda c: True, {"call": ("pyramid_num_inference_steps_list=[20, 20, 20]",)}),
    (
        "HeliosPyramid",
        lambda c: c.model_index.get("is_distilled"),
        {"guidance": 1.0, "call": ("pyramid_num_inference_steps_list=[2, 2, 2]", "is_amplify_first_chunk=true")},
    ),
    ("CogVideoX", lambda c: c.transformer.get("patch_size_t"), {"height": 768, "width": 1360, "frames": 81}),
    ("Mochi", lambda c: True, {"height": 480, "width": 848, "frames": 163}),
    ("Kandinsky5T2V", lambda c: c.is_named(r"\bPro\b"), {"height": 768, "width": 1024}),
    ("Kandinsky5T2V", lambda c: c.is_named(r"\b10s\b"), {"frames": 241}),
    ("Kandinsky5", lambda c: c.is_named("nocfg"), {"guidance": 1.0}),
    ("Kandinsky5", lambda c: c.is_named("distilled16"), {"steps": 16, "guidance": 1.0}),
    ("FluxPipeline", lambda c: c.transformer.get("guidance_embeds") is False, {"steps": 4, "guidance": 0.0}),
    ("FluxKontext", lambda c: True, {"height": 1024, "width": 1024, "guidance": 2.5}),
    (
        "Flux2Klein",
        lambda c: c.model_index.get("is_distilled") and "KV" not in c.pipeline,
        {"steps": 4, "guidance": 1.0},
    ),
    ("ZImage", lambda c: c.is_named("Turbo"), {"steps": 8, "guidance": 0.0}),
]


def published_values(checkpoint: Checkpoint) -> dict[str, Any]:
    """Fields of `Request`."""
    values: dict[str, Any] = {}
    for start, applies, found in _RULES:
        if checkpoint.pipeline.startswith(start) and applies(checkpoint):
            values |= found
    return values
