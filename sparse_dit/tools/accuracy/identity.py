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

_MODEL_FILES = (".safetensors", ".bin", "config.json", "model_index.json")
_METHOD_FOLDERS = ("core", "backends", "methods", "runtime", "api", "pipelines")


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


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def file_digest(path: str | os.PathLike[str]) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:12]


@functools.cache
def method_digest() -> str:
    """Of the code that decides a sparse clip. A number that had to be raised by hand would be forgotten."""
    package = Path(__file__).parents[2]
    return digest([file_digest(path) for name in _METHOD_FOLDERS for path in sorted((package / name).rglob("*.py"))])


def config_key(config: SparseConfig) -> str:
    return digest([config.to_dict(), method_digest()])


def machine_conditions(environment: dict[str, Any]) -> dict[str, Any]:
    """Our own version is left out: it changes no dense clip, and `config_key` covers the sparse ones.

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
