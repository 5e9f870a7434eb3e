"""Finds another tool's step cache on a transformer. Two caches would each forecast from the other's forecasts."""

import re

from torch import nn

from sparse_dit.text.errors import InputError

_FLAGS = {
    "_is_cached": ("cache-dit's or ParaAttention's", "Call cache_dit.disable_cache(pipe), or load the model afresh"),
    "enable_teacache": ("TeaCache", "Set enable_teacache to False"),
    "enable_magcache": ("MagCache", "Set enable_magcache to False"),
}


def refuse_other_caches(model: nn.Module) -> None:
    if found := _other_cache(model):
        raise InputError(
            f"skip_steps cannot go with another step cache, and this transformer has {found[0]}. "
            f"{found[1]}, or set skip_steps=0"
        )


def _other_cache(model: nn.Module) -> tuple[str, str] | None:
    """Its name, and how to take it off."""
    for module in model.modules():
        for hook in getattr(vars(module).get("_diffusers_hook"), "hooks", {}).values():
            source, name = type(hook).__module__.rpartition(".")[2], type(hook).__name__
            # A cache of the text's keys and values changes no output.
            if re.search("cache|broadcast", f"{source} {name}".lower()) and "KV" not in name:
                if (config := getattr(model, "_cache_config", None)) is not None:
                    return type(config).__name__, "Call its disable_cache()"
                return f"the hook {name}", "Load the model without it"
    if getattr(model, "teacache", None) is not None:
        return "TeaCache", "Set its teacache to None"
    return next((found for flag, found in _FLAGS.items() if getattr(model, flag, None) is True), None)
