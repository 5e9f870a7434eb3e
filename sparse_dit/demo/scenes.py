"""The demo model's training clips: one outlined shape moving over a random texture, drawn in batches on any device.

A scene is a row of four indices, one into each slot of the vocabulary. It fixes the look and, up to a small random
offset and size, the path. The texture is new every time and persists through the clip, so a model can only keep it
steady by attending across frames. Lengths are in half frame heights, with y pointing down.
"""

import math

import torch
import torch.nn.functional as F

from sparse_dit.demo.vocabulary import VOCABULARY

_COLOURS = {
    "red": (0.92, 0.12, 0.12),
    "yellow": (1.0, 0.86, 0.1),
    "green": (0.15, 0.85, 0.25),
    "blue": (0.13, 0.3, 0.98),
    "purple": (0.66, 0.2, 0.88),
    "white": (0.97, 0.97, 0.97),
}
# The darkest and the lightest colour of each texture.
_PALETTES = {
    "grass": ((0.04, 0.2, 0.06), (0.5, 0.72, 0.24)),
    "water": ((0.02, 0.2, 0.4), (0.42, 0.78, 0.86)),
    "sand": ((0.55, 0.38, 0.2), (0.95, 0.84, 0.6)),
    "clouds": ((0.3, 0.54, 0.88), (0.97, 0.97, 1.0)),
    "bricks": ((0.16, 0.12, 0.12), (0.8, 0.46, 0.32)),
}
_RADIUS = 0.4
_OUTLINE = 0.04
_SHADOW_OFFSET = 0.07


def random_scenes(count: int, device: torch.device) -> torch.Tensor:
    """`[count, 4]` indices: colour, shape, motion and background."""
    return torch.stack([torch.randint(len(words), (count,), device=device) for words in VOCABULARY.values()], dim=1)


def render(scenes: torch.Tensor, frames: int, height: int, width: int) -> torch.Tensor:
    """Draw `[batch, 4]` scenes as `[batch, 3, frames, height, width]` float32 clips in [-1, 1]."""
    colour, shape, motion, background = scenes.unbind(1)
    batch, device, aspect = len(scenes), scenes.device, width / height
    time = torch.linspace(-1, 1, frames, device=device).view(1, -1, 1, 1)
    y = torch.linspace(-1, 1, height, device=device).view(1, 1, -1, 1)
    x = torch.linspace(-aspect, aspect, width, device=device).view(1, 1, 1, -1)

    palettes = torch.tensor([_PALETTES[word] for word in VOCABULARY["background"]], device=device)
    dark, light = palettes[background][..., None, None, None].unbind(1)
    brightness = _pick(_textures(batch, time, y, x), "background", background)
    clip = torch.lerp(dark, light, brightness.clamp(0, 1)[:, None])

    shift_x, shift_y, growth = torch.rand(3, batch, 1, 1, 1, device=device) * 2 - 1
    paths = _paths(time, aspect)
    centre_x = _pick({word: path[0] for word, path in paths.items()}, "motion", motion) + 0.07 * shift_x
    centre_y = _pick({word: path[1] for word, path in paths.items()}, "motion", motion) + 0.07 * shift_y
    radius = _RADIUS * (1 + 0.08 * growth)

    def distance(offset: float) -> torch.Tensor:
        outlines = _distances((x - centre_x - offset) / radius, (y - centre_y - offset) / radius)
        return (_pick(outlines, "shape", shape) * radius)[:, None]

    edge, softness = distance(0), 3 / height
    clip = clip * (1 - 0.4 * _inside(distance(_SHADOW_OFFSET), 0.12))
    paint = torch.tensor([_COLOURS[word] for word in VOCABULARY["colour"]], device=device)[colour]
    lighting = 0.9 - 0.1 * ((x - centre_x + y - centre_y) / radius).clamp(-1, 1.5)
    body = paint[..., None, None, None] * lighting[:, None]
    body = torch.lerp(0.15 * body, body, _inside(edge + _OUTLINE, softness))
    return torch.lerp(clip, body, _inside(edge, softness)) * 2 - 1


