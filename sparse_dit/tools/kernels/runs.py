"""Whole guided runs of one layer: the dense steps, the ordering and the selection are all in them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import interpolate, rms_norm

from sparse_dit.api.attention import SparseAttention
from sparse_dit.config import SparseConfig
from sparse_dit.core.backend import Backend
from sparse_dit.core.layout import Layout
from sparse_dit.methods.slot import Slot
from sparse_dit.runtime import engine
from sparse_dit.runtime.route import Route
from sparse_dit.runtime.schedule import Schedule
from sparse_dit.tools.kernels.shapes import Shape

BRANCHES = 2


def flat_to_sharp(shape: Shape, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Query, key and value whose heads range from flat to sharp, as a trained model's do, so budgets come out uneven.

    They are random projections of one noisy smooth field, as token-major [1, heads, tokens, head_dim] views.
    """
    generator, width = torch.Generator().manual_seed(0), shape.head_dim
    video = (
        interpolate(torch.randn(1, width, 4, 6, 8, generator=generator), shape.grid, mode="trilinear")[0].flatten(1).T
    )
    parts = [video / video.std(), torch.randn(shape.text_tokens, width, generator=generator)]
    field = torch.cat(parts[::-1] if shape.text_first else parts)
    field = (field + 0.5 * torch.randn(field.shape, generator=generator)).to(device)
    sharpness = torch.logspace(-1, 2, shape.heads, base=2).to(device)[:, None]

    def project(gain: Tensor | float) -> Tensor:
        heads = field @ torch.randn(width, shape.heads * width, generator=generator).to(device)
        return (rms_norm(heads.view(1, -1, shape.heads, width), [width]) * gain).to(dtype).transpose(1, 2)

    return project(sharpness), project(1.0), project(1.0)


def run_layer(
    attention: SparseAttention, inputs: Sequence[Tensor], layout: Layout, steps: range, total: int, branches: int
) -> Tensor:
    """Make the calls of these `steps` of a new run of `total`, and return the last output.

    The sample is named. Recognising it by its values is a cost of a whole pass, and not of each of its layers.
    """
    with attention.run():
        for step in steps:
            attention.set_step(step, total)
            for _ in range(branches):
                output = attention(*inputs, layer=0, grid=layout.grid, video_start=layout.video_start, samples=[0])
    return output


def sparse_calls(
    inputs: Sequence[Tensor], layout: Layout, config: SparseConfig, backend: Backend, total: int
) -> tuple[Callable[[], None], int]:
    """A function that makes a guided run's sparse calls on a back end that has no name, and how many those are."""
    route = Route(backend, config.method or "clustered", backend.block_shape, 0, (), unit_size=backend.unit_size)
    (query, key, value), steps = inputs, config.sparse_steps(total)
    renewals = Schedule(config, total).renewals()

    def run() -> None:
        slot = Slot()
        for step in steps:
            slot.stale = step in renewals
            for _ in range(BRANCHES):
                engine.attend(query, key, value, [layout], config, route, slots=[slot])

    return run, BRANCHES * len(steps)
