"""Trains the demo model on generated scenes, against the clock.

Flow matching (Lipman et al., 2022), with Muon on the blocks' matrices and AdamW on the rest.
The learning rate falls to zero at the deadline, which does the work of a weight average.
"""

import itertools
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from PIL import Image
from safetensors.torch import save
from torch.nn.attention import SDPBackend, sdpa_kernel

from sparse_dit.demo.muon import Muon
from sparse_dit.demo.pipeline import PATCH, DemoPipeline, embed_scenes, position_channel, predict_clean
from sparse_dit.demo.scenes import random_scenes, render
from sparse_dit.demo.vocabulary import WORDS
from sparse_dit.text.files import write_atomic

logger = logging.getLogger(__name__)

SHEET_PROMPTS = (
    "a red ball moving right over grass",
    "a yellow star circling over water",
    "a blue square moving left over sand",
    "a purple triangle moving up through clouds",
    "a white ring bouncing over bricks",
    "a green star moving down over bricks",
    "a yellow triangle bouncing over grass",
    "a red ring circling over clouds",
)
_LEARNING_RATE = 2e-3
_WARMUP_STEPS = 60
_DECAY_SHARE = 0.6
_EMPTY_PROMPT_SHARE = 0.07
_PURE_NOISE_SHARE = 0.12
# In pixel space the layout is settled while the clip is still over 90% noise, so training lingers there.
_SHIFT = 5.0
_BATCHES_PER_RENDER = 8
_CHECKPOINT_SECONDS = 20
_KERNELS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

ClipSize = tuple[int, int, int]
Batch = tuple[torch.Tensor, torch.Tensor]


def build_transformer() -> WanTransformer3DModel:
    """Untrained, with most heads starting out local: a short run would spend much of its time finding neighbours."""
    model = WanTransformer3DModel(
        patch_size=(1, PATCH, PATCH),
        num_attention_heads=2,
        attention_head_dim=128,
        in_channels=4,
        out_channels=3,
        text_dim=len(WORDS),
        freq_dim=64,
        ffn_dim=768,
        num_layers=6,
        rope_max_seq_len=256,
    )
    # A bias shared by queries and keys on an axis's fastest rotary pairs makes the logits peak at distance 0 on it.
    time_axis, row_axis, column_axis = 0, 44, 86
    with torch.no_grad():
        for layer, block in enumerate(model.blocks):
            bias = torch.zeros(2, 128)
            for axis in (row_axis, column_axis):
                bias[0, axis : axis + 10 : 2] = 3
            if layer % 2 == 0:
                for axis in (time_axis, row_axis, column_axis):
                    bias[1, axis + 2 : axis + 10 : 2] = 3
            for projection, norm in ((block.attn1.to_q, block.attn1.norm_q), (block.attn1.to_k, block.attn1.norm_k)):
                projection.bias.copy_(bias.flatten())
                norm.weight.fill_(1.4)
        model.proj_out.weight.mul_(0.1)
    return model


def train(folder: Path, deadline: float, size: ClipSize, batch_size: int, device: torch.device) -> int:
    """Train until `time.monotonic()` reaches `deadline`, keep the weights in `folder`, and return the steps made."""
    model = build_transformer().to(device).train()
    muon, adam = _optimizers(model)
    positions = position_channel(*size).to(device)
    batches = _batches(size, batch_size, device)

    def backward() -> torch.Tensor:
        model.zero_grad()
        with sdpa_kernel(_KERNELS, set_priority=True):
            loss = _loss(model, positions, *next(batches))
            loss.backward()
        return loss.detach()

    if device.type == "cuda":
        _compile_blocks(model, backward)
    began = saved = time.monotonic()
    logger.info("%.0f s left for training", deadline - began)
    losses = []
    for step in itertools.count(1):
        left = max(0.0, deadline - time.monotonic()) / max(deadline - began, 1e-3)
        rate = _LEARNING_RATE * min(1.0, step / _WARMUP_STEPS) * min(1.0, left / _DECAY_SHARE)
        losses.append(backward())
        # One overflow must not poison the weights, and testing for it would stall the device.
        gradients = [parameter.grad for parameter in model.parameters()]
        norm = torch.nn.utils.get_total_norm(gradients)
        torch._foreach_mul_(gradients, (1 / norm).clamp(max=1).nan_to_num(0))
        for gradient in gradients:
            gradient.nan_to_num_(0, 0, 0)
        adam.param_groups[0]["lr"] = rate
        adam.step()
        muon.step(rate)
        if left == 0 or time.monotonic() - saved > _CHECKPOINT_SECONDS:
            logger.info("step %d: loss %.5f, learning rate %.1e", step, torch.stack(losses).mean().item(), rate)
            _save(model, folder)
            saved, losses = time.monotonic(), []
        if left == 0:
            break
    return step


