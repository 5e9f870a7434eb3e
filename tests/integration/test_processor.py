"""The public object: its errors, attaching and detaching, and its stats."""

import gc
import json
import logging
import weakref

import diffusers
import pytest
import torch
from tiny_pipes import run

from integration.harness import attach, bare_wan, build, make_processor, sparse_result
from sparse_dit import SparseAttnProcessor, SparseConfig, backends
from sparse_dit.backends.portable import PortableBackend
from sparse_dit.config import make_config


def fingerprint(pipe):
    """All that attaching may touch."""
    models = [part for name, part in pipe.components.items() if name.startswith("transformer") and part is not None]
    modules = [module for model in models for module in model.modules()]
    processors = [getattr(module, "processor", None) for module in modules]
    hooks = [(len(module._forward_pre_hooks), len(module._forward_hooks)) for module in modules]
    return set(vars(pipe)), [set(vars(module)) for module in modules], [(id(p), type(p)) for p in processors], hooks


def test_keywords_win_over_the_config():
    processor = SparseAttnProcessor(SparseConfig(sparsity=0.5, dense_layers=3), sparsity=0.8)
    assert processor.config == SparseConfig(sparsity=0.8, dense_layers=3)
    assert repr(processor) == "SparseAttnProcessor(sparsity=0.8, dense_layers=3)"


def test_bad_settings_are_refused_with_the_fix():
    with pytest.raises(ValueError, match=r"0\.7"):
        SparseAttnProcessor(sparsity=70)
    with pytest.raises(ValueError, match="sparsity"):
        SparseAttnProcessor(sparcity=0.7)
    with pytest.raises(TypeError, match=r"sparsity=0\.7"):
        SparseAttnProcessor(0.7)


@pytest.mark.parametrize("step", [(4, 4), (-1, 4), (0, 0), (0.5, 4), (True, 4), (0, None)])
def test_bad_steps_are_refused(step):
    with pytest.raises(ValueError, match="0 <= index < total"):
        SparseAttnProcessor().set_step(*step)


def unknown_class(pipe):
    pipe.transformer_2 = torch.nn.Linear(1, 1)


def no_layers(pipe):
    pipe.transformer_2.blocks = torch.nn.ModuleList()


def function_for_processor(pipe):
    pipe.transformer_2.blocks[1].attn1.set_processor(lambda attn, hidden_states, *args: hidden_states)


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (unknown_class, r'register_model\(Linear, like="WanTransformer3DModel"\)'),
        (no_layers, r"no layer.*blocks\.\*\.attn1"),
        (function_for_processor, r"blocks\.1\.attn1.*function.*instance of a class"),
    ],
)
def test_a_failed_attach_leaves_the_pipeline_as_it_was(spoil, message, attached):
    pipe, _ = build("wan22_two_transformers")
    if attached:
        attach(pipe)
    spoil(pipe)
    before, watcher = fingerprint(pipe), vars(pipe).get("progress_bar")
    with pytest.raises(ValueError, match=message):
        attach(pipe)
    assert fingerprint(pipe) == before
    assert vars(pipe).get("progress_bar") is watcher


def test_a_missing_back_end_fails_at_attach(monkeypatch):
    monkeypatch.setattr(PortableBackend, "missing", lambda self: "install it")
    pipe, _ = build("wan_t2v")
    before = fingerprint(pipe)
    with pytest.raises(RuntimeError, match="install it"):
        attach(pipe, backend="torch")
    assert fingerprint(pipe) == before


def test_a_named_back_end_that_cannot_serve_fails_in_the_first_step(monkeypatch):
    monkeypatch.setattr(PortableBackend, "refusal", lambda *_: "wrong dtype")
    pipe, kwargs = build("wan_t2v")
    processor = attach(pipe, backend="torch")
    with pytest.raises(ValueError, match="wrong dtype"):
        run(pipe, kwargs)
    assert processor.stats().dense_calls == 0


def test_wrong_targets_and_arguments_are_refused():
    with pytest.raises(ValueError, match="no transformer"):
        make_processor().attach(diffusers.DDPMPipeline(unet=None, scheduler=diffusers.DDPMScheduler()))
    pipe, _ = build("wan_t2v")
    for wrong in (None, SparseAttnProcessor, SparseConfig()):
        with pytest.raises(TypeError, match="takes an instance"):
            pipe.set_attn_processor(wrong)


