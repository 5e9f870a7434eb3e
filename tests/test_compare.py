"""`compare`, and the manual's serving recipe through both it and `sparse-dit accuracy`."""

import csv
import json
import re
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import diffusers
import numpy as np
import pytest
import saved_pipes
import tiny_pipes
import torch
from PIL import Image

from sparse_dit import SparseAttnProcessor, SparseConfig, compare
from sparse_dit.cli import main
from sparse_dit.demo.pipeline import DemoPipeline
from sparse_dit.tools.measuring.runner import Runner

SPARSE = {"sparsity": 0.4, "min_tokens": 0, "sink_frames": 0, "dense_layers": 0}
SMALL = {"num_frames": 5, "height": 192, "width": 256, "num_inference_steps": 2, "guidance_scale": 1}
FOUR_STEPS = {"num_inference_steps": 4, "height": 96, "width": 128}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def figures(folder):
    with Path(folder, "results.csv").open(encoding="utf-8-sig") as file:
        return [(row["prompt"], row["image"], row["seed"], row["psnr_db"]) for row in csv.DictReader(file)]


def test_the_serving_recipe_gives_the_same_figures_from_python_and_from_the_command(tmp_path, monkeypatch):
    import cache_dit

    manual = (Path(__file__).parents[1] / "docs" / "serving.md").read_text()
    Path("serve.py").write_text(re.search(r"```python\n(# serve\.py.*?)```", manual, re.DOTALL)[1])
    model = saved_pipes.save("wan22_i2v", tmp_path)
    high, low = (
        saved_pipes.save_lora(Path(f"{level}_noise_model.safetensors"), len(level)) for level in ("high", "low")
    )
    for seed, name in enumerate(("a.png", "b.png")):
        saved_pipes.save_picture(Path(name), seed)
    Path("rows.csv").write_text("prompt,image,seed\na cat,a.png,3\na cat,b.png,3\n")
    SparseConfig(**SPARSE).to_yaml("mine.yaml")
    # cache-dit patches the pipeline's class, so that gets a stand-in for the length of the test.
    stock = diffusers.WanImageToVideoPipeline
    monkeypatch.setattr(diffusers, stock.__name__, type(stock.__name__, (stock,), {}))

    # Traced as ever, but not handed to Inductor, which takes minutes on a CPU.
    graphs, compile_module = [], torch.nn.Module.compile
    backend = {"backend": lambda graph, inputs: graphs.append(graph.code) or graph.forward}
    monkeypatch.setattr(torch.nn.Module, "compile", lambda self, **options: compile_module(self, **options | backend))
    torch.compiler.reset()

    pipe = diffusers.WanImageToVideoPipeline.from_pretrained(model)
    pipe.load_lora_weights(high, adapter_name="high")
    pipe.load_lora_weights(low, adapter_name="low", load_into_transformer_2=True)
    runpy.run_path("serve.py")["prepare"](pipe)
    for transformer in (pipe.transformer, pipe.transformer_2):
        transformer.compile_repeated_blocks()
    assert type(pipe.transformer_2.blocks[0].attn1.to_q.weight).__module__.startswith("torchao")
    (row,) = compare(pipe, "rows.csv", "mine.yaml", "python", **SMALL | FOUR_STEPS)
    assert row["label"] == "mine.yaml" and row["ran_sparse"] and 20 < row["psnr_db"] < 100 and row["flicker"] > 0
    assert pipe.transformer._is_cached
    cache_dit.disable_cache(pipe)

    flags = ["--frames=5", "--height=96", "--width=128", "--steps=4", "--guidance=1", "--config=mine.yaml"]
    flags += [f"--model={model}", f"--lora={high}", f"--lora={low}", "--setup=serve.py:prepare", "--prompts=rows.csv"]
    assert main(["accuracy", *flags, "--device=cpu", "--compile", "--output=command"]) == 0
    assert figures("command") == figures("python") and any("sparse_dit.attention" in graph for graph in graphs)
    assert [row[1] for row in figures("python")] == ["a.png", "b.png"] and len(
        {row[3] for row in figures("python")}
    ) == 2


@pytest.fixture
def wan():
    pipe, kwargs = tiny_pipes.FAMILIES["wan_t2v"]()
    pipe.vae = tiny_pipes.pooling(pipe.vae)
    return pipe, SMALL | {"prompt_embeds": kwargs["prompt_embeds"]}