def contact_sheet(folder: Path, size: ClipSize, device: torch.device) -> Image.Image:
    """Six frames of each of SHEET_PROMPTS, one prompt a row, from the weights as saved."""
    pipe = DemoPipeline.load(folder).to(device)
    pipe.set_progress_bar_config(disable=True)
    frames, height, width = size
    seeded = torch.Generator().manual_seed(0)
    with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
        clips = pipe(list(SHEET_PROMPTS), None, height, width, frames, generator=seeded, output_type="pt").frames
    shown = clips[:, torch.linspace(0, frames - 1, 6).round().long()]
    sheet = shown.permute(0, 3, 1, 4, 2).reshape(len(clips) * height, 6 * width, 3)
    return Image.fromarray((sheet * 255).round().byte().cpu().numpy())


def _batches(size: ClipSize, batch_size: int, device: torch.device) -> Iterator[Batch]:
    """Clips and their prompt embeddings, without end."""
    while True:
        scenes = random_scenes(batch_size * _BATCHES_PER_RENDER, device)
        prompted = torch.rand(len(scenes), 1, 1, device=device) >= _EMPTY_PROMPT_SHARE
        clips, text = render(scenes, *size), embed_scenes(scenes) * prompted
        yield from zip(clips.split(batch_size), text.split(batch_size), strict=True)


def _loss(model: Any, positions: torch.Tensor, clips: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
    # Noise levels are spread evenly over the batch. At pure noise the model has only the prompt to go on.
    count, device = len(clips), clips.device
    spread = (torch.arange(count, device=device) + torch.rand(count, device=device)) / count
    times = (spread / (1 - _PURE_NOISE_SHARE)).clamp(0.02, 1)
    sigma = (_SHIFT * times / (1 + (_SHIFT - 1) * times)).view(-1, 1, 1, 1, 1)
    noisy = torch.lerp(clips, torch.randn_like(clips), sigma)
    with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
        clean = predict_clean(model, noisy, positions, 1000 * sigma.flatten(), text)
    # The error in velocity, with a cap on the weight of nearly clean clips.
    return ((clean - clips) / sigma.clamp(min=0.3)).square().mean()


def _optimizers(model: Any) -> tuple[Muon, torch.optim.AdamW]:
    matrices: list[torch.Tensor] = []
    others: list[torch.Tensor] = []
    for name, parameter in model.named_parameters():
        (matrices if name.startswith("blocks.") and parameter.ndim == 2 else others).append(parameter)
    return Muon(matrices, weight_decay=0.03), torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0)


def _compile_blocks(model: Any, backward: Callable[[], torch.Tensor]) -> None:
    """Compile the blocks, and keep the result only if one step with it works."""
    for block in model.blocks:
        block.forward = torch.compile(block.forward, dynamic=False)
    try:
        backward()
        torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()], error_if_nonfinite=True)
    except Exception:
        logger.exception("Compilation failed, so training goes on without it")
        for block in model.blocks:
            del block.forward


def _save(model: Any, folder: Path) -> None:
    model.save_config(folder)
    weights = {name: value.to("cpu", torch.float16).contiguous() for name, value in model.state_dict().items()}
    write_atomic(folder / "diffusion_pytorch_model.safetensors", save(weights, metadata={"format": "pt"}))
