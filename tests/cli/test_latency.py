import csv
import json
from dataclasses import replace

import pytest
import saved_pipes
import torch
from diffusers.models.transformers.transformer_wan import WanTransformerBlock

from sparse_dit.backends.portable import PortableBackend
from sparse_dit.cli import main
from sparse_dit.methods import clustered
from sparse_dit.runtime import engine
from sparse_dit.tools.latency import trials as latency
from sparse_dit.tools.loading import random_weights
from sparse_dit.tools.loading.random_weights import BLUEPRINTS
from sparse_dit.tools.measuring import stages

SMALL = ["--frames", "5", "--height", "192", "--width", "256"]
SPARSE = ["--min-tokens", "0", "--sink-frames", "0", "--sparsity", "0.3"]

_DIT = {"num_attention_heads": 1, "num_layers": 3}
_T5 = {"vocab_size": 8, "d_model": 16, "d_ff": 16, "num_heads": 1, "num_layers": 1}
_TEXT = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 3}
_VAE = {"block_out_channels": (2,) * 4, "layers_per_block": 1, "norm_num_groups": 2}
NARROWER = {
    "WanTransformer3DModel": {**_DIT, "ffn_dim": 32, "text_dim": 16},
    "HunyuanVideoTransformer3DModel": {
        **_DIT,
        "num_single_layers": 3,
        "mlp_ratio": 1.0,
        "text_embed_dim": 16,
        "pooled_projection_dim": 16,
    },
    "CogVideoXTransformer3DModel": {**_DIT, "text_embed_dim": 16},
    "UMT5EncoderModel": _T5,
    "T5EncoderModel": _T5,
    "LlamaModel": {**_TEXT, "vocab_size": 8, "num_key_value_heads": 1},
    "CLIPTextModel": _TEXT,
    "AutoencoderKLWan": {"base_dim": 2, "num_res_blocks": 1},
    "AutoencoderKLHunyuanVideo": _VAE,
    "AutoencoderKLCogVideoX": _VAE,
}


@pytest.fixture
def narrow_blueprints(monkeypatch):
    def narrow(part):
        return replace(part, config={**part.config, **NARROWER[part.name]})

    for name, full in BLUEPRINTS.items():
        parts = {"transformer": narrow(full.transformer), "vae": narrow(full.vae)}
        monkeypatch.setitem(
            BLUEPRINTS, name, replace(full, **parts, text_encoders=tuple(map(narrow, full.text_encoders)))
        )


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    model = saved_pipes.save("wan_fine", tmp_path_factory.mktemp("models"))
    return ["latency", "--model", str(model), "--frames=5", "--height=96", "--width=128", *SPARSE, "--guidance", "1"]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def saved(tmp_path):
    return lambda name="latency.json": json.loads((tmp_path / "outputs" / name).read_text())


def test_end_to_end(command, saved, capsys):
    assert main([*command, "--steps", "7", "--dense-last-steps", "1", "--dense-steps", "1"]) == 0
    results = saved()
    trials = results["modes"]["eager"]
    assert (results["format_version"], results["complete"]) == (1, True)
    assert results["environment"]["versions"]["torch"] == torch.__version__
    assert (results["baseline"]["shape"], results["baseline"]["calls_per_step"]) == ([1, 2, 384, 64], 2)
    assert [(len(trial["step_s"]), trial["stats"]) for trial in trials["dense"]] == [(7, None)] * 2
    for trial in trials["sparse"]:
        assert (trial["sparse_steps"], trial["ordering_steps"]) == ([1, 2, 3, 4, 5], [1, 5])
        assert trial["stats"]["sparse_calls"] == 5
    printed = capsys.readouterr().out
    for words in ("text encoding", "a dense step", "a sparse step", "decoding", "peak memory", "Attention "):
        assert words in printed


def test_the_steps_listed_as_forecast_are_those_in_which_no_block_ran(command, saved, monkeypatch, capsys):
    ran, advance, forward = [0], stages._Stopwatch.advance, WanTransformerBlock.forward
    monkeypatch.setattr(stages._Stopwatch, "advance", lambda *arguments: ran.append(0) or advance(*arguments))
    monkeypatch.setattr(WanTransformerBlock, "forward", lambda *given: ran.append(ran.pop() + 1) or forward(*given))
    flags = ["--steps=14", "--skip-steps=6", "--early-sparsity=0.2", "--repeats=1", "--project-steps=14"]
    assert main([*command, *flags]) == 0
    _, (trial,), summary = saved()["modes"]["eager"].values()
    assert trial["forecast_steps"] == [step for step, blocks in enumerate(ran[-15:-1]) if not blocks]
    assert sorted(trial["early_steps"] + trial["sparse_steps"] + trial["forecast_steps"]) == list(range(14))
    ends_s = sum(summary["dense"][part]["median_s"] for part in ("encoding", "decoding"))
    assert summary["projection"]["sparse_s"] == pytest.approx(ends_s + sum(trial["step_s"]))
    assert "8 of them sparse and 6 forecast" in capsys.readouterr().out


