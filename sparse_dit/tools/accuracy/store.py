"""A sweep's folder: the results so far, the dense clips that they were compared with, and the clips to look at."""

from __future__ import annotations

import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from pydantic import ValidationError

from sparse_dit.config import SparseConfig
from sparse_dit.text.errors import InputError
from sparse_dit.text.files import atomic_path, read_text, write_atomic
from sparse_dit.tools.accuracy.identity import Case, config_key, method_digest
from sparse_dit.tools.accuracy.schema import Results
from sparse_dit.tools.output.names import set_aside

FORMAT_VERSION = 1

ELSEWHERE = "give another output folder"
_MOST_BYTES = 1 << 30


class Store:
    def __init__(self, folder: Path, conditions: dict[str, Any], environment: dict[str, Any]) -> None:
        self.folder, self.environment = folder, environment
        self.is_verified = True
        """Whether the conditions show that the saved dense clips are this model's. If not, one is made again to see."""
        self.path = folder / "results.json"
        self.results: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "command": "accuracy",
            "environment": environment,
            "conditions": conditions,
            "method": method_digest(),
            "baseline": None,
            "dense": {},
            "floor": {},
            "sparse": {},
            "summary": None,
        }
        self._conditions = conditions
        if self.path.exists():
            self.results = self._resumed()

    def _resumed(self) -> dict[str, Any]:
        try:
            saved = json.loads(read_text(self.path, _MOST_BYTES))
        except (ValueError, RecursionError):
            saved = None
        version = saved.get("format_version") if isinstance(saved, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(f"{self.path} has format {version}, from a later release; upgrade, or {ELSEWHERE}")
        if version != FORMAT_VERSION or saved.get("command") != "accuracy":
            raise InputError(f"{self.path} is not a result of this command, or is damaged; move it, or {ELSEWHERE}")
        try:
            Results.model_validate(saved)
            json.dumps(saved, allow_nan=False)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise InputError(f"{self.path} is damaged at {place} ({first['msg']}); mend it, or {ELSEWHERE}") from None
        except ValueError:
            raise InputError(f"{self.path} holds a NaN or an infinity; mend it, or {ELSEWHERE}") from None
        before, now = saved["conditions"], self.results["conditions"]
        # The first release saw no weights behind a link or a hub id, and knew the demo's by the time of their install.
        weights = {key: now.get(key) for key in ("model_files", "weights_elsewhere")}
        if "method" not in saved and any(before.get(key) != value for key, value in weights.items()):
            before, self.is_verified = before | weights, not saved["dense"]
        changes = [
            f"{key} was {before.get(key)} and is {now.get(key)}"
            for key in dict.fromkeys([*now, *before])
            if before.get(key) != now.get(key) and key != "sparse-dit"
        ]
        if changes:
            raise InputError(f"{self.folder} holds another sweep ({'; '.join(changes)}); {ELSEWHERE}")
        self._conditions = before
        return saved

    def save(self) -> None:
        if self.is_verified:
            self.results["conditions"] = self._conditions
        if self.results.get("method") != method_digest():
            self._keep_earlier_method()
        write_atomic(self.path, json.dumps(self.results, indent=1, allow_nan=False) + "\n")

    def _keep_earlier_method(self) -> None:
        """Another release's sparse clips stay under their own keys, and so out of the tables. Keep its tables too."""
        for name in ("report.html", "results.csv", "layers.csv"):
            set_aside(self.folder / name)
        self.results["method"] = method_digest()

    def entry(self, config: SparseConfig) -> dict[str, Any]:
        """The config's results: `clips` and `layers`, each by the key of a case."""
        empty = {"config": config.to_dict(), "clips": {}, "layers": {}}
        return self.results["sparse"].setdefault(config_key(config), empty)

    def keep_dense(self, case: Case, frames: np.ndarray, seconds: float) -> None:
        with atomic_path(self._dense_path(case)) as temporary:
            np.savez_compressed(temporary, frames=frames)
        self.results["dense"][case.key] = {**case.described, "seconds": seconds}
        self.save()

    def dense(self, case: Case) -> np.ndarray | None:
        """The exact frames of the case's dense clip, or None if it has to be made."""
        if case.key not in self.results["dense"]:
            return None
        try:
            with self._dense_path(case).open("rb") as file:
                return np.load(file)["frames"]
        except (FileNotFoundError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error):
            return None

    def _dense_path(self, case: Case) -> Path:
        return self.folder / "dense" / f"{case.key}.npz"


@contextmanager
def open_store(folder: Path, conditions: dict[str, Any], environment: dict[str, Any]) -> Iterator[Store]:
    """Start or resume the sweep in `folder`, which no other process may use meanwhile."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"the output {folder} is a file; give a folder")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"another sweep is running in {folder}; wait for it, or {ELSEWHERE}") from None
    with lock:
        yield Store(folder, conditions, environment)
