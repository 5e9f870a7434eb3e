"""The node beside ComfyUI's own samplers and patches."""

import pytest
import torch
from hosts.comfyui.clips import PROMPTS, SPARSE, distance, latents, schedule
from scenarios import noise

from sparse_dit.hosts.comfyui.skipping import SAMPLERS

SKIPPING = SPARSE | {"skip_steps": "[3]"}


def test_every_built_in_sampler(real, reports):
    model, inputs = real.wan(), (latents(frames=1), schedule(6), PROMPTS[:1])
    node, forecasting = real.node(model, "default", sparsity="0", skip_steps="[3]"), set()
    for name in real.comfy.samplers.SAMPLER_NAMES:
        found, stock = (real.sample(each, *inputs, name) for each in (node, model))
        if "The node skipped no step" in reports()[-1]:
            torch.testing.assert_close(found, stock, rtol=0, atol=0, equal_nan=True, msg=name)
        else:
            assert "5 computed, 1 forecast" in reports()[-1] and found.isfinite().all(), name
            forecasting.add(real.comfy.samplers.sampler_object(name).sampler_function.__name__)
    assert forecasting == {f"sample_{name}" for name in SAMPLERS}


@pytest.mark.parametrize(("name", "passes", "dense"), [("heunpp2", 12, 1), ("dpm_2", 9, 2), ("seeds_3", 13, 3)])
def test_samplers_that_look_ahead_or_between_steps_are_one_run(real, reports, name, passes, dense):
    real.sample(real.node(real.wan(), "default", **SPARSE), latents(), schedule(5), PROMPTS[:1], name)
    assert f"{passes} computed, 0 forecast\nAttention calls: {2 * (passes - dense)} sparse" in reports()[0]


@pytest.mark.parametrize("steps", [4, 7, 20, 30, 50])
def test_comfyuis_own_schedule_has_the_configs_share_of_dense_steps(real, reports, steps):
    model = real.node(real.wan(), "default", **SPARSE)
    sigmas = real.comfy.samplers.calculate_sigmas(model.get_model_object("model_sampling"), "simple", steps)
    real.sample(model, latents(frames=1), sigmas, PROMPTS[:1])
    assert f"- dense step: {2 * -(-steps // 5)}\n" in reports()[0]


@pytest.mark.parametrize("is_loaded_first", [True, False])
def test_a_lora_acts_as_if_merged(real, is_loaded_first):
    up, down, merged = noise(0, 64, 2) / 4, noise(1, 2, 64) / 4, real.wan()
    merged.model.diffusion_model.blocks[1].self_attn.q.weight.data += up @ down
    lora = {f"diffusion_model.blocks.1.self_attn.q.lora_{name}.weight": w for name, w in (("up", up), ("down", down))}

    def load(model):
        return real.comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0.0)[0]

    model = real.node(load(real.wan()) if is_loaded_first else real.wan(), "default", **SKIPPING)
    inputs = latents(), schedule(6), PROMPTS
    found = real.sample(model if is_loaded_first else load(model), *inputs)
    assert distance(found, real.sample(real.node(merged, "default", **SKIPPING), *inputs)) < 1e-5


def test_the_compile_node_changes_nothing_whatever_it_compiled_before(real, reports):
    def compiled(model):
        return real.run_node("TorchCompileModel", model, "aot_eager")

    model, inputs = real.windows(real.wan(), 5, 0), (latents(frames=10), schedule(6), PROMPTS)
    stock = real.sample(compiled(model), *inputs)
    expected = real.sample(real.node(model, "default", **SKIPPING), *inputs)
    for each in (compiled(real.node(model, "default", **SKIPPING)), real.node(compiled(model), "default", **SKIPPING)):
        assert distance(real.sample(each, *inputs), expected) < 1e-5
        assert reports()[-1].split("\n")[:3] == reports()[0].split("\n")[:3]
    assert distance(real.sample(compiled(model), *inputs), stock) < 1e-5 < distance(expected, stock)


def test_easycache_still_skips_and_the_node_says_nothing_else_is_wrong(real, reports, calls):
    model = real.run_node("EasyCache", real.node(real.wan(), "balanced", **SPARSE), 3.0, 0.15, 0.95, False)
    real.sample(model, latents(), schedule(12), PROMPTS)
    assert 0 < len(calls) < 24 and " 0 forecast" in reports()[0] and "ran as stock" not in reports()[0]


def test_prompts_for_different_areas_share_no_blocks(real, calls):
    areas = [[PROMPTS[0], {"area": (5, 16, 16, 0, 0, left)}] for left in (0, 16)]
    real.sample(real.node(real.wan(), "default", **SPARSE), latents(), schedule(2), [areas, areas])
    assert len(calls[0]["samples"]) == 4 and len(set(calls[0]["samples"])) == 2


def test_a_new_prompt_is_computed_for_two_steps_before_it_is_forecast(real, reports):
    prompts = [[PROMPTS[0], {"end_percent": 0.35}], [PROMPTS[1], {"start_percent": 0.35}]]
    model = real.node(real.wan(), "default", sparsity="0", skip_steps="4-6")
    real.sample(model, latents(frames=1), schedule(10), [prompts])
    assert "9 computed, 1 forecast" in reports()[0]


def test_skip_layer_guidance_is_a_branch_of_its_own(real, reports):
    model = real.run_node("SkipLayerGuidanceDiT", real.wan(), 1.0, 0.0, 1.0, "0")
    real.sample(real.node(model, "default", **SKIPPING), latents(), schedule(6), PROMPTS)
    assert "10 computed, 2 forecast\nAttention calls: 9 sparse, 6 dense" in reports()[0]
