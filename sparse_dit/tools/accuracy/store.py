"""A sweep's folder: the results so far, the dense clips that they were compared with, and the clips to look at."""

from __future__ import annotations

import json
import logging
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from pydantic import ValidationError

from sparse_dit.config import SparseConfig
from sparse_dit.text.errors import InputError
from sparse_dit.text.files import atomic_path, read_text, write_atomic
from sparse_dit.tools.accuracy.identity import Case, clip_digest, config_key, fingerprint, method_digest
from sparse_dit.tools.accuracy.schema import Results
from sparse_dit.tools.output.digests import file_digest
from sparse_dit.tools.output.names import claim_free, set_aside
from sparse_dit.tools.output.video import Clip

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1

ELSEWHERE = "give another output folder"
_MOST_BYTES = 1 << 30
_TABLES = ("report.html", "results.csv", "layers.csv")


class Store:
    def __init__(self, folder: Path, conditions: dict[str, Any], environment: dict[str, Any]) -> None:
        self.folder, self.environment = folder, environment
        self.is_verified = True
        """Whether the saved dense clips are known to be this model's. If not, one is made again to see."""
        self.may_start_over = False
        """Whether the results make way if they prove to be another model's. Otherwise the folder is refused."""
        self.path = folder / "results.json"
        self._conditions = conditions
        self._loading: dict[str, str] = {}
        self.results = self._empty()
        if self.path.exists():
            self.results = self._resumed()
        self._recorded_reads = "read" in self.results
        """Earlier releases did not, so in their folders a file that is not on record shows no change."""

    def _empty(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "command": "accuracy",
            "environment": self.environment,
            "conditions": self._conditions,
            "method": method_digest(),
            "baseline": None,
            "dense": {},
            "floor": {},
            "sparse": {},
            "summary": None,
        }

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
            f"{key} was {_shown(before.get(key))} and is {_shown(now.get(key))}"
            for key in dict.fromkeys([*now, *before])
            if before.get(key) != now.get(key) and key != "sparse-dit"
        ]
        if changes:
            raise InputError(f"{self.folder} holds another sweep ({'; '.join(changes)}); {ELSEWHERE}")
        self._conditions = before
        return saved

    def note_loading(self, code: str, has_setup: bool) -> None:
        """Doubt the saved clips if other `code` loaded their model, or a set-up, which can do anything, has a say."""
        self._loading, self.may_start_over = {"loading": code}, self.is_verified
        if self.results["dense"] and (has_setup or self.results.get("loading") != code):
            self.is_verified = False

    def note_reads(self, files: Iterable[Path]) -> None:
        """Record files that the clips depend on, and start over if they, or those recorded before, have changed."""
        before = self.results.get("read", {})
        now = {path: fingerprint(path) for path in sorted({*map(str, files), *before})}
        changed = [path for path in now if self._recorded_reads and before.get(path) != now[path]]
        if changed and self.results["dense"]:
            self.start_over(f"{changed[0]} has changed")
        self.results["read"] = now

    def start_over(self, why: str) -> None:
        """Move the sweep so far to a folder of its own, in which it still opens. The user's own files stay."""
        earlier = claim_free(self.folder / "earlier", Path.mkdir)
        dense = [f"dense/{key}.npz" for key in self.results["dense"]]
        clips = [clip["file"] for entry in self.results["sparse"].values() for clip in entry["clips"].values()]
        clips = [name for name in clips if Path(name).parent == Path("clips")]
        for name in ("results.json", "best.yaml", *_TABLES, *dense, *clips):
            if (self.folder / name).is_file():
                (earlier / name).parent.mkdir(exist_ok=True)
                (self.folder / name).rename(earlier / name)
        logger.warning("%s, so the clips are made again; the results so far are now in %s", why, earlier)
        self.results, self.is_verified = self._empty() | {"read": self.results.get("read", {})}, True

    def write(self, name: str, text: str) -> None:
        """Write a table or a page. What is there is replaced only if it is as this sweep left it."""
        path, written = self.folder / name, self.results.setdefault("written", {})
        if not path.is_file() or file_digest(path) != written.get(name):
            set_aside(path)
        write_atomic(path, text)
        written[name] = file_digest(path)
        self.save()

    def save(self) -> None:
        if self.is_verified:
            self.results |= {"conditions": self._conditions, **self._loading}
        if self.results.get("method") != method_digest():
            self._keep_earlier_method()
        write_atomic(self.path, json.dumps(self.results, indent=1, allow_nan=False) + "\n")

    def _keep_earlier_method(self) -> None:
        """Another release's sparse clips stay under their own keys, and so out of the tables. Keep its tables too."""
        for name in _TABLES:
            set_aside(self.folder / name)
        self.results["method"] = method_digest()

    def entry(self, config: SparseConfig) -> dict[str, Any]:
        """The config's results: `clips` and `layers`, each by the key of a case."""
        empty = {"config": config.to_dict(), "clips": {}, "layers": {}}
        return self.results["sparse"].setdefault(config_key(config), empty)

    def keep_dense(self, case: Case, clip: Clip, seconds: float) -> None:
        if case.key not in self.results["dense"]:
            set_aside(self._dense_path(case))
        arrays: dict[str, Any] = {"frames": clip.frames} | ({} if clip.audio is None else {"audio": clip.audio})
        with atomic_path(self._dense_path(case)) as temporary:
            np.savez_compressed(temporary, **arrays)
        self.results["dense"][case.key] = {**case.described, "seconds": seconds, "digest": clip_digest(clip)}
        self.results["has_audio"] = clip.audio is not None
        self.save()

    def dense(self, case: Case) -> np.ndarray | None:
        """The exact frames of the case's dense clip, or None if they are gone."""
        return self._dense_array(case, "frames")

    def dense_clip(self, case: Case) -> Clip | None:
        """Its frames and its sound, or None if it has to be made. It is only compared, so it has no frame rate."""
        frames, audio = self.dense(case), self._dense_array(case, "audio")
        if frames is None or (audio is None and self.results.get("has_audio")):
            return None
        clip = Clip(frames, 0, audio)
        return clip if self.results["dense"][case.key].get("digest") in (None, clip_digest(clip)) else None

    def can_recognise(self, case: Case) -> bool:
        return bool(self.results["dense"].get(case.key, {}).get("digest")) or self.dense(case) is not None

    def recognises(self, case: Case, clip: Clip) -> bool:
        """Whether `clip` is the case's dense clip, by its digest. Earlier releases kept only the frames."""
        if saved := self.results["dense"][case.key].get("digest"):
            return saved == clip_digest(clip)
        frames = self.dense(case)
        return frames is not None and np.array_equal(clip.frames, frames)

    def _dense_array(self, case: Case, name: str) -> np.ndarray | None:
        if case.key not in self.results["dense"]:
            return None
        try:
            with self._dense_path(case).open("rb") as file:
                return np.load(file)[name]
        except (FileNotFoundError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error):
            return None

    def _dense_path(self, case: Case) -> Path:
        return self.folder / "dense" / f"{case.key}.npz"


def _shown(condition: Any) -> str:
    return "not set" if condition is None else str(condition)


@contextmanager
def open_store(folder: Path, conditions: dict[str, Any], environment: dict[str, Any]) -> Iterator[Store]:
    """Start or resume the sweep in `folder`, which no other process may use meanwhile."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"the output {folder} is a file; give a folder")
    for inner in (folder / "dense", folder / "clips"):
        if inner.is_file():
            raise InputError(f"{inner} is a file, where a sweep keeps a folder; move it, or {ELSEWHERE}")
    folder.mkdir(parents=True, exist_ok=True)
    # Ours is empty, and taking the lock would empty another.
    if (folder / ".lock").is_file() and (folder / ".lock").stat().st_size:
        set_aside(folder / ".lock")
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"another sweep is running in {folder}; wait for it, or {ELSEWHERE}") from None
    with lock:
        yield Store(folder, conditions, environment)
