"""What tells one result from another. A saved result is reused only while all of it is unchanged."""

from __future__ import annotations

import functools
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download

from sparse_dit.config import SparseConfig
from sparse_dit.demo.pipeline import WEIGHTS
from sparse_dit.tools.loading.arguments import named_files
from sparse_dit.tools.loading.checkpoints import Plan
from sparse_dit.tools.output.digests import digest, file_digest
from sparse_dit.tools.output.video import Clip

_MODEL_FILES = (".safetensors", ".bin", "config.json", "model_index.json")
_PACKAGE = Path(__file__).parents[2]
_NOT_THE_METHOD = ("cli", "tools", "demo", "text")
_LOADING = ("tools/loading", "tools/families", "demo")
_MOST_READ_BYTES = 1 << 26


class Case(NamedTuple):
    """One clip of a sweep."""

    prompt: str
    seed: int
    image: str | None = None
    """The name of its own picture, for the report."""
    inputs: str | None = None
    """A digest of what else it alone is given: pictures, a negative prompt."""

    @property
    def key(self) -> str:
        return digest([self.prompt, self.seed, *filter(None, [self.inputs])])

    @property
    def described(self) -> dict[str, Any]:
        return {"prompt": self.prompt, "seed": self.seed, **({"image": self.image} if self.image else {})}


def fingerprint(path: str | os.PathLike[str]) -> str | None:
    """Of a file's contents, or of its size and time where reading it would take long. None if it is gone."""
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    return file_digest(path) if status.st_size < _MOST_READ_BYTES else digest([status.st_size, status.st_mtime_ns])


def clip_digest(clip: Clip) -> str:
    arrays = [clip.frames] if clip.audio is None else [clip.frames, clip.audio]
    return digest([[array.shape, hashlib.sha256(array.tobytes()).hexdigest()] for array in arrays])


@functools.cache
def method_digest() -> str:
    """Of the code that decides a sparse clip. A number that had to be raised by hand would be forgotten."""
    files = (path for path in _PACKAGE.rglob("*.py") if path.relative_to(_PACKAGE).parts[0] not in _NOT_THE_METHOD)
    return digest([file_digest(path) for path in sorted(files)])


@functools.cache
def loading_digest() -> str:
    """Of the code that loads and calls a model for the commands, and so has a say in a dense clip."""
    return digest([file_digest(path) for name in _LOADING for path in sorted((_PACKAGE / name).rglob("*.py"))])


def other_model_files(plan: Plan) -> list[Path]:
    """What a model's parts hold beside the weights and configurations of `model_conditions`: a tokenizer, above all."""
    folder = Path(plan.request.model or WEIGHTS).absolute()
    if not (folder / "model_index.json").is_file():
        return []
    parts = [folder / part for part in json.loads((folder / "model_index.json").read_bytes())]
    paths = (path for part in parts if part.is_dir() for path in part.iterdir())
    return [path for path in paths if path.is_file() and not path.name.endswith(_MODEL_FILES) and path.name[0] != "."]


def config_key(config: SparseConfig) -> str:
    return digest([config.to_dict(), method_digest()])


def machine_conditions(environment: dict[str, Any]) -> dict[str, Any]:
    """Our own version is left out: `loading_digest` and `method_digest` cover our code.

    So is llvmlite's, which changes no clip at all.
    """
    versions = environment["versions"]
    return {
        "device": environment["device_name"],
        "cpu_threads": environment["cpu_threads"] if environment["device"] == "cpu" else None,
        **{name: version for name, version in versions.items() if name not in ("sparse-dit", "llvmlite")},
    }


def model_conditions(plan: Plan, shared: dict[str, Any]) -> dict[str, Any]:
    """All that decides a dense clip, apart from the case and the machine. `shared` is the request of all the cases."""
    request, folder = plan.request, WEIGHTS if plan.request.model is None else Path(plan.request.model)
    own, linked = _model_files(folder) if folder.is_dir() else ([], [])
    pictures = {name: shared.get(name) for name in ("image", "last_image")}
    return {
        **{key: value for key, value in shared.items() if key not in ("prompt", "seed")},
        "model": "demo" if request.model is None else str(folder.resolve()) if folder.is_dir() else request.model,
        "offload": request.offload,
        "compile": request.compile or None,
        # An upgrade installs the demo model afresh, which changes its files' times.
        "model_files": digest(own if request.model else [file_digest(folder / name) for name, _, _ in own]),
        "weights_elsewhere": (digest(linked) if linked else None) if folder.is_dir() else _revision(str(folder)),
        **{f"{name}_contents": path and file_digest(path) for name, path in pictures.items()},
        "lora_contents": [file_digest(lora.file) for lora in plan.loras] or None,
        "setup_contents": plan.setup and file_digest(plan.setup.file),
        "call_contents": [file_digest(path) for path in named_files(request).values()] or None,
    }


def _model_files(folder: Path) -> tuple[list[Any], list[Any]]:
    """The name, size and time of the folder's own files, and of those in folders that it links to."""

    def files(follow_links: bool) -> Iterator[Path]:
        for parent, _, names in os.walk(folder, followlinks=follow_links):
            yield from (Path(parent, name) for name in names if name.endswith(_MODEL_FILES))

    own = set(files(False))
    linked = {path.resolve() for path in set(files(True)) - own}
    return (
        [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(own)],
        [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(linked)],
    )


def _revision(hub_id: str) -> str:
    """The commit that the id stands for now. The hub's cache names a model's folder after it."""
    return Path(hf_hub_download(hub_id, "model_index.json")).parent.name
