"""Training-free sparse attention for diffusion transformers.

    pipe.set_attn_processor(SparseAttnProcessor(sparsity=0.7))

The exports load on first use, because importing torch and diffusers takes seconds.
"""

import importlib
from typing import TYPE_CHECKING, Any

from sparse_dit.pipelines.import_hook import add_pipeline_method

if TYPE_CHECKING:
    from sparse_dit.api import block_sparse_attention, sparse_attention
    from sparse_dit.config import SparseConfig
    from sparse_dit.pipelines.processor import SparseAttnProcessor

__version__ = "0.1.0"

__all__ = ["SparseAttnProcessor", "SparseConfig", "block_sparse_attention", "sparse_attention"]

_HOMES = {
    "SparseAttnProcessor": "pipelines.processor",
    "SparseConfig": "config",
    "block_sparse_attention": "api",
    "compare": "tools.accuracy.compare",
    "register_model": "pipelines.families",
    "sparse_attention": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


add_pipeline_method()
