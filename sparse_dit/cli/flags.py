"""The flags that generate, accuracy and latency share. Flags beat `--config`, which beats the defaults."""

from __future__ import annotations

import argparse
import logging
import os
from collections.abc import Collection
from dataclasses import fields, replace
from typing import Any

from sparse_dit.config import SparseConfig, layer_configs, read_config
from sparse_dit.tools.loading.request import Request

logger = logging.getLogger(__name__)


def add_request_flags(parser: argparse.ArgumentParser, skip: Collection[str] = ()) -> None:
    """One flag for each field of `Request`, but for those named in `skip`."""
    group = parser.add_argument_group("model and clip")
    for option in fields(Request):
        if option.name not in skip:
            bare: dict[str, Any] = {"nargs": "?", "const": "model"} if option.name == "offload" else {}
            group.add_argument(
                _flag(option.name), metavar=option.metadata["metavar"], help=option.metadata["help"], **bare
            )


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


def config_from(args: argparse.Namespace, skip: Collection[str] = ()) -> SparseConfig:
    """The settings asked for. Flags named in `skip` are the caller's to read."""
    return layer_configs(args.config or []).replace(**_given(args, SparseConfig, skip))


def for_the_demo(config: SparseConfig, request: Request) -> SparseConfig:
    """The demo model is there to show sparse attention, so it goes sparse even where a GPU gains nothing by it."""
    return config.replace(min_tokens=0) if request.model is None and config.min_tokens is None else config


def request_from(args: argparse.Namespace, skip: Collection[str] = ()) -> Request:
    """The generation asked for: the flags, over the `generation` record of the last `--config` that has one."""
    given = _given(args, Request, skip)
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
        return replace(Request.from_dict(saved), **given)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def _same_model(name: str, saved: Any) -> bool:
    return isinstance(saved, str) and os.path.realpath(name) == os.path.realpath(os.path.expanduser(saved))


def _given(args: argparse.Namespace, record: Any, skip: Collection[str]) -> dict[str, Any]:
    names = (option.name for option in fields(record) if option.name not in skip)
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
