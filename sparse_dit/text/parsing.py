"""Values and YAML as people write them. Every refusal is a one-line ValueError that names the key and the fix."""

from __future__ import annotations

import difflib
import math
import numbers
import os
import re
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import yaml

from sparse_dit.text.errors import InputError
from sparse_dit.text.files import read_text
from sparse_dit.text.markdown import unfenced

_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d{1,3})?", re.IGNORECASE)
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([,_'\s]\d{3}){1,6}")
_LAYER_RANGE = re.compile(r"(-?\d{1,3})(?:-(-?\d{1,3}))?")
_MAX_YAML_VALUES = 10_000
_SWITCH_WORDS = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}


def shown(value: Any) -> str:
    """`value` as an error message quotes it: short, and on one line."""
    if isinstance(value, str) and len(value) < 30 and _NUMBER.fullmatch(value.removesuffix("%")):
        return value
    short = reprlib.Repr()
    short.maxlevel = 2
    return " ".join(short.repr(value).split())


def is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "none", "null", "auto"))


def is_percentage(value: Any) -> bool:
    return isinstance(value, str) and value.strip().endswith("%")


def parse_number(key: str, value: Any, expected: str) -> Decimal:
    """A finite number or percentage, as the exact decimal that was typed: 0.07 * 100 is 7, not 7.000000000000001."""
    text = str(value).strip() if isinstance(value, (str, numbers.Real, Decimal)) else ""
    digits = text.removesuffix("%").strip()
    if _NUMBER.fullmatch(digits) and math.isfinite(float(digits)):
        return Decimal(digits) / (100 if is_percentage(value) else 1) + 0
    hint = f"; did you mean {text.replace(',', '.')}?" if re.fullmatch(r"\d+,\d+", digits) else ""
    raise InputError(f"{key} must be {expected}, got {shown(value)}{hint}")


def parse_share(key: str, value: Any, *, excluded: int) -> float:
    """A share from 0 to 1, of which one end, `excluded`, is not allowed."""
    expected = "at least 0 and below 1" if excluded else "above 0 and at most 1"
    share = parse_number(key, value, f"a number {expected}, such as 0.7 or 70%")
    if 0 <= share <= 1 and float(share) != excluded:
        return float(share)
    meant = share / 100
    could_be_percent = 1 < share <= 100 and meant != excluded and not is_percentage(value)
    hint = f"; did you mean {float(meant)}?" if could_be_percent else ""
    raise InputError(f"{key} must be {expected}, got {shown(value)}{hint}")


def parse_count(key: str, value: Any) -> int:
    expected = "a whole number, 0 or more"
    if isinstance(value, str):
        if _GROUPED_DIGITS.fullmatch(value.strip()):
            return int(re.sub(r"\D", "", value))
        if re.fullmatch(r"[1-9]\d{0,2}\.000", value.strip()):
            whole = value.strip().removesuffix(".000")
            raise InputError(f"{key}: {whole}.000 is ambiguous; write {whole} or {whole}000")
    count = parse_number(key, value, expected)
    if count < 0 or count != count.to_integral_value() or is_percentage(value):
        raise InputError(f"{key} must be {expected}, got {shown(value)}")
    return int(count)


def parse_at_least(key: str, value: Any, least: int, why: str = "") -> int:
    """A count of `least` or more. `why` ends the message, where the bound is not obvious."""
    count = parse_count(key, value)
    if count < least:
        raise InputError(f"{key} must be {least} or more, got {count}{why and f': {why}'}")
    return count


