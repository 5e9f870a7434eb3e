"""Files of prompts: one on each line, a spreadsheet with a `prompt` column, JSON, or JSON Lines."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

from sparse_dit.text import parsing
from sparse_dit.text.errors import InputError
from sparse_dit.text.files import read_text
from sparse_dit.text.markdown import unfenced
from sparse_dit.tools.loading.prompt_tables import KNOWN, NAMES, Entries, as_header, table_entries
from sparse_dit.tools.loading.request import Request

logger = logging.getLogger(__name__)

Row = dict[str, Any]
"""A `prompt`, and whichever other fields of `Request` its row gives."""

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
# Read line by line, these would become prompts full of brackets and keys.
_UNREAD_SUFFIXES = (".yaml", ".yml", ".rtf", ".xlsx", ".xls", ".ods", ".docx")
_SUFFIXES = (".txt", ".md", *_JSON_SUFFIXES, *_TABLE_SUFFIXES, *_UNREAD_SUFFIXES)
_LIST_MARK = re.compile(r"([-*+\N{BULLET}]|\d{1,4}[.)])\s+")


def names_a_file(text: str) -> bool:
    """Whether text that could be a prompt or a path is a path: a file's that exists, or one that reads as no prompt."""
    reads_as_a_path = text.lower().endswith(_SUFFIXES) or re.fullmatch(r"(~|\.\.?|[A-Za-z]:)?[/\\]\S*|\S+/", text)
    return bool(reads_as_a_path) or os.path.isfile(os.path.expanduser(text))


def is_prompt_file(text: str) -> bool:
    """Whether text in the place of a prompt is the name of an existing file. A bare word is still a prompt."""
    return bool(Path(text).suffix) and os.path.isfile(os.path.expanduser(text))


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
    for name in sorted({name for _, cells in entries for name in cells} & set(Request.__dataclass_fields__) - KNOWN):
        logger.warning("%s: %s cannot differ from row to row, so the file's is not used", path, name)
    return list(rows.values())


def _entries(text: str, suffix: str) -> Entries:
    text, language = unfenced(text)
    if f".{language}" in _UNREAD_SUFFIXES:
        raise InputError(f"line 1: prompts cannot be read from {language}; save them as CSV, JSON or plain text")
    if f".{language}" in (*_JSON_SUFFIXES, *_TABLE_SUFFIXES):
        suffix = f".{language}"
    # Notepad adds .txt to a name, and a spreadsheet's "text" is a table with tabs.
    if suffix in _JSON_SUFFIXES or re.match(r'\s*([\[{]\s*\n|\[\s*"|\[?\s*\{\s*"prompt)', text):
        return _json_entries(text)
    # A prompt may itself be an object, of a scene and a style for example.
    if re.match(r'\s*(\[\s*\{|\{\s*")', text):
        with suppress(InputError):
            return _json_entries(text)
    lines = text.split("\n")
    if suffix in _TABLE_SUFFIXES or any(map(_heads_a_table, lines)):
        return table_entries(lines)
    return [("", {"prompt": prompt}) for prompt in _listed_prompts(lines, is_markdown=suffix == ".md")]


def _heads_a_table(line: str) -> bool:
    """Whether a line of a text file is a header beyond doubt. A prompt may have that word between two commas."""
    if (header := as_header(line)) is None or len(header.named) == 1:
        return header is not None and header.separator == "|"
    return header.known > 1 or header.separator in "\t|" or " " not in line.strip()


def _listed_prompts(lines: list[str], is_markdown: bool) -> list[str]:
    """One from each line, but for comments, rules, the heading "Prompts" and the marks of a list."""
    texts = (_unquoted(line.strip()) for line in lines if not re.fullmatch(r"\s*(#+(\s.*)?|[-=*_]{3,})?\s*", line))
    prompts = [text for text in texts if parsing.normal_key(text.removesuffix(":")) not in NAMES["prompt"]]
    if is_markdown or (len(prompts) > 1 and all(map(_LIST_MARK.match, prompts))):
        return [prompt[mark.end() :] if (mark := _LIST_MARK.match(prompt)) else prompt for prompt in prompts]
    return prompts


def _unquoted(line: str) -> str:
    """Undo the quotes that a spreadsheet puts around a whole cell when it saves text."""
    return line[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', line) else line


def _row(place: str, cells: Mapping[str, Any], folder: Path) -> Row | None:
    """None for a row with nothing in the columns that we read."""
    row: Row = {}
    for field, names in NAMES.items():
        values = (value.strip() if isinstance(value, str) else value for value in map(cells.get, names))
        if (value := next((value for value in values if value not in (None, "")), None)) is not None:
            row[field] = value
    if not row:
        return None
    try:
        if "prompt" not in row:
            raise InputError(f"it has {' and '.join(row)} but no prompt; fill that in, or delete the row")
        if _is_rounded(str(row.get("seed"))):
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


def _is_rounded(seed: str) -> bool:
    """A spreadsheet saves a long number as 1.23457E+11."""
    is_scientific = re.fullmatch(r"\d+(\.\d+)?e[+-]?\d{1,3}", seed, re.IGNORECASE)
    return bool(is_scientific) and int(Decimal(seed).as_tuple().exponent) > 0


def _json_entries(text: str) -> Entries:
    entries: Entries = []
    for number, item in enumerate((item for value in _json_values(text) for item in _listed(value)), start=1):
        item = {"prompt": item} if isinstance(item, str) else item
        cells = {parsing.normal_key(key): value for key, value in item.items()} if isinstance(item, dict) else {}
        if cells.keys().isdisjoint(NAMES["prompt"]):
            raise InputError(f'entry {number}: {parsing.shown(item)} is neither text nor an object with a "prompt"')
        entries.append((f"entry {number}", cells))
    return entries


def _json_values(text: str) -> Iterator[Any]:
    """The values one after another: a JSON file has one, and JSON Lines one on each line."""
    decoder, position = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeats), 0
    while start := re.compile(r"\S").search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise InputError(f"line {error.lineno}: not valid JSON ({error.msg})") from None
        except InputError as error:
            line = text.count("\n", 0, start.start()) + 1
            raise InputError(f"line {line}: {error}") from None
        except (RecursionError, ValueError):
            raise InputError("line 1: not a list of prompts; is it the right file?") from None
        yield value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON's own rule, that the last of two equal keys wins, would drop a prompt."""
    names = [parsing.normal_key(key) for key, _ in pairs]
    for name in sorted(KNOWN):
        if names.count(name) > 1:
            raise InputError(f"an object has the key {name} twice; give each prompt an object of its own")
    return dict(pairs)


def _listed(value: Any) -> list[Any]:
    """The entries of a list, or of an object that wraps one as {"prompts": [...], "seed": 1} does."""
    if isinstance(value, dict):
        for key, inner in value.items():
            if parsing.normal_key(key) in NAMES["prompt"] and isinstance(inner, list):
                shared = {name: cell for name, cell in value.items() if name != key}
                return [shared | (item if isinstance(item, dict) else {"prompt": item}) for item in inner]
    return value if isinstance(value, list) else [value]
