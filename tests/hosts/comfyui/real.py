"""Drives the ComfyUI checkout at COMFYUI_PATH on a CPU, with tiny models of random weights."""

import asyncio
import importlib
import sys
from unittest import mock

import torch
from hosts.comfyui.fake import ROOT, Fake

WAN = {"image_model": "wan2.1", "model_type": "t2v", "dim": 64, "ffn_dim": 64, "num_heads": 2, "num_layers": 2}
WAN |= {"text_dim": 64, "freq_dim": 16}


class Real:
    def __init__(self, path):
        sys.path.insert(0, str(path))
        arguments = importlib.import_module("comfy.cli_args").args
        arguments.cpu = arguments.use_pytorch_cross_attention = True
        # First, as ComfyUI's main.py does: `nodes` puts another module of that name on the path.
        importlib.import_module("utils")
        self.nodes, self.comfy = importlib.import_module("nodes"), sys.modules["comfy"]
        extras = (
            path / f"comfy_extras/nodes_{name}.py" for name in ("context_windows", "easycache", "slg", "torch_compile")
        )
        for each in (ROOT, *extras):
            assert asyncio.run(self.nodes.load_custom_node(str(each)))
        self.node_class = self.nodes.NODE_CLASS_MAPPINGS["SparseDiT"]

    def run_node(self, name, *inputs, **keywords):
        node = self.nodes.NODE_CLASS_MAPPINGS[name].PREPARE_CLASS_CLONE({"hidden_inputs": {"UNIQUE_ID": "7"}})
        return node.execute(*inputs, **keywords)[0]

    def node(self, patcher, config, **settings):
        return self.run_node("SparseDiT", patcher, config, **settings)

    def model(self, name, shift=None, **settings):
        """A patcher of one of `comfy.supported_models`."""
        config = getattr(self.comfy.supported_models, name)(settings | {"dtype": torch.float32})
        config.sampling_settings |= {"shift": shift} if shift else {}
        model, generator = config.get_model({}), torch.Generator().manual_seed(0)
        for key, weight in model.diffusion_model.named_parameters():
            values = torch.randn(weight.shape, generator=generator) / weight[0].numel() ** 0.5
            is_gain = weight.ndim == 1 and not key.endswith("bias")
            weight.data = torch.ones_like(weight) if is_gain else values / (10 if weight.ndim == 1 else 1)
        return self.comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))

    def wan(self):
        return self.model("WAN21_T2V", shift=5.0, **WAN)

    def windows(self, patcher, length, overlap, schedule="standard_static"):
        return self.run_node("ContextWindowsManual", patcher, length, overlap, schedule, 1, False, "flat", 2, False)

    def easycache(self, patcher):
        return self.run_node("EasyCache", patcher, 0.5, 0.15, 0.95, False)

    @torch.inference_mode()
    def sample(self, patcher, latents, sigmas, prompts, sampler="euler", batched=True, on_step=lambda index: None):
        """As `Fake.sample`. A prompt may also be a whole conditioning, and the sampler a built-in one's name."""
        samplers = self.comfy.samplers
        conds = [each if isinstance(each, list) else [[each, {}]] for each in prompts]
        sampler = samplers.sampler_object(sampler) if isinstance(sampler, str) else samplers.KSAMPLER(sampler)
        guidance, empty = Fake.GUIDANCE if len(conds) > 1 else 1.0, latents * 0
        with mock.patch.object(type(patcher), "get_free_memory", lambda *_: 2**50 if batched else 0):
            output = self.comfy.sample.sample_custom(
                *(patcher, latents / float(sigmas[0]), guidance, sampler, sigmas.clone(), conds[0], conds[-1], empty),
                callback=lambda index, *_: on_step(index),
                disable_pbar=True,
                seed=0,
            )
        # A sampler that stops early scales its result for the next one.
        return output if output.is_nested else patcher.model.process_latent_in(output) * (1 - float(sigmas[-1]))
