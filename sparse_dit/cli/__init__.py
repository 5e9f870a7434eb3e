"""The `sparse-dit` command.

Each command is a module of this package with `add_arguments(parser)` and `run(args) -> int`. Only the chosen one is
imported, and it imports torch inside `run`, so that `--help` is quick. A command reports a user's mistake by raising
ValueError or OSError.
"""

from __future__ import annotations

import argparse
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from sparse_dit.text import parsing

COMMANDS = {
    "generate": "make a clip with sparse attention",
    "accuracy": "compare sparse clips with dense ones from the same seeds",
    "latency": "time dense and sparse generation end to end",
    "doctor": "check which back ends work on this machine",
    "kernels": "time the attention kernels alone",
}
_DEBUG = "SPARSE_DIT_DEBUG"
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")

    def parse_typed(self, typed: Sequence[str]) -> argparse.Namespace:
        """Parse, taking `--dense_steps` for `--dense-steps` and suggesting the flag nearest to an unknown one."""
        flags = list(self._option_string_actions)

        def respelt(word: str) -> str:
            name, equals, value = word.partition("=")
            flag = name.replace("_", "-")
            return flag + equals + value if name.startswith("--") and flag in flags else word

        args, unknown = self.parse_known_args([respelt(word) for word in typed])
        if unknown and unknown[0].startswith("-"):
            flag = unknown[0].partition("=")[0]
            raise ValueError(f"unknown flag {flag}{parsing.suggestion(flag, flags) or f'; see {self.prog} --help'}")
        if unknown:
            self.error(f"{unknown[0]!r} belongs to no flag; put quotes around a value that has spaces")
        return args


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for a mistake in what was asked, 130 after Ctrl-C."""
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    except (ValueError, OSError, ImportError) as error:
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


def _dispatch(words: list[str]) -> int:
    if not words or words[0] in ("-h", "--help", "help"):
        print(_overview())
        return 0
    if words[0] == "--version":
        print(_version())
        return 0
    name = parsing.parse_choice("the command", words[0], list(COMMANDS))
    command = importlib.import_module(f"{__name__}.{name}")
    parser = _Parser(prog=f"sparse-dit {name}", description=f"{COMMANDS[name].capitalize()}.", allow_abbrev=False)
    command.add_arguments(parser)
    args = parser.parse_typed(words[1:])
    with _log_to_stderr():
        return command.run(args)


def _overview() -> str:
    commands = "\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: sparse-dit COMMAND [flags]\n\nTraining-free sparse attention for video diffusion transformers.\n\n"
        f"commands:\n{commands}\n\n`sparse-dit COMMAND --help` lists its flags. {_DEBUG}=1 shows an error's traceback."
    )


def _version() -> str:
    from importlib import metadata

    try:
        return f"sparse-dit {metadata.version('sparse-dit')}"
    except metadata.PackageNotFoundError:
        return "sparse-dit, run from a checkout"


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
