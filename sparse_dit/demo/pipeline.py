"""The demo pipeline: a small Wan transformer that denoises pixels directly, with no text encoder and no VAE.

The transformer predicts the clean clip rather than the velocity (Li and He, "Back to Basics: Let Denoising Generative
Models Denoise", 2025), so its narrow layers need not carry the noise from input to output.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import DiffusionPipeline, FlowMatchEulerDiscreteScheduler, WanTransformer3DModel
from diffusers.pipelines.wan.pipeline_output import WanPipelineOutput
from diffusers.utils.torch_utils import randn_tensor
from diffusers.video_processor import VideoProcessor

from sparse_dit.demo.vocabulary import DEFAULT_PROMPT, VOCABULARY, WORDS, complete_prompt, read_prompt
from sparse_dit.text.errors import InputError

WEIGHTS = Path(__file__).parent / "weights"
FRAMES, HEIGHT, WIDTH, PATCH = 16, 120, 156, 6
# Lower than in training: the model finds the layout in one step, and outlines gain from more steps at low noise.
_SHIFT = 2.5
_POSITION_FREQUENCIES = (1, 2, 3, 5, 8, 13)


def embed_scenes(scenes: torch.Tensor) -> torch.Tensor:
    """`[batch, 4]` indices into the vocabulary's slots -> `[batch, 4, words]`. All zeros is the empty prompt."""
    tokens, start = [], 0
    for index, words in zip(scenes.unbind(1), VOCABULARY.values(), strict=True):
        tokens.append(F.one_hot(index + start, len(WORDS)))
        start += len(words)
    return torch.stack(tokens, dim=1) * math.sqrt(len(WORDS))


def position_channel(frames: int, height: int, width: int) -> torch.Tensor:
    """`[1, 1, frames, height, width]`, in which the 36 pixels of a patch are sines and cosines of where it lies.

    Rotary embeddings give only relative positions, and "moving right" has to start on the left.
    """
    grid = frames, height // PATCH, width // PATCH
    places = torch.stack(torch.meshgrid([torch.linspace(-1, 1, size) for size in grid], indexing="ij"), dim=1)
    angles = torch.cat([places * (frequency * math.pi / 2) for frequency in _POSITION_FREQUENCIES], dim=1)
    return 2 * F.pixel_shuffle(torch.cat([angles.sin(), angles.cos()], dim=1), PATCH).transpose(0, 1)[None]


def predict_clean(
    transformer: Any, noisy: torch.Tensor, positions: torch.Tensor, timestep: torch.Tensor, text: torch.Tensor
) -> torch.Tensor:
    """The transformer's float32 estimate of the clean clip. It computes in the dtype of `text`."""
    hidden_states = torch.cat([noisy, positions.expand(len(noisy), -1, -1, -1, -1)], dim=1).to(text.dtype)
    output = transformer(hidden_states=hidden_states, timestep=timestep, encoder_hidden_states=text, return_dict=False)
    return output[0].float()


