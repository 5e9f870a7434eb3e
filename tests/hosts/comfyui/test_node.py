"""The node, from its inputs to its report. On the fake, or on ComfyUI itself if COMFYUI_PATH is set."""

import gc
import json
import subprocess
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
from hosts.comfyui.clips import PROMPTS, SPARSE, distance, latents, schedule
from hosts.comfyui.fake import ROOT, sample_euler
from scenarios import SCENARIOS, in_sequence, noise

from sparse_dit import SparseAttention
from sparse_dit.config import config_names, make_config
from sparse_dit.runtime import engine

SKIPPING = SPARSE | {"skip_steps": "3,5-6"}
IN_TURN = [name for name, (requests, turns) in SCENARIOS.items() if turns == in_sequence(*requests)[1]]
"""ComfyUI runs one sampler at a time."""


class Cancelled(Exception):
    pass


def cancel_at(step):
    def on_step(index):
        if index == step:
            raise Cancelled

    return on_step


@pytest.mark.parametrize("batched", [True, False])
def test_sparsity_0_equals_stock_bit_for_bit(host, batched):
    model, inputs = host.wan(), (latents(), schedule(3), PROMPTS)
    found = host.sample(host.node(model, "default", sparsity="0"), *inputs, batched=batched)
    assert torch.equal(found, host.sample(model, *inputs, batched=batched))


def forecasting(attention):
    """An Euler sampler that forecasts the guided velocity of the whole clip."""

    def sampler(denoiser, x, sigmas, extra_args, callback, disable):
        with attention.run():
            for index, sigma in enumerate(sigmas[:-1]):
                attention.set_step(index, len(sigmas) - 1, sigmas)
                velocity = attention.forecast(lambda x=x, s=sigma: (x - denoiser(x, s.expand(1), **extra_args)) / s)
                x = x + velocity * (sigmas[index + 1] - sigma)
        return x

    return sampler


def by_hand(host, model, clip, sigmas, prompts):
    """The same run, written directly on `SparseAttention`."""
    attention, model = SparseAttention(**SKIPPING), model.clone()

    def override(stock, q, k, v, heads, transformer_options, **keywords):
        if q.shape != k.shape:
            return stock(q, k, v, heads, **keywords)
        inputs, layer = (each.unflatten(2, (heads, -1)) for each in (q, k, v)), transformer_options["block_index"]
        return attention(*inputs, layer=layer, grid=(5, 8, 16), samples=[0, 0], layout="bshd").flatten(2)

    model.model_options["transformer_options"]["optimized_attention_override"] = override
    return host.sample(model, clip, sigmas, prompts, forecasting(attention))


def test_the_node_only_translates_and_says_what_the_run_did(host, reports):
    model, inputs = host.wan(), (latents(), schedule(10), PROMPTS)
    stock, found = host.sample(model, *inputs), host.sample(host.node(model, "default", **SKIPPING), *inputs)
    assert distance(found, by_hand(host, model, *inputs)) < 1e-5 < distance(found, stock)
    (report,) = reports()
    assert "Passes: 7 computed, 3 forecast\nAttention calls: 10 sparse, 4 dense\n- dense step: 4" in report
    assert "Sparsity: 0.4" in report and "Measured error: 0." in report
    assert torch.equal(host.sample(model, *inputs), stock)


def test_the_report_goes_to_the_nodes_own_box(host, monkeypatch):
    model, sent = host.node(host.wan(), "default"), []
    server = SimpleNamespace(client_id="browser", send_progress_text=lambda *message: sent.append(message))
    monkeypatch.setattr(sys.modules[host.node_class.__module__].PromptServer, "instance", server, raising=False)
    with pytest.warns(UserWarning, match="no call of the run was sparse"):
        host.sample(model, latents(frames=1), schedule(2), PROMPTS)
    ((text, *address),) = sent
    assert "fewer than min_tokens" in text and address == ["7", "browser"]


@pytest.mark.usefixtures("batch_invariant_layers")
def test_guidance_gives_one_result_batched_or_not(host, calls):
    model, inputs = host.node(host.wan(), "default", **SKIPPING), (latents(batch=2), schedule(8), PROMPTS)
    batched = host.sample(model, *inputs)
    first, second, *others = calls[0]["samples"]
    assert first != second and others == [first, second]
    assert distance(host.sample(model, *inputs, batched=False), batched) < 1e-5
    assert calls[-1]["samples"] == [first, second]


