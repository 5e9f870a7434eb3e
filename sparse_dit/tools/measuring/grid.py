"""The configs that a sweep tries, and short names that tell them apart."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence

from sparse_dit.config import SparseConfig
from sparse_dit.text.errors import InputError
from sparse_dit.text.parsing import normal_key, shown


def parse_axes(specs: Sequence[str]) -> dict[str, list[str]]:
    """`["sparsity=0.7,0.85", "method=pooled"]` as each setting's values, still in text."""
    axes: dict[str, list[str]] = {}
    for spec in specs:
        name, _, listed = spec.partition("=")
        key, values = normal_key(name), [value.strip() for value in listed.split(",") if value.strip()]
        if not values:
            raise InputError(f"--sweep takes SETTING=VALUE,VALUE such as sparsity=0.7,0.85; got {shown(spec)}")
        if key in axes:
            raise InputError(f"--sweep names {key} twice; list all its values once, as {key}=VALUE,VALUE")
        # Each half of a pair would be read as a square block, and the sweep would try neither shape meant.
        if key == "block_shape" and re.search(r"[\[(]", listed):
            raise InputError(f"--sweep takes block shapes as 128x128,128x512; got {shown(listed)}")
        axes[key] = values
    return axes


def expand(base: SparseConfig, axes: dict[str, list[str]]) -> list[SparseConfig]:
    """`base` with every combination of the axes' values, each distinct config once."""
    combinations = itertools.product(*axes.values())
    return list(dict.fromkeys(base.replace(**dict(zip(axes, values, strict=True))) for values in combinations))


def labels(configs: Mapping[SparseConfig, str | None]) -> dict[SparseConfig, str]:
    """Each config's name, or else its sparsity, followed by the other settings in which the configs differ."""
    settings = [config.to_dict() for config in configs]
    keys = [key for key, first in settings[0].items() if key == "sparsity" or any(s[key] != first for s in settings)]
    unset = {key: "none" if key == "max_error" else "auto" for key in keys}
    return {
        config: name or " ".join(f"{key}={unset[key] if own[key] is None else own[key]}" for key in keys)
        for (config, name), own in zip(configs.items(), settings, strict=True)
    }