def parse_layers(key: str, value: Any) -> int | tuple[int, ...]:
    """A count of first layers, or the layers listed: `[0, -1]`, "0-3,38". A range includes both ends."""
    if isinstance(value, (list, tuple, set, frozenset, range)):
        entries = value
    else:
        with suppress(ValueError):
            return parse_count(key, value)
        # A bare number is a count or a mistake, never a list of one.
        listed = isinstance(value, str) and value.strip() and not _NUMBER.fullmatch(value.strip())
        entries = [value if listed else None]
    layers: set[int] = set()
    for entry in entries:
        text = str(entry) if isinstance(entry, (str, numbers.Integral)) else "?"
        text = " ".join(text.replace("\N{EN DASH}", "-").replace("\N{MINUS SIGN}", "-").split())
        for item in set(re.findall(r"[^,; ]+", text.strip("[]()").replace(" - ", "-"))):
            if not (match := _LAYER_RANGE.fullmatch(item)):
                raise InputError(
                    f"{key} must be a whole number of first layers, or a list of layers such as [0, -1] or 0-3,38; "
                    f"got {shown(value)}"
                )
            first, last = int(match[1]), int(match[2] or match[1])
            if first > last or first < 0 <= last:
                raise InputError(f"{key}: the range {item} must rise, with both ends counted alike, as in 0-3 or -3--1")
            layers.update(range(first, last + 1))
    return tuple(sorted(layers, key=lambda layer: (layer < 0, layer))) or 0


def parse_switch(key: str, value: Any) -> bool:
    word = str(value).strip().lower() if isinstance(value, (str, int)) else ""
    if word not in _SWITCH_WORDS:
        raise InputError(f"{key} must be true or false, got {shown(value)}")
    return _SWITCH_WORDS[word]


def parse_choice(key: str, value: Any, choices: Sequence[str]) -> str:
    word = value.strip().lower() if isinstance(value, str) else ""
    if word not in choices:
        raise InputError(f"{key} must be one of {', '.join(choices)}, got {shown(value)}{suggestion(word, choices)}")
    return word


def suggestion(word: str, choices: Sequence[str]) -> str:
    """The ending "; did you mean ...?" for the choice nearest to `word`, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, choices, n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def normal_key(key: Any) -> str:
    """`block-shape`, `Block Shape` and `--block-shape` are all `block_shape`."""
    return re.sub(r"[-\s]+", "_", str(key).strip().lstrip("-")).lower()


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, and leaves numbers as text: YAML 1.1 reads 010 as 8 and 1:30 as 90.

    It also bounds the data with every alias written out, since a few nested aliases can stand for gigabytes.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._size = 0
        self._sizes: dict[yaml.Node | None, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event, before = self.peek_event(), self._size
        node = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            # A node that has no size yet contains its own alias, and is endless.
            self._size += self._sizes.get(node, _MAX_YAML_VALUES + 1)
        else:
            self._size += 1 + len(getattr(event, "value", "")) // 1000
            self._sizes[node] = self._size - before
        if self._size > _MAX_YAML_VALUES:
            problem = f"more than {_MAX_YAML_VALUES:,} values, with its aliases written out; is it the right file?"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        lines: dict[str, int] = {}
        for key_node, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            key = normal_key(self.construct_scalar(key_node))
            if key in lines or key == "<<":
                problem = f"{key} is already set on line {lines[key]}; keep one" if key in lines else "write out <<"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key_node.start_mark)
            lines[key] = key_node.start_mark.line + 1
        return super().construct_mapping(node, deep)


def _as_text(loader: Any, node: yaml.Node) -> str:
    return loader.construct_scalar(node)


for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _as_text)
_Loader.add_constructor(
    "tag:yaml.org,2002:bool", lambda loader, node: _SWITCH_WORDS.get(str(node.value).lower(), node.value)
)


def read_yaml(path: str | os.PathLike[str]) -> Any:
    """One YAML document of at most 1 MiB, as plain data with its numbers left as text. It never runs code."""
    # YAML does not take a tab as white space, but editors supply them.
    text = read_text(path).expandtabs(4)
    # Only at the margin: a saved prompt, which is indented, may have a fence of its own.
    if re.search(r"^(```|~~~)", text, re.MULTILINE):
        try:
            text, _ = unfenced(text)
        except InputError as error:
            raise InputError(f"{path}, {error}") from None
    if not text.strip():
        raise InputError(f"{path} is empty; write one `key: value` on each line")
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "" if type(error) is yaml.MarkedYAMLError else "; write one `key: value` on each line"
        raise InputError(f"{path}{line}: {error.problem}{fix}") from None
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError):
        raise InputError(f"{path} is not plain YAML; write one `key: value` on each line") from None
    if len(documents) > 1:
        raise InputError(f"{path} holds {len(documents)} YAML documents; keep one, or remove the --- between them")
    return documents[0] if documents else {}
