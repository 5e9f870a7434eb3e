"""scripts/serving_recipe.py, on tiny models on a CPU."""

import csv
import importlib.util
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from sparse_dit.tools.families.record import Part


@pytest.fixture
def script(monkeypatch):
    from torchao import quantization

    # Products in FP8 need a GPU. Here only the weights are rounded.
    monkeypatch.setattr(
        quantization,
        "Float8DynamicActivationFloat8WeightConfig",
        lambda granularity, set_inductor_config: quantization.Float8WeightOnlyConfig(set_inductor_config=False),
    )
    path = Path(__file__).parents[2] / "scripts" / "serving_recipe.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def results(script, part, folder):
    (folder / "mine.yaml").write_text("sparsity: 0.5\nmin_tokens: 0\nsink_frames: 0\n")
    script.write_part(part, str(folder / "mine.yaml"), torch.device("cpu"), folder)
    with (folder / f"serving-{part}.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_the_recipe_is_one_graph_and_matches_the_model_with_its_lora_unfused(script, tmp_path, monkeypatch):
    compile_module = torch.nn.Module.compile
    monkeypatch.setattr(torch.nn.Module, "compile", lambda self, **how: compile_module(self, backend="eager", **how))
    script.TRANSFORMER = {"num_attention_heads": 1, "ffn_dim": 128, "num_layers": 2, "text_dim": 16, "freq_dim": 16}
    script.LATENTS, script.TIMED_STEPS = {"720p": (1, 16, 3, 32, 32)}, 2
    stock, sparse, feed_forward, every = rows = results(script, "speed", tmp_path)
    assert [row["graphs"] for row in rows] == ["1"] * 4
    # Losing the LoRA, or self-attention, would put the output about 0.3 off.
    assert float(stock["error"]) < 0.01 < float(sparse["error"]) < float(every["error"]) < 0.1
    assert float(sparse["run_sparsity"]) > 0.1 and sparse["run_sparsity"] == every["run_sparsity"]
    weights = [float(row["block_weights_mb"]) for row in (sparse, feed_forward, every)]
    assert weights[0] > weights[1] > weights[2] == pytest.approx(weights[0] / 2, rel=0.05)


def test_fp8_costs_the_demo_model_some_fidelity(script, tmp_path):
    script.DEMO_CALL = {"num_inference_steps": 2, "num_frames": 1, "height": 12, "width": 12}
    scores = [float(row["psnr_db"]) for row in results(script, "fidelity", tmp_path)]
    assert len(scores) == 6 and 100 > scores[0] > max(scores[1:3]) and min(scores) > 20


def test_decoding_is_timed_in_both_dtypes(script, tmp_path):
    tiny = Part("AutoencoderKLWan", {"base_dim": 4, "num_res_blocks": 1})
    script.BLUEPRINTS = {"wan-14b": replace(script.BLUEPRINTS["wan-14b"], vae=tiny)}
    script.LATENTS = {"480p": (1, 16, 2, 2, 2)}
    float32, bfloat16 = results(script, "decode", tmp_path)
    assert (float32["dtype"], bfloat16["dtype"]) == ("float32", "bfloat16")
    assert float(bfloat16["speedup"]) == pytest.approx(float(float32["seconds"]) / float(bfloat16["seconds"]))


def test_a_config_that_skips_steps_is_refused(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["serving_recipe.py", "speed", "--config=balanced"])
    with pytest.raises(SystemExit, match="2"):
        script.main()
    assert "balanced skips steps" in capsys.readouterr().err
