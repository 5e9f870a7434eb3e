import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sparse_dit.cli import COMMANDS, generate, main
from sparse_dit.text.errors import InputError

ROOT = Path(__file__).parents[2]
HELP_WITHOUT_TORCH = """
import sys
from sparse_dit.cli import main
try:
    status = main(sys.argv[1:])
except SystemExit as exit:
    status = exit.code
assert status == 0 and not {"torch", "diffusers", "transformers"} & set(sys.modules)
"""


@pytest.mark.parametrize("words", [[], ["--help"], *([name, "--help"] for name in COMMANDS)], ids=" ".join)
def test_help_imports_nothing_heavy(words):
    done = subprocess.run([sys.executable, "-c", HELP_WITHOUT_TORCH, *words], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("usage: sparse-dit")


@pytest.mark.parametrize("start", [[str(ROOT / "scripts" / "generate.py")], ["-m", "sparse_dit", "generate"]])
def test_each_way_in_reports_a_mistake_with_status_2(start, tmp_path):
    folder = ROOT if start[0] == "-m" else tmp_path
    done = subprocess.run([sys.executable, *start, "--sparsity", "70"], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.count("\n") == 1 and "did you mean 0.7?" in done.stderr


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["generat"], "did you mean generate?"),
        (["generate", "--sparcity=0.5"], "did you mean --sparsity?"),
        (["generate", "--prompt", "a", "red", "ball"], "put quotes"),
        (["generate", "--steps"], "expected one argument"),
        (["generate", "--dense_layers", "x"], "dense_layers must be"),
    ],
)
def test_a_mistyped_command_line_gets_one_line(words, expected, capsys):
    assert main(words) == 2
    message = capsys.readouterr().err
    assert expected in message and message.count("\n") == 1


def fail_with(error, monkeypatch):
    def run(args):
        raise error

    monkeypatch.setattr(generate, "run", run)
    return main(["generate"])


@pytest.mark.parametrize(
    ("error", "status", "expected"),
    [
        (KeyboardInterrupt(), 130, "interrupted"),
        (OSError("first\n  second"), 2, "first second"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), 1, "--offload"),
    ],
)
def test_expected_failures_get_one_line(error, status, expected, monkeypatch, capsys):
    assert fail_with(error, monkeypatch) == status
    message = capsys.readouterr().err
    assert expected in message and message.count("\n") == 1


@pytest.mark.parametrize("error", [RuntimeError("a bug"), ValueError("a bug"), ImportError("a bug", name="sparse_dit")])
def test_a_bug_keeps_its_traceback(error, monkeypatch):
    with pytest.raises(type(error), match="a bug"):
        fail_with(error, monkeypatch)


def test_the_debug_variable_shows_a_mistake_in_full(monkeypatch):
    monkeypatch.setenv("SPARSE_DIT_DEBUG", "1")
    with pytest.raises(InputError, match="a mistake"):
        fail_with(InputError("a mistake"), monkeypatch)


@pytest.mark.parametrize("command", ["generate", "accuracy", "latency", "kernels"])
def test_a_missing_back_end_gets_one_line_and_no_results(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([command, "--backend", "blitz"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "'blitz' cannot run here" in line and not [path for path in tmp_path.rglob("*") if path.is_file()]
