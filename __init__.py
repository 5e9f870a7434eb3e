"""Makes a clone of this repository in ComfyUI's `custom_nodes` folder a custom node, with nothing to install."""

import importlib.util
import sys
from pathlib import Path
from typing import Any


def comfy_entrypoint() -> Any:
    # By its path, since adding this folder to sys.path would offer its other folders to every node as packages.
    if "sparse_dit" not in sys.modules:
        spec = importlib.util.spec_from_file_location("sparse_dit", Path(__file__).parent / "sparse_dit/__init__.py")
        sys.modules["sparse_dit"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sparse_dit"])
    from sparse_dit.hosts.comfyui.node import Extension

    return Extension()
