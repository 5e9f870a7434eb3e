"""How each family's pipeline is meant to be loaded and played, after the examples in diffusers' documentation."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    fps: int = 24
    size_multiple: int = 1
    dtype: str = "bfloat16"
    float32_parts: tuple[str, ...] = ()
    float16_parts: tuple[str, ...] = ()
    """Parts that stay in float16 beside a bfloat16 transformer."""
    tiled_vae: bool = False
    guidance_argument: str = "guidance_scale"
    one_size: bool = False
    """Its positions are learned, so it cannot follow a picture's proportions."""


_WAN_PARTS = ("vae", "image_encoder")
_HUNYUAN_PARTS = ("vae", "text_encoder", "text_encoder_2")
# By the start of the pipeline's class name; the first match wins.
_RECIPES = {
    "Demo": Recipe(fps=8, size_multiple=6),
    "WanAnimate": Recipe(fps=30, size_multiple=16, float32_parts=_WAN_PARTS),
    "Wan": Recipe(fps=16, size_multiple=16, float32_parts=_WAN_PARTS),
    "SkyReelsV2": Recipe(fps=24, size_multiple=16, float32_parts=_WAN_PARTS),
    "ChronoEdit": Recipe(fps=16, size_multiple=16, float32_parts=_WAN_PARTS),
    "Helios": Recipe(fps=24, size_multiple=16, float32_parts=("vae",)),
    "Motif": Recipe(fps=24, size_multiple=16),
    "Kandinsky5": Recipe(fps=24, size_multiple=16),
    "HunyuanVideoFramepack": Recipe(fps=30, size_multiple=16, float16_parts=_HUNYUAN_PARTS, tiled_vae=True),
    "HunyuanVideo15": Recipe(fps=24, size_multiple=16, tiled_vae=True),
    "HunyuanVideo": Recipe(fps=24, size_multiple=16, float16_parts=_HUNYUAN_PARTS, tiled_vae=True),
    "ConsisID": Recipe(fps=8, size_multiple=16, one_size=True),
    "EasyAnimate": Recipe(fps=8, size_multiple=16),
    "CogVideoX": Recipe(fps=8, size_multiple=16),
    "Mochi": Recipe(fps=30, size_multiple=16, tiled_vae=True),
    "LTX": Recipe(fps=24, size_multiple=32),
    "Cosmos2_5_Transfer": Recipe(fps=30, size_multiple=16),
    "Cosmos2": Recipe(fps=16, size_multiple=16),
    "Cosmos": Recipe(fps=30, size_multiple=16),
    "Flux": Recipe(size_multiple=16),
    "Chroma": Recipe(size_multiple=16),
    "ZImage": Recipe(size_multiple=16),
    "QwenImage": Recipe(size_multiple=16, guidance_argument="true_cfg_scale"),
    "StableDiffusion3": Recipe(size_multiple=16, dtype="float16"),
}


def recipe_for(pipeline_class: type) -> Recipe:
    return next((recipe for start, recipe in _RECIPES.items() if pipeline_class.__name__.startswith(start)), Recipe())
