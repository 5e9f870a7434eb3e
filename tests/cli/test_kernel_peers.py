"""`kernels --parts peers`, with fake peers. No test here depends on how long anything takes."""

import functools
import sys
from dataclasses import replace
from pathlib import Path

import fake_peers
import pytest
import torch
from PIL import Image

from sparse_dit.cli import main
from sparse_dit.tools.families.record import Shape
from sparse_dit.tools.kernels import bench, peer_cases
from sparse_dit.tools.kernels.bench import Row
from sparse_dit.tools.kernels.peer_report import OURS, verdicts
from sparse_dit.tools.kernels.report import read_rows
from sparse_dit.tools.kernels.trained_inputs import trained_inputs

PEERS = ["kernels", "--device=cpu", "--parts=peers", "--shape=2x1024x128", "--repeats=1", "--steps=2", "--output=out"]
PEERS += ["--sparsity", "0", "0.5"]
sampled_once = functools.cache(trained_inputs)


@pytest.fixture(autouse=True)
def packages(monkeypatch, tmp_path):
    monkeypatch.setattr(bench, "SAMPLE_S", 1e-9)
    monkeypatch.setattr(peer_cases, "trained_inputs", sampled_once)
    monkeypatch.chdir(tmp_path)
    fakes = fake_peers.packages()
    for name, fake in fakes.items():
        monkeypatch.setitem(sys.modules, name, fake)
    return fakes


def results():
    by_name = {}
    for row in read_rows(Path("out/kernels.csv"))[0]:
        by_name.setdefault(row.name.removeprefix("peers: "), []).append(row)
    return by_name


def test_every_peer_is_timed_with_its_error_against_exact_attention(capsys):
    assert main(PEERS) == 0
    rows = results()
    for name, settings in {
        "SageAttention": 1,
        "int8_attention": 1,
        "SpargeAttn": 8,
        "Sol-Attn": 4,
        "Spark-Attn": 2,
    }.items():
        assert len({row.setting for row in rows[name]}) == settings
        for row in rows[name]:
            assert row.speedup > 0 and row.dense_error == pytest.approx(fake_peers.OFF * (row.sparsity or 0), abs=1e-4)
    assert rows["dense"][0].speedup == 1 and rows["dense"][0].dense_error < 1e-5
    native, eight_bit = rows["sparse_dit"]
    assert 1e-4 < native.dense_error < 0.2 and native.achieved_sparsity == pytest.approx(0.5, abs=0.07)
    assert eight_bit.note.startswith("cannot run: precision='8bit'") and eight_bit.latency_ms is None
    assert "from the demo model" in capsys.readouterr().out
    assert Image.open("out/peers.png").width > 500


def test_an_order_that_is_held_comes_from_the_earlier_step(packages, monkeypatch):
    def with_unrelated_earlier_keys(*args):
        inputs = sampled_once(*args)
        return inputs._replace(earlier=tuple(tokens.flip(1) for tokens in inputs.earlier))

    main(PEERS)
    fitting = results()["sparse_dit"][0].dense_error
    seen, cuda = [], packages["comfy_kitchen"].backends.cuda
    cuda.sol_key_order = lambda q, k: seen.append(k) or fake_peers.sol_key_order(q, k)
    monkeypatch.setattr(peer_cases, "trained_inputs", with_unrelated_earlier_keys)
    main(PEERS)
    assert results()["sparse_dit"][0].dense_error > 1.5 * fitting
    earlier = sampled_once(Shape(2, (16, 8, 8), 128), torch.device("cpu"), torch.float32).earlier
    assert torch.equal(seen[0], earlier[1].flip(1).transpose(1, 2))


