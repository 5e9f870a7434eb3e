"""Prompts in a table: a spreadsheet's export, a Markdown table, or several of them joined end to end."""

from __future__ import annotations

import csv
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sparse_dit.text import parsing
from sparse_dit.text.errors import InputError

logger = logging.getLogger(__name__)

NAMES = {
    "prompt": ("prompt", "prompt_en", "prompts"),
    "negative_prompt": ("negative_prompt",),
    "image": ("image", "image_path", "image_name"),
    "last_image": ("last_image",),
    "seed": ("seed",),
}
"""Each field's names in a file, the preferred first. VBench writes prompt_en and image_name."""
KNOWN = {name for names in NAMES.values() for name in names}

Entries = list[tuple[str, Mapping[str, Any]]]
"""Each row's place in the file, and its cells by name."""

# Empty cells, the rule under a Markdown table's header, or Excel's hint of the separator.
_NO_CONTENT = re.compile(r'[\s,;|"]*|[\s|:]*---[\s|:-]*|"?sep=."?\s*')
_COMMENT = re.compile(r"\s*#+(\s.*)?")
_SUBTITLE = re.compile(
    r'^"?(exported|generated|created|updated|date|author|source|version|by)\b|\d+[-/.]\d+[-/.]\d+', re.IGNORECASE
)
_NUMBERING = {"", "id", "index", "no", "no.", "#", "number", "name"}


class Header(NamedTuple):
    separator: str
    cells: list[str]

    @property
    def named(self) -> list[str]:
        return list(filter(None, self.cells))

    @property
    def known(self) -> int:
        return len(KNOWN.intersection(self.cells))

    @property
    def prompt_column(self) -> int:
        return next(self.cells.index(name) for name in NAMES["prompt"] if name in self.cells)

    @property
    def could_be_a_title(self) -> bool:
        return self.known == 1 and "prompts" in self.cells


def as_header(line: str) -> Header | None:
    """The line's cells as names of columns, if a prompt column is among them."""
    if "prompt" not in line.lower():
        return None
    readings = (
        Header(separator, [parsing.normal_key(cell.strip(' "\t*#')) for cell in line.split(separator)])
        for separator in ",;\t|"
    )
    found = [header for header in readings if not set(header.cells).isdisjoint(NAMES["prompt"])]
    return max(found, key=lambda header: (header.known, len(header.named)), default=None)


def table_entries(lines: Sequence[str]) -> Entries:
    """The rows under every header, each read by the columns of its own."""
    start = _first_header(lines)
    header = as_header(lines[start])
    assert header is not None
    titles = _titles(lines[:start], header)
    entries: Entries = []
    index = start
    while index < len(lines):
        line, length = lines[index], 1
        if (found := as_header(line)) and (index == start or _starts_a_table(line, found, header)):
            header = found
            for name in sorted(KNOWN):
                if header.cells.count(name) > 1:
                    raise InputError(f"line {index + 1}: two columns are named {name}; rename one")
        elif _COMMENT.fullmatch(line) and header.separator not in line.rstrip(header.separator):
            logger.warning("line %d of the prompts is a comment, and is skipped", index + 1)
        elif not _NO_CONTENT.fullmatch(line) and not (line in titles and _precedes_a_header(lines, index)):
            row, length = _read_row(lines, index, header)
            if len(header.named) > 1 and re.fullmatch(r"(grand )?totals?:?", next(filter(None, row), "").lower()):
                logger.warning("line %d of the prompts is a spreadsheet's total, and is skipped", index + 1)
            else:
                entries.append((f"line {index + length}", dict(zip(header.cells, row, strict=False))))
        index += length
    return entries


def _first_header(lines: Sequence[str]) -> int:
    """Its index. A title above it may well be "Prompts", or begin with that word."""
    headers = {index: header for index, line in enumerate(lines) if (header := as_header(line))}
    if not headers:
        raise InputError(
            "line 1: no column named prompt; add that header, or use a .txt file of one prompt on each line"
        )
    first = next(iter(headers))
    if not headers[first].could_be_a_title and not lines[first].lstrip().startswith("# "):
        return first
    later = next((index for index, header in headers.items() if index > first and not header.could_be_a_title), first)
    between = [index for index in range(first + 1, later) if not _reads_as_a_title(lines[index])]
    # Several lines are the rows of a table. A single one may as well be a subtitle.
    if len(between) == 1:
        raise _title_or_prompt(between[0], lines)
    return first if between else later


def _reads_as_a_title(line: str) -> bool:
    return bool(_NO_CONTENT.fullmatch(line) or _COMMENT.fullmatch(line) or _SUBTITLE.search(line))


def _title_or_prompt(index: int, lines: Sequence[str]) -> InputError:
    return InputError(
        f"line {index + 1}: {parsing.shown(lines[index])} stands above the header, and could be a title or a prompt; "
        "move it below the header, or delete it"
    )


def _titles(lines: Sequence[str], header: Header) -> set[str]:
    """The lines above the first header. Raises ValueError where they could be the rows of a file that has none."""
    written = {
        index: line for index, line in enumerate(lines) if not (_NO_CONTENT.fullmatch(line) or _COMMENT.fullmatch(line))
    }
    for position, (index, line) in enumerate(written.items()):
        cells = dict(zip(header.cells, line.split(header.separator), strict=False))
        has_seed = cells.get("seed", "").strip().isdecimal()
        is_set_off = len(written) <= 2 and len(lines) - 1 not in written
        if has_seed or (position and not is_set_off and not _reads_as_a_title(line)):
            raise _title_or_prompt(index, lines)
    for index, line in written.items():
        logger.warning("line %d of the prompts, %s, is taken for a title", index + 1, parsing.shown(line))
    return set(written.values())


def _precedes_a_header(lines: Sequence[str], index: int) -> bool:
    return any(map(as_header, lines[index + 1 :]))


def _starts_a_table(line: str, found: Header, current: Header) -> bool:
    """Whether it is a header, and not a row that has the word "prompt" in a cell or between its commas."""
    cells = next(csv.reader([line], delimiter=found.separator, skipinitialspace=True))
    if not any(parsing.normal_key(cell.strip("*# ")) in NAMES["prompt"] for cell in cells):
        return False
    if found.known > 1 or len(found.named) == 1:
        return True
    if found.separator != current.separator and len(current.named) > 1:
        return current.separator not in line
    if len(found.cells) != len(current.cells):
        return all(len(name.split("_")) <= 2 for name in found.named)
    return found.cells[current.prompt_column] in KNOWN | _NUMBERING | set(current.cells)


def _read_row(lines: Sequence[str], index: int, header: Header) -> tuple[list[str], int]:
    """The cells of the row that starts at a line, and the number of lines that it takes."""
    # Below a lone name, cells to its right mean that it was a title, or that a prompt was split at a comma.
    width = len(header.cells) if len(header.named) > 1 else header.prompt_column + 1
    rest = (lines[each] + "\n" for each in range(index, len(lines)))
    reader = csv.reader(rest, delimiter=header.separator, skipinitialspace=True, strict=True)
    try:
        row = next(reader)
        if any(cell.strip() for cell in row[width:]):
            raise csv.Error("more cells than the header has")
    except csv.Error as error:
        raise InputError(
            f"line {index + reader.line_num}: {error}; name every column, put double quotes around a prompt that "
            f"has {header.separator!r} in it, and double any quotes inside"
        ) from None
    return row, reader.line_num
