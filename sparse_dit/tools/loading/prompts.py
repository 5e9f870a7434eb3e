"""Files of prompts: one on each line, a spreadsheet with a `prompt` column, JSON, or JSON Lines."""

from __future__ import annotations

import csv
import io
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from sparse_dit.text import parsing
from sparse_dit.text.errors import InputError
from sparse_dit.text.files import read_text
from sparse_dit.tools.loading.request import Request

logger = logging.getLogger(__name__)

SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".ndjson")
Row = dict[str, Any]
"""A `prompt`, and whichever other fields of `Request` its row gives."""

# Each field's names in a file, the preferred first. VBench writes prompt_en and image_name.
_NAMES = {
    "prompt": ("prompt", "prompt_en", "prompts"),
    "negative_prompt": ("negative_prompt",),
    "image": ("image", "image_path", "image_name"),
    "last_image": ("last_image",),
    "seed": ("seed",),
}
_KNOWN = {name for names in _NAMES.values() for name in names}
# Read line by line, these would become prompts full of brackets and keys.
_UNREAD_SUFFIXES = (".yaml", ".yml", ".rtf", ".xlsx", ".xls", ".ods", ".docx")

_Entries = list[tuple[str, Mapping[str, Any]]]
"""Each row's place in the file, and its cells by name."""


def read_prompts(path: str | os.PathLike[str]) -> list[Row]:
    """The file's distinct rows, in order. A picture's path is taken from the file's own folder."""
    file = Path(path).expanduser()
    if file.suffix.lower() in _UNREAD_SUFFIXES:
        raise InputError(f"{path}: prompts cannot be read from {file.suffix}; save it as CSV, JSON or plain text")
    text, rows = read_text(file), {}
    try:
        entries = _entries(text, file.suffix.lower())
        for place, cells in entries:
            if row := _row(place, cells, file.parent):
                rows[tuple(row.items())] = row
    except InputError as error:
        raise InputError(f"{path}, {error}") from None
    if not rows:
        raise InputError(f"{path} holds no prompts; write one on each line")
    for name in sorted({name for _, cells in entries for name in cells} & set(Request.__dataclass_fields__) - _KNOWN):
        logger.warning("%s: %s cannot differ from row to row, so the file's is not used", path, name)
    return list(rows.values())


def _entries(text: str, suffix: str) -> _Entries:
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _json_entries(text)
    # Notepad adds .txt to a name, and a spreadsheet's "text" is a table with tabs.
    if re.match(r'\s*(\[\s*["{]|\{\s*")', text):
        with suppress(InputError):
            return _json_entries(text)
    lines = text.split("\n")
    header = _find_header(lines)
    if suffix in (".csv", ".tsv"):
        if header is None:
            raise InputError(
                "line 1: no column named prompt; add that header, or use a .txt file of one prompt on each line"
            )
        return _table_entries(lines, header)
    if header is not None and len(header.named) > 1 and (header.separator == "\t" or header.known > 1):
        return _table_entries(lines, header)
    prompts = [_unquoted(line.strip()) for line in lines if not re.match(r"\s*(#+(\s|$)|$)", line)]
    has_heading = bool(prompts) and parsing.normal_key(prompts[0]) in _NAMES["prompt"]
    return [("", {"prompt": prompt}) for prompt in prompts[has_heading:]]