def test_skipping_alone_is_projected_from_a_few_steps(command, saved, capsys):
    flags = ["--sparsity=0", "--skip-steps=50%", "--steps=14", "--per-step", "--repeats=1", "--project-steps=40"]
    assert main([*command, *flags]) == 0
    _, (trial,), summary = saved()["modes"]["eager"].values()
    assert (len(trial["step_s"]), trial["forecast_steps"], trial["sparse_steps"]) == (3, [2], [])
    first_s, computed_s, forecast_s = trial["step_s"]
    assert summary["projection"]["sparse_s"] == pytest.approx(first_s + 19 * computed_s + 20 * forecast_s)
    assert "any gain is from forecast steps" in capsys.readouterr().out


def test_wan_22s_second_transformer_has_an_ordering_step_of_its_own(saved, tmp_path, monkeypatch):
    firsts, choose = [], clustered.best_order
    monkeypatch.setattr(clustered, "best_order", lambda *arguments: firsts.append(1) or choose(*arguments))
    model, picture = saved_pipes.save("wan22_i2v", tmp_path), saved_pipes.save_picture(tmp_path / "a.png")
    flags = [f"--model={model}", f"--image={picture}", "--frames=5", "--height=96", "--width=128", "--guidance=1"]
    assert main(["latency", *flags, *SPARSE, "--steps=4", "--repeats=1"]) == 0
    (trial,) = saved()["modes"]["eager"]["sparse"]
    assert (trial["sparse_steps"], trial["ordering_steps"]) == ([1, 2, 3], [1, 2])
    assert len(firsts) == 2 + 2  # The warm-up's, and the trial's.


def test_an_interruption_keeps_the_trials_made_and_the_next_result_does_not_replace_them(command, saved, monkeypatch):
    timed_trial = latency._timed_trial

    def dense_only(runner, config, protocol):
        if config is not None:
            raise KeyboardInterrupt
        return timed_trial(runner, config, protocol)

    with monkeypatch.context() as patch:
        patch.setattr(latency, "_timed_trial", dense_only)
        assert main([*command, "--per-step"]) == 130
    assert main([*command, "--per-step", "--repeats", "1"]) == 0
    assert (saved()["complete"], len(saved()["modes"]["eager"]["dense"])) == (False, 1)
    assert saved("latency-2.json")["complete"]