def test_an_attached_pipeline_is_compared_with_dense_and_keeps_its_processor(wan):
    pipe, kwargs = wan
    processor = SparseAttnProcessor(**SPARSE)
    pipe.set_attn_processor(processor)
    table = compare(pipe, "a name", [SPARSE, SPARSE | {"sparsity": 0}], seeds=[1, 2], min_psnr=10, **kwargs)
    assert [row["psnr_db"] < 100 for row in table] == [True, False]
    assert (table.best, table.report) == (SparseConfig(**SPARSE), Path("outputs/compare/report.html"))
    assert "1. sparsity=0.4" in str(table) and processor.stats().sparse_calls == 0
    pipe(**kwargs)
    assert processor.stats().sparse_calls == 2


def test_results_are_reused_only_while_the_pipeline_makes_the_same_dense_clip(wan, monkeypatch):
    (pipe, kwargs), clips, clip = wan, [], Runner.clip
    first = compare(pipe, ["a"], SPARSE, "out", **kwargs)
    monkeypatch.setattr(Runner, "clip", lambda self: clips.append(1) or clip(self))
    assert compare(pipe, ["a"], SPARSE, "out", **kwargs) == first and len(clips) == 1
    saved = Path("out/results.json").read_bytes()
    with pytest.raises(ValueError, match="guidance_scale was 1 and is 2"):
        compare(pipe, ["a"], SPARSE, "out", **kwargs | {"guidance_scale": 2})
    pipe.load_lora_weights(saved_pipes.save_lora(Path("style.safetensors")))
    with pytest.raises(ValueError, match="the weights, a LoRA or the set-up have changed"):
        compare(pipe, ["a"], SPARSE, "out", **kwargs)
    assert Path("out/results.json").read_bytes() == saved


def test_a_long_video_in_chunks_with_a_picture_object_for_each_prompt():
    pipe, kwargs = tiny_pipes.FAMILIES["helios"]()
    del kwargs["output_type"]
    prompts = [{"prompt": "a", "image": Image.new("RGB", (8, 8), colour)} for colour in ("red", "blue")]
    small = {"height": 96, "width": 128, "num_frames": 66, "num_inference_steps": 2, "guidance_scale": 1}
    (row,) = compare(pipe, prompts, SPARSE | {"method": "pooled", "sparsity": 0.3}, **kwargs | small)
    assert row["run_sparsity"] == pytest.approx(row["achieved_sparsity"] / 2) and row["worst_psnr_db"] < row["psnr_db"]


