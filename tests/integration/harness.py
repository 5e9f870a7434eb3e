"""Tiny pipelines with a processor attached, and a record of what reaches the engine."""

import inspect
from typing import NamedTuple

import diffusers
import pytest
import tiny_pipes
import torch

from sparse_dit import SparseAttnProcessor
from sparse_dit.core.layout import Layout

DIFFUSERS = tuple(map(int, diffusers.__version__.split(".")[:2]))
SMALL = {"num_frames": 17, "height": 192, "width": 192}
"""5 x 12 x 12 = 720 tokens: the least at which the default pins leave blocks to choose from, at sparsity 0.3."""
_SHORT_CHUNKS = {"helios": {"num_latent_frames_per_chunk": 5}, "framepack": {"latent_window_size": 5}}
SMALL_IMAGE = {"height": 384, "width": 384}


def needs(*version):
    return pytest.mark.skipif(version > DIFFUSERS, reason=f"needs diffusers {'.'.join(map(str, version))}")


def build(name, small=True):
    """(pipeline, its arguments). `small` shrinks those that have the usual size."""
    if not tiny_pipes.is_available(name):
        pytest.skip(f"diffusers {diffusers.__version__} has no {name}")
    pipe, kwargs = tiny_pipes.FAMILIES[name]()
    if small and name == "wan_animate":
        kwargs |= {"width": 192, "segment_frame_length": 17, "pose_video": kwargs["pose_video"][:17]}
        kwargs["face_video"] = kwargs["face_video"][:17]
    elif small and kwargs.get("num_frames") == 33:
        kwargs |= SMALL | _SHORT_CHUNKS.get(name, {})
    elif small and tiny_pipes.GRIDS[name][0] == 1:
        kwargs |= SMALL_IMAGE
    return pipe, kwargs


def make_processor(**settings):
    return SparseAttnProcessor(**{"sparsity": 0.3, "min_tokens": 0, **settings})


def attach(pipe, **settings):
    processor = make_processor(**settings)
    pipe.set_attn_processor(processor)
    return processor


def sparse_result(name, **settings):
    """The latents and stats of a fresh pipeline with nothing but the processor."""
    pipe, kwargs = build(name)
    processor = attach(pipe, **settings)
    return tiny_pipes.run(pipe, kwargs), processor.stats()


class Stop(Exception):
    """Interrupts a generation."""


def first_pass(pipe, kwargs):
    """The arguments, by name, with which the pipeline first calls its transformer."""
    seen = {}

    def capture(module, args, named):
        seen.update(inspect.signature(type(module).forward).bind(module, *args, **named).arguments)
        raise Stop

    with pipe.transformer.register_forward_pre_hook(capture, with_kwargs=True, prepend=True), pytest.raises(Stop):
        tiny_pipes.run(pipe, kwargs)
    del seen["self"]
    return seen


def bare_wan():
    """A transformer, and a function that calls it on the samples and prompts with the given seeds."""
    model = build("wan_t2v")[0].transformer

    def noise(seeds, *shape):
        return torch.stack([torch.randn(shape, generator=torch.Generator().manual_seed(seed)) for seed in seeds])

    @torch.no_grad()
    def call(samples=(0,), prompts=None, drift=0.0, transformer=model):
        latents = noise(samples, 16, 5, 24, 24) + drift
        text = noise(prompts or samples, 8, tiny_pipes.TEXT_DIM)
        return transformer(latents, torch.full((len(samples),), 500.0), text).sample

    return model, call


class SparseCall(NamedTuple):
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    layouts: list[Layout]
    slots: list | None
    output: torch.Tensor