def overview(name="latency.csv"):
    with open(f"outputs/{name}", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_a_sweep_times_each_config_against_the_same_dense_trials(command, saved, capsys):
    assert main([*command, "--steps=8", "--sweep", "skip_steps=0,3"]) == 0
    rows = overview()
    assert [row["config"] for row in rows] == ["sparsity=0.3 skip_steps=0", "sparsity=0.3 skip_steps=3"]
    for row, skipped in zip(rows, (0, 2), strict=True):
        results = saved(row["file"])
        dense, sparse, summary = results["modes"]["eager"].values()
        assert results["complete"] and len(dense) == 2 and dense == saved()["modes"]["eager"]["dense"]
        assert [trial["stats"]["forecast_passes"] for trial in sparse] == [skipped] * 2
        assert (row["covers"], float(row["speedup"])) == ("end to end", summary["speedup"]["total"])
        assert float(row["dense_s"]) / float(row["sparse_s"]) == pytest.approx(float(row["speedup"]))
    assert capsys.readouterr().out.count("sparsity=0.3 skip_steps=3") == 2


def test_a_sweep_of_a_few_steps_lists_estimates_and_keeps_earlier_files(command, saved, tmp_path):
    (tmp_path / "outputs").mkdir()
    mine = [tmp_path / "outputs" / name for name in ("latency.csv", "latency.json")]
    for path in mine:
        path.write_text("mine")
    assert main([*command, "--steps=8", "--per-step", "--repeats=1", "--sweep", "dense_layers=0,2"]) == 0
    sparse, dense = overview("latency-2.csv")
    projection = saved(sparse["file"])["modes"]["eager"]["summary"]["projection"]
    assert (sparse["covers"], float(sparse["speedup"])) == ("denoising, estimated for 8 steps", projection["speedup"])
    assert (dense["covers"], dense["speedup"]) == ("nothing was skipped", "")
    assert [path.read_text() for path in mine] == ["mine"] * 2


def test_a_run_that_stays_dense_says_so(command, saved, capsys):
    assert main([*command, "--per-step", "--repeats", "1", "--min-tokens", "9999"]) == 0
    assert saved()["modes"]["eager"]["summary"]["speedup"] == {}
    assert "No call was sparse" in capsys.readouterr().out


def test_the_warm_up_is_sparse_when_only_a_long_run_passes_the_break_even(command, saved, monkeypatch):
    monkeypatch.setattr(PortableBackend, "break_even", lambda self, query, calls: 385 if calls in (1, 2) else 384)
    calls, attend = [], engine.attend
    monkeypatch.setattr(engine, "attend", lambda *arguments: calls.append(1) or attend(*arguments))
    flag = command.index("--min-tokens")
    by_default = command[:flag] + command[flag + 2 :]
    assert main([*by_default, "--steps", "10", "--per-step", "--repeats", "1"]) == 0
    assert len(calls) > saved()["modes"]["eager"]["sparse"][0]["stats"]["sparse_calls"] > 0


@pytest.mark.parametrize(("name", "layers"), [("wan-14b", 3), ("hunyuanvideo", 6), ("cogvideox-5b", 3)])
def test_random_weights_per_step_after_a_short_warm_up(narrow_blueprints, saved, name, layers):
    flags = ["--per-step", "2", "--repeats", "1", "--warmup-blocks", "2", "--guidance", "1", "--dtype", "float32"]
    assert main(["latency", "--random-weights", name, *SMALL, *SPARSE, *flags]) == 0
    results = saved()
    (dense,), (sparse,), summary = results["modes"]["eager"].values()
    assert results["protocol"]["random_weights"]
    assert results["baseline"]["calls_per_step"] == pytest.approx(layers, abs=0.5)
    assert (len(dense["step_s"]), dense["decode_s"]) == (2, None)
    assert (sparse["sparse_steps"], sparse["ordering_steps"]) == ([0, 1], [0])
    assert sparse["stats"]["sparse_calls"] == 2 * (layers - 1)
    assert (summary["projection"]["steps"], summary["projection"]["sparse_steps"]) == (50, 40)


@pytest.mark.parametrize("name", ["wan-1.3b", "hunyuanvideo", "cogvideox-5b"])
def test_random_weights_give_finite_frames(narrow_blueprints, name):
    pipe = random_weights.build_pipeline(BLUEPRINTS[name], torch.device("cpu"), torch.bfloat16)
    frames = pipe("a cat", height=32, width=32, num_frames=9, num_inference_steps=2, output_type="pt").frames
    assert frames.isfinite().all() and frames.std() > 0


def test_both_sides_are_compiled_before_they_are_timed(narrow_blueprints, saved, monkeypatch):
    graphs = []

    def count(graph, inputs):
        graphs.append("sparse_dit.attention" in graph.code)
        return graph.forward

    compile_module = torch.nn.Module.compile
    monkeypatch.setattr(
        torch.nn.Module, "compile", lambda self, **options: compile_module(self, backend=count, **options)
    )
    torch.compiler.reset()
    flags = ["--compile", "--also-eager", "--per-step", "--repeats", "1", "--warmup-blocks", "2", "--dtype", "fp32"]
    timed_trial, before_trials = latency._timed_trial, []
    monkeypatch.setattr(latency, "_timed_trial", lambda *args: before_trials.append(len(graphs)) or timed_trial(*args))
    assert main(["latency", "--random-weights", "wan-1.3b", *SMALL, *SPARSE, *flags]) == 0
    assert set(graphs) == {True, False}
    assert before_trials == [0, 0, len(graphs), len(graphs)]
    assert list(saved()["modes"]) == ["eager", "compiled"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--repeats", "0"], "--repeats must be 1 or more"),
        (["--warmup-blocks", "1"], "2 or more"),
        (["--also-eager"], "needs --compile"),
        (["--random-weights"], "wan-1.3b, wan-14b"),
        (["--random-weights", "hunyuan"], "did you mean hunyuanvideo?"),
        (["--random-weights", "wan-14b", "--model", "x/y"], "give one of them"),
        (["--random-weights", "wan-14b", "--offload"], "leave out --offload"),
        (["--random-weights", "wan-14b", "--height", "700"], "multiple of 16"),
        (["--output", "times.csv"], "must end in .json"),
        (["--sweep", "config=fast,draft", "--output", "times.json"], "give a folder"),
        (["--sweep", "sparsity=0.5,0.7", "--sparsity", "0.6"], "both swept and set"),
        (["--sparsity", "70"], "did you mean 0.7?"),
    ],
)
def test_mistakes_are_one_line(capsys, flags, message):
    assert main(["latency", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
