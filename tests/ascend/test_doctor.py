"""`sparse-dit doctor`, on the fakes and on the CPU's own back ends. Small heads keep 8,192 tokens quick."""

import json

import pytest
import torch
from ascend.fakes import A5, FIAS, FUSION

from sparse_dit import backends
from sparse_dit.cli import main
from sparse_dit.core import stages
from sparse_dit.tools.doctor import checks as doctor
from sparse_dit.tools.measuring.timing import Timing

SMALL = ["--device", "cpu", "--heads", "1", "--head-dim", "16"]


@pytest.fixture(autouse=True)
def one_call_for_each_time(monkeypatch):
    def measure(function, device, **_):
        function()
        return Timing((0.002,))

    monkeypatch.setattr(doctor, "measure", measure)


@pytest.fixture
def report(capsys):
    def run(*flags):
        status = main(["doctor", "--json", *SMALL, *flags])
        document = json.loads(capsys.readouterr().out)
        assert (document["format_version"], status) == (1, 0 if document["passed"] else 1)
        return document["passed"], {finding["backend"]: finding for finding in document["backends"]}

    return run


def test_a_machine_with_only_a_cpu(capsys):
    if hasattr(torch, "npu"):
        pytest.skip("the real torch_npu is loaded")
    assert main(["doctor", *SMALL]) == 0
    text = " ".join(capsys.readouterr().out.split())
    for part in (
        f"torch {torch.__version__}",
        "reference ok float32 128x128",
        "torch ok float32 128x128",
        "1.00x 4.00x 4.00x triton unavailable",
        "8,269 tokens",
        "triton: it needs an NVIDIA GPU",
        "npu: torch_npu is not installed. Install CANN",
        "blitz: torch_bsa is not installed",
        "mindie: mindiesd is not installed",
        "auto chooses torch Passed.",
    ):
        assert part in text


def test_sound_operators_pass(card, report):
    passed, found = report("--backend", *backends.ASCEND, "--head-dim", "64")
    assert passed
    for name, finding in found.items():
        assert (finding["state"], finding["dtype"]) == ("ok", "bfloat16")
        assert 0 < finding["output_error"] < 0.01
        methods = {"pooled"} if name == "mindie" else {"pooled", "clustered"}
        assert set(finding["latency_ms"]) == {"dense", "kernel", *methods}
    assert found["blitz"]["lse_error"] < 1e-3
    assert found["mindie"]["lse_error"] is None
    assert "pooled" in found["mindie"]["reason"]
    assert min(call.key_tokens for call in card.calls if call.operator != FUSION) >= 8192


def test_an_ignored_sabi_fails(sabi_ignored, capsys, monkeypatch):
    monkeypatch.setattr(backends, "TABLE", {name: backends.TABLE[name] for name in ("blitz", "triton")})
    assert main(["doctor", *SMALL]) == 1
    text = " ".join(capsys.readouterr().out.split())
    assert "blitz wrong" in text
    assert "ignored the block selection (sabi)" in text
    assert "FAILED" in text


def spoil_one_query(output, lse):
    output[:, :, -2] = torch.nan
    return output, lse


@pytest.mark.parametrize(
    ("spoil", "state", "reason"),
    [
        (lambda output, lse: (output, lse * 1.4427), "wrong", "log-sum-exp is off"),
        (lambda output, lse: (output * 1.05, lse), "wrong", "output is off"),
        (spoil_one_query, "wrong", "by inf"),
        (lambda output, lse: lse.view(7, 7), "error", "RuntimeError: shape"),
    ],
    ids=["base-2 lse", "output", "one NaN", "raises"],
)
def test_other_faults_fail_and_get_no_time(card, report, spoil, state, reason):
    def blitz(*args, **kwargs):
        """Takes a block_shape."""
        return spoil(*card.blitz_sparse_attention(*args, **kwargs))

    card.install_blitz(blitz)
    passed, found = report("--backend", "blitz")
    assert (passed, found["blitz"]["state"], found["blitz"]["latency_ms"]) == (False, state, {})
    assert reason in found["blitz"]["reason"]


def test_a_wrong_dense_operator_fails(card, report):
    setattr(card.torch_npu, FIAS, lambda *args, scale, **kwargs: card.npu_fused_infer_attention_score(*args, **kwargs))
    passed, found = report("--backend", "blitz")
    assert not passed
    assert "dense output" in found["blitz"]["reason"]


def test_a_device_that_orders_tokens_wrongly_fails(card, report, monkeypatch):
    monkeypatch.setattr(stages, "invert", lambda order: order.flip(-1).long())
    passed, found = report("--backend", "blitz")
    assert not passed
    assert "a whole clustered call is off" in found["blitz"]["reason"]


def test_a_named_back_end_must_be_available(card, report):
    passed, found = report("--backend", "mindie", "--head-dim", "64", "--block-shape", "128x512")
    assert (passed, found["mindie"]["state"]) == (False, "unavailable")
    assert "only 128x128" in found["mindie"]["reason"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tokens", "4096"], "8192 or more"),
        (["--heads", "0"], "1 or more"),
        (["--head-dim", "big"], "whole number"),
        (["--backend", "blits"], "did you mean blitz"),
        (["--dtype", "int8"], "bfloat16"),
        (["--device", "tpu"], "cpu, mps, cuda or npu"),
        (["--block-shape", "64x64"], "128, 256, 512, 1024"),
    ],
)
def test_bad_flags(capsys, flags, message):
    assert main(["doctor", *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("device", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cuda", "npu")])
def test_on_an_accelerator(device):
    assert main(["doctor", "--device", device]) == 0


def test_a_wrong_operator_for_the_stand_ins_fails(card, report):
    setattr(card.torch_npu, FUSION, lambda *args, pse=None, **kwargs: card.npu_fusion_attention(*args, **kwargs))
    passed, found = report("--backend", "blitz")
    assert not passed
    assert "stand-ins" in found["blitz"]["reason"]


@pytest.mark.parametrize(("gain", "said"), [(1, "8 bits pass"), (1.3, "in 8 bits, its output is off")])
def test_the_8_bit_operator_of_a_950_is_checked_too(card, report, gain, said):
    def operator(*args, v_dequant_scale, **kwargs):
        return card.block_sparse_attention(*args, v_dequant_scale=gain * v_dequant_scale, **kwargs)

    card.soc_version, card.cann_ops_transformer.block_sparse_attention = A5, operator
    passed, found = report("--backend", "npu", "--head-dim", "64")
    assert passed == (gain == 1)
    assert said in found["npu"]["reason"]