def test_a_window_gives_what_it_would_without_the_others(host, reports):
    model, clip = host.node(host.wan(), "default", **SKIPPING), latents(frames=10)
    together = host.sample(host.windows(model, 5, 0), clip, schedule(8), PROMPTS)
    assert "10 computed, 6 forecast" in reports()[0]
    alone = [host.sample(model, window, schedule(8), PROMPTS) for window in clip.chunk(2, 2)]
    assert distance(together, torch.cat(alone, 2)) < 1e-5


def test_the_forecasts_of_overlapping_windows_add_up_to_that_of_the_clip(host):
    model, inputs = host.windows(host.wan(), 2, 1), (latents(frames=3), schedule(8), PROMPTS)
    found = host.sample(host.node(model, "default", sparsity="0", skip_steps="3,5-6"), *inputs)
    expected = host.sample(model, *inputs, forecasting(SparseAttention(skip_steps="3,5-6")))
    assert distance(found, expected) < 1e-5 < distance(found, host.sample(model, *inputs))


@pytest.mark.filterwarnings("ignore:sparse_dit")
def test_max_error_reaches_the_run(host, reports):
    for bound in ("", "0.02"):
        host.sample(host.node(host.wan(), "default", max_error=bound, **SPARSE), latents(), schedule(6), PROMPTS)
    assert "Sparsity: 0.4" in reports()[0] and "Sparsity: 0.4" not in reports()[1]


def serve(host, model, request):
    """The request's last latents. Its sampler starts at its first step, and is cancelled after its last."""
    results = []

    def sampler(denoiser, x, sigmas, extra_args, callback, disable):
        for index in request.steps:
            x = x + 0.1 * denoiser(x, sigmas[index - request.steps[0]].expand(1), **extra_args)
        results.append(x)
        raise Cancelled

    prompts = [noise(prompt, 1, 7, 64) for prompt in request.prompts]
    with pytest.raises(Cancelled):
        host.sample(model, latents(request.seed), schedule(request.total)[request.steps[0] :], prompts, sampler)
    return results[0]


@pytest.mark.parametrize("name", IN_TURN)
def test_each_request_gives_its_solo_result(host, name):
    shared = host.node(host.wan(), "default", **SPARSE)
    first, *later = SCENARIOS[name][0]
    assert not torch.equal(serve(host, shared, first), serve(host, host.wan(), first))
    for request in later:
        alone = serve(host, host.node(host.wan(), "default", **SPARSE), request)
        assert torch.equal(serve(host, shared, request), alone)


def test_a_cancelled_run_and_a_clone_change_nothing(host):
    model, inputs = host.node(host.wan(), "default", **SKIPPING), (schedule(8), PROMPTS)
    expected = host.sample(model, latents(), *inputs)
    with pytest.raises(Cancelled):
        host.sample(model, latents(1), *inputs, on_step=cancel_at(5))
    assert torch.equal(host.sample(model.clone().clone(), latents(), *inputs), expected)


def test_of_two_nodes_in_a_row_the_later_counts(host, reports):
    model, inputs = host.wan(), (latents(), schedule(2), PROMPTS)
    twice = host.node(host.node(model, "default", **SPARSE), "default", sparsity="0")
    assert torch.equal(host.sample(twice, *inputs), host.sample(model, *inputs)) and len(reports()) == 1


@pytest.mark.parametrize("cancelled", [False, True])
def test_nothing_is_held_once_the_sampler_returns(host, monkeypatch, cancelled):
    slots, attend = [], engine.attend
    monkeypatch.setattr(engine, "attend", lambda *args: slots.extend(map(weakref.ref, args[-1])) or attend(*args))
    model = host.node(host.wan(), "default", **SKIPPING)
    gc.disable()
    try:
        host.sample(model, latents(), schedule(8), PROMPTS, on_step=cancel_at(4 if cancelled else None))
    except Cancelled:
        assert cancelled and not any(slot() for slot in slots)
    finally:
        held = [slot() for slot in slots]
        gc.enable()
    assert held and not any(held)