def test_a_compiled_pipeline_on_an_attention_back_end_outside_torch(wan):
    class OwnAttention:
        def __call__(self, attn, hidden_states, *_, **__):
            return hidden_states

    pipe, kwargs = wan
    pipe.transformer.set_attn_processor(OwnAttention())
    pipe.transformer.blocks[0].compile(backend="eager")
    with pytest.warns(UserWarning, match="no plain self-attention call"):
        table = compare(pipe, "a", SPARSE, **kwargs)
    assert "No call was sparse" in str(table)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"configs": ["fsat"]}, "did you mean fast"),
        ({"configs": []}, "configs is empty"),
        ({"configs": {"dense_layers": [7]}}, "lists layer 7"),
        ({"prompts": []}, "nothing to make"),
        ({"prompts": [{"seed": 1}]}, "must be text"),
        ({"num_frame": 5}, "did you mean num_frames"),
        ({"generator": torch.Generator()}, "the seed sets it"),
        ({"seed": 1}, "under seeds"),
        ({"min_psnr": -1}, "min_psnr must be"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_made(wan, arguments, message):
    with pytest.raises(ValueError, match=message):
        compare(wan[0], **{"prompts": ["a"], **arguments})
    assert not Path("outputs").exists()


TINY = {"num_frames": 1, "height": 24, "width": 24, "num_inference_steps": 1}


@pytest.fixture
def demo():
    pipe = DemoPipeline.load()
    pipe.set_progress_bar_config(disable=True)
    return pipe


@pytest.mark.parametrize("given", ["prompts.md", "prompts", "my prompts.list", ["prompts.md"], [Path("prompts")]])
def test_the_name_of_a_file_gives_its_prompts(demo, given):
    Path(given if isinstance(given, str) else given[0]).write_text("red ball\nblue star\n")
    compare(demo, given, SPARSE, "out", **TINY)
    assert [row[0] for row in figures("out")] == ["red ball", "blue star"]


@pytest.mark.parametrize("name", ["absent.md", "absent.xlsx", "./absent", "data/"])
def test_the_name_of_a_missing_file_is_no_prompt(demo, name):
    with pytest.raises(FileNotFoundError, match="there is no prompt file"):
        compare(demo, name, SPARSE, "out", **TINY)


@pytest.mark.parametrize("parts", ["dense", "clips", "report.html results.csv", "dense clips report.html"])
def test_what_was_deleted_is_made_again(demo, parts):
    compare(demo, "red ball", SPARSE, "out", **TINY)
    before, names = figures("out"), sorted(Path("out").rglob("*"))
    for path in (Path("out", part) for part in parts.split()):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    compare(demo, "red ball", SPARSE, "out", **TINY)
    assert (figures("out"), sorted(Path("out").rglob("*"))) == (before, names)
    assert "data:image/png" in Path("out/report.html").read_text()


def test_other_weights_are_noticed_with_no_dense_clip_left_and_with_new_prompts(demo):
    compare(demo, "red ball", SPARSE, "out", **TINY)
    shutil.rmtree("out/dense")
    compare(demo, "blue star", SPARSE, "out", **TINY)
    assert len(json.loads(Path("out/results.json").read_text())["dense"]) == 2
    shutil.rmtree("out/dense")
    demo.transformer.proj_out.weight.data *= 0.5
    with pytest.raises(ValueError, match="the weights, a LoRA or the set-up have changed"):
        compare(demo, "green ring", SPARSE, "out", **TINY)


def as_an_earlier_release_saved_it():
    results = json.loads(Path("out/results.json").read_text())
    del results["has_audio"], results["written"]
    for dense in results["dense"].values():
        del dense["digest"]
    for entry in [*results["floor"].values(), *(c for e in results["sparse"].values() for c in e["clips"].values())]:
        entry.pop("audio_psnr_db", None)
    Path("out/results.json").write_text(json.dumps(results))
    for path in Path("out/dense").iterdir():
        np.savez(path, frames=np.load(path)["frames"])


def test_results_that_nothing_vouches_for_are_kept_apart_and_made_again(demo):
    compare(demo, "red ball", SPARSE, "out", **TINY)
    as_an_earlier_release_saved_it()
    shutil.rmtree("out/dense")
    compare(demo, "red ball", SPARSE, "out", **TINY)
    assert figures("out") == figures("out/earlier") and len(list(Path("out/dense").iterdir())) == 1


def test_rows_that_differ_only_in_a_numpy_number_are_two_clips(demo):
    compare(demo, [{"prompt": "red ball", "guidance_scale": np.float32(x)} for x in (1, 3)], SPARSE, "out", **TINY)
    assert len(figures("out")) == 2


def test_sound_is_measured_and_counts_for_min_psnr_in_new_and_earlier_folders(wan, monkeypatch):
    (pipe, kwargs), clip = wan, Runner.clip
    kwargs |= {"seeds": [0, 1]}

    def with_sound(self):
        """A level of 0.5, which sparse attention moves by a tenth for one seed and a hundredth for the other."""
        made, seconds = clip(self)
        error = ("progress_bar" in vars(self.pipe)) * (0.05, 0.005)[self.request.seed]
        return replace(made, audio=np.full((2, 80), 0.5 + error, np.float32), sample_rate=8000), seconds

    monkeypatch.setattr(Runner, "clip", with_sound)
    for _ in ("new", "earlier"):
        (row,) = table = compare(pipe, "a", SPARSE, "out", min_psnr=21, **kwargs)
        assert (row["audio_psnr_db"], row["worst_audio_psnr_db"]) == pytest.approx((30, 20), abs=1e-3)
        assert row["worst_psnr_db"] > 21 and table.best is None
        assert "audio PSNR" in str(table) and "audio 20.0 dB" in table.report.read_text()
        with open("out/results.csv", encoding="utf-8-sig") as file:
            assert [round(float(each["audio_psnr_db"])) for each in csv.DictReader(file)] == [20, 40]
        as_an_earlier_release_saved_it()
    assert compare(pipe, "a", SPARSE, "out", min_psnr=19, **kwargs).best == SparseConfig(**SPARSE)
