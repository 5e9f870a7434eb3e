"""Where the video lies among the tokens, for each of ComfyUI's model classes that the node knows."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

Inputs = Mapping[str, Any]
"""The keywords of `apply_model`, which are the conditioning. The text is `c_crossattn`."""


class Tokens(NamedTuple):
    """The sequence that a pass's self-attention should see."""

    grid: tuple[int, ...]
    before: int = 0
    after: int = 0
    """Text and reference tokens on each side of the video. They stay exact."""
    cross: tuple[int, ...] = ()
    """The number of keys in each cross-attention call."""
    width: int | None = None
    """Heads x head size, in a model that has attention of another width too."""

    @property
    def length(self) -> int:
        return self.before + math.prod(self.grid) + self.after


class Family(NamedTuple):
    tokens: Callable[[Any, Tensor, Inputs], Tokens]
    """From the model, the noisy latents and the conditioning."""
    blocks: tuple[str, ...]
    """The model's lists of blocks, in the order that they run."""

    def layer_counts(self, model: Any) -> list[int]:
        return [len(getattr(model, name)) for name in self.blocks]


def _grid(latents: Tensor, patch: Sequence[int]) -> tuple[int, ...]:
    """(frames, height, width), of one frame for an image. ComfyUI pads a size up to whole patches."""
    sizes = (math.ceil(size / step) for size, step in zip(latents.shape[-len(patch) :], patch, strict=True))
    return (1, *sizes)[-3:]


def _patches(patch: Sequence[int], *latents: Tensor | None) -> int:
    return sum(math.prod(_grid(each, patch)) for each in latents if each is not None)


def _lengths(inputs: Inputs, *names: str) -> tuple[int, ...]:
    return tuple(inputs[name].shape[1] for name in names if inputs.get(name) is not None)


def _wan(model: Any, latents: Tensor, inputs: Inputs) -> Tokens:
    patch = model.patch_size
    before = 0 if model.ref_conv is None else _patches(patch[1:], inputs.get("reference_latent"))
    after = _patches(patch, inputs.get("time_dim_concat"), *(inputs.get("context_latents") or ()))
    return Tokens(_grid(latents, patch), before, after, _lengths(inputs, "c_crossattn", "clip_fea"))


def _hunyuan_video(model: Any, latents: Tensor, inputs: Inputs) -> Tokens:
    text = _lengths(inputs, "c_crossattn", "clip_fea") + (_lengths(inputs, "txt_byt5") if model.byt5_in else ())
    return Tokens(_grid(latents, model.patch_size), sum(text) + _patches(model.patch_size, inputs.get("ref_latent")))


def _image(model: Any, latents: Tensor, inputs: Inputs) -> Tokens:
    """Text, image, reference images. Qwen-Image's latents have an axis of frames, and Flux's have none."""
    patch = (1, model.patch_size, model.patch_size)[5 - latents.ndim :]
    references = _patches(patch, *(inputs.get("ref_latents") or ()))
    return Tokens(_grid(latents, patch), sum(_lengths(inputs, "c_crossattn")), references)


def _ltx(model: Any, latents: Tensor, inputs: Inputs) -> Tokens:
    # With sound, both latents come flattened into one, the video first.
    frames, height, width = (inputs.get("latent_shapes") or [latents.shape])[0][2:]
    guides = 0
    if (places := inputs.get("keyframe_idxs")) is not None:
        # Guides are the latents' last frames. The model drops those of their tokens that the mask marks as negative.
        frames -= places.shape[2] // (height * width)
        guides = int((inputs["denoise_mask"][0, :, frames:] >= 0).all(0).sum())
    return Tokens((frames, height, width), 0, guides, _lengths(inputs, "c_crossattn"), model.inner_dim)


_WAN, _LTX = Family(_wan, ("blocks",)), Family(_ltx, ("transformer_blocks",))

FAMILIES = {
    "WanModel": _WAN,
    "VaceWanModel": _WAN,
    "CameraWanModel": _WAN,
    "AnimateWanModel": _WAN,
    "HunyuanVideo": Family(_hunyuan_video, ("double_blocks", "single_blocks")),
    "LTXVModel": _LTX,
    "LTXAVModel": _LTX,
    "Flux": Family(_image, ("double_blocks", "single_blocks")),
    "QwenImageTransformer2DModel": Family(_image, ("transformer_blocks",)),
}
"""By the exact class, since a subclass may lay out its tokens in another way."""
