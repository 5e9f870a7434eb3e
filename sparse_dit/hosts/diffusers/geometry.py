"""Where the video lies in a transformer's sequence, worked out from the arguments of its `forward`."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sparse_dit.core.layout import Grid
from sparse_dit.text.errors import InputError

Arguments = Mapping[str, Any]


class Geometry(NamedTuple):
    grid: Grid
    before: int = 0
    """Exact tokens in front of the video."""
    after: int | None = 0
    """Tokens behind it; None where their number varies from call to call."""
    starts: tuple[int, ...] = ()
    """The video's first token in each batch row, where that differs between rows. `before` is then the largest."""

    def fits(self, tokens: int) -> bool:
        rest = tokens - self.before - math.prod(self.grid)
        return rest >= 0 if self.after is None else rest == self.after


def patch_grid(size: tuple[int, ...], patch: tuple[int, ...]) -> Grid:
    frames, height, width = (length // step for length, step in zip(size, patch, strict=True))
    return frames, height, width


def text_tokens(arguments: Arguments) -> int:
    return arguments["encoder_hidden_states"].shape[1]


def packed_geometry(grid: Grid, tokens: int, before: int = 0) -> Geometry | None:
    """A video at the start of `tokens` packed latents, which follow `before` other tokens."""
    after = tokens - math.prod(grid)
    return Geometry(grid, before, after) if after >= 0 else None


def after_history(chunk: Geometry, patch: Grid, names: Sequence[str], arguments: Arguments) -> Geometry:
    """A chunk of a long video behind its earlier frames, which `names` hold at full, half and quarter resolution.

    The history is no part of the video: it is not denoised, so its tokens stay exact.
    """
    before = 0
    for level, name in enumerate(names):
        if arguments.get(name) is None or arguments.get(f"indices_{name}") is None:
            continue
        sizes = zip(arguments[name].shape[2:], patch, strict=True)
        # The coarse ones are padded to whole patches.
        before += math.prod(math.ceil(size / (step << level)) if level else size // step for size, step in sizes)
    return chunk._replace(before=before)


def last_raster(coordinates: Tensor) -> Grid | None:
    """The grid of the longest video in raster order that ends `coordinates`, [tokens, (time, row, column)].

    Condition frames in front of it are told apart by their time, which does not lead up to the video's first frame.
    """
    coordinates = coordinates.cpu().double()
    if len(coordinates) == 0:
        return None
    _, lengths = coordinates[:, 0].unique_consecutive(return_counts=True)
    rows, columns = (coordinates[-int(lengths[-1]) :, axis].unique() for axis in (1, 2))
    height, width = len(rows), len(columns)
    whole = len(coordinates) // (height * width)
    if whole == 0:
        return None
    time, row, column = coordinates[-whole * height * width :].view(whole, height, width, 3).unbind(-1)
    in_order = ((time == time[:, :1, :1]) & (row == rows[:, None]) & (column == columns)).flatten(1).all(1)
    in_order[:-1] &= time[:-1, 0, 0] < time[1:, 0, 0]
    frames = int(in_order.flip(0).cumprod(0).sum())
    return (frames, height, width) if frames else None


def first_raster(coordinates: Tensor) -> Grid | None:
    """The grid of the longest video in raster order that starts `coordinates`."""
    return last_raster(-coordinates.flip(0))


def located_by_user(locate: Callable[[Any, Arguments], Any], config: Any, arguments: Arguments) -> Geometry:
    found = locate(config, arguments)
    try:
        (frames, height, width), start = map(operator.index, found[0]), operator.index(found[1])
    except (TypeError, ValueError, IndexError):
        frames = height = width = start = 0
    if min(frames, height, width) < 1 or start < 0:
        raise InputError(f"locate returned {found!r}: return ((frames, height, width), video_start), in whole tokens")
    return Geometry((frames, height, width), start, after=None)


def wan(config: Any, arguments: Arguments) -> Geometry:
    return Geometry(patch_grid(arguments["hidden_states"].shape[2:], config.patch_size))


def wan_vace(config: Any, arguments: Arguments) -> Geometry:
    frames, height, width = wan(config, arguments).grid
    # Reference images are leading frames whose control holds their latents alone, then zeros.
    rest = arguments["control_hidden_states"][:, arguments["hidden_states"].shape[1] :]
    blank = (rest == 0).movedim(2, 0).flatten(1).all(1).tolist()
    references = 0 if all(blank) else blank.index(False) // config.patch_size[0]
    return Geometry((frames - references, height, width), before=references * height * width)


def wan_animate(config: Any, arguments: Arguments) -> Geometry:
    frames, height, width = wan(config, arguments).grid
    # The first frame is the character's reference picture.
    return Geometry((frames - 1, height, width), before=height * width)


def helios(config: Any, arguments: Arguments) -> Geometry:
    names = "latents_history_short", "latents_history_mid", "latents_history_long"
    return after_history(wan(config, arguments), config.patch_size, names, arguments)


def hunyuan(config: Any, arguments: Arguments) -> Geometry:
    patch = config.patch_size_t, config.patch_size, config.patch_size
    return Geometry(patch_grid(arguments["hidden_states"].shape[2:], patch), after=None)


def framepack(config: Any, arguments: Arguments) -> Geometry:
    names = "latents_clean", "latents_history_2x", "latents_history_4x"
    return after_history(hunyuan(config, arguments), (1, 2, 2), names, arguments)


def kandinsky(config: Any, arguments: Arguments) -> Geometry:
    return Geometry(patch_grid(arguments["hidden_states"].shape[1:4], config.patch_size))


def easyanimate(config: Any, arguments: Arguments) -> Geometry:
    second_text = arguments.get("encoder_hidden_states_t5")
    before = text_tokens(arguments) + (0 if second_text is None else second_text.shape[1])
    return Geometry(patch_grid(arguments["hidden_states"].shape[2:], (1, config.patch_size, config.patch_size)), before)


def cogvideox(config: Any, arguments: Arguments) -> Geometry:
    _, frames, _, height, width = arguments["hidden_states"].shape
    patch = getattr(config, "patch_size_t", None) or 1, config.patch_size, config.patch_size
    return Geometry(patch_grid((frames, height, width), patch), before=text_tokens(arguments))


def mochi(config: Any, arguments: Arguments) -> Geometry:
    patch = 1, config.patch_size, config.patch_size
    return Geometry(patch_grid(arguments["hidden_states"].shape[2:], patch), after=None)


def ltx(config: Any, arguments: Arguments) -> Geometry | None:
    tokens = arguments["hidden_states"].shape[1]
    if arguments.get("video_coords") is None:
        return packed_geometry((arguments["num_frames"], arguments["height"], arguments["width"]), tokens)
    # The condition pipeline puts its extra frames in front of the video. The long-video one puts them behind it, and
    # alone passes a size beside the coordinates, which settles a tie.
    coordinates = arguments["video_coords"][0].T.cpu()
    first, last = first_raster(coordinates), last_raster(coordinates)
    found = [first and packed_geometry(first, tokens), last and Geometry(last, before=tokens - math.prod(last))]
    found = found if arguments.get("num_frames") else found[::-1]
    return max(filter(None, found), key=lambda geometry: math.prod(geometry.grid), default=None)


def ltx2(config: Any, arguments: Arguments) -> Geometry | None:
    size = arguments.get("num_frames"), arguments.get("height"), arguments.get("width")
    grid: Grid | None
    if None in size:
        # Keyframes and references follow the video here, and their time does not lead on from its last frame.
        grid = first_raster(arguments["video_coords"][0, :, :, 0].T)
    else:
        grid = patch_grid(size, (config.patch_size_t, config.patch_size, config.patch_size))  # type: ignore[arg-type]
    return grid and packed_geometry(grid, arguments["hidden_states"].shape[1])


def minimax_h3(config: Any, arguments: Arguments) -> Geometry | None:
    positions, indices = arguments["position_ids"].cpu(), arguments["video_indices"].cpu()
    # Keyframes count as video too, and may lie elsewhere in the sequence.
    _, lengths = (indices.diff() == 1).unique_consecutive(return_counts=True)
    stop = int(indices[-1]) + 1
    grid = last_raster(positions[stop - int(lengths[-1]) - 1 : stop])
    return grid and Geometry(grid, before=stop - math.prod(grid), after=len(positions) - stop)


def flux(config: Any, arguments: Arguments) -> Geometry | None:
    ids = arguments["img_ids"].cpu()
    ids = ids[0] if ids.ndim == 3 else ids
    # The first coordinate numbers the images: 0 is the one being made, the others are references.
    own = (ids[:, 0] == 0).nonzero()
    if len(own) == 0:
        # VisualCloze numbers its rows of pictures from 1, and denoises them all. They may differ in size.
        grid = last_raster(ids[:, :3])
        whole = grid if grid and math.prod(grid) == len(ids) else (1, 1, len(ids))
        return Geometry(whole, text_tokens(arguments))
    stop = int(own[-1]) + 1
    grid = last_raster(ids[int(own[0]) : stop, :3])
    return grid and Geometry(grid, text_tokens(arguments) + stop - math.prod(grid), len(ids) - stop)


def qwen_image(config: Any, arguments: Arguments) -> Geometry | None:
    shapes = [arguments["img_shapes"]]
    while not isinstance(shapes[0][0], int):
        shapes = shapes[0]
    frames, height, width = shapes[0]
    # The layered model makes several pictures of one size, and only the last shape is a reference.
    frames *= max(len(shapes) - 1, 1) if getattr(config, "use_layer3d_rope", False) else 1
    return packed_geometry((frames, height, width), arguments["hidden_states"].shape[1], before=text_tokens(arguments))


def z_image(config: Any, arguments: Arguments) -> Geometry | None:
    patch = arguments["f_patch_size"], arguments["patch_size"], arguments["patch_size"]
    rows, is_edit = arguments["x"], isinstance(arguments["x"][0], list)
    grids = {patch_grid((row[-1] if is_edit else row).shape[1:], patch) for row in rows}
    if len(grids) > 1:
        return None
    if not is_edit:
        return Geometry(grids.pop(), after=None)
    # In an edit the captions and the references come first, each filled up to a multiple of 32 tokens.
    starts = []
    for (*references, _), captions in zip(rows, arguments["cap_feats"], strict=True):
        lengths = [1 if image is None else math.prod(patch_grid(image.shape[1:], patch)) for image in references]
        starts.append(sum(length + -length % 32 for length in [*map(len, captions), *lengths]))
    return Geometry(grids.pop(), max(starts), after=None, starts=tuple(starts))


def sd3(config: Any, arguments: Arguments) -> Geometry:
    size = 1, *arguments["hidden_states"].shape[2:]
    return Geometry(patch_grid(size, (1, config.patch_size, config.patch_size)), after=None)
