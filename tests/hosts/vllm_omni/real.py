"""vLLM-Omni's own worker on the CPU, with tiny random models. `fake.py` has the same functions."""

import collections
import contextlib
import gc
import os
import socket
import sys
from pathlib import Path
from unittest import mock

import pytest
import saved_pipes
import torch
from PIL import Image
from scenarios import noise

ON_LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}
H3_SIZES = {
    **{"num_layers": 2, "token_refiner_num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 64},
    **{"hidden_size": 64, "ffn_hidden_size": 64, "text_dim": 32, "rope_inv_freq_len": 8, "time_embed_dim": 32},
    **{"time_embed_hidden_size": 32, "adaln_out_features": 18 * 64, "final_adaln_out_features": 2 * 64},
}
_worker = _folder = DiffusionModelRunner = None


def environment(**variables):
    """For a process of the host."""
    path = [Path(__file__).parents[3], Path(__file__).parents[2], os.environ.get("PYTHONPATH", "")]
    return os.environ | ON_LOOPBACK | {"PYTHONPATH": os.pathsep.join(map(str, path))} | variables


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def saved(name, folder):
    """The folder of a Wan pipeline, in diffusers' format."""
    builders = {"wan": "wan_t2v", "wan_two_stages": "wan22_i2v", "wan_vace": "wan_vace"}
    with mock.patch.dict(saved_pipes.BUILDERS, wan_vace=_wan_vace):
        return saved_pipes.save(builders[name], folder)


def _wan_vace():
    import diffusers

    parts = saved_pipes.BUILDERS["wan_t2v"]().components
    parts["transformer"] = diffusers.WanVACETransformer3DModel.from_config(parts["transformer"].config, vace_layers=[0])
    return diffusers.WanVACEPipeline(**parts)


@contextlib.contextmanager
def installed(folder, rank=0, port=None, **parallel):
    global _worker, _folder, DiffusionModelRunner
    with pytest.MonkeyPatch.context() as patches:
        for name, value in ON_LOOPBACK.items():
            patches.setenv(name, value)
        from vllm_omni.diffusion.data import OmniDiffusionConfig
        from vllm_omni.diffusion.worker.diffusion_worker import DiffusionWorker

        config = OmniDiffusionConfig(model=str(saved("wan", folder)), dtype=torch.float32, parallel_config=parallel)
        config.master_port = port or free_port()
        _worker, _folder = DiffusionWorker(rank, rank, config, skip_load_model=True), folder
        DiffusionModelRunner = type(_worker.model_runner)
        # The worker collects garbage several times for each model.
        gc.freeze()
        try:
            yield sys.modules[__name__]
        finally:
            _worker.shutdown()


def load(name, cache_backend="none"):
    """The pipeline, as a worker loads it."""
    from vllm_omni.diffusion.data import OmniDiffusionConfig
    from vllm_omni.diffusion.model_loader.diffusers_loader import DiffusersPipelineLoader

    folder, parallel = saved(name.replace("minimax_h3", "wan"), _folder), _worker.od_config.parallel_config
    config = OmniDiffusionConfig(
        model=str(folder), dtype=torch.float32, parallel_config=parallel, cache_backend=cache_backend
    )
    config.enrich_config()
    _worker.od_config = _worker.model_runner.od_config = config
    by_hand = mock.patch.object(DiffusersPipelineLoader, "load_model", lambda *_, **__: _minimax_h3(config))
    with by_hand if name == "minimax_h3" else contextlib.nullcontext():
        _worker.load_model()
    return _worker.model_runner.pipeline


def _minimax_h3(config):
    """Its real transformer and loops, with no encoder and no VAE. A request's prompt holds what they would give."""
    from vllm_omni.diffusion.models.minimax_h3.minimax_h3_transformer import MiniMaxH3DiTModel
    from vllm_omni.diffusion.models.minimax_h3.pipeline_minimax_h3 import MiniMaxH3Pipeline

    pipeline = MiniMaxH3Pipeline.__new__(MiniMaxH3Pipeline)
    torch.nn.Module.__init__(pipeline)
    config.tf_model_config, pipeline.od_config, pipeline.device = H3_SIZES, config, torch.device("cpu")
    pipeline.transformer = MiniMaxH3DiTModel(config).requires_grad_(False)
    for seed, (name, weight) in enumerate(pipeline.transformer.state_dict().items()):
        weight.copy_(1 if "norm" in name else noise(seed, *weight.shape) / weight.shape[-1] ** 0.5)
    pipeline._prepare_request_inputs = lambda prompt, _: prompt["encoded"]
    pipeline.decode = lambda video, audio, **_: (video[:, :3], audio)
    pipeline._offload_model_cpu_stage_output, pipeline._release_stage_cache = lambda video: video, lambda: None
    return pipeline


def _encoded_for_h3(request, grid, reference):
    frames, height, width = grid
    known = {"task": "t2va", "text_embeddings": noise(request.prompts[0], 11, 32), "text_tags": torch.ones(11).long()}
    known |= {"latent_t": frames, "latent_h": 2 * height, "latent_w": 2 * width, "audio_t": 4, "num_outputs": 1}
    known |= {"seed": request.seed, "num_steps": request.total, "video_shift": 12.0, "audio_shift": 3.0}
    if reference:
        video = {"kind": "video", "ref_audio_t": 0, "latent_t": 2, "latent_h": 8, "latent_w": 8}
        known |= {"task": "ref2va", "ref_blocks": [video], "visual_condition_shapes": [(2, 8, 8)]}
        known |= {"visual_condition": noise(7, 32, 96)}
    return collections.defaultdict(lambda: None, known)


def _request(pipeline, request, grid, reference=False, name=None):
    from vllm_omni.diffusion.request import OmniDiffusionRequest
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    kind = type(pipeline).__name__
    prompt = {"prompt": "abc"[request.prompts[0]], "negative_prompt": "abc"[request.prompts[-1]]}
    side = 8 * pipeline.transformer.config.patch_size[1] if kind.startswith("Wan") else 32
    size = {"num_frames": 4 * grid[0] - 3, "height": side * grid[1], "width": side * grid[2]}
    if kind == "MiniMaxH3Pipeline":
        prompt["encoded"] = _encoded_for_h3(request, grid, reference)
    elif kind == "Wan22I2VPipeline":
        prompt["multi_modal_data"] = {"image": Image.new("RGB", (size["width"], size["height"]), "teal")}
    sampling = OmniDiffusionSamplingParams(
        **size,
        num_inference_steps=request.total,
        guidance_scale=float(len(request.prompts)),
        generator=torch.Generator().manual_seed(request.seed),
        max_sequence_length=8,
        output_type="latent",
    )
    return OmniDiffusionRequest(prompt=prompt, sampling_params=sampling, request_id=name or f"seed {request.seed}")


def generate(pipeline, requests, grid, reference=False, warm_up=False):
    """The last latents of a batch of requests."""
    from vllm_omni.diffusion.request import DUMMY_DIFFUSION_REQUEST_ID
    from vllm_omni.diffusion.worker.request_batch import DiffusionRequestBatch

    name = DUMMY_DIFFUSION_REQUEST_ID if warm_up else None
    batch = DiffusionRequestBatch(requests=[_request(pipeline, each, grid, reference, name) for each in requests])
    with context(pipeline):
        outputs = pipeline.forward(batch)
    return torch.cat([each.output for each in outputs]) if isinstance(outputs, list) else outputs.output[0]


def start(pipeline, request, grid, reference=False):
    """A request's state under step execution."""
    from vllm_omni.diffusion.worker.utils import StepRequestState

    made = _request(pipeline, request, grid, reference)
    return pipeline.prepare_encode(StepRequestState(made.request_id, made.sampling_params, made.prompt))


@contextlib.contextmanager
def context(pipeline):
    """What the runner puts around a call of the pipeline."""
    from vllm_omni.diffusion.forward_context import set_forward_context

    with torch.inference_mode(), set_forward_context(_worker.vllm_config, pipeline.od_config):
        yield
