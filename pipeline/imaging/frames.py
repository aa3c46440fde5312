"""The geometry of a resizing move: which box of the image is kept, and where it lands on the output.

Image, mask and box decoders all call `placement_of` with the same random key, which keeps their results aligned.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ..jit.draws import Key, uniform
from ..jit.kernels import inline, routine
from ..moves import CENTRE, CHOSEN, LETTERBOX, RANDOM, SHORTER_SIDE
from ..simd.span import span_at
from ..sizes import FRAME
from .filters import Axis

# torchvision draws this many boxes before it falls back to a central one.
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
    box_height = max(round(min(width / ratio[0], float(height))), 1)
    box_width = max(round(min(height * ratio[1], float(width))), 1)
    return Box((height - box_height) // 2, (width - box_width) // 2, box_height, box_width)


class Stretch(NamedTuple):
    """Along one axis, the `extent` source pixels from `low` on become `size` output pixels from `offset` on.

    The output pixels may leave a border on the output, or reach past its edge and be cut off.
    """

    low: int
    extent: int
    size: int
    offset: int


@routine
def frame_of(move: Any, height: int, width: int, key: Key) -> tuple[Stretch, Stretch]:
    """Return the vertical and the horizontal `Stretch` that `move` gives an image of this size."""
    rows, columns, zoom = move.height, move.width, move.zoom
    if zoom > 1:
        height, width, rows, columns = height // zoom, width // zoom, rows // zoom, columns // zoom
    box, out_height, out_width = Box(0, 0, height, width), rows, columns
    if move.kind == RANDOM:
        box = random_box(height, width, (move.scale[0], move.scale[1]), (move.ratio[0], move.ratio[1]), key)
    elif move.kind == CENTRE:
        box = centre_box(height, width, move.scale[0])
    elif move.kind == LETTERBOX:
        factor = min(rows / height, columns / width)
        out_height, out_width = max(round(height * factor), 1), max(round(width * factor), 1)
    elif move.kind == SHORTER_SIDE:
        shorter = min(height, width)
        out_height, out_width = move.shorter_side * height // shorter, move.shorter_side * width // shorter
    return (
        zoomed(Stretch(box.top, box.height, out_height, _centred(out_height, rows)), zoom),
        zoomed(Stretch(box.left, box.width, out_width, _centred(out_width, columns)), zoom),
    )


@inline
def zoomed(stretch: Stretch, zoom: int) -> Stretch:
    """The stretch for an image that is `zoom` times as large."""
    return Stretch(stretch.low * zoom, stretch.extent * zoom, stretch.size * zoom, stretch.offset * zoom)


@inline
def placement_of(move: Any, height: int, width: int, key: Key, frames: int) -> tuple[Stretch, Stretch, int, int]:
    """Like `frame_of`, but for a chosen frame too, and followed by the output's height and width.

    `frames` is the address of the sample's frames, from its storage state.
    """
    if move.kind != CHOSEN:
        down, across = frame_of(move, height, width, key)
        return down, across, move.height, move.width
    frame = span_at(frames, move.slot + 1, FRAME)[move.slot]
    down = Stretch(frame.top, frame.box_height, frame.resized_height, frame.offset_y)
    return down, Stretch(frame.left, frame.box_width, frame.resized_width, frame.offset_x), frame.height, frame.width


def centred(size: int, room: int) -> int:
    """The offset at which torchvision's `CenterCrop` puts `size` pixels on an output that is `room` pixels long."""
    return (room - size) // 2 if size <= room else -round((size - room) / 2)


_centred = inline(centred)


@inline
def visible(stretch: Stretch, room: int) -> tuple[int, int]:
    """Return the first output pixel that the stretch covers and their number, on an output of `room` pixels."""
    first = max(stretch.offset, 0)
    return first, min(stretch.offset + stretch.size, room) - first


@inline
def placed_axis(stretch: Stretch, room: int, reverse: bool) -> tuple[Axis, int]:
    """Return the `Axis` that computes the visible part of a stretch, and the output pixel at which that part starts."""
    first, count = visible(stretch, room)
    scale, low, high = stretch.extent / stretch.size, stretch.low, stretch.low + stretch.extent
    start = low + (first - stretch.offset) * scale
    if count < stretch.size:  # Leave out source pixels that no visible output uses, so that they are not decoded.
        reach = 2 * max(scale, 1.0) + 1
        low, high = max(int(start - reach), low), min(int(start + count * scale + reach), high)
    axis = Axis(low, high, start, scale, count, reverse, stretch.low, first - stretch.offset, 0)
    return axis, room - first - count if reverse else first
