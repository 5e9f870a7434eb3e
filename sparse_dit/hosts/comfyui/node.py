"""The node as ComfyUI shows it: its inputs, and where its report goes."""

import dataclasses
import logging
from functools import partial
from typing import Any

import comfyui_version
from comfy_api.latest import ComfyExtension, io
from server import PromptServer

from sparse_dit.config import SparseConfig, config_names, make_config
from sparse_dit.hosts.comfyui.sampling import patched

OLDEST_COMFYUI = (0, 19, 3)
"""Earlier ones may not number their blocks, and may put HunyuanVideo's text after its video."""
SETTINGS = (
    "sparsity",
    "skip_steps",
    "max_error",
    "dense_steps",
    "dense_layers",
    "sink_frames",
    "precision",
    "min_tokens",
    "method",
)
"""A saved workflow holds their values by position, so a new one goes at the end."""

_CONFIG_TIP = (
    "For 30 steps or more: faithful, balanced or draft, from closest to fastest. They also skip whole steps. "
    "For any number of steps: default, fast or turbo. For a 4-step to 8-step model or LoRA: few_step."
)
_LOG = logging.getLogger(__name__)


class SparseDiT(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        helps = {setting.name: setting.metadata["help"] for setting in dataclasses.fields(SparseConfig)}
        tips = {
            name: f"{helps[name][0].upper()}{helps[name][1:]}. Empty keeps the config's value." for name in SETTINGS
        }
        return io.Schema(
            node_id="SparseDiT",
            display_name="Sparse DiT",
            category="advanced/model",
            description="Samples faster, with sparse attention and by forecasting some steps. Needs no training.",
            inputs=[
                io.Model.Input("model", tooltip="Wan, HunyuanVideo, LTX, Flux or Qwen-Image. Others run as stock."),
                io.Combo.Input("config", options=config_names(), default="default", tooltip=_CONFIG_TIP),
                *(io.String.Input(name, default="", optional=True, tooltip=tip) for name, tip in tips.items()),
            ],
            outputs=[io.Model.Output()],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(cls, model: Any, config: str, **settings: Any) -> Any:
        if tuple(map(int, comfyui_version.__version__.split(".")[:3])) < OLDEST_COMFYUI:
            needed = ".".join(map(str, OLDEST_COMFYUI))
            raise RuntimeError(
                f"Sparse DiT needs ComfyUI {needed} or later, not {comfyui_version.__version__}: update it"
            )
        given = {name: value for name, value in settings.items() if str(value).strip()}
        return io.NodeOutput(patched(model, make_config(config, **given), partial(_show, cls.hidden.unique_id)))


class Extension(ComfyExtension):
    async def get_node_list(self) -> list[type]:
        return [SparseDiT]


def _show(node_id: str, text: str) -> None:
    """In the log, and on the node. A script that uses ComfyUI as a library has no server."""
    _LOG.info("Sparse DiT: %s", text)
    if server := getattr(PromptServer, "instance", None):
        server.send_progress_text(text, node_id, server.client_id)
