"""Files of prompts: one on each line, or a spreadsheet's `prompt` column."""

from __future__ import annotations

import csv
import io
import os
import re
from pathlib import Path

from sparse_dit.text.files import read_text

_COLUMN_NAMES = ("prompt", "prompts")
# Read line by line, these would become prompts full of brackets and keys.
_STRUCTURED_SUFFIXES = (".json", ".jsonl", ".yaml", ".yml", ".rtf")


def read_prompts(path: str | os.PathLike[str]) -> list[str]:
    """The file's distinct prompts, in order. In a text file, blank lines and lines that start with "# " are skipped."""
    suffix = Path(path).suffix.lower()
    if suffix in _STRUCTURED_SUFFIXES:
        raise ValueError(f"{path}: prompts cannot be read from {suffix}; use plain text with one prompt on each line")
    text = read_text(path)
    entries = _prompt_column(text, path) if suffix in (".csv", ".tsv") else _lines(text)
    prompts = list(dict.fromkeys(filter(None, map(str.strip, entries))))
    if not prompts:
        raise ValueError(f"{path} holds no prompts; write one on each line")
    return prompts


def _lines(text: str) -> list[str]:
    lines = (line.strip() for line in text.split("\n"))
    return [_unquoted(line) for line in lines if not re.match(r"#+(\s|$)", line)]


def _unquoted(line: str) -> str:
    """Undo the quotes that a spreadsheet puts around a whole cell when it saves text."""
    return line[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', line) else line


def _prompt_column(text: str, path: str | os.PathLike[str]) -> list[str]:
    # Rows above the header, such as a title, are passed over. The header also gives away the separator.
    lines = text.split("\n")
    for number, line in enumerate(lines, start=1):
        for separator in ",;\t|":
            header = [cell.strip(' "\t').lower() for cell in line.split(separator)]
            for name in _COLUMN_NAMES:
                if name in header:
                    return _cells("\n".join(lines[number:]), separator, header, name, f"{path}", number)
    raise ValueError(
        f"{path} has no column named prompt; add that header, or use a .txt file of one prompt on each line"
    )


def _cells(body: str, separator: str, header: list[str], name: str, path: str, header_line: int) -> list[str]:
    rows = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=True, strict=True)
    column, cells = header.index(name), []
    try:
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error("more cells than the header has")
            cells += row[column : column + 1]
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {header_line + rows.line_num}: {error}; put double quotes around a prompt that has "
            f"{separator!r} in it, and double any quotes inside"
        ) from None
    return cells
