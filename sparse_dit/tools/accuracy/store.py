"""A sweep's folder: the results so far, the dense clips that they were compared with, and the clips to look at."""

from __future__ import annotations

import hashlib
import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from sparse_dit.config import SparseConfig
from sparse_dit.demo.pipeline import WEIGHTS
from sparse_dit.text.files import atomic_path, write_atomic
from sparse_dit.tools.loading.request import Request

FORMAT_VERSION = 1

_MODEL_FILES = (".safetensors", ".bin", "config.json", "model_index.json")
_ELSEWHERE = "give another --output folder"


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


class Case(NamedTuple):
    prompt: str
    seed: int

    @property
    def key(self) -> str:
        return digest(self)


def config_key(config: SparseConfig) -> str:
    return digest(config.to_dict())


def conditions(request: Request, environment: dict[str, Any]) -> dict[str, Any]:
    """All that decides a dense clip and its time, apart from the case. Results are reused only if it is unchanged."""
    generation = {key: value for key, value in request.to_dict().items() if key not in Case._fields}
    folder = WEIGHTS if request.model is None else Path(request.model)
    generation["model"] = (
        "demo" if request.model is None else str(folder.resolve()) if folder.is_dir() else request.model
    )
    files = sorted(path for path in folder.rglob("*") if path.name.endswith(_MODEL_FILES)) if folder.is_dir() else []
    return {
        **generation,
        "offload": request.offload,
        "model_files": digest([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]),
        "image_contents": request.image and hashlib.sha256(Path(request.image).read_bytes()).hexdigest()[:12],
        "device": environment["device_name"],
        "cpu_threads": environment["cpu_threads"] if environment["device"] == "cpu" else None,
        **environment["versions"],
    }


class Store:
    def __init__(self, folder: Path, conditions: dict[str, Any], environment: dict[str, Any]) -> None:
        self.folder = folder
        self.path = folder / "results.json"
        self.results: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "command": "accuracy",
            "environment": environment,
            "conditions": conditions,
            "baseline": None,
            "dense": {},
            "floor": {},
            "sparse": {},
            "summary": None,
        }
        if self.path.exists():
            self.results = self._resumed()

    def _resumed(self) -> dict[str, Any]:
        try:
            saved = json.loads(self.path.read_bytes())
        except ValueError:
            saved = None
        version = saved.get("format_version") if isinstance(saved, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ValueError(f"{self.path} has format {version}, from a later release; upgrade, or {_ELSEWHERE}")
        if version != FORMAT_VERSION or saved.get("command") != "accuracy" or not self.results.keys() <= saved.keys():
            raise ValueError(f"{self.path} is not a result of this command; move it, or {_ELSEWHERE}")
        changes = [
            f"{key} was {saved['conditions'].get(key)} and is {value}"
            for key, value in self.results["conditions"].items()
            if saved["conditions"].get(key) != value
        ]
        if changes:
            raise ValueError(f"{self.folder} holds another sweep ({'; '.join(changes)}); {_ELSEWHERE}")
        return saved

    def save(self) -> None:
        write_atomic(self.path, json.dumps(self.results, indent=1, allow_nan=False) + "\n")

    def entry(self, config: SparseConfig) -> dict[str, Any]:
        """The config's results: `clips` and `layers`, each by the key of a case."""
        empty = {"config": config.to_dict(), "clips": {}, "layers": {}}
        return self.results["sparse"].setdefault(config_key(config), empty)

    def keep_dense(self, case: Case, frames: np.ndarray, seconds: float) -> None:
        with atomic_path(self._dense_path(case)) as temporary:
            np.savez_compressed(temporary, frames=frames)
        self.results["dense"][case.key] = {**case._asdict(), "seconds": seconds}
        self.save()

    def dense(self, case: Case) -> np.ndarray | None:
        """The exact frames of the case's dense clip, or None if it has to be made."""
        if case.key not in self.results["dense"]:
            return None
        try:
            with self._dense_path(case).open("rb") as file:
                return np.load(file)["frames"]
        except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile, zlib.error):
            return None

    def _dense_path(self, case: Case) -> Path:
        return self.folder / "dense" / f"{case.key}.npz"


@contextmanager
def open_store(folder: Path, conditions: dict[str, Any], environment: dict[str, Any]) -> Iterator[Store]:
    """Start or resume the sweep in `folder`, which no other process may use meanwhile."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"--output: {folder} is a file; give a folder")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another sweep is running in {folder}; wait for it, or {_ELSEWHERE}") from None
    with lock:
        yield Store(folder, conditions, environment)
