"""The `sparse-dit` command.

Each command is a module of this package with `add_arguments(parser)` and `run(args) -> int`. It imports torch inside
`run`, so that `--help` is quick, and reports a user's mistake by raising InputError or OSError.
"""

from __future__ import annotations

import argparse
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from sparse_dit import __version__
from sparse_dit.cli import accuracy, doctor, generate, kernels, latency
from sparse_dit.text import parsing
from sparse_dit.text.errors import InputError

COMMANDS = {
    "generate": (generate, "make a clip with sparse attention"),
    "accuracy": (accuracy, "compare sparse clips with dense ones from the same seeds"),
    "latency": (latency, "time dense and sparse generation end to end"),
    "doctor": (doctor, "check which back ends work on this machine"),
    "kernels": (kernels, "time the attention kernels alone"),
}
_DEBUG = "SPARSE_DIT_DEBUG"
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for a mistake in what was asked, 130 after Ctrl-C."""
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    except (InputError, OSError) as error:
        return _fail(f"error: {error}", 2)
    except ImportError as error:
        if (error.name or "").startswith("sparse_dit"):
            raise
        return _fail(f"error: {error}", 2)
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, MemoryError) and not any(sign in str(error) for sign in _OUT_OF_MEMORY):
            raise
        return _fail("out of memory; try --offload, --offload sequential, fewer --frames or a smaller size", 1)


def _fail(message: str, status: int) -> int:
    if os.environ.get(_DEBUG):
        raise
    print("sparse-dit:", " ".join(line.strip() for line in message.splitlines()), file=sys.stderr)
    return status


def _run(words: list[str]) -> int:
    parser = _Parser(
        prog="sparse-dit",
        description="Training-free sparse attention for video diffusion transformers.",
        epilog=f"`sparse-dit COMMAND --help` lists its flags. {_DEBUG}=1 shows an error's traceback.",
    )
    parser.add_argument("--version", action="version", version=f"sparse-dit {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (module, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run, parser=command)
    if words in ([], ["help"]):
        words = ["--help"]
    if not words[0].startswith("-"):
        words[0] = parsing.parse_choice("the command", words[0], list(COMMANDS))
    args, unknown = parser.parse_known_args([_with_hyphens(word) for word in words])
    if unknown and unknown[0].startswith("-"):
        flag = unknown[0].partition("=")[0]
        fix = parsing.suggestion(flag, list(args.parser._option_string_actions)) or f"; see {args.parser.prog} --help"
        raise InputError(f"unknown flag {flag}{fix}")
    if unknown:
        args.parser.error(f"{unknown[0]!r} belongs to no flag; put quotes around a value that has spaces")
    with _log_to_stderr():
        return args.run(args)


def _with_hyphens(word: str) -> str:
    """`--dense_steps` as `--dense-steps`."""
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") and " " not in name else word


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), file=sys.stderr)


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("sparse_dit"), _AboveProgressBars()
    level = logger.level
    logger.addHandler(handler)
    # Under torchrun every process would say the same.
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: logger.warning("warning: %s", message)
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
