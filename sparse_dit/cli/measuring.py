"""What the accuracy and latency commands do alike."""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from sparse_dit.cli import flags
from sparse_dit.config import SparseConfig
from sparse_dit.demo.vocabulary import DEFAULT_PROMPT
from sparse_dit.text.errors import InputError
from sparse_dit.tools.loading.request import Request
from sparse_dit.tools.measuring import grid


def add_sweep_flag(parser: argparse._ActionsContainer, more_help: str = "") -> None:
    parser.add_argument(
        "--sweep",
        metavar="SETTING=A,B",
        nargs="+",
        action="extend",
        help=f"try every combination of these values; config=fast,balanced tries named configs or files{more_help}",
    )


def swept_configs(args: argparse.Namespace, default: Sequence[str] = ()) -> dict[SparseConfig, str | None]:
    """Each with a name, if it comes from a swept config. That goes over `--config`, and under the other flags."""
    axes = grid.parse_axes(args.sweep or default)
    configs: dict[SparseConfig, str | None] = {}
    for source in axes.pop("config", None) or [""]:
        for config in grid.expand(flags.config_from(args, last=source), axes):
            varied = (f"{name}={config.to_dict()[name]}" for name in axes)
            configs.setdefault(config, " ".join([source, *varied]) if source else None)
    for name in axes:
        if getattr(args, name) is not None:
            raise InputError(f"{name} is both swept and set by --{name.replace('_', '-')}; give one of them")
    return configs


def with_a_prompt(request: Request) -> Request:
    return request if request.prompt is not None else replace(request, prompt=DEFAULT_PROMPT)


def announce(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def show(text: str) -> None:
    """Print a result. A prompt that the terminal's encoding lacks must not end a long run in an error."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


@contextmanager
def warnings_only() -> Iterator[None]:
    """The processor logs a line each time it is attached, which here is for every run."""
    logger = logging.getLogger("sparse_dit")
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(level)
