import time

import torch
from safetensors.torch import load_file

from sparse_dit.demo import training
from sparse_dit.demo.muon import Muon, orthogonalise
from sparse_dit.demo.pipeline import WEIGHTS

CPU, SIZE, FILE = torch.device("cpu"), (2, 12, 18), "diffusion_pytorch_model.safetensors"


def test_orthogonalising_keeps_directions_and_evens_out_lengths():
    matrices = torch.randn(3, 48, 16, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 0, 16)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    result = left.mT @ orthogonalise(matrices) @ right.mT
    lengths = result.diagonal(dim1=1, dim2=2)
    assert lengths.min() > 0.6 and lengths.max() < 1.25
    torch.testing.assert_close(result, torch.diag_embed(lengths), atol=1e-4, rtol=0)


def test_muon_takes_each_matrix_to_its_own_target():
    generator = torch.Generator().manual_seed(0)
    targets = [torch.randn(shape, generator=generator) for shape in [(4, 8), (8, 4), (4, 8)]]
    matrices = [torch.zeros_like(target) for target in targets]
    muon = Muon(matrices, weight_decay=0)
    for step in range(200):
        for matrix, target in zip(matrices, targets, strict=True):
            matrix.grad = matrix - target
        muon.step(0.3 * (1 - step / 200))
    torch.testing.assert_close(matrices, targets, atol=0.02, rtol=0)


def test_a_passed_deadline_leaves_weights_shaped_like_the_packaged_ones(tmp_path):
    assert training.train(tmp_path, time.monotonic(), SIZE, 2, CPU) == 1
    trained, packaged = (load_file(folder / FILE) for folder in (tmp_path, WEIGHTS))
    assert {name: (w.shape, w.dtype) for name, w in trained.items()} == {
        name: (w.shape, w.dtype) for name, w in packaged.items()
    }
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", FILE]
    assert training.contact_sheet(tmp_path, (1, 6, 12), CPU).size == (6 * 12, 8 * 6)


def test_an_overflow_does_not_reach_the_weights(tmp_path, monkeypatch):
    loss = training._loss
    monkeypatch.setattr(training, "_loss", lambda *args: loss(*args) * torch.inf)
    training.train(tmp_path, time.monotonic(), SIZE, 2, CPU)
    assert all(weight.isfinite().all() for weight in load_file(tmp_path / FILE).values())


def test_training_goes_on_if_compilation_fails(monkeypatch, caplog):
    def broken(*args, **kwargs):
        raise RuntimeError("no C compiler")

    model = training.build_transformer()
    monkeypatch.setattr(torch, "compile", lambda forward, **options: broken)
    training._compile_blocks(model, model.blocks[0].__call__)
    assert "no C compiler" in caplog.text
    assert not any("forward" in vars(block) for block in model.blocks)