class DemoPipeline(DiffusionPipeline):
    """Text to video over a small vocabulary. It is called as `WanPipeline` is."""

    model_cpu_offload_seq = "transformer"
    prediction_type = "sample"
    """As diffusers' schedulers say it: the transformer gives the clean clip. Skipping steps needs to know."""
    transformer: Any
    scheduler: Any

    def __init__(self, transformer: WanTransformer3DModel, scheduler: FlowMatchEulerDiscreteScheduler) -> None:
        super().__init__()
        self.register_modules(transformer=transformer, scheduler=scheduler)
        self.video_processor = VideoProcessor(do_resize=False)

    @classmethod
    def load(cls, folder: Path = WEIGHTS, **options: Any) -> "DemoPipeline":
        """The pipeline around the packaged weights, or around those that `scripts/train_demo.py` left in `folder`.

        It is in float32, unless `options` tell the transformer's `from_pretrained` otherwise.
        """
        if not Path(folder).is_dir():
            # diffusers would take the path for a hub id.
            raise FileNotFoundError(
                f"the demo model's weights are not in {folder}; reinstall sparse-dit, or give their folder"
            )
        transformer = WanTransformer3DModel.from_pretrained(folder, **options)
        return cls(transformer, FlowMatchEulerDiscreteScheduler(shift=_SHIFT))

    def check_inputs(self, num_frames: int, height: int, width: int, num_inference_steps: int) -> None:
        most = self.transformer.config.rope_max_seq_len
        if not 1 <= num_frames <= most:
            raise InputError(f"the demo model makes 1 to {most} frames, got {num_frames}; it was trained on {FRAMES}")
        if any(side % PATCH or not PATCH <= side <= most * PATCH for side in (height, width)):
            raise InputError(
                f"the demo model's height and width are multiples of {PATCH} up to {most * PATCH}, got {height} and "
                f"{width}; it was trained on {HEIGHT} and {WIDTH}"
            )
        if num_inference_steps < 1:
            raise InputError(f"num_inference_steps must be 1 or more, got {num_inference_steps}")

    def encode_prompt(self, prompt: str | list[str], negative_prompt: str | None) -> tuple[torch.Tensor, torch.Tensor]:
        """Both embeddings. The words of a negative prompt replace the prompt's own, to steer away from that scene."""
        wanted = [complete_prompt(text) for text in ([prompt] if isinstance(prompt, str) else prompt)]
        unwanted = read_prompt(negative_prompt or "")

        def embed(scenes: list[dict[str, str]]) -> torch.Tensor:
            indices = [[words.index(scene[slot]) for slot, words in VOCABULARY.items()] for scene in scenes]
            return embed_scenes(torch.tensor(indices)).to(self._execution_device, self.transformer.dtype)

        text = embed(wanted)
        return text, embed([scene | unwanted for scene in wanted]) if unwanted else torch.zeros_like(text)

    @torch.no_grad()
    def __call__(
        self,
        prompt: str | list[str] = DEFAULT_PROMPT,
        negative_prompt: str | None = None,
        height: int = HEIGHT,
        width: int = WIDTH,
        num_frames: int = FRAMES,
        num_inference_steps: int = 15,
        guidance_scale: float = 1.0,
        generator: torch.Generator | list[torch.Generator] | None = None,
        output_type: str = "np",
        return_dict: bool = True,
        callback_on_step_end: Callable[..., dict[str, torch.Tensor]] | None = None,
    ) -> Any:
        """Generate one clip for each prompt. It was trained at the default size only."""
        self.check_inputs(num_frames, height, width, num_inference_steps)
        text, negative_text = self.encode_prompt(prompt, negative_prompt)
        device = self._execution_device
        clip = randn_tensor((len(text), 3, num_frames, height, width), generator, device, torch.float32)
        positions = position_channel(num_frames, height, width).to(device)
        self.scheduler.set_timesteps(
            sigmas=[1 - step / num_inference_steps for step in range(num_inference_steps)], device=device
        )
        self.scheduler.set_begin_index(0)

        with self.progress_bar(total=num_inference_steps) as bar:
            for step, timestep in enumerate(self.scheduler.timesteps):
                # One timestep serves the batch. Embedded for each row, it would round differently at each batch size.
                inputs = self.transformer, clip, positions, timestep[None]
                with self.transformer.cache_context("cond"):
                    clean = predict_clean(*inputs, text)
                if guidance_scale > 1:
                    with self.transformer.cache_context("uncond"):
                        clean = torch.lerp(predict_clean(*inputs, negative_text), clean, guidance_scale)
                velocity = (clip - clean.clamp(-1, 1)) / self.scheduler.sigmas[step]
                clip = self.scheduler.step(velocity, timestep, clip, return_dict=False)[0]
                if callback_on_step_end is not None:
                    clip = callback_on_step_end(self, step, timestep, {"latents": clip}).get("latents", clip)
                bar.update()

        frames = clip if output_type == "latent" else self.video_processor.postprocess_video(clip, output_type)
        self.maybe_free_model_hooks()
        return WanPipelineOutput(frames=frames) if return_dict else (frames,)
