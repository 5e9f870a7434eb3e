"""Tiny pipelines at their least size, with a count of the passes that really ran."""

import contextlib
from unittest import mock

import torch
from tiny_pipes import run

from integration.harness import attach, build
from sparse_dit.cache.forecast import History
from sparse_dit.hosts.diffusers.attachment import denoisers
from sparse_dit.hosts.diffusers.families import family_of

STEPS, SKIPPED = 12, 5


def smooth_in_time(pipe):
    """Random weights pass on the time embedding's fastest waves, which would make each step unlike the last."""
    for model in denoisers(pipe):
        for module in model.modules():
            if type(module).__name__.endswith(("Timesteps", "Kandinsky5TimeEmbeddings", "TimestepEmbedder")):
                module.register_forward_pre_hook(_slow_down)
    return pipe


def _slow_down(module, args):
    return args[0] / 1000, *args[1:]


def build_least(name, steps=STEPS):
    pipe, kwargs = build(name)
    smooth_in_time(pipe)
    side = 64 if name in ("ltx", "ltx2", "minimax_h3", "helios", "framepack") else 32
    kwargs |= {"height": side, "width": side, "num_inference_steps": steps + (name == "minimax_h3")}
    if name == "wan_v2v":
        kwargs |= {"latents": kwargs["latents"][:, :, :2, :4, :4], "num_inference_steps": 2 * steps}
    elif name == "skyreels_v2_diffusion_forcing":
        kwargs |= {"ar_step": 0, "causal_block_size": 1, "base_num_frames": 17}
    elif name == "chronoedit":
        kwargs["num_temporal_reasoning_steps"] = steps
    elif name == "hunyuan_video_15":
        pipe.vision_num_semantic_tokens = 4
    elif name == "wan_i2v":
        pipe.transformer.blocks = pipe.transformer.blocks[:1]
    elif name in ("cosmos", "ltx", "ltx2", "cogvideox_15", "mochi"):
        kwargs["num_frames"] = 25
    return pipe, kwargs


def skipping(pipe, **settings):
    return attach(pipe, **{"sparsity": 0, "skip_steps": SKIPPED, **settings})


def count_passes(pipe):
    """A list that grows by one in each pass that gets as far as the first block."""
    passes = []
    for model in denoisers(pipe):
        block = model.get_submodule(family_of(model).layers[0].partition(".*")[0])[0]
        block.register_forward_pre_hook(lambda *_: passes.append(1))
    return passes


@contextlib.contextmanager
def holding():
    """Within it, a skipped step repeats the last computed velocity, and nothing is repaid."""
    record = History.record
    with (
        mock.patch.object(History, "forecast", lambda self, step: self._velocity.clone()),
        mock.patch.object(History, "record", lambda self, step, velocity, repay: record(self, step, velocity, False)),
    ):
        yield


def error(found, expected):
    return (torch.dist(found, expected) / expected.norm()).item()


def errors(pipe, kwargs, generate=run, **settings):
    """Against the stock result: the forecast's error and that of holding the output; and the forecast's stats."""
    stock, processor = generate(pipe, kwargs), skipping(pipe, **settings)
    with holding():
        held = generate(pipe, kwargs)
    return error(generate(pipe, kwargs), stock), error(held, stock), processor.stats()
