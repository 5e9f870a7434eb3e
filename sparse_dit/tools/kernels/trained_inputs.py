"""A trained model's queries, keys and values at any shape, taken from the demo model as it makes clips of that size."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dit.demo.pipeline import PATCH, DemoPipeline
from sparse_dit.demo.vocabulary import VOCABULARY
from sparse_dit.text.errors import InputError
from sparse_dit.tools.families.record import Shape
from sparse_dit.tools.measuring.baseline import SdpaCall, intercept

STEPS, STEP = 10, 6
"""The middle of a run's sparse steps. One of these steps is a tenth of the schedule, which is an order's mean age."""

Qkv = tuple[Tensor, Tensor, Tensor]
"""Token-major [1, heads, tokens, head_dim] views, as a model's projections leave them."""


class TrainedInputs(NamedTuple):
    now: Qkv
    earlier: Qkv
    """The same heads one step before. A method that holds an order or a selection makes it from these."""


def trained_inputs(shape: Shape, device: torch.device, dtype: torch.dtype) -> TrainedInputs:
    """Heads from all the model's layers, and from as many clips as it takes. Text tokens repeat the video's."""
    pipe = DemoPipeline.load(torch_dtype=dtype).to(device)
    pipe.set_progress_bar_config(disable=True)
    model = pipe.transformer.config
    if shape.head_dim != model.attention_head_dim:
        raise InputError(f"the inputs come from the demo model, whose heads have size {model.attention_head_dim}")
    clips = math.ceil(shape.heads / (model.num_layers * model.num_attention_heads))
    calls = [_sample(pipe, shape, number) for number in range(clips)]
    steps = (_as_one_call([call for clip in calls for call in clip[step]], shape) for step in (STEP, STEP - 1))
    return TrainedInputs(*steps)


def _sample(pipe: DemoPipeline, shape: Shape, number: int) -> dict[int, list[SdpaCall]]:
    """One clip's self-attention calls in the two steps."""
    calls: dict[int, list[SdpaCall]] = {STEP - 1: [], STEP: []}

    def record(call: SdpaCall) -> Tensor:
        if call.query.shape == call.key.shape and pipe.scheduler.step_index in calls:
            calls[pipe.scheduler.step_index].append(call)
        return call()

    frames, height, width = shape.grid
    prompt = " ".join(words[number % len(words)] for words in VOCABULARY.values())
    with intercept(pipe, record):
        pipe(
            prompt,
            height=height * PATCH,
            width=width * PATCH,
            num_frames=frames,
            num_inference_steps=STEPS,
            generator=torch.Generator().manual_seed(number),
            output_type="latent",
        )
    return calls


def _as_one_call(calls: list[SdpaCall], shape: Shape) -> Qkv:
    heads = [head for call in calls for head in zip(call.query[0], call.key[0], call.value[0], strict=True)]
    chosen = [heads[(2 * index + 1) * len(heads) // (2 * shape.heads)] for index in range(shape.heads)]
    tokens = (torch.arange(shape.tokens) - shape.layout.video_start) % math.prod(shape.grid)
    query, key, value = (torch.stack(part, dim=1)[tokens] for part in zip(*chosen, strict=True))
    # Layers differ in scale, and the largest would otherwise set the error alone.
    value /= value.float().square().mean((0, 2), keepdim=True).sqrt()
    return query[None].transpose(1, 2), key[None].transpose(1, 2), value[None].transpose(1, 2)
