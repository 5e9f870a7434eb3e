"""`generate`, `accuracy` and `compare` on settings that skip steps."""

import csv
import json
from pathlib import Path

import pytest

from sparse_dit import SparseConfig, compare
from sparse_dit.cli import main
from sparse_dit.demo.pipeline import DemoPipeline

TINY = ["--frames=2", "--height=24", "--width=24", "--device=cpu"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_generate_prints_and_saves_the_passes_and_the_error(capsys):
    size = ["--frames=4", "--height=72", "--width=96", "--steps=6", "--device=cpu"]
    assert main(["generate", *size, "--config=balanced", "--min-computed-steps=4", "--sparsity=0.4"]) == 0
    stats, printed = json.loads(Path("outputs/clip.stats.json").read_text())["stats"], capsys.readouterr().out
    assert (stats["computed_passes"], stats["forecast_passes"]) == (4, 2) and stats["error"] > 0
    assert "4 computed, 2 forecast" in printed and f"{stats['error']:.3f}; at worst" in printed


@pytest.mark.parametrize(
    ("steps", "remark"), [(10, "so only steps were skipped"), (4, "all 4 passes were computed")], ids=["long", "short"]
)
def test_generate_calls_a_clip_dense_only_if_no_step_was_skipped(steps, remark, capsys):
    assert main(["generate", *TINY, f"--steps={steps}", "--skip-steps=2", "--min-tokens=999"]) == 0
    printed = capsys.readouterr().out
    assert remark in printed and ("this is the dense clip" in printed) == (steps == 4)


def test_accuracy_sweeps_named_configs_and_ranks_one_that_only_skips_steps(capsys, recwarn):
    flags = ["--sweep=config=default,faithful", "--steps=10", "--min-computed-steps=5", "--sparsity=0", "--per-layer"]
    assert main(["accuracy", *TINY, *flags, "--min-psnr=10", "--output=sweep"]) == 0
    dense, skipping = json.loads(Path("sweep/results.json").read_text())["summary"]
    assert [(row["label"], row["forecast_share"]) for row in (dense, skipping)] == [("default", 0), ("faithful", 0.5)]
    assert skipping["most_speedup"] == 2 * dense["most_speedup"] and skipping["psnr_db"] < dense["psnr_db"] == 100
    assert SparseConfig.from_yaml("sweep/best.yaml").skip_steps == "50%"
    with Path("sweep/results.csv").open(encoding="utf-8-sig") as file:
        assert [row["forecast_passes"] for row in csv.DictReader(file)] == ["0", "5"]
    printed = capsys.readouterr().out
    assert "1. No call was sparse" in printed and "so only steps were skipped.\n2. Worst clip" in printed
    assert "did not run" in Path("sweep/report.html").read_text(encoding="utf-8")
    assert not [each for each in recwarn if "too short" in str(each.message)]


def test_compare_tells_configs_apart_by_their_skipped_steps():
    configs = [{"sparsity": 0, "skip_steps": count} for count in (1, 2)]
    size = {"num_frames": 2, "height": 24, "width": 24, "num_inference_steps": 8}
    table = compare(DemoPipeline.load(), "a red ball", configs, min_psnr=10, **size)
    assert [row["label"] for row in table] == ["sparsity=0.0 skip_steps=1", "sparsity=0.0 skip_steps=2"]
    assert table.best.skip_steps == 2 and "25% of the passes" in str(table)