def _unquoted(line: str) -> str:
    """Undo the quotes that a spreadsheet puts around a whole cell when it saves text."""
    return line[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', line) else line


def _row(place: str, cells: Mapping[str, Any], folder: Path) -> Row | None:
    """None for a row with nothing in the columns that we read."""
    row: Row = {}
    for field, names in _NAMES.items():
        values = (value.strip() if isinstance(value, str) else value for value in map(cells.get, names))
        if (value := next((value for value in values if value not in (None, "")), None)) is not None:
            row[field] = value
    if not row:
        return None
    try:
        if "prompt" not in row:
            raise InputError(f"it has {' and '.join(row)} but no prompt; fill that in, or delete the row")
        if re.search(r"\de", str(row.get("seed")), re.IGNORECASE):
            raise InputError(f"the seed {row['seed']} has been rounded; format that column as text, and type it again")
        checked = Request(**row)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    row = {field: getattr(checked, field) for field in row}
    for field in {"image", "last_image"} & set(row):
        picture = folder / row[field].replace("\\", "/")
        if not picture.is_file():
            raise InputError(f"{place}: there is no picture {str(picture)!r}; give its path from this file's folder")
        row[field] = str(picture)
    return row


def _json_entries(text: str) -> _Entries:
    entries: _Entries = []
    for number, item in enumerate((item for value in _json_values(text) for item in _listed(value)), start=1):
        item = {"prompt": item} if isinstance(item, str) else item
        cells = {parsing.normal_key(key): value for key, value in item.items()} if isinstance(item, dict) else {}
        if cells.keys().isdisjoint(_NAMES["prompt"]):
            raise InputError(f'entry {number}: {parsing.shown(item)} is neither text nor an object with a "prompt"')
        entries.append((f"entry {number}", cells))
    return entries


def _json_values(text: str) -> Iterator[Any]:
    """The values one after another: a JSON file has one, and JSON Lines one on each line."""
    decoder, position = json.JSONDecoder(strict=False), 0
    while start := re.compile(r"\S").search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise InputError(f"line {error.lineno}: not valid JSON ({error.msg})") from None
        except (RecursionError, ValueError):
            raise InputError("line 1: not a list of prompts; is it the right file?") from None
        yield value


def _listed(value: Any) -> list[Any]:
    """The entries of a list, or of an object that wraps one as {"prompts": [...], "seed": 1} does."""
    if isinstance(value, dict):
        for key, inner in value.items():
            if parsing.normal_key(key) in _NAMES["prompt"] and isinstance(inner, list):
                shared = {name: cell for name, cell in value.items() if name != key}
                return [shared | (item if isinstance(item, dict) else {"prompt": item}) for item in inner]
    return value if isinstance(value, list) else [value]


class _Header(NamedTuple):
    line: int
    separator: str
    cells: list[str]

    @property
    def named(self) -> list[str]:
        return list(filter(None, self.cells))

    @property
    def known(self) -> int:
        return len(_KNOWN.intersection(self.cells))


def _find_header(lines: list[str]) -> _Header | None:
    """Of the lines with a prompt column, the one that names the most: a title above it may well be "Prompts"."""
    headers = (
        _Header(number, separator, [parsing.normal_key(cell.strip(' "\t')) for cell in line.split(separator)])
        for number, line in enumerate(lines, start=1)
        if "prompt" in line.lower()
        for separator in ",;\t|"
    )
    found = [header for header in headers if not set(header.cells).isdisjoint(_NAMES["prompt"])]
    return max(found, key=lambda header: (header.known, "prompts" not in header.cells, len(header.named)), default=None)


def _table_entries(lines: list[str], header: _Header) -> _Entries:
    for name in _KNOWN:
        if header.cells.count(name) > 1:
            raise InputError(f"line {header.line}: two columns are named {name}; rename one")
    # Below a lone name, cells to its right mean that it was a title, or that a prompt was split at a comma.
    width = len(header.cells) if len(header.named) > 1 else header.cells.index(header.named[0]) + 1
    body = io.StringIO("\n".join(lines[header.line :]))
    rows, entries = csv.reader(body, delimiter=header.separator, skipinitialspace=True, strict=True), []
    try:
        for row in rows:
            if any(cell.strip() for cell in row[width:]):
                raise csv.Error("more cells than the header has")
            # Joined files repeat their header.
            if [parsing.normal_key(cell) for cell in row if cell.strip()] != header.named:
                entries.append((f"line {header.line + rows.line_num}", dict(zip(header.cells, row, strict=False))))
    except csv.Error as error:
        raise InputError(
            f"line {header.line + rows.line_num}: {error}; name every column, put double quotes around a prompt that "
            f"has {header.separator!r} in it, and double any quotes inside"
        ) from None
    return list(entries)
