"""The flags that generate, accuracy and latency share. Flags beat `--config`, which beats the defaults."""

from __future__ import annotations

import argparse
import logging
import os
from collections.abc import Collection, Sequence
from dataclasses import fields, replace
from typing import Any

from sparse_dit.config import SparseConfig, layer_configs, read_config
from sparse_dit.text.errors import InputError
from sparse_dit.tools.loading.prompts import is_prompt_file, read_prompts
from sparse_dit.tools.loading.request import Request

logger = logging.getLogger(__name__)


def add_request_flags(parser: argparse.ArgumentParser, skip: Collection[str] = ()) -> None:
    """One flag for each field of `Request`, but for those named in `skip`."""
    group = parser.add_argument_group("model and clip")
    for option in fields(Request):
        if option.name not in skip:
            form: dict[str, Any] = {"metavar": option.metadata["metavar"]}
            if option.name == "offload":
                form |= {"nargs": "?", "const": "model"}
            elif option.default == ():
                form["action"] = "append"
            elif option.default is False:
                form = {"action": "store_true", "default": None}
            group.add_argument(_flag(option.name), help=option.metadata["help"], **form)


def add_prompts_flag(parser: argparse._ActionsContainer) -> None:
    kinds = (
        "a text file with one prompt on each line, or CSV, JSON or JSON Lines, which can also give an image and a seed"
    )
    parser.add_argument("--prompts", metavar="FILE", help=kinds)


def add_setting_flags(parser: argparse.ArgumentParser, skip: Collection[str] = ()) -> None:
    """`--config`, and one flag for each field of `SparseConfig`, but for those named in `skip`."""
    group = parser.add_argument_group("sparse attention")
    group.add_argument(
        "--config",
        action="append",
        metavar="NAME",
        help="a named config such as fast, or a YAML file of settings. Given several times, the later wins",
    )
    for setting in fields(SparseConfig):
        if setting.name not in skip:
            default = "" if setting.default is None else f" (default: {str(setting.default).lower()})"
            bare: dict[str, Any] = {"nargs": "?", "const": "true"} if isinstance(setting.default, bool) else {}
            group.add_argument(
                _flag(setting.name),
                metavar="false" if bare else "X",
                help=(setting.metadata["help"] + default).replace("%", "%%"),
                **bare,
            )


def config_from(args: argparse.Namespace, skip: Collection[str] = (), last: str = "") -> SparseConfig:
    """The settings asked for, with `last` as one more `--config`. Flags named in `skip` are the caller's to read."""
    sources = list(args.config or [])
    if last:
        sources.append(last)
    return layer_configs(sources).replace(**_given(args, SparseConfig, skip))


def for_the_demo(config: SparseConfig, request: Request) -> SparseConfig:
    """The demo model is there to show sparse attention, so it goes sparse even where a GPU gains nothing by it."""
    return config.replace(min_tokens=0) if request.model is None and config.min_tokens is None else config


def request_from(args: argparse.Namespace, skip: Collection[str] = ()) -> Request:
    """The generation asked for: the flags, over the `generation` record of the last `--config` that has one."""
    given = _given(args, Request, skip)
    if is_prompt_file(given.get("prompt", "")):
        raise InputError(f"--prompt takes the text itself, and {args.prompt} is a file; to read it, use --prompts")
    flagged, records = Request(**given), {name: read_config(name).generation for name in args.config or []}
    source = next((name for name in reversed(args.config or []) if records[name] is not None), None)
    if source is None:
        return flagged
    saved = dict(records[source] or {})
    # One model's size, steps and guidance would quietly spoil another's clip.
    if flagged.model and "model" in saved and not _same_model(flagged.model, saved["model"]):
        logger.warning("%s was saved for another model, so only its sparse attention settings are used", source)
        return flagged
    try:
        recorded = Request.from_dict(saved)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    # Settings files get passed around, so opening one must never run code.
    if recorded.setup and not flagged.setup:
        raise InputError(
            f"{source} was made with the set-up {recorded.setup!r}, and a config file cannot name code to run; "
            "give it with --setup if you trust it, or delete the setup line"
        )
    given["call"] = recorded.call + flagged.call
    return replace(recorded, **given)


def requests_from(args: argparse.Namespace, request: Request, seeds: Sequence[int] = ()) -> list[Request]:
    """One for each row of `--prompts`, or for `request` alone, with each seed. What a row gives beats the flags."""
    rows = [{}] if args.prompts is None else _rows(args)
    asked = (replace(request, **{"seed": seed, **row}) for row in rows for seed in seeds or [request.seed])
    return list(dict.fromkeys(asked))


def _rows(args: argparse.Namespace) -> list[dict[str, Any]]:
    if args.prompt is not None:
        raise InputError("--prompt and --prompts are both given; add the prompt to the file, or leave one out")
    if not os.path.exists(os.path.expanduser(args.prompts)):
        raise InputError(f"--prompts: there is no file {args.prompts!r}; to give a prompt itself, use --prompt")
    rows = read_prompts(args.prompts)
    if (args.seed or getattr(args, "seeds", None)) and any("seed" in row for row in rows):
        logger.warning("%s gives seeds, so the flag's apply only to the rows that have none", args.prompts)
    return rows


def _same_model(name: str, saved: Any) -> bool:
    return isinstance(saved, str) and os.path.realpath(name) == os.path.realpath(os.path.expanduser(saved))


def _given(args: argparse.Namespace, record: Any, skip: Collection[str]) -> dict[str, Any]:
    names = (option.name for option in fields(record) if option.name not in skip)
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
