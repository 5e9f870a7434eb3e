"""Every setting, its default and its checks. Imports no torch, so that `--help` stays quick."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from sparse_dit.pickling import pickled_by_name
from sparse_dit.text import parsing
from sparse_dit.text.errors import InputError
from sparse_dit.text.files import write_atomic
from sparse_dit.text.steps import parse_skipped_steps, parse_steps, step_count

BLOCK_SIZES = (128, 256, 512, 1024)
BACKENDS = ("auto", "reference", "torch", "triton", "npu", "blitz", "mindie")
METHODS = ("clustered", "pooled")
BUDGETS = ("layer", "row")
PRECISIONS = ("native", "8bit")
FORMAT_VERSION = 3
_ADDED_IN = {"budget": 2, "early_sparsity": 2, "precision": 2, "skip_steps": 3, "min_computed_steps": 3, "max_error": 3}
"""The format that each setting came with, if not the first. At its default it does what earlier releases did."""

_NAMED_CONFIGS = Path(__file__).with_name("configs")
_SAME_AS_WAN = ("cogvideox", "hunyuan_video_15", "ltx2", "ltx_video", "mochi", "skyreels_v2")

_Parser = Callable[[str, Any], Any]


def parse_block_shape(value: Any) -> tuple[int, int] | None:
    """(query, key) tokens of a block, from "128x512", a pair, or one size for both; None stays None."""
    if parsing.is_unset(value):
        return None
    if isinstance(value, (tuple, list)):
        sizes = [parsing.shown(size).strip() for size in value]
    else:
        text = value if isinstance(value, str) else parsing.shown(value)
        sizes = re.split(r"\s*[xX*,\N{MULTIPLICATION SIGN}]\s*|\s+", text.strip("()[] "))
    if len(sizes) not in (1, 2) or not set(sizes) <= {str(size) for size in BLOCK_SIZES}:
        raise InputError(
            f"block_shape must be query x key tokens, each one of {', '.join(map(str, BLOCK_SIZES))}, "
            f"such as 128x512; got {parsing.shown(value)}"
        )
    return int(sizes[0]), int(sizes[-1])


def _parse_precision(key: str, value: Any) -> str:
    eight_bit = isinstance(value, (str, int)) and re.fullmatch(r"8([-_ ]?bits?)?", str(value).strip().lower())
    return "8bit" if eight_bit else parsing.parse_choice(key, value, PRECISIONS)


def _optional(parse: _Parser) -> _Parser:
    return lambda key, value: None if parsing.is_unset(value) else parse(key, value)


def _setting(default: Any, parse: _Parser, help: str) -> Any:
    return field(default=default, metadata={"parse": parse, "help": help})


@pickled_by_name
@dataclass(frozen=True)
class SparseConfig:
    """The settings of sparse attention, checked and normalised on construction.

    Values may be given as people write them: `SparseConfig(sparsity="80%", block_shape="128x512")`.
    """

    sparsity: float = _setting(
        0.7,
        partial(parsing.parse_share, excluded=1),
        "share of query-key pairs that a sparse call does not compute exactly, from 0 to below 1",
    )
    method: str | None = _setting(
        None,
        _optional(partial(parsing.parse_choice, choices=METHODS)),
        "clustered or pooled; unset means clustered, unless a named back end cannot run it",
    )
    top_p: float | None = _setting(
        None,
        _optional(partial(parsing.parse_share, excluded=0)),
        "a row stops early once its kept blocks hold this share of the estimated attention mass",
    )
    dense_steps: int | str = _setting("20%", parse_steps, "first steps left dense: a count, or a share rounded up")
    dense_last_steps: int | str = _setting(0, parse_steps, "last steps left dense: a count, or a share rounded up")
    dense_layers: int | tuple[int, ...] = _setting(
        1, parsing.parse_layers, "layers left dense: a count of first layers, or a list such as 0-3,38 or [0,-1]"
    )
    sink_frames: int = _setting(1, parsing.parse_count, "first latent frames whose keys every query keeps")
    recent_frames: int = _setting(0, parsing.parse_count, "last latent frames whose keys every query keeps")
    dense_frame_rows: bool = _setting(
        False, parsing.parse_switch, "queries of the sink and recent frames also see every key"
    )
    block_shape: tuple[int, int] | None = _setting(
        None,
        lambda _, value: parse_block_shape(value),
        "query x key tokens of a block, each 128, 256, 512 or 1024; unset takes the back end's best",
    )
    min_tokens: int | None = _setting(
        None, _optional(parsing.parse_count), "shorter sequences stay dense; unset takes the back end's break-even"
    )
    backend: str = _setting(
        "auto", partial(parsing.parse_choice, choices=BACKENDS), f"what computes the kept blocks: {', '.join(BACKENDS)}"
    )
    budget: str = _setting(
        "layer",
        partial(parsing.parse_choice, choices=BUDGETS),
        "layer: under clustered, a layer's heads and rows share one budget; row: every row gets the same",
    )
    early_sparsity: float = _setting(
        0.0, partial(parsing.parse_share, excluded=1), "the sparsity of the dense_steps; at 0 they are dense"
    )
    precision: str = _setting(
        "native", _parse_precision, "native, or 8bit for 8-bit logits and values in sparse and dense calls alike"
    )
    skip_steps: int | str | tuple[int, ...] = _setting(
        0, parse_skipped_steps, "steps that are forecast, not computed: a count, a share, or a list such as 12,14-16"
    )
    min_computed_steps: int = _setting(
        6, parsing.parse_count, "a count or a share of skip_steps leaves at least so many steps computed"
    )
    max_error: float | None = _setting(
        None,
        _optional(partial(parsing.parse_share, excluded=0)),
        "each layer is as sparse as this bound on its measured relative error allows; sparsity is then the cap",
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            object.__setattr__(self, setting.name, setting.metadata["parse"](setting.name, getattr(self, setting.name)))
        if self.max_error is not None and self.method == "pooled":
            raise InputError("max_error needs method='clustered', and method is 'pooled': unset one of them")

    @classmethod
    def from_dict(cls, mapping: Mapping[str, Any]) -> SparseConfig:
        """Settings by name. `format_version` and the `generation` record of a saved file may stand beside them."""
        return cls().replace(**_split_document(mapping).settings)

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> SparseConfig:
        """Read a YAML file of at most 1 MiB. Settings that it leaves out keep their defaults."""
        return cls().replace(**_read_file(path).settings)

    def to_dict(self) -> dict[str, Any]:
        """Every setting, in types that JSON and YAML can hold."""
        settings = {setting.name: getattr(self, setting.name) for setting in fields(self)}
        if self.block_shape is not None:
            settings["block_shape"] = "{}x{}".format(*self.block_shape)
        return {key: list(value) if isinstance(value, tuple) else value for key, value in settings.items()}

    def to_document(self) -> dict[str, Any]:
        """Every setting under the format's version, as files and pickles hold them. `from_dict` reads it."""
        return {"format_version": FORMAT_VERSION, **self.to_dict()}

    def changes(self) -> str:
        """The sparsity and each setting that is not at its default, written as keywords."""
        defaults, settings = SparseConfig().to_dict(), self.to_dict().items()
        return ", ".join(f"{key}={value!r}" for key, value in settings if key == "sparsity" or value != defaults[key])

    def __getstate__(self) -> dict[str, Any]:
        return self.to_document()

    def __setstate__(self, document: dict[str, Any]) -> None:
        vars(self).update(vars(SparseConfig.from_dict(document)))

    def to_yaml(self, path: str | os.PathLike[str], generation: Mapping[str, Any] | None = None) -> None:
        """Write every setting, so that the file means the same if a later release changes a default.

        `generation` is a record of plain values (model, prompt, seed) that `from_yaml` passes over.
        """
        document = self.to_document()
        if generation is not None:
            _check_generation(generation)
            document["generation"] = dict(generation)
        write_atomic(path, yaml.safe_dump(document, sort_keys=False, allow_unicode=True))

    def replace(self, /, **settings: Any) -> SparseConfig:
        """A copy with `settings` changed. An unknown name raises ValueError."""
        current = self.to_dict()
        changes = _by_normal_key(settings)
        for key in changes:
            if key not in current:
                fix = parsing.suggestion(key, list(current)) or f"; the settings are {', '.join(current)}"
                raise InputError(f"unknown setting {parsing.shown(key)}{fix}")
        return type(self)(**current | changes)

    def is_dense_step(self, index: int, total: int) -> bool:
        """Whether step `index`, counted from 0, of a run of `total` steps is left dense."""
        return index not in self.sparse_steps(total)

    def sparse_steps(self, total: int) -> range:
        """The steps of a run of `total` that are not left dense."""
        return range(step_count(self.dense_steps, total), total - step_count(self.dense_last_steps, total))

    def steps_to_skip(self, total: int) -> int:
        """How many of a run's `total` steps `skip_steps` asks for, whether or not the run can spare them."""
        return len(self.skip_steps) if isinstance(self.skip_steps, tuple) else step_count(self.skip_steps, total)

    def is_dense_layer(self, layer: int, layer_count: int) -> bool:
        """Whether block `layer`, counted from 0, of a transformer with `layer_count` blocks is left dense."""
        if isinstance(self.dense_layers, int):
            return layer < self.dense_layers
        return layer in self.dense_layers or layer - layer_count in self.dense_layers

    @property
    def counts_layers_from_the_end(self) -> bool:
        """Whether `dense_layers` lists a negative number, which means nothing until the layers are counted."""
        return isinstance(self.dense_layers, tuple) and any(layer < 0 for layer in self.dense_layers)

    def check_dense_layers(self, layer_count: int) -> None:
        """Raise ValueError if `dense_layers` lists a block that a transformer with `layer_count` blocks lacks."""
        for layer in () if isinstance(self.dense_layers, int) else self.dense_layers:
            if not -layer_count <= layer < layer_count:
                raise InputError(
                    f"dense_layers lists layer {layer}, and this transformer has layers 0 to {layer_count - 1}; "
                    "write -1 for the last"
                )


