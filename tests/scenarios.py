"""Requests that are cancelled, resumed, nested or interleaved, and a toy model that each host can run them on."""

import contextlib
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from sparse_dit import SparseAttention, SparseAttnProcessor, register_model

GRID, TOKENS, WIDTH = (5, 8, 16), 640, 32
SETTINGS = {"sparsity": 0.4, "min_tokens": 0, "dense_layers": 0, "sink_frames": 0}


@dataclass(frozen=True)
class Request:
    seed: int
    steps: tuple[int, ...] = tuple(range(6))
    """Those that it names, in order. It is cancelled if they stop short of the total."""
    total: int = 6
    prompts: tuple[int, ...] = (1, 0)
    """One pass for each."""
    windows: int = 1
    names_each_pass: bool = False


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Sdpa:
    def __call__(self, block, query, key, value):
        return F.scaled_dot_product_attention(query, key, value)


class Block(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, self.processor = number, Sdpa()
        self.weight = noise(number, WIDTH, 3 * WIDTH) / WIDTH**0.5

    def forward(self, tokens):
        query, key, value = (tokens @ self.weight)[:, None].chunk(3, -1)
        return tokens + self.processor(self, 2 * query, key, value)[:, 0]


class Toy(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block(number) for number in range(2))

    def forward(self, hidden_states, encoder_hidden_states):
        for block in self.blocks:
            hidden_states = block(hidden_states) + 0.2 * encoder_hidden_states
        return hidden_states


def through_the_processor(model, **settings):
    register_model(Toy, layers="blocks.*", locate=lambda config, arguments: (GRID, 0))
    processor = SparseAttnProcessor(**SETTINGS | settings)
    processor.attach(model)
    return processor


def through_sparse_attention(model, **settings):
    attention = SparseAttention(**SETTINGS | settings)
    for block in model.blocks:
        block.processor = lambda block, *inputs: attention(*inputs, layer=block.number, grid=GRID)
    return attention


class Server:
    """One model and one sparse object, which all requests share."""

    def __init__(self, host, declared, **settings):
        self.model, self.declared = Toy(), declared
        self.sparse = host(self.model, **settings)

    def serve(self, request):
        """A generator that makes one step at a time, and gives the latents after each."""
        latents = [noise(100 * request.seed + window, 1, TOKENS, WIDTH) for window in range(request.windows)]
        with self.sparse.run() if self.declared else contextlib.nullcontext():
            for index in request.steps:
                for window, tokens in enumerate(latents):
                    for branch, prompt in enumerate(request.prompts):
                        if request.names_each_pass or window == branch == 0:
                            self.sparse.set_step(index, request.total)
                        velocity = self.model(tokens, noise(prompt, 1, 1, WIDTH))
                        latents[window] = latents[window] - 0.02 * (-1) ** branch * velocity
                yield torch.cat(latents)

    def take_turns(self, requests, turns):
        """Each request's last latents, when the one that `turns` numbers makes a step in each turn."""
        streams, left = list(map(self.serve, requests)), [len(request.steps) for request in requests]
        results = {}
        for turn in turns:
            results[turn], left[turn] = next(streams[turn]), left[turn] - 1
            if not left[turn]:
                streams[turn].close()
        assert not any(left)
        return [results[number] for number in range(len(requests))]


def in_sequence(*requests):
    return requests, [number for number, request in enumerate(requests) for _ in request.steps]


LOOKING_AHEAD = (0, 1, 2, 1, 2, 3, 2, 3, 4, 3, 4, 4)
"""The steps that ComfyUI's heunpp2 names in a run of 5."""

SCENARIOS = {
    "one after another": in_sequence(Request(0), Request(1), Request(0)),
    "cancelled, then run again": in_sequence(Request(0, (0, 1, 2, 3)), Request(0)),
    "cancelled, then another prompt": in_sequence(Request(0, (0, 1, 2)), Request(0, prompts=(2, 0))),
    "cancelled, and another starts at the next step": in_sequence(Request(0, (1, 2)), Request(1, (3, 4, 5))),
    "cancelled, and another starts at the same step": in_sequence(Request(0, (2, 3)), Request(1, (3, 4, 5))),
    "only the last step, twice": in_sequence(Request(0, (5,)), Request(1, (5,))),
    "second stages only": in_sequence(Request(0, (3, 4, 5)), Request(1, (3, 4, 5))),
    "first stages only": in_sequence(Request(0, (0, 1, 2)), Request(1, (0, 1, 2))),
    "in lockstep": ((Request(0), Request(1)), [0, 1] * 6),
    "a later request catches up": ((Request(0), Request(1)), [0, 0, 0, 1, 0, 1, 1, 1, 0, 1, 1, 0]),
    "of other lengths": ((Request(0), Request(1, (0, 1, 2, 3), 4, (1,))), [0, 0, 1, 0, 1, 1, 0, 0, 1, 0]),
    "nested": ((Request(0), Request(1, (0, 1, 2), 3)), [0, 0, 0, 1, 1, 1, 0, 0, 0]),
    "steps that go back": in_sequence(Request(0, LOOKING_AHEAD, 5, (1,)), Request(1, LOOKING_AHEAD, 5, (1,))),
    "steps that repeat": in_sequence(Request(0, (0, 0, 1, 1, 2, 2, 3), 4, (1,)), Request(1)),
    "windows": ((Request(0, (0, 1, 2), 3, windows=2), Request(1, (0, 1, 2), 3)), [0, 1] * 3),
}
