"""What to generate, and with which model. Imports no torch, so that `--help` stays quick."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from typing import Any

from sparse_dit.demo import vocabulary
from sparse_dit.text import parsing
from sparse_dit.text.errors import InputError

_DTYPES = ("bfloat16", "float16", "float32")
_DTYPE_SPELLINGS = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}


def _parse_text(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"{key} must be text, got {parsing.shown(value)}; put quotes around it")
    return value


def _parse_path(key: str, value: Any) -> str:
    text = _parse_text(key, os.fspath(value) if isinstance(value, os.PathLike) else value)
    if not text.strip():
        raise InputError(f"{key} is empty; give it a value or leave it out")
    return os.path.expanduser(text)


def _parse_size(key: str, value: Any) -> int:
    with suppress(ValueError):
        if (size := parsing.parse_count(key, value)) > 0:
            return size
    raise InputError(f"{key} must be a whole number, 1 or more, got {parsing.shown(value)}")


def _parse_seed(key: str, value: Any) -> int:
    seed = parsing.parse_count(key, value)
    if seed >= 2**64:
        raise InputError(f"{key} must be below 2^64, got {parsing.shown(value)}")
    return seed


def _parse_guidance(key: str, value: Any) -> float:
    expected = "a number, 0 or more, such as 5"
    scale = parsing.parse_number(key, value, expected)
    if scale < 0 or parsing.is_percentage(value):
        raise InputError(f"{key} must be {expected}, got {parsing.shown(value)}")
    return float(scale)


def _parse_device(key: str, value: Any) -> str | None:
    if parsing.is_unset(value):
        return None
    name = str(value).strip().lower()
    if not re.fullmatch(r"cpu|mps|(cuda|npu)(:(0|[1-9]\d?))?", name):
        raise InputError(f"{key} must be cpu, mps, cuda or npu, or one card as in cuda:1; got {parsing.shown(value)}")
    return name


def _parse_dtype(key: str, value: Any) -> str | None:
    if parsing.is_unset(value):
        return None
    name = str(value).strip().lower().removeprefix("torch.")
    return parsing.parse_choice(key, _DTYPE_SPELLINGS.get(name, name), _DTYPES)


def _parse_list(key: str, value: Any) -> tuple[str, ...]:
    return tuple(_parse_path(key, entry) for entry in (value if isinstance(value, (list, tuple)) else [value]))


def _parse_call(key: str, value: Any) -> tuple[str, ...]:
    """Each name once, with its last value. The values stay as typed, so that a saved file reads back the same."""
    values = {}
    for entry in _parse_list(key, value):
        name, equals, text = (part.strip() for part in entry.partition("="))
        if not equals or not name.replace("-", "_").isidentifier():
            raise InputError(f"{key} takes NAME=VALUE, such as guidance_scale_2=3; got {parsing.shown(entry)}")
        values[name.replace("-", "_")] = text
    return tuple(f"{name}={text}" for name, text in values.items())


def _parse_setup(key: str, value: Any) -> str:
    path, _, function = (text := _parse_path(key, value)).rpartition(":")
    if not path or not function.isidentifier():
        raise InputError(f"{key} takes FILE.py:FUNCTION, such as serve.py:prepare; got {parsing.shown(text)}")
    return text


def _option(parse: Callable[[str, Any], Any], metavar: str | None, help: str, default: Any = None) -> Any:
    return field(default=default, metadata={"parse": parse, "metavar": metavar, "help": help})


@dataclass(frozen=True)
class Request:
    """One generation, checked on construction. None means the model's own default, or the best on this machine."""

    model: str | None = _option(_parse_path, "ID", "Hugging Face id or folder of a pipeline (default: the demo model)")
    prompt: str | None = _option(_parse_text, "TEXT", "what to show (the demo model has a default)")
    negative_prompt: str | None = _option(_parse_text, "TEXT", "what to steer away from; needs guidance above 1")
    image: str | None = _option(_parse_path, "FILE", "the picture that an image-to-video model starts from")
    height: int | None = _option(_parse_size, "N", "in pixels (default: the model's)")
    width: int | None = _option(_parse_size, "N", "in pixels (default: the model's)")
    frames: int | None = _option(_parse_size, "N", "length of the clip (default: the model's)")
    steps: int | None = _option(_parse_size, "N", "denoising steps (default: the model's)")
    guidance: float | None = _option(_parse_guidance, "X", "guidance scale (default: the model's)")
    seed: int = _option(_parse_seed, "N", "of the starting noise (default: 0)", default=0)
    device: str | None = _option(_parse_device, "NAME", "npu, cuda, mps or cpu (default: the first that is present)")
    dtype: str | None = _option(
        _parse_dtype, "NAME", "bfloat16, float16 or float32 (default: float32 on a CPU, else the model's)"
    )
    offload: str | None = _option(
        partial(parsing.parse_choice, choices=("model", "sequential")),
        "sequential",
        "keep models in host memory while they are idle; with `sequential`, layer by layer (smallest, slowest)",
    )
    last_image: str | None = _option(_parse_path, "FILE", "the picture that a first-and-last-frame model ends on")
    lora: tuple[str, ...] = _option(
        _parse_list, "FILE[:WEIGHT]", "a LoRA's file or hub id; give the flag once for each", default=()
    )
    call: tuple[str, ...] = _option(
        _parse_call, "NAME=VALUE", "any other argument of the pipeline; give the flag once for each", default=()
    )
    setup: str | None = _option(
        _parse_setup,
        "FILE.py:FUNCTION",
        "your function, which gets the loaded pipeline: to quantise it, or add a cache",
    )
    compile: bool = _option(parsing.parse_switch, None, "compile the transformer's blocks", default=False)

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            parsed = option.default if value is None else option.metadata["parse"](option.name, value)
            object.__setattr__(self, option.name, parsed)

    @classmethod
    def from_dict(cls, mapping: Mapping[str, Any]) -> Request:
        values = {parsing.normal_key(key): value for key, value in mapping.items()}
        names = [option.name for option in fields(cls)]
        for key in values:
            if key not in names:
                fix = parsing.suggestion(key, names) or f"; it takes {', '.join(names)}"
                raise InputError(f"unknown key {parsing.shown(key)} under generation{fix}")
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """What decides the clip. Where it runs is left out, so that the record is good on another machine."""
        record = {key: value for key, value in asdict(self).items() if key not in ("device", "offload", "compile")}
        extras = {key: record.pop(key) for key in ("last_image", "lora", "call", "setup")}
        return record | {
            key: list(value) if isinstance(value, tuple) else value for key, value in extras.items() if value
        }


def check_prompts(request: Request) -> None:
    """Raise ValueError for a word that the demo model does not know. Other models take any text."""
    if request.model is None:
        vocabulary.read_prompt(request.negative_prompt or "")
        if request.prompt is not None:
            vocabulary.complete_prompt(request.prompt)
