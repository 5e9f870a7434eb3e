"""As much of vLLM-Omni 0.30 as the plug-in touches, around a toy model. `real.py` has the same functions."""

import contextlib
import math
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from scenarios import noise
from torch import nn

WIDTH, TEXT, CONTEXT = 32, 11, SimpleNamespace(denoise_step_idx=None, total_denoise_steps=None)
PARALLEL = {"pipeline_parallel_size": 1, "ring_degree": 1, "allgather_degree": 1}


class Backend:
    def forward(self, query, key, value, attn_metadata):
        mask = attn_metadata.attn_mask
        inputs = (each.transpose(1, 2) for each in (query, key, value))
        return F.scaled_dot_product_attention(*inputs, mask if mask is None else mask[:, None, None]).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.attn_backend = Backend(), SimpleNamespace(get_name=lambda: "SDPA")
        self.softmax_scale = WIDTH**-0.5


class Block(nn.Module):
    def __init__(self, seed, outer, inner):
        super().__init__()
        self.weight, self.names = noise(seed, WIDTH, 3 * WIDTH) / WIDTH**0.5, (outer, inner)
        self.add_module(outer, nn.ModuleDict({inner: Attention()}))

    def forward(self, tokens, metadata):
        query, key, value = (tokens @ self.weight)[:, :, None].chunk(3, -1)
        layer = getattr(self, self.names[0])[self.names[1]]
        return tokens + layer.attention.forward(2 * query, key, value, metadata)[:, :, 0]


class Transformer(nn.Module):
    def __init__(self, seed, *names, controls=0):
        super().__init__()
        self.vace_blocks = nn.ModuleList(Block(seed + 5 + number, *names) for number in range(controls))
        self.blocks = nn.ModuleList(Block(seed + number, *names) for number in range(2))

    def forward(self, tokens, metadata):
        for block in [*self.vace_blocks, *self.blocks]:
            tokens = block(tokens, metadata)
        return 0.2 * tokens


def metadata(mask=None, extra=(), **layout):
    layout = {"prefix_len": None, "latent_grid": None, "used_len": None, "video_spans": ()} | layout
    return SimpleNamespace(attn_mask=mask, extra=dict(extra), video_layout=SimpleNamespace(**layout))


class Wan22Pipeline(nn.Module):
    def __init__(self, stages=1, controls=0):
        super().__init__()
        self.transformer = Transformer(0, "attn1", "attn", controls=controls)
        self.transformer_2 = Transformer(10, "attn1", "attn") if stages == 2 else None

    def forward(self, batch):
        total, self.grid = batch.requests[0].total, batch.grid
        levels = torch.linspace(1, 0, total + 1)
        self.scheduler = SimpleNamespace(sigmas=5 * levels / (1 + 4 * levels))
        prompts = [torch.cat([noise(each.prompts[n], 1, 1, WIDTH) for each in batch.requests]) for n in (0, -1)]
        return self.diffuse(
            latents=torch.cat([noise(each.seed, 1, math.prod(self.grid), WIDTH) for each in batch.requests]),
            timesteps=1000 * self.scheduler.sigmas[:-1],
            prompt_embeds=prompts[0],
            negative_prompt_embeds=prompts[1] if len(batch.requests[0].prompts) == 2 else None,
            boundary_timestep=875.0,
        )

    def diffuse(self, latents, timesteps, prompt_embeds, negative_prompt_embeds, boundary_timestep):
        for index, timestep in enumerate(timesteps):
            CONTEXT.denoise_step_idx, CONTEXT.total_denoise_steps = index, None
            model = (self.transformer_2 if timestep < boundary_timestep else None) or self.transformer
            velocities = [
                self.predict_noise(current_model=model, hidden_states=latents, encoder_hidden_states=prompt)
                for prompt in (prompt_embeds, negative_prompt_embeds)
                if prompt is not None
            ]
            latents = self.scheduler_step_maybe_with_cfg(2 * velocities[0] - velocities[-1], index, latents)
        return latents

    def predict_noise(self, current_model, hidden_states, encoder_hidden_states):
        layout = metadata(prefix_len=0, latent_grid=self.grid, used_len=math.prod(self.grid))
        return current_model(hidden_states + 0.2 * encoder_hidden_states, layout)

    def scheduler_step_maybe_with_cfg(self, velocity, index, latents):
        return latents + self.scheduler.sigmas.diff()[index] * velocity


