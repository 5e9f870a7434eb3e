"""As much of ComfyUI as the node touches, around a toy Wan. `test_contract` compares it with the real one."""

import copy
import functools
import importlib.util
import sys
import types
import uuid
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from scenarios import noise

ROOT = Path(__file__).parents[3]
WIDTH, HEADS = 64, 2


def wrapped(kind, options, function, owner=None):
    """`function` inside the options' wrappers of that kind, the first outermost."""
    for wrapper in reversed([each for group in options.get("wrappers", {}).get(kind, {}).values() for each in group]):
        executor = functools.partial(function)
        executor.class_obj = owner
        function = functools.partial(wrapper, executor)
    return function


def stock_attention(q, k, v, heads, **_):
    q, k, v = (each.unflatten(2, (heads, -1)).transpose(1, 2) for each in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def attention(q, k, v, options):
    if override := options.get("optimized_attention_override"):
        return override(stock_attention, q, k, v, heads=HEADS, transformer_options=options, _inside_attn_wrapper=True)
    return stock_attention(q, k, v, HEADS)


class WanModel:
    patch_size, ref_conv = (1, 2, 2), None

    def __init__(self):
        self.blocks = [noise(number, WIDTH, 3 * WIDTH) / WIDTH**0.5 for number in range(2)]

    def __call__(self, latents, context, options):
        patches = F.pixel_unshuffle(latents.transpose(1, 2), 2).movedim(2, -1)
        tokens = patches.flatten(1, 3)
        for number, weight in enumerate(self.blocks):
            options |= {"block_index": number, "block_type": "double"}
            if ("double_block", number) not in options.get("patches_replace", {}).get("dit", {}):
                tokens = tokens + attention(*(tokens @ weight).chunk(3, -1), options)
                tokens = tokens + attention(tokens, context, context, options)
        return F.pixel_shuffle(tokens.reshape(patches.shape).movedim(-1, 2), 2).transpose(1, 2) / 2


class BaseModel:
    model_sampling = SimpleNamespace(percent_to_sigma=lambda percent: 5 * (1 - percent) / (5 - 4 * percent))

    def __init__(self):
        self.diffusion_model = WanModel()

    def apply_model(self, x, t, c_concat, c_crossattn, control, options, **_):
        return x - t.view(-1, 1, 1, 1, 1) * self.diffusion_model(x, c_crossattn, options)


class Patcher:
    def __init__(self):
        self.model, self.model_options, self.wrappers = BaseModel(), {"transformer_options": {}}, {}

    def clone(self):
        clone = copy.copy(self)
        clone.model_options = copy.deepcopy(self.model_options)
        clone.wrappers = {kind: {key: [*each] for key, each in keys.items()} for kind, keys in self.wrappers.items()}
        return clone

    def get_model_object(self, name):
        return getattr(self.model, name)

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers.setdefault(kind, {}).setdefault(key, []).append(wrapper)

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.get(kind, {}).pop(key, None)


def sample_euler(model, x, sigmas, extra_args, callback, disable):
    for index, sigma in enumerate(sigmas[:-1]):
        x = x + (x - model(x, sigma.expand(len(x)), **extra_args)) / sigma * (sigmas[index + 1] - sigma)
        callback({"i": index, "x": x, "denoised": None})
    return x


class Guider:
    def __init__(self, patcher, prompts, batched):
        self.inner_model, self.batched = patcher.model, batched
        self.conds = [[{"uuid": uuid.uuid4(), "cross_attn": text}] for text in prompts] + [None] * (2 - len(prompts))

    def __call__(self, x, sigma, model_options):
        inner, handler = model_options["transformer_options"], model_options.get("context_handler")
        sums, counts = torch.zeros(2, *x.shape), torch.zeros(x.shape)
        for frames in handler.windows(x.shape[2]) if handler else [slice(None)]:
            if handler:
                inner["context_window"] = SimpleNamespace(index_list=frames)
            predict = wrapped("calc_cond_batch", inner, self.calc_cond_batch)
            cleans = predict(self.inner_model, self.conds, x[:, :, frames], sigma, model_options)
            sums[:, :, :, frames] += torch.stack(cleans)
            counts[:, :, frames] += 1
        wanted, unwanted = sums / counts
        return wanted if self.conds[1] is None else unwanted + (wanted - unwanted) * Fake.GUIDANCE

    def calc_cond_batch(self, model, conds, x, sigma, model_options):
        outputs, branches = [torch.zeros_like(x)] * 2, [branch for branch in (1, 0) if conds[branch]]
        for batch in [branches] if self.batched else [[branch] for branch in branches]:
            prompts = [conds[branch][0] for branch in batch]
            options = model_options["transformer_options"] | {"uuids": [prompt["uuid"] for prompt in prompts]}
            text = torch.cat([prompt["cross_attn"].expand(len(x), -1, -1) for prompt in prompts])
            apply = wrapped("apply_model", options, model.apply_model, model)
            cleans = apply(torch.cat([x] * len(batch)), sigma.repeat(len(batch)), None, text, None, options)
            for branch, clean in zip(batch, cleans.chunk(len(batch)), strict=True):
                outputs[branch] = clean
        return outputs


def load_node():
    """The node's class, loaded as ComfyUI loads a custom node's folder."""
    port = SimpleNamespace(Input=lambda id, **rest: SimpleNamespace(id=id, **rest), Output=SimpleNamespace)
    io = SimpleNamespace(Model=port, Combo=port, String=port, Hidden=SimpleNamespace(unique_id="UNIQUE_ID"))
    io.ComfyNode, io.Schema, io.NodeOutput = object, SimpleNamespace, lambda *values: values
    modules = {
        "comfyui_version": SimpleNamespace(__version__="0.19.3"),
        "comfy_api": types.ModuleType("comfy_api"),
        "comfy_api.latest": SimpleNamespace(ComfyExtension=object, io=io),
        "server": SimpleNamespace(PromptServer=SimpleNamespace()),
    }
    spec = importlib.util.spec_from_file_location("custom_node", ROOT / "__init__.py")
    folder = importlib.util.module_from_spec(spec)
    sys.modules.update(modules)
    try:
        spec.loader.exec_module(folder)
        listing = folder.comfy_entrypoint().get_node_list()
    finally:
        for name in modules:
            del sys.modules[name]
    try:
        listing.send(None)
    except StopIteration as done:
        return done.value[0]


class Fake:
    """What the tests drive. `real.Real` has the same methods."""

    GUIDANCE = 3.0

    def node(self, patcher, config, **settings):
        with mock.patch.object(self.node_class, "hidden", SimpleNamespace(unique_id="7"), create=True):
            return self.node_class.execute(patcher, config, **settings)[0]

    @functools.cached_property
    def node_class(self):
        return load_node()

    def wan(self):
        return Patcher()

    def windows(self, patcher, length, overlap, schedule="standard_static"):
        def windows(frames):
            return [list(range(start, start + length)) for start in range(0, frames - overlap, length - overlap)]

        clone = patcher.clone()
        handler = SimpleNamespace(context_schedule=SimpleNamespace(name=schedule), windows=windows)
        clone.model_options["context_handler"] = handler
        return clone

    def easycache(self, patcher):
        clone = patcher.clone()
        clone.model_options["transformer_options"]["easycache"] = object()
        return clone

    def sample(self, patcher, latents, sigmas, prompts, sampler=sample_euler, batched=True, on_step=lambda index: None):
        """From `latents` at the first noise level to the last. `prompts` are the wanted text, then any unwanted."""

        def sample(guider, sigmas, extra_args, callback, noise, latent_image, denoise_mask, disable_pbar):
            return sampler(guider, noise, sigmas, extra_args, lambda step: callback(step["i"]), disable_pbar)

        options = patcher.clone().model_options
        options["transformer_options"] |= {"wrappers": patcher.wrappers, "sample_sigmas": sigmas}
        owner = SimpleNamespace(sampler_function=sampler, extra_options={})
        sample = wrapped("sampler_sample", options["transformer_options"], sample, owner)
        guider = Guider(patcher, prompts, batched)
        return sample(guider, sigmas, {"model_options": options}, on_step, latents, None, None, True)
