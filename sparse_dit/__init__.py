"""Training-free sparse attention for diffusion transformers.

    pipe.set_attn_processor(SparseAttnProcessor(sparsity=0.7))

The exports load on first use, because importing torch and diffusers takes seconds.
"""

import importlib
from typing import TYPE_CHECKING, Any

from sparse_dit.hosts.diffusers.import_hook import add_pipeline_method
from sparse_dit.migration import find_former_modules

if TYPE_CHECKING:
    from sparse_dit.api.attention import SparseAttention
    from sparse_dit.api.functions import block_sparse_attention, sparse_attention
    from sparse_dit.config import SparseConfig
    from sparse_dit.hosts.diffusers.families import register_model
    from sparse_dit.hosts.diffusers.processor import SparseAttnProcessor
    from sparse_dit.tools.accuracy.built_pipeline import compare

__version__ = "0.1.0"

__all__ = [
    "SparseAttention",
    "SparseAttnProcessor",
    "SparseConfig",
    "block_sparse_attention",
    "compare",
    "register_model",
    "sparse_attention",
]

_HOMES = {
    "SparseAttention": "api.attention",
    "SparseAttnProcessor": "hosts.diffusers.processor",
    "SparseConfig": "config",
    "block_sparse_attention": "api.functions",
    "compare": "tools.accuracy.built_pipeline",
    "register_model": "hosts.diffusers.families",
    "sparse_attention": "api.functions",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


add_pipeline_method()
find_former_modules()