@pytest.mark.parametrize(("name", "sparse"), [("few_step", [2, 2]), ("wan22_few_step", [2, 4])])
def test_two_samplers_of_two_steps_are_one_schedule_of_four(host, reports, name, sparse):
    model, clip = host.node(host.wan(), name, **SPARSE), latents()
    for sigmas in (schedule(4)[:3], schedule(4)[2:]):
        clip = host.sample(model, clip, sigmas, PROMPTS[:1])
    assert [report.split("\n")[0] for report in reports()] == ["Steps 1 to 2 of 4", "Steps 3 to 4 of 4"]
    assert all(f"calls: {count} sparse" in report for count, report in zip(sparse, reports(), strict=True))


@pytest.mark.filterwarnings("error:sparse_dit")
def test_a_first_stage_of_early_steps_only_draws_no_warning(host, reports):
    host.sample(host.node(host.wan(), "default", **SPARSE), latents(), schedule(10)[:3], PROMPTS)
    assert "Steps 1 to 2 of 10" in reports()[0] and "0 sparse, 4 dense" in reports()[0]


def test_two_samplers_skip_the_steps_that_one_schedule_would(host, calls):
    model, clip, sigmas = (
        host.node(host.wan(), "balanced", precision="native", sparsity="0"),
        latents(frames=1),
        schedule(30),
    )
    counts = [0]
    for part in (sigmas[:13], sigmas[12:]):
        clip = host.sample(model, clip, part, PROMPTS[:1], on_step=lambda _: counts.append(len(calls)))
    skipped = [step for step in range(30) if counts[step] == counts[step + 1]]
    assert len(skipped) == 15 and skipped == SparseAttention("balanced").skipped_steps(30, sigmas, handover=12)


@pytest.mark.parametrize("is_set_first", [True, False])
def test_dense_calls_go_to_the_users_own_attention(host, is_set_first):
    keys = []

    def with_own_attention(model):
        def own(stock, q, k, *rest, **keywords):
            keys.append(k.shape[1])
            return stock(q, k, *rest, **keywords)

        model = model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = own
        return model

    model = host.node(with_own_attention(host.wan()) if is_set_first else host.wan(), "default", **SPARSE)
    host.sample(model if is_set_first else with_own_attention(model), latents(), schedule(5), PROMPTS)
    assert (keys.count(640), keys.count(7)) == (2, 10)


def sample_heun(*args, **keywords):
    return sample_euler(*args, **keywords)


@pytest.mark.parametrize(
    ("change", "keywords", "reason"),
    [
        (lambda host, model: host.easycache(model), {}, "another step cache (easycache)"),
        (lambda host, model: host.windows(model, 5, 0, "standard_uniform"), {}, "context windows move"),
        (lambda host, model: model, {"sampler": sample_heun}, "does not suit the sampler heun"),
    ],
)
def test_where_a_forecast_would_be_wrong_no_step_is_skipped(host, reports, change, keywords, reason):
    found, expected = (
        host.sample(change(host, host.node(host.wan(), "default", **each)), latents(), schedule(8), PROMPTS, **keywords)
        for each in (SKIPPING, SPARSE)
    )
    assert torch.equal(found, expected)
    assert "The node skipped no step" in reports()[0] and reason in reports()[0] and " 0 sparse" not in reports()[0]


def test_a_pass_that_leaves_blocks_out_shares_none_with_the_others(host, calls):
    model = host.node(host.wan(), "default", dense_steps="0", **SPARSE)
    host.sample(model, latents(), schedule(1), PROMPTS)
    model.model_options["transformer_options"]["patches_replace"] = {"dit": {("double_block", 0): lambda x, _: x}}
    host.sample(model, latents(), schedule(1), PROMPTS)
    assert [call["layer"] for call in calls] == [0, 1, 1] and calls[1]["transformer"] != calls[2]["transformer"]


def test_an_unknown_model_runs_as_stock_and_the_node_says_why(host, reports):
    model = host.wan()
    model.model.diffusion_model.__class__ = type("Rearranged", (type(model.model.diffusion_model),), {})
    assert host.node(model, "fast") is model
    assert "runs as stock, because the node does not know the tokens of Rearranged" in reports()[0]