@pytest.mark.parametrize("name", ["hunyuan_video", "cogvideox", "flux", "sd3"])
def test_the_transformers_own_setter_names_the_right_call_and_harms_nothing(name):
    pipe, _ = build(name)
    before = fingerprint(pipe)
    with pytest.raises(TypeError, match=r"pipe\.set_attn_processor\(processor\)"):
        pipe.transformer.set_attn_processor(make_processor())
    assert fingerprint(pipe) == before


def test_a_processor_forced_into_a_layer_names_the_right_call():
    pipe, kwargs = build("cogvideox")
    pipe.transformer.set_attn_processor(dict.fromkeys(pipe.transformer.attn_processors, make_processor()))
    with pytest.raises(TypeError, match=r"pipe\.set_attn_processor\(processor\)"):
        run(pipe, kwargs)


@pytest.mark.parametrize("name", ["wan22_two_transformers", "cogvideox"])
def test_detach_leaves_no_trace(name):
    pipe, kwargs = build(name)
    run(pipe, kwargs, num_inference_steps=1)
    before = fingerprint(pipe)
    processor = attach(pipe)
    pipe.set_attn_processor(processor)
    run(pipe, kwargs, num_inference_steps=2)
    processor.detach()
    processor.detach()
    assert fingerprint(pipe) == before
    assert processor.stats().sparse_calls > 0


def test_attaching_again_replaces():
    pipe, kwargs = build("hunyuan_video")
    old, new = attach(pipe, sparsity=0), attach(pipe)
    old.detach()
    expected, stats = sparse_result("hunyuan_video")
    assert torch.equal(run(pipe, kwargs), expected)
    assert (new.stats(), old.stats().dense_calls) == (stats, 0)


def test_one_processor_serves_two_pipelines_and_a_third_stays_stock():
    pipes = [build(name) for name in ("hunyuan_video", "flux", "hunyuan_video")]
    stock = run(*pipes[2])
    processor = make_processor()
    for pipe, _ in pipes[:2]:
        pipe.set_attn_processor(processor)
    for index, name in enumerate(("hunyuan_video", "flux")):
        expected, stats = sparse_result(name)
        assert torch.equal(run(*pipes[index]), expected)
        assert processor.stats() == stats
    assert torch.equal(run(*pipes[2]), stock)


def test_a_kept_processor_does_not_keep_the_model_alive():
    pipe, kwargs = build("hunyuan_video")
    processor = attach(pipe)
    run(pipe, kwargs, num_inference_steps=2)
    weight = weakref.ref(pipe.transformer.single_transformer_blocks[0].attn.to_q.weight)
    del pipe
    gc.collect()
    assert weight() is None
    assert processor.stats().sparse_calls == 1


def test_an_error_inside_a_layer_does_not_keep_the_layer_alive():
    pipe, kwargs = build("wan_t2v")
    attach(pipe)
    pipe.transformer.blocks[0].attn1.to_q.register_forward_hook(lambda *_: 1 / 0)
    layer = weakref.ref(pipe.transformer.blocks[0].attn1)
    with pytest.raises(ZeroDivisionError):
        run(pipe, kwargs)
    del pipe
    gc.collect()
    assert layer() is None


def test_a_transformer_swapped_in_later_is_reported():
    pipe, kwargs = build("hunyuan_video")
    attach(pipe)
    pipe.transformer = build("hunyuan_video")[0].transformer
    with pytest.warns(UserWarning, match="set_attn_processor again"):
        run(pipe, kwargs, num_inference_steps=1)


def test_stats_as_a_table_and_as_json(caplog):
    with caplog.at_level(logging.INFO, "sparse_dit"):
        _, stats = sparse_result("wan_t2v")
    assert caplog.messages.count("sparsity 0.3 on 2 layers of WanPipeline") == 1
    assert json.loads(json.dumps(stats.to_dict())) == {
        "slower": stats.slower,
        "sparse_calls": 6,
        "dense_calls": 10,
        "dense_reasons": {"dense step": 4, "dense layer": 6},
        "requested_sparsity": 0.3,
        "achieved_sparsity": pytest.approx(1 - (4 * 128 + 80) / 720),
        "backend": "torch",
        "method": "clustered",
        "notes": [],
        "run_sparsity": pytest.approx((1 - (4 * 128 + 80) / 720) * 6 / 16),
        "precision": "native",
        "computed_passes": 8,
        "forecast_passes": 0,
        "error": stats.error,
        "worst_error": stats.error,
        "layer_errors": {"1": stats.error},
    }
    assert str(stats).splitlines()[3:9] == [
        "achieved sparsity   0.178",
        "run sparsity        0.067",
        "precision           native",
        "sparse calls        6",
        "dense calls         10",
        "                    4: dense step",
    ]


