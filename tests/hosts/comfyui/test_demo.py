"""The demo weights in ComfyUI's `WanModel` lose as much to each config as they do in diffusers."""

import functools
import math

import pytest
import torch
from hosts.comfyui.clips import schedule
from hosts.comfyui.fake import Fake
from scenarios import noise

from sparse_dit import SparseAttnProcessor
from sparse_dit.demo.pipeline import DemoPipeline, position_channel
from sparse_dit.demo.vocabulary import DEFAULT_PROMPT

SIZE, STEPS = (4, 72, 96), 24
RENAMED = {
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    **{"attn1": "self_attn", "attn2": "cross_attn", "to_out.0": "o", ".to_": ".", "norm2": "norm3"},
    **{"ffn.net.0.proj": "ffn.0", "ffn.net.2": "ffn.2", ".scale_shift_table": ".modulation"},
    **{"scale_shift_table": "head.modulation", "proj_out": "head.head"},
}


@functools.cache
def pipeline():
    pipe = DemoPipeline.load()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def demo_model(real):
    sizes = {"dim": 256, "ffn_dim": 768, "freq_dim": 64, "text_dim": 22, "num_heads": 2, "num_layers": 6}
    patcher = real.model("WAN21_T2V", shift=2.5, patch_size=(1, 6, 6), in_dim=4, out_dim=3, **sizes)
    base, weights = patcher.model, pipeline().transformer.state_dict().items()
    renamed = {functools.reduce(lambda key, pair: key.replace(*pair), RENAMED.items(), key): w for key, w in weights}
    base.diffusion_model.load_state_dict(renamed)
    # It works on pixels, takes their positions as a fourth channel, and gives the clean clip.
    base.latent_format = real.comfy.latent_formats.LatentFormat()
    base.concat_cond = lambda **_: None
    base.model_sampling.calculate_input = lambda _, x: torch.cat(
        [x, position_channel(*x.shape[2:]).expand(len(x), -1, -1, -1, -1)], 1
    )
    base.model_sampling.calculate_denoised = lambda _, clean, x: clean
    patcher.set_model_sampler_post_cfg_function(lambda step: step["denoised"].clamp(-1, 1))
    return patcher


@functools.cache
def in_diffusers(config, seed):
    processor = config and SparseAttnProcessor(config, min_tokens=0)
    if processor:
        processor.attach(pipeline())
    sizes = dict(zip(("num_frames", "height", "width"), SIZE, strict=True))
    generator = torch.Generator().manual_seed(seed)
    output = pipeline()(
        num_inference_steps=STEPS, guidance_scale=Fake.GUIDANCE, generator=generator, output_type="latent", **sizes
    )
    if processor:
        processor.detach()
    return output.frames


def in_comfyui(real, config, seed, split=None, windows=1):
    """With two windows, the second holds the clip."""
    model = real.node(demo_model(real), config, min_tokens="0") if config else demo_model(real)
    clip = torch.cat([noise(seed + 100 * window, 1, 3, *SIZE) for window in reversed(range(windows))], 2)
    sigmas, prompts = schedule(STEPS, 2.5), pipeline().encode_prompt(DEFAULT_PROMPT, None)
    for part in [sigmas[: split + 1], sigmas[split:]] if split else [sigmas]:
        clip = real.sample(real.windows(model, SIZE[0], 0), clip, part, prompts)
    return clip[:, :, -SIZE[0] :]


def psnr(found, expected):
    return 10 * math.log10(4 / float((found - expected).square().mean()))


def test_the_dense_clips_agree(real):
    assert psnr(in_comfyui(real, None, 0), in_diffusers(None, 0)) > 70


@pytest.mark.parametrize("config", ["default", "balanced"])
@pytest.mark.parametrize("way", [{}, {"split": STEPS // 2}, {"windows": 2}], ids=["plain", "two stages", "windows"])
def test_a_config_is_within_one_and_a_half_db_of_diffusers(real, config, way):
    dense = in_diffusers(None, 0)
    found, expected = psnr(in_comfyui(real, config, 0, **way), dense), psnr(in_diffusers(config, 0), dense)
    print(f"{config} {way}: {found:.2f} dB in ComfyUI, {expected:.2f} in diffusers")
    assert abs(found - expected) < 1.5