def _pick(options: dict[str, torch.Tensor], slot: str, index: torch.Tensor) -> torch.Tensor:
    """Each clip's own option. Computing all of them costs less than asking the device which are needed."""
    first, *others = VOCABULARY[slot]
    picked = options[first]
    for number, word in enumerate(others, start=1):
        picked = torch.where(index.view(-1, 1, 1, 1) == number, options[word], picked)
    return picked


def _inside(distance: torch.Tensor, softness: float) -> torch.Tensor:
    return (0.5 - distance / softness).clamp(0, 1)


def _paths(time: torch.Tensor, aspect: float) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """The (x, y) of the centre as `time` goes from -1 to 1."""
    still, across, along = torch.zeros_like(time), 0.6 * aspect * time, 0.52 * time
    turn = 0.94 * math.pi * time
    return {
        "right": (across, still),
        "left": (-across, still),
        "up": (still, -along),
        "down": (still, along),
        "circling": (0.45 * aspect * turn.cos(), 0.45 * turn.sin()),
        "bouncing": (across, 0.5 - 0.9 * (0.5 * math.pi * time).sin().abs()),
    }


def _distances(x: torch.Tensor, y: torch.Tensor) -> dict[str, torch.Tensor]:
    """Signed distance to each outline of radius about 1: negative inside."""
    reach, angle = torch.hypot(x, y), torch.atan2(x, -y)

    def pointed(points: int, tip: float, notch: float) -> torch.Tensor:
        half = math.pi / points
        folded = ((angle + half) % (2 * half) - half).abs()
        normal = math.atan2(tip - notch * math.cos(half), notch * math.sin(half))
        return reach * (folded - normal).cos() - tip * math.cos(normal)

    return {
        "ball": reach - 1,
        "square": torch.maximum(x.abs(), y.abs()) - 0.88,
        "triangle": pointed(3, tip=1.35, notch=0.675),
        "star": pointed(5, tip=1.35, notch=0.62),
        "ring": (reach - 0.78).abs() - 0.3,
    }


def _textures(batch: int, time: torch.Tensor, y: torch.Tensor, x: torch.Tensor) -> dict[str, torch.Tensor]:
    """The brightness of each background, roughly in [0, 1]."""

    def noise(rows: int, columns: int) -> torch.Tensor:
        coarse = torch.randn(batch, 1, rows, columns, device=x.device)
        return F.interpolate(coarse, size=(y.numel(), x.numel()), mode="bicubic")

    def billow() -> torch.Tensor:
        return noise(4, 4) + 0.55 * noise(8, 8) + 0.3 * noise(16, 18)

    course = (y + 1) * 4
    brick = x * 2 + 0.5 * course.floor()
    mortar = torch.minimum(0.5 - (course.frac() - 0.5).abs(), 2 * (0.5 - (brick % 1 - 0.5).abs()))
    tints = torch.rand(batch, 64, device=x.device)
    tint = tints[:, ((course.floor() * 7 + brick.floor()) % 64).long()[0]]
    return {
        "grass": 0.5 + 0.12 * noise(5, 6) + 0.2 * noise(12, 40),
        "water": 0.42 + 0.12 * noise(4, 4) + 0.2 * noise(22, 10) * time.cos() + 0.2 * noise(22, 10) * time.sin(),
        "sand": 0.55 + 0.25 * (16 * y + 8 * x + 2 * noise(5, 6)).sin() + 0.12 * noise(16, 20),
        "clouds": torch.sigmoid(2 * (billow() * (0.4 * time).cos() + billow() * (0.4 * time).sin()) - 0.5),
        "bricks": (0.45 + 0.45 * tint + 0.08 * noise(18, 22)) * (mortar / 0.14).clamp(0.15, 1),
    }
