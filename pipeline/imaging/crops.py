"""Choosing the part of an image to keep."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..draws import Key, uniform
from ..kernels import inline, routine

_ATTEMPTS = 10


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


@inline
def centre_box(height: int, width: int, ratio: float) -> Box:
    """The central square whose side is `ratio` of the shorter side."""
    side = max(int(ratio * min(height, width)), 1)
    return Box((height - side) // 2, (width - side) // 2, side, side)


@routine
def random_box(height: int, width: int, scale: tuple[float, float], ratio: tuple[float, float], key: Key) -> Box:
    """A box with the distribution of torchvision's `RandomResizedCrop`."""
    for attempt in range(_ATTEMPTS):
        draw = 4 * attempt
        area = height * width * (scale[0] + (scale[1] - scale[0]) * uniform(key, draw))
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** uniform(key, draw + 1)
        box_width, box_height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < box_width <= width and 0 < box_height <= height:
            top = int(uniform(key, draw + 2) * (height - box_height + 1))
            return Box(top, int(uniform(key, draw + 3) * (width - box_width + 1)), box_height, box_width)
    box_height = max(round(min(width / ratio[0], height)), 1)
    box_width = max(round(min(height * ratio[1], width)), 1)
    return Box((height - box_height) // 2, (width - box_width) // 2, box_height, box_width)
