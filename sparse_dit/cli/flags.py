"""The flags that generate, accuracy and latency share. Flags beat the `--config` file, which beats the defaults."""

from __future__ import annotations

import argparse
import logging
import os
from collections.abc import Collection
from dataclasses import fields, replace
from typing import Any

from sparse_dit.config import SparseConfig
from sparse_dit.text import parsing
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
    group.add_argument("--config", metavar="FILE", help="YAML file of settings, such as the one saved beside a clip")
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
    config = SparseConfig() if args.config is None else SparseConfig.from_yaml(_config_file(args))
    return config.replace(**_given(args, SparseConfig, skip))


def for_the_demo(config: SparseConfig, request: Request) -> SparseConfig:
    """The demo model is there to show sparse attention, so it goes sparse even where a GPU gains nothing by it."""
    return config.replace(min_tokens=0) if request.model is None and config.min_tokens is None else config


def request_from(args: argparse.Namespace, skip: Collection[str] = ()) -> Request:
    """The generation asked for: the flags, over the `generation` record of the `--config` file if it has one."""
    given = _given(args, Request, skip)
    flagged, saved = Request(**given), _saved_request(args)
    if saved is None:
        return flagged
    # One model's size, steps and guidance would quietly spoil another's clip.
    if flagged.model and "model" in saved and not _same_model(flagged.model, saved["model"]):
        logger.warning("%s was saved for another model, so only its sparse attention settings are used", args.config)
        return flagged
    try:
        return replace(Request.from_dict(saved), **given)
    except ValueError as error:
        raise ValueError(f"{args.config}: {error}") from None


def _saved_request(args: argparse.Namespace) -> dict[str, Any] | None:
    if args.config is None:
        return None
    SparseConfig.from_yaml(_config_file(args))
    document = {parsing.normal_key(key): value for key, value in parsing.read_yaml(args.config).items()}
    return document.get("generation")


def _same_model(name: str, saved: Any) -> bool:
    return isinstance(saved, str) and os.path.realpath(name) == os.path.realpath(os.path.expanduser(saved))


def _config_file(args: argparse.Namespace) -> str:
    path = os.path.expanduser(args.config)
    if not os.path.isfile(path):
        raise ValueError(f"--config: there is no file {args.config!r}")
    return path


def _given(args: argparse.Namespace, record: Any, skip: Collection[str]) -> dict[str, Any]:
    names = (option.name for option in fields(record) if option.name not in skip)
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
