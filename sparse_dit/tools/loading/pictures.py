"""The pictures and videos that a pipeline is given."""

from __future__ import annotations

import os
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageOps

from sparse_dit.text.errors import InputError

_SIZE_STEP = 32


def load_image(path: str) -> Image.Image:
    """In RGB and upright, as a viewer shows it; what is transparent becomes white."""
    try:
        with Image.open(path) as file:
            image, kind = ImageOps.exif_transpose(file), file.format
    except FileNotFoundError:
        raise InputError(f"there is no file {path!r}; give the path of a picture") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read {path!r} as a picture ({error}); give a PNG or JPEG file") from None
    # Pillow would clip deep grey at 255 instead of scaling it. It opens a 16-bit PGM as 32-bit integers.
    if image.mode.startswith("I;16") or (image.mode == "I" and kind in ("PPM", "PNG")):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F", "LAB"):
        raise InputError(f"{path} is a 32-bit or Lab picture, which has no one way to be shown; save it as PNG or JPEG")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def load_video(path: str) -> list[Image.Image]:
    from diffusers.utils import load_video as read_frames

    # Checked here, because diffusers would download a URL that a config file named.
    if not os.path.isfile(path):
        raise InputError(f"there is no file {path!r}; give the path of a video")
    try:
        return [frame.convert("RGB") for frame in read_frames(os.path.abspath(path))]
    except (OSError, ValueError, TypeError):
        raise InputError(f"cannot read {path!r} as a video; give an MP4 or GIF file") from None


def size_by_short_side(image: Image.Image, short: int, most: Mapping[str, int], step: int) -> dict[str, int]:
    """The picture's proportions with a short side of `short`, as far as `most` allows each side."""
    scale = short / min(image.size) / step
    return {side: min(round(getattr(image, side) * scale), most[side] // step) * step for side in ("height", "width")}


def size_like(image: Image.Image, area: int) -> dict[str, int]:
    """The picture's proportions at the model's usual number of pixels; pipelines would stretch it otherwise."""
    scale = (area / (image.height * image.width)) ** 0.5 / _SIZE_STEP
    return {side: max(1, round(getattr(image, side) * scale)) * _SIZE_STEP for side in ("height", "width")}
