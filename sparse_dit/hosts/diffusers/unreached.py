"""Says why attached layers were not called, since they are then not sparse."""

from torch import nn

from sparse_dit.hosts.diffusers import skipping
from sparse_dit.hosts.diffusers.layer import Layer
from sparse_dit.runtime import reasons
from sparse_dit.runtime.route import skips_blocks
from sparse_dit.runtime.run import Run


def report_unreached(model: nn.Module, run: Run, layers: list[Layer]) -> None:
    config = run.config
    lost = [each for each in layers if not config.is_dense_layer(each.place.layer, each.place.layer_count or 0)]
    if not lost or not skips_blocks(config):
        return
    run.count_dense(reasons.NOT_CALLED, times=len(lost))
    if any("forward" in vars(each.module) and not _is_hooked(each.module) for each in lost):
        cause = "another tool has given the attention modules a `forward` that does not call their processors"
    elif skipping.has_other_forward(model) and not _is_hooked(model):
        cause = "another tool has replaced the transformer's `forward`, as with an exported graph"
    else:
        cause = "the transformer skipped them, or another tool computes their attention in its own way"
    names = listed([str(layer.place.module) for layer in lost])
    run.explain(f"the attached layers {names} were not called, so they are not sparse: {cause}")


def _is_hooked(module: nn.Module) -> bool:
    """diffusers' and accelerate's hooks replace `forward` too, but call the one that they replaced."""
    return bool(getattr(vars(module).get("_diffusers_hook"), "hooks", None)) or "_hf_hook" in vars(module)


def listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