def test_a_grid_that_does_not_fit_the_tokens_is_never_accepted(host, reports, calls):
    def halve(executor, x, *rest, **keywords):
        return executor(x[:, :, :3], *rest, **keywords).repeat(1, 1, 2, 1, 1)

    def halving(executor, base, conds, x, sigma, options):
        options["transformer_options"]["wrappers"].setdefault("apply_model", {})["last"] = [halve]
        return executor(base, conds, x, sigma, options)

    def sampler(denoiser, x, sigmas, extra_args, *rest, **keywords):
        wrappers = extra_args["model_options"]["transformer_options"]["wrappers"]
        wrappers["calc_cond_batch"]["last"] = [halving]
        return sample_euler(denoiser, x, sigmas, extra_args, lambda _: None, True)

    host.sample(host.node(host.wan(), "default", **SPARSE), latents(frames=6), schedule(2), PROMPTS, sampler)
    assert not calls and "no call had the 768 tokens that a grid of 6 x 8 x 16" in reports()[0]


@pytest.mark.parametrize(
    ("sigmas", "text", "reason"),
    [([0.2, 0.5, 0.9], 7, "the sigmas do not fall"), ([1.0, 0.5, 0.0], 640, "both have 640 tokens")],
)
def test_rising_sigmas_and_a_prompt_as_long_as_the_video_run_as_stock(host, reports, sigmas, text, reason):
    model, inputs = host.wan(), (latents(), torch.tensor(sigmas), [noise(0, 1, text, 64)])
    assert torch.equal(host.sample(host.node(model, "default", **SPARSE), *inputs), host.sample(model, *inputs))
    assert reason in reports()[0]


@pytest.mark.parametrize("bad", [{"sparsity": "70"}, {"skip_steps": "half"}, {"dense_layers": "[5]"}])
def test_a_bad_setting_fails_at_the_node(host, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        host.node(host.wan(), "default", **bad)


def test_an_old_comfyui_is_refused(host, monkeypatch):
    monkeypatch.setattr(sys.modules[host.node_class.__module__].comfyui_version, "__version__", "0.3.64")
    with pytest.raises(RuntimeError, match=r"needs ComfyUI 0\.19\.3 or later"):
        host.node(host.wan(), "default")


def test_only_the_model_and_the_config_are_required_and_each_input_has_a_tooltip(host):
    model, config, *settings = host.node_class.define_schema().inputs
    assert config.options == config_names() and all(each.tooltip for each in (model, config, *settings))
    assert all(each.optional and each.default == "" and hasattr(make_config(), each.id) for each in settings)


@pytest.mark.parametrize("name", ["wan21", "wan22_two_stages", "wan21_4_step_lora"])
def test_each_example_samples_through_the_node(host, name):
    workflow = json.loads((ROOT / f"example_workflows/{name}.json").read_text())
    nodes, widgets = {node["id"]: node for node in workflow["nodes"]}, host.node_class.define_schema().inputs[1:]
    models = [
        nodes[source]
        for _, source, _, target, slot, _ in workflow["links"]
        if (nodes[target]["type"][:8], slot) == ("KSampler", 0)
    ]
    assert models and {node["type"] for node in models} == {"SparseDiT"}
    for config, *settings in (node["widgets_values"] for node in models):
        assert config in config_names() and settings == [""] * (len(widgets) - 1)


WITH_NOTHING_INSTALLED = """
import importlib.metadata as metadata, re, sys

def normal(name):
    return re.split(r"[^\\w.-]", name)[0].lower().replace("_", "-")

allowed = {"torch", "numpy", "pyyaml", "mpmath", "markupsafe", *map(normal, metadata.requires("torch"))}
for module, owners in metadata.packages_distributions().items():
    if not allowed & set(map(normal, owners)) and module != "sparse_dit":
        sys.modules.setdefault(module, None)
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/tests"]
sys.modules["scenarios"] = scenarios = type(sys)("scenarios")
import torch
scenarios.noise = lambda seed, *shape: torch.randn(shape)
from hosts.comfyui import clips, fake
del sys.path[:2]
host = fake.Fake()
model = host.node(host.wan(), "default", skip_steps="[3]", **clips.SPARSE)
assert sys.modules["sparse_dit"].__file__.startswith(sys.argv[1])
assert host.sample(model, clips.latents(), clips.schedule(6), clips.PROMPTS).isfinite().all()
"""


def test_a_clone_runs_with_only_torch_numpy_and_pyyaml(tmp_path):
    subprocess.run([sys.executable, "-c", WITH_NOTHING_INSTALLED, str(ROOT)], cwd=tmp_path, check=True)
