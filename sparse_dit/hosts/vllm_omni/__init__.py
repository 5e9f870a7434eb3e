"""The vLLM-Omni plug-in. Every process of the server imports this module, so it imports nothing heavy."""

import os

VARIABLE = "SPARSE_DIT_CONFIG"
"""Names a config or a YAML file, or several with commas between them. The server's workers inherit it."""


def register() -> None:
    """The entry point. It does nothing until a config is named."""
    if names := os.environ.get(VARIABLE, "").strip():
        from sparse_dit.hosts.vllm_omni.loading import attach_to_each_pipeline, named_config

        attach_to_each_pipeline(named_config(VARIABLE, names))
