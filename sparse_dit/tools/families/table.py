"""One record for each family.

The figures are from the publishers' own code and configurations, and from the examples in diffusers' documentation.
"""

from __future__ import annotations

from typing import Any

from sparse_dit.tools.families.record import Blueprint, Checkpoint, Family, Part, Recipe, Shape, Variant

_720P = {"height": 720, "width": 1280}
_T5_XXL = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 24, "feed_forward_proj": "gated-gelu"}
_WAN_PARTS = ("vae", "image_encoder")


def _is_wan_14b(checkpoint: Checkpoint) -> bool:
    return checkpoint.transformer.get("num_attention_heads") == 40 or checkpoint.is_named("14B")


def _is_wan_a14b(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.model_index.get("boundary_ratio"))


def _is_wan_ti2v(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.model_index.get("expand_timesteps"))


def _is_wan_flf2v(checkpoint: Checkpoint) -> bool:
    """It has positions for the features of two pictures."""
    return bool(checkpoint.transformer.get("pos_embed_seq_len"))


def _wan_blueprint(height: int, width: int, shift: float, **transformer: Any) -> Blueprint:
    return Blueprint(
        "WanPipeline",
        Part("WanTransformer3DModel", transformer),
        (Part("UMT5EncoderModel", {**_T5_XXL, "vocab_size": 256384}),),
        Part("AutoencoderKLWan"),
        Part(
            "UniPCMultistepScheduler",
            {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": shift},
        ),
        height,
        width,
        frames=81,
    )


_WAN = Family(
    "Wan",
    Recipe(fps=16, float32_parts=_WAN_PARTS),
    (
        Variant("WanAnimate", fps=30),
        Variant("WanPipeline", _is_wan_14b, published=_720P),
        Variant("WanVACE", _is_wan_14b, published=_720P),
        Variant("WanImageToVideo", lambda c: not _is_wan_flf2v(c), published={"steps": 40}),
        Variant("WanImageToVideo", lambda c: c.is_named("720P"), published=_720P),
        # Wan 2.1 I2V would fail on a second picture, and Wan 2.2 TI2V would ignore it.
        Variant(
            "WanImageToVideo", lambda c: c.transformer.get("image_dim") or _is_wan_ti2v(c), refuses_last_image=True
        ),
        Variant("WanImageToVideo", _is_wan_flf2v, needs_last_image=True, refuses_last_image=False, published=_720P),
        Variant("WanImageToVideo", _is_wan_a14b, published={**_720P, "guidance": 3.5}),
        Variant(
            "WanPipeline",
            _is_wan_a14b,
            published={**_720P, "steps": 40, "guidance": 4.0, "call": ("guidance_scale_2=3.0",)},
        ),
        Variant("Wan", _is_wan_ti2v, fps=24, published={"height": 704, "width": 1280, "frames": 121, "steps": 50}),
        Variant("WanPipeline", _is_wan_ti2v, image_pipeline="WanImageToVideoPipeline"),
    ),
    shapes={"wan-1.3b": Shape(12, (21, 30, 52), 128), "wan-14b": Shape(40, (21, 45, 80), 128)},
    blueprints={
        "wan-1.3b": _wan_blueprint(480, 832, 3.0, num_attention_heads=12, ffn_dim=8960, num_layers=30),
        "wan-14b": _wan_blueprint(720, 1280, 5.0, num_attention_heads=40, ffn_dim=13824, num_layers=40),
    },
)

_HUNYUAN_VIDEO = Family(
    "HunyuanVideo",
    Recipe(float16_parts=("vae", "text_encoder", "text_encoder_2"), tiled_vae=True),
    (Variant("HunyuanVideoFramepack", fps=30), Variant("HunyuanVideo15", float16_parts=())),
    shapes={
        "hunyuanvideo": Shape(24, (33, 45, 80), 128, text_tokens=6),
        # One card's share of eight under Ulysses, and the shape of the published Ascend figures.
        "hunyuanvideo-shard": Shape(3, (33, 45, 80), 128, text_tokens=6),
    },
    blueprints={
        "hunyuanvideo": Blueprint(
            "HunyuanVideoPipeline",
            Part("HunyuanVideoTransformer3DModel"),
            (
                Part("LlamaModel", {"vocab_size": 128320, "intermediate_size": 14336, "num_key_value_heads": 8}),
                Part("CLIPTextModel", {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}),
            ),
            Part("AutoencoderKLHunyuanVideo"),
            Part("FlowMatchEulerDiscreteScheduler", {"shift": 7.0}),
            height=720,
            width=1280,
            frames=129,
        )
    },
)


def _is_cogvideox_2b(checkpoint: Checkpoint) -> bool:
    """The only one without rotary embeddings."""
    return not checkpoint.transformer.get("use_rotary_positional_embeddings")


def _is_cogvideox_15(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.transformer.get("patch_size_t"))


def _cogvideox_15_largest_size(checkpoint: Checkpoint) -> dict[str, int]:
    """Its rotary table is cut from one of the sample size, which is in latents of 8 pixels."""
    sample = {side: checkpoint.transformer.get(f"sample_{side}") for side in ("height", "width")}
    return {side: 8 * latents for side, latents in sample.items() if latents}


_COGVIDEOX = Family(
    "CogVideoX",
    Recipe(fps=8, tiled_vae=True, sliced_vae=True),
    (
        Variant("CogVideoX", _is_cogvideox_2b, dtype="float16"),
        Variant(
            "CogVideoX",
            lambda c: not _is_cogvideox_2b(c),
            scheduler=Part("CogVideoXDPMScheduler", {"timestep_spacing": "trailing"}),
            published={"call": ("use_dynamic_cfg=true",)},
        ),
        Variant(
            "CogVideoX",
            _is_cogvideox_15,
            fps=16,
            short_side=768,
            largest_size=_cogvideox_15_largest_size,
            published={"height": 768, "width": 1360, "frames": 81},
        ),
    ),
    shapes={"cogvideox-5b": Shape(48, (13, 30, 45), 64, text_tokens=226, text_first=True)},
    blueprints={
        "cogvideox-5b": Blueprint(
            "CogVideoXPipeline",
            Part(
                "CogVideoXTransformer3DModel",
                {"num_attention_heads": 48, "num_layers": 42, "use_rotary_positional_embeddings": True},
            ),
            (Part("T5EncoderModel", _T5_XXL),),
            Part("AutoencoderKLCogVideoX"),
            Part("CogVideoXDDIMScheduler", {"prediction_type": "v_prediction", "timestep_spacing": "trailing"}),
            height=480,
            width=720,
            frames=49,
        )
    },
)

_HELIOS = Family(
    "Helios",
    Recipe(float32_parts=("vae",)),
    (
        Variant("HeliosPyramid", published={"call": ("pyramid_num_inference_steps_list=[20, 20, 20]",)}),
        Variant(
            "HeliosPyramid",
            lambda c: c.model_index.get("is_distilled"),
            published={
                "guidance": 1.0,
                "call": ("pyramid_num_inference_steps_list=[2, 2, 2]", "is_amplify_first_chunk=true"),
            },
        ),
    ),
)

_KANDINSKY = Family(
    "Kandinsky5",
    variants=(
        Variant("Kandinsky5T2V", lambda c: c.is_named(r"\bPro\b"), published={"height": 768, "width": 1024}),
        Variant("Kandinsky5T2V", lambda c: c.is_named(r"\b10s\b"), published={"frames": 241}),
        Variant("Kandinsky5", lambda c: c.is_named("nocfg"), published={"guidance": 1.0}),
        Variant("Kandinsky5", lambda c: c.is_named("distilled16"), published={"steps": 16, "guidance": 1.0}),
    ),
)

_FLUX = Family(
    "Flux",
    variants=(
        Variant(
            "FluxPipeline",
            lambda c: c.transformer.get("guidance_embeds") is False,
            published={"steps": 4, "guidance": 0.0},
        ),
        Variant("FluxKontext", published={"height": 1024, "width": 1024, "guidance": 2.5}),
        Variant(
            "Flux2Klein",
            lambda c: c.model_index.get("is_distilled") and "KV" not in c.pipeline,
            published={"steps": 4, "guidance": 1.0},
        ),
    ),
)

FAMILIES = (
    _WAN,
    _HUNYUAN_VIDEO,
    _COGVIDEOX,
    _HELIOS,
    _KANDINSKY,
    _FLUX,
    Family("Demo", Recipe(fps=8, size_multiple=6)),
    Family(
        "SkyReelsV2",
        Recipe(float32_parts=_WAN_PARTS),
        (Variant("SkyReelsV2", lambda c: c.is_named("720P"), published={**_720P, "frames": 121}),),
    ),
    Family("ChronoEdit", Recipe(fps=16, float32_parts=_WAN_PARTS, published={"frames": 5})),
    Family("Motif", variants=(Variant("MotifVideoPipeline", image_pipeline="MotifVideoImage2VideoPipeline"),)),
    Family("ConsisID", Recipe(fps=8, one_size=True)),
    Family("EasyAnimate", Recipe(fps=8)),
    Family("Mochi", Recipe(fps=30, tiled_vae=True, published={"height": 480, "width": 848, "frames": 163})),
    Family(
        "LTX",
        Recipe(size_multiple=32),
        (
            Variant("LTXPipeline", image_pipeline="LTXImageToVideoPipeline"),
            Variant("LTX2Pipeline", image_pipeline="LTX2ImageToVideoPipeline"),
        ),
    ),
    Family("Cosmos", Recipe(fps=30), (Variant("Cosmos2", fps=16), Variant("Cosmos2_5_Transfer", fps=30))),
    Family("Chroma"),
    Family(
        "ZImage", variants=(Variant("ZImage", lambda c: c.is_named("Turbo"), published={"steps": 8, "guidance": 0.0}),)
    ),
    Family("QwenImage", Recipe(guidance_argument="true_cfg_scale")),
    Family("StableDiffusion3", Recipe(dtype="float16")),
)
_UNKNOWN = Family("", Recipe(size_multiple=1))


def recipe_for(checkpoint: Checkpoint) -> Recipe:
    family = next((family for family in FAMILIES if checkpoint.pipeline.startswith(family.prefix)), _UNKNOWN)
    recipe = family.recipe
    for variant in family.variants:
        recipe = variant.applied(recipe, checkpoint)
    return recipe