ConfigSource = SparseConfig | str | os.PathLike[str]
"""A config, the name of one that ships with the package, or the path of a YAML file."""


class ConfigFile(NamedTuple):
    settings: dict[str, Any]
    """Only those that the file sets."""
    generation: Mapping[str, Any] | None
    """The record that `generate` saves beside a clip."""


def make_config(config: ConfigSource | None = None, **settings: Any) -> SparseConfig:
    """`config`, or the defaults, with `settings` changed."""
    return layer_configs([] if config is None else [config]).replace(**settings)


def layer_configs(sources: Iterable[ConfigSource]) -> SparseConfig:
    """The defaults, changed by each source in turn. A name or a file changes only the settings that it lists."""
    config = SparseConfig()
    for source in sources:
        config = source if isinstance(source, SparseConfig) else config.replace(**read_config(source).settings)
    return config


def config_names() -> list[str]:
    """The configs that ship with the package: the six for any model, then those for particular models."""
    general = ["default", "fast", "turbo", "faithful", "balanced", "draft"]
    return general + sorted({*_SAME_AS_WAN, *(path.stem for path in _NAMED_CONFIGS.glob("*.yaml"))} - set(general))


def read_config(source: str | os.PathLike[str]) -> ConfigFile:
    """What a file or a named config holds, checked. A file wins over a named config that is spelled the same."""
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(
            f"expected a SparseConfig, a name such as 'fast' or the path of a YAML file, got {parsing.shown(source)}. "
            "Give settings as keywords, as in sparsity=0.7"
        )
    path, names = os.path.expanduser(source), config_names()
    if os.path.isfile(path):
        return _read_file(path)
    if isinstance(source, str) and (name := parsing.normal_key(source)) in names:
        return _read_file(_NAMED_CONFIGS / ("wan.yaml" if name in _SAME_AS_WAN else f"{name}.yaml"))
    fix = parsing.suggestion(parsing.normal_key(Path(path).stem), names) or f"; the names are {', '.join(names)}"
    raise InputError(f"there is no file {os.fspath(source)!r}, and no config of that name{fix}")


