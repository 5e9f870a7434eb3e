"""Short digests, by which a result, or a file that we wrote, is recognised later."""

from __future__ import annotations

import hashlib
import json
import os
from typing import Any


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def file_digest(path: str | os.PathLike[str]) -> str:
    contents = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            contents.update(chunk)
    return contents.hexdigest()[:12]