class Wan22I2VPipeline(Wan22Pipeline):
    pass


class Wan22VACEPipeline(Wan22Pipeline):
    pass


class MiniMaxH3Pipeline(nn.Module):
    """Its sequence is the text, a reference video if there is one, the video, and padding."""

    def __init__(self):
        super().__init__()
        self.transformer = Transformer(0, "attn", "attention")

    def forward(self, batch):
        return self.diffuse(state=start(self, batch.requests[0], batch.grid, batch.reference))

    def diffuse(self, state):
        for _ in range(state.total_steps):
            self.step_scheduler(state, self._velocity(state))
        return state.latents

    def denoise_step(self, input_batch, *, states):
        assert len(states) == 1, "several requests are packed into one sequence, with no layout"
        return self._velocity(states[0])

    def step_scheduler(self, state, velocity):
        state.latents, state.step_index = state.latents - 0.25 * velocity, state.step_index + 1

    def _velocity(self, state):
        CONTEXT.denoise_step_idx, CONTEXT.total_denoise_steps = state.step_index, state.total_steps
        first, used = len(state.prefix), len(state.prefix) + len(state.latents)
        tokens = F.pad(torch.cat([state.prefix, state.latents]), (0, 0, 0, -used % 64), value=9.0)[None]
        spans = [SimpleNamespace(start=TEXT, latent_grid=(2, 4, 4), role="reference")] * (first > TEXT)
        spans.append(SimpleNamespace(start=first, latent_grid=state.grid, role="target"))
        mask = torch.arange(tokens.shape[1])[None] < used
        layout = metadata(mask, {"valid_kv_length": used}, used_len=used, video_spans=spans)
        return self.transformer(tokens, layout)[0, first:used]


PIPELINES = {
    "wan": Wan22Pipeline,
    "wan_two_stages": lambda: Wan22I2VPipeline(stages=2),
    "wan_vace": lambda: Wan22VACEPipeline(controls=1),
    "minimax_h3": MiniMaxH3Pipeline,
}


class DiffusionModelRunner:
    def load_model(self):
        self.pipeline = PIPELINES[self.od_config.model]()


@contextlib.contextmanager
def installed(folder):
    modules = {
        "vllm_omni.diffusion.forward_context": SimpleNamespace(get_forward_context=lambda: CONTEXT),
        "vllm_omni.diffusion.worker.diffusion_model_runner": sys.modules[__name__],
    }
    with pytest.MonkeyPatch.context() as patches:
        for name, module in modules.items():
            patches.setitem(sys.modules, name, module)
        _forget_the_plug_in()
        yield sys.modules[__name__]
        _forget_the_plug_in()


def _forget_the_plug_in():
    """Its modules are bound to the host that they first saw."""
    for name in [name for name in sys.modules if name.startswith("sparse_dit.hosts.vllm_omni.")]:
        del sys.modules[name]


def load(name, cache_backend="none"):
    """The pipeline, as a worker loads it."""
    runner, parallel = DiffusionModelRunner(), SimpleNamespace(**PARALLEL)
    runner.od_config = SimpleNamespace(model=name, cache_backend=cache_backend, parallel_config=parallel)
    runner.load_model()
    runner.pipeline.od_config = runner.od_config
    return runner.pipeline


def generate(pipeline, requests, grid, reference=False, warm_up=False):
    """The last latents of a batch of requests."""
    names = [f"seed {each.seed}" for each in requests]
    batch = {"requests": requests, "request_ids": names, "grid": grid, "reference": reference}
    return pipeline.forward(SimpleNamespace(**batch, is_dummy_run=lambda: warm_up))


def start(pipeline, request, grid, reference=False):
    """A request's state under step execution."""
    prefix, latents = (
        noise(request.prompts[0], TEXT + 32 * reference, WIDTH),
        noise(request.seed, math.prod(grid), WIDTH),
    )
    known = {"request_id": f"seed {request.seed}", "total_steps": request.total, "grid": grid, "prefix": prefix}
    return SimpleNamespace(**known, latents=latents, step_index=0, extra={})


def context(pipeline):
    return contextlib.nullcontext()
