"""Whole pipelines with tiny random weights, saved as real checkpoints are, with text encoder, tokenizer and VAE.

    folder = save("wan_t2v", tmp_path)
    main(["generate", "--model", str(folder), "--prompt", "a cat", *FLAGS])

Saving twice gives the same weights. `wan_i2v` also needs `--image`, for which `save_picture` makes a file.
"""

import string
from pathlib import Path

import diffusers
import numpy as np
import safetensors.torch
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

FRAMES, HEIGHT, WIDTH = 9, 192, 256
TOKENS = 3 * 12 * 16
SIZE_FLAGS = ["--frames", str(FRAMES), "--height", str(HEIGHT), "--width", str(WIDTH)]
FLAGS = [*SIZE_FLAGS, "--steps", "3", "--min-tokens", "0", "--sink-frames", "0", "--sparsity", "0.4"]
"""A quick run that makes sparse calls."""

_TEXT_DIM = 32
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 64}
_SYMBOLS = ["<pad>", "<unk>", "</s>", *string.ascii_lowercase]
_ENCODER = {"hidden_size": _TEXT_DIM, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 3}
_T5 = {"vocab_size": len(_SYMBOLS), "d_model": _TEXT_DIM, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}


def save(name: str, parent: Path) -> Path:
    """Save the pipeline `name`, one of `BUILDERS`, under `parent` unless it is there, and return its folder."""
    folder = parent / name
    if not folder.exists():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            BUILDERS[name]().save_pretrained(folder)
    return folder


def save_picture(path: Path, seed: int = 0) -> Path:
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(48, 64, 3), dtype=np.uint8)).save(path)
    return path


def _tokenizer():
    """One token a letter, and one to end the text."""
    letters = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(_SYMBOLS)}, [], unk_token="<unk>"))
    letters.pre_tokenizer = pre_tokenizers.Whitespace()
    letters.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 2)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, pad_token="<pad>", unk_token="<unk>", eos_token="</s>"
    )


def _wan_parts(**transformer):
    return {
        "tokenizer": _tokenizer(),
        "text_encoder": transformers.UMT5EncoderModel(transformers.UMT5Config(**_T5)),
        "vae": diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        "scheduler": diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
        "transformer": diffusers.WanTransformer3DModel(
            **_HEADS, text_dim=_TEXT_DIM, freq_dim=32, ffn_dim=64, num_layers=2, rope_max_seq_len=64, **transformer
        ),
    }


def _wan_t2v():
    return diffusers.WanPipeline(**_wan_parts())


def _wan_fine():
    """A token is 8 pixels wide, not 16, so a clip that is long enough to go sparse is quick to decode and compare."""
    return diffusers.WanPipeline(**_wan_parts(patch_size=(1, 1, 1)))


def _wan_ti2v():
    """Saved as a text-to-video pipeline that also takes a picture, as Wan 2.2 TI2V is."""
    return diffusers.WanPipeline(**_wan_parts(), expand_timesteps=True)


def _wan_i2v():
    vision = transformers.CLIPVisionConfig(**_ENCODER, image_size=32, patch_size=16)
    return diffusers.WanImageToVideoPipeline(
        **_wan_parts(in_channels=36, image_dim=_TEXT_DIM, added_kv_proj_dim=128),
        image_encoder=transformers.CLIPVisionModel(vision),
        image_processor=transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
    )


def _wan22_i2v():
    """Two transformers, and no image encoder. Of 4 steps each takes 2. Its tokens are as in `wan_fine`."""
    parts = _wan_parts(in_channels=36, patch_size=(1, 1, 1))
    parts["scheduler"] = diffusers.UniPCMultistepScheduler.from_config(parts["scheduler"].config, flow_shift=3.0)
    second = _wan_parts(in_channels=36, patch_size=(1, 1, 1))["transformer"]
    return diffusers.WanImageToVideoPipeline(**parts, transformer_2=second, boundary_ratio=0.875)


def save_lora(path: Path, seed: int = 0, width: int = 128, layer: str = "blocks.1.attn1.to_v") -> Path:
    """For the tiny Wans."""
    down, up = torch.randn(2, 4, width, generator=torch.Generator().manual_seed(seed)) / 4
    weights = {
        f"transformer.{layer}.lora_A.weight": down.clone(),
        f"transformer.{layer}.lora_B.weight": up.T.contiguous(),
    }
    safetensors.torch.save_file(weights, path)
    return path


def _hunyuan_video():
    text = {**_ENCODER, "vocab_size": len(_SYMBOLS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return diffusers.HunyuanVideoPipeline(
        tokenizer=_tokenizer(),
        text_encoder=transformers.LlamaModel(transformers.LlamaConfig(**text)),
        tokenizer_2=_tokenizer(),
        text_encoder_2=transformers.CLIPTextModel(transformers.CLIPTextConfig(**text)),
        vae=diffusers.AutoencoderKLHunyuanVideo(
            latent_channels=4, block_out_channels=(4,) * 4, layers_per_block=1, norm_num_groups=2
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0),
        transformer=diffusers.HunyuanVideoTransformer3DModel(
            **_HEADS,
            in_channels=4,
            out_channels=4,
            num_layers=1,
            num_single_layers=1,
            num_refiner_layers=1,
            mlp_ratio=1.0,
            text_embed_dim=_TEXT_DIM,
            pooled_projection_dim=_TEXT_DIM,
            rope_axes_dim=(16, 24, 24),
        ),
    )


def _cogvideox():
    return diffusers.CogVideoXPipeline(
        tokenizer=_tokenizer(),
        text_encoder=transformers.T5EncoderModel(transformers.T5Config(**_T5)),
        vae=diffusers.AutoencoderKLCogVideoX(
            latent_channels=4, block_out_channels=(4,) * 4, layers_per_block=1, norm_num_groups=2
        ),
        scheduler=diffusers.CogVideoXDDIMScheduler(prediction_type="v_prediction", timestep_spacing="trailing"),
        transformer=diffusers.CogVideoXTransformer3DModel(
            **_HEADS,
            in_channels=4,
            out_channels=4,
            time_embed_dim=16,
            text_embed_dim=_TEXT_DIM,
            num_layers=2,
            sample_height=HEIGHT // 8,
            sample_width=WIDTH // 8,
            sample_frames=FRAMES,
            use_rotary_positional_embeddings=True,
        ),
    )


def _flux():
    """An image model: it takes no `--frames` but 1."""
    text = {**_ENCODER, "vocab_size": len(_SYMBOLS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    short = _tokenizer()
    short.model_max_length = 77
    return diffusers.FluxPipeline(
        tokenizer=short,
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**text)),
        tokenizer_2=_tokenizer(),
        text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**_T5)),
        vae=diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(4,) * 4,
            norm_num_groups=2,
            shift_factor=0.0,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=diffusers.FluxTransformer2DModel(
            **_HEADS,
            in_channels=16,
            num_layers=1,
            num_single_layers=1,
            joint_attention_dim=_TEXT_DIM,
            pooled_projection_dim=_TEXT_DIM,
            guidance_embeds=True,
            axes_dims_rope=(16, 24, 24),
        ),
    )


BUILDERS = {
    "wan_t2v": _wan_t2v,
    "wan_fine": _wan_fine,
    "wan_i2v": _wan_i2v,
    "wan_ti2v": _wan_ti2v,
    "wan22_i2v": _wan22_i2v,
    "hunyuan_video": _hunyuan_video,
    "cogvideox": _cogvideox,
    "flux": _flux,
}