def test_stats_before_any_run():
    stats = SparseAttnProcessor().stats()
    assert (stats.sparse_calls, stats.dense_calls, stats.achieved_sparsity, stats.backend) == (0, 0, 0, None)


def test_the_defaults_leave_a_short_sequence_to_the_model():
    model, call = bare_wan()
    stock = call()
    processor = SparseAttnProcessor()
    processor.attach(model)
    processor.set_step(3, 4)
    assert torch.equal(call(), stock)
    least = PortableBackend().break_even(torch.empty(1, 2, 1, 64), ordered_calls=3)
    assert processor.stats().dense_reasons == {f"fewer than min_tokens ({least}) tokens": 2}


def test_a_back_end_with_its_own_dense_kernel_takes_the_dense_calls(monkeypatch):
    pipe, kwargs = build("hunyuan_video")
    stock, lengths = run(pipe, kwargs, num_inference_steps=1), []

    class Recording(PortableBackend):
        def dense(self, query, key, value, scale):
            lengths.append(key.shape[2])
            return super().dense(query, key, value, scale)

    monkeypatch.setattr(backends, "dense_backend", lambda name, query: Recording())
    attach(pipe)
    torch.testing.assert_close(run(pipe, kwargs, num_inference_steps=1), stock)
    assert lengths == [720 + 17] * 2


def test_attached_lasts_for_a_block_and_puts_back_what_was_there():
    pipe, kwargs = build("hunyuan_video")
    stock = run(pipe, kwargs)
    before = fingerprint(pipe)
    with pytest.raises(KeyError), make_processor().attached(pipe) as processor:
        assert torch.equal(run(pipe, kwargs), sparse_result("hunyuan_video")[0])
        raise KeyError
    assert fingerprint(pipe) == before and processor.stats().sparse_calls == 3

    outer = attach(pipe)
    with make_processor(sparsity=0).attached(pipe):
        assert torch.equal(run(pipe, kwargs), stock)
    assert not torch.equal(run(pipe, kwargs), stock) and outer.stats() == processor.stats()
    outer.detach()
    assert fingerprint(pipe) == before


def test_a_config_is_found_by_its_name():
    assert SparseAttnProcessor("fast", sparsity=0.8).config == make_config("fast").replace(sparsity=0.8)


@pytest.mark.parametrize(("layers", "sparse"), [([-1], [0]), ("0", [0, 1]), ("0-0", [1]), ([0, -1], [])])
def test_dense_layers_as_a_list(layers, sparse):
    model, call = bare_wan()
    processor = make_processor(dense_steps=0, dense_layers=layers)
    processor.attach(model)
    call()
    assert list(processor.stats().layer_errors) == sparse


def test_a_dense_layer_that_the_model_lacks_fails_at_attach():
    with pytest.raises(ValueError, match="layers 0 to 1"):
        attach(build("wan_t2v")[0], dense_layers=[0, 38])


def test_a_call_that_skips_nothing_is_the_models_own_and_the_run_says_so():
    pipe, kwargs = build("wan_t2v")
    stock = run(pipe, kwargs)
    processor = attach(pipe, sparsity=0.01)
    with pytest.warns(UserWarning, match="no call of the run was sparse: the pins and the budget") as warned:
        assert torch.equal(run(pipe, kwargs), stock) and torch.equal(run(pipe, kwargs), stock)
    ours = [warning for warning in warned if "sparse_dit" in str(warning.message)]
    assert (len(ours), processor.stats().sparse_calls, processor.stats().run_sparsity) == (1, 0, 0)


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"min_tokens": None}, "no call of the run was sparse: fewer than min_tokens"),
        ({"dense_steps": 10}, "no step of this 2-step run is sparse, because dense_steps=10"),
        ({"dense_last_steps": 1}, "dense_last_steps=1 cover them all"),
        ({"min_tokens": 10**6}, None),
        ({"sparsity": 0}, None),
        ({"dense_steps": "100%"}, None),
        ({"dense_layers": 2}, None),
        ({}, None),
    ],
)
def test_a_run_that_falls_short_warns_once_unless_the_settings_ask_for_it(settings, warning, recwarn):
    pipe, kwargs = build("wan_t2v")
    attach(pipe, **settings)
    run(pipe, kwargs, num_inference_steps=2)
    ours = [str(each.message) for each in recwarn if "sparse_dit" in each.filename]
    assert [warning in message for message in ours] == [True] * bool(warning)
