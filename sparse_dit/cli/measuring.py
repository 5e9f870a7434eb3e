"""What the accuracy and latency commands do alike."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from sparse_dit.demo.vocabulary import DEFAULT_PROMPT
from sparse_dit.tools.loading.request import Request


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
