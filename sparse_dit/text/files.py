"""Reading text as editors save it, and writing files so that an interruption never leaves half of one."""

from __future__ import annotations

import codecs
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sparse_dit.text.errors import InputError

MAX_TEXT_BYTES = 1 << 20

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str | os.PathLike[str], max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Return a UTF-8, UTF-16 or UTF-32 file's text, with no byte-order marks, plain spaces and "\\n" line ends.

    Raises ValueError for a file over `max_bytes` or in another encoding, which cannot be guessed safely.
    """
    with Path(path).expanduser().open("rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes:,} bytes; is it the right file?")
    encoding = _encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise InputError(f"{path}, line {line}: not {encoding.upper()} text; save the file as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path} is not a text file; save it as UTF-8 text")
    # Joining two files with `cat` leaves a mark in the middle, and text copied from a web page has no-break spaces.
    text = text.replace("\ufeff", "").replace("\N{NO-BREAK SPACE}", " ")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    # UTF-16 without a mark: every ASCII character has a zero byte, always on the same side.
    even_zeros, odd_zeros = data[0::2].count(0), data[1::2].count(0)
    if max(even_zeros, odd_zeros) > len(data) // 4:
        return "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"
    return "utf-8"


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with `path`'s suffix, which replaces `path` once the block ends without an error.

    Missing folders are created. After an error `path` is as it was, and the temporary file is gone.
    """
    # Resolved, so that a symbolic link keeps pointing at the new contents.
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise InputError(f"{path} is a folder; give the name of a file")
    if target.exists() and not target.is_file():
        raise InputError(f"{path} is not a regular file; give the name of one")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".partial-{secrets.token_hex(6)}{Path(path).suffix}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            temporary.chmod(target.stat().st_mode)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomic(path: str | os.PathLike[str], contents: str | bytes) -> None:
    """Write bytes, or text as UTF-8, so that `path` holds either all of them or what it held before."""
    with atomic_path(path) as temporary:
        temporary.write_bytes(contents.encode() if isinstance(contents, str) else contents)