def _read_file(path: str | os.PathLike[str]) -> ConfigFile:
    document = parsing.read_yaml(path)
    try:
        contents = _split_document(document)
        SparseConfig().replace(**contents.settings)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    return contents


def _split_document(document: Any) -> ConfigFile:
    if not isinstance(document, Mapping):
        raise InputError(f"expected `key: value` lines such as `sparsity: 0.7`, got {parsing.shown(document)}")
    settings = _by_normal_key(document)
    version = parsing.parse_count("format_version", settings.pop("format_version", FORMAT_VERSION))
    if version > FORMAT_VERSION:
        raise InputError(f"format_version is {version}, and this release reads {FORMAT_VERSION}; upgrade sparse-dit")
    generation = settings.pop("generation", None)
    _check_generation(generation)
    # A file that lists every setting of its format is a whole config, which no earlier one may add to.
    defaults = SparseConfig().to_dict()
    later = {key: value for key, value in defaults.items() if _ADDED_IN.get(key, 1) > version}
    if defaults.keys() - later.keys() <= settings.keys():
        settings = later | settings
    return ConfigFile(settings, generation)


def _by_normal_key(mapping: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for written, value in mapping.items():
        key = parsing.normal_key(written)
        if key in settings:
            raise InputError(f"{key} is set twice; keep one")
        settings[key] = value
    return settings


def _check_generation(record: Any) -> None:
    if record is None:
        return
    if not isinstance(record, Mapping):
        raise InputError(f"generation must hold indented `key: value` lines, got {parsing.shown(record)}")
    # The record is never applied, so a setting indented into it by mistake would be ignored without a word.
    for key in map(parsing.normal_key, record):
        if key in SparseConfig.__dataclass_fields__:
            raise InputError(f"{key} has no effect under generation; move it to the top level")