def test_a_peer_that_is_absent_or_fails_gets_a_row_that_says_why(packages, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "sageattention", None)
    monkeypatch.delitem(sys.modules, "spas_sage_attn")
    (tmp_path / "spas_sage_attn.py").write_text("import its_unbuilt_extension")
    monkeypatch.syspath_prepend(tmp_path)
    packages["comfy_kitchen"].int8_attention = lambda q, k, v: q * torch.nan
    packages["comfy_kitchen"].sol_attn_is_available = lambda device, head_dim: False
    assert main(PEERS) == 0
    rows = results()
    notes = {
        "SageAttention": "not installed",
        "SpargeAttn": "its_unbuilt_extension",
        "int8_attention": "not finite",
        "Sol-Attn": "does not serve cpu",
        "Spark-Attn": "does not serve cpu",
    }
    for name, note in notes.items():
        assert all(note in row.note and row.latency_ms is None for row in rows[name])
    assert rows["sparse_dit"][0].latency_ms


def test_calls_that_the_peers_cannot_be_compared_on(capsys):
    assert main([*PEERS, "--attention=causal"]) == 2
    assert "full attention only" in capsys.readouterr().err
    assert main([*PEERS[:3], "--shape=2x1024x64", "--output=out"]) == 0
    assert "heads have size 128" in results()["all"][0].note


def test_the_inputs_fill_any_number_of_heads_and_text_tokens():
    shape = Shape(14, (2, 3, 4), 128, text_tokens=5, text_first=True)
    now, earlier = trained_inputs(shape, torch.device("cpu"), torch.float32)
    for tokens, before in zip(now, earlier, strict=True):
        assert tokens.shape == (1, 14, 29, 128) and tokens.transpose(1, 2).is_contiguous()
        assert len(tokens[0, :, 0].unique(dim=0)) == 14
        assert 0 < (tokens - before).norm() < (tokens - before.roll(1, 1)).norm() / 2
    torch.testing.assert_close(now[2].square().mean((0, 2, 3)), torch.ones(14))


def test_the_verdict_names_a_peer_only_if_it_beats_one_of_our_best_calls():
    best = Row("a", False, OURS, sparsity=0.7, speedup=4.0, dense_error=0.02, precision="8bit")
    beaten = replace(best, speedup=3.0, dense_error=0.03, precision="native")
    peer = Row("a", False, "peers: Other", setting="x=1", speedup=3.5, dense_error=0.01)
    assert "no peer" in verdicts([best, beaten, peer])[0]
    assert verdicts([best, beaten, replace(peer, speedup=4.5)]) == [
        "a: Other (x=1), 4.50x and 0.0100 off, is ahead of our 8bit call at sparsity 0.7, 4.00x and 0.0200 off"
    ]
    assert verdicts([best, replace(peer, speedup=None)]) == []


def test_cudnn_and_our_own_dense_kernel_each_get_a_row(monkeypatch):
    seconds = {"flash": 3.0, "cudnn": 1.2, "triton": 1.0, "efficient": 5.0}
    monkeypatch.setattr(
        bench, "ranked_dense", lambda *_: {name: functools.partial(seconds.get, name) for name in seconds}
    )
    monkeypatch.setattr(bench, "measure", lambda function, *_, **__: bench.Timing((function(),)))
    assert main([*PEERS[:2], "--parts=runs", "--attention=causal", "--shape=1x256x64", "--output=out"]) == 0
    assert [(row.name, row.implementation, row.speedup) for rows in results().values() for row in rows] == [
        ("dense", "triton", 1),
        ("slower dense", "cudnn", pytest.approx(1 / 1.2)),
        ("slower dense", "flash", pytest.approx(1 / 3)),
    ]


@pytest.mark.parametrize("release", ["", "format_2"])
def test_the_csv_of_an_earlier_release_opens(release):
    (dense, operator), conditions = read_rows(Path(__file__).parents[1] / "data/released" / release / "kernels.csv")
    assert (dense.speedup, operator.sparsity, operator.causal, operator.dense_error) == (1, 0.5, False, None)
    assert conditions["format_version"] == "1"
