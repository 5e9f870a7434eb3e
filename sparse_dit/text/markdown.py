"""Text that was pasted from a chat or a README together with its code fence."""

from __future__ import annotations

import re

from sparse_dit.text.errors import InputError

# A quoted cell is matched too, so that a fence among its lines stays part of it.
_QUOTED_OR_FENCE = re.compile(
    r'(?<![^,;\t\n])"(?:[^"]|"")*"(?![^,;\t\n])'
    r"|^[ \t]*(?P<fence>`{3,}|~{3,})[ \t]*(?P<language>[\w+-]*)(?:[ \t]+\w+=.*)?[ \t,;]*$",
    re.MULTILINE,
)
_INTRODUCTION = re.compile(r"\s*(#+\s.*|.*:\W*)?\s*")


def unfenced(text: str) -> tuple[str, str]:
    """What the code fences hold, each line in its place, and the language that the first one names.

    A heading, or a line that ends in a colon, may stand outside them. Any other text there could be either a remark
    or data, and raises ValueError.
    """
    matches = [match for match in _QUOTED_OR_FENCE.finditer(text) if match["fence"]]
    fences, lines = {text.count("\n", 0, match.start()) for match in matches}, text.split("\n")
    # Where one of a pair was not copied, nothing shows which side is the inside.
    is_paired, is_inside = bool(fences) and len(fences) % 2 == 0, False
    for index, line in enumerate(lines):
        if index in fences:
            lines[index], is_inside = "", not is_inside
        elif is_paired and not is_inside:
            if not _INTRODUCTION.fullmatch(line):
                raise InputError(
                    f"line {index + 1}: {line.strip()[:40]!r} is outside the code fence; delete it, or move it inside"
                )
            lines[index] = ""
    return "\n".join(lines), matches[0]["language"].lower() if matches else ""
