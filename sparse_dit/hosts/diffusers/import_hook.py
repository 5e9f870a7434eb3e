"""Adds `set_attn_processor` to diffusers' pipelines, without importing diffusers."""

import importlib.abc
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PIPELINE_CLASSES = {
    "diffusers.pipelines.pipeline_utils": "DiffusionPipeline",
    "diffusers.modular_pipelines.modular_pipeline": "ModularPipeline",
}


def set_attn_processor(self: Any, processor: Any) -> None:
    """Attach `processor`, such as a `sparse_dit.SparseAttnProcessor`, to this pipeline's denoisers."""
    if isinstance(processor, type) or not hasattr(processor, "attach"):
        raise TypeError(
            f"pipe.set_attn_processor takes an instance such as SparseAttnProcessor(sparsity=0.7), got {processor!r}. "
            "To remove it, call its detach(); a diffusers processor goes to pipe.transformer.set_attn_processor"
        )
    processor.attach(self)


def add_pipeline_method() -> None:
    """Add the method to each pipeline base class: now if it is loaded, otherwise as soon as it is."""
    for name in PIPELINE_CLASSES:
        if name in sys.modules:
            _extend(sys.modules[name])
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def _extend(module: ModuleType) -> None:
    base = getattr(module, PIPELINE_CLASSES[module.__name__], None)
    if base is not None and not hasattr(base, "set_attn_processor"):
        base.set_attn_processor = set_attn_processor


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in PIPELINE_CLASSES or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None and spec.loader is not None:
                spec.loader = _Loader(spec, spec.loader)
                return spec
        return None


class _Loader(importlib.abc.Loader):
    def __init__(self, spec: ModuleSpec, loader: importlib.abc.Loader) -> None:
        self._spec, self._loader = spec, loader

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        # Tracebacks and `inspect` ask the module's loader for its source, so the real one goes back first.
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        _extend(module)
