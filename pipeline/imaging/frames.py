"""The moves that resize a box of an image and place it on the output."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..draws import Key
from ..kernels import inline, routine
from ..moves import CENTRE, LETTERBOX, RANDOM, SHORTER_SIDE
from .crops import Box, centre_box, random_box
from .filters import Axis


class Stretch(NamedTuple):
    """Along one axis: `extent` source pixels from `low` on become `size` pixels from `offset` on.

    They may leave a border on the output, or reach past it and be cut off.
    """

    low: int
    extent: int
    size: int
    offset: int


@routine
def frame_of(move: Any, height: int, width: int, key: Key) -> tuple[Stretch, Stretch]:
    """Down and across, for an image of the given size."""
    box, out_height, out_width = Box(0, 0, height, width), move.height, move.width
    if move.kind == RANDOM:
        box = random_box(height, width, (move.scale[0], move.scale[1]), (move.ratio[0], move.ratio[1]), key)
    elif move.kind == CENTRE:
        box = centre_box(height, width, move.scale[0])
    elif move.kind == LETTERBOX:
        factor = min(move.height / height, move.width / width)
        out_height, out_width = max(round(height * factor), 1), max(round(width * factor), 1)
    elif move.kind == SHORTER_SIDE:
        shorter = min(height, width)
        out_height, out_width = move.shorter_side * height // shorter, move.shorter_side * width // shorter
    return (
        Stretch(box.top, box.height, out_height, _centred(out_height, move.height)),
        Stretch(box.left, box.width, out_width, _centred(out_width, move.width)),
    )


def centred(size: int, room: int) -> int:
    """Where torchvision's `CenterCrop` puts the first of `size` pixels, on an output of `room`."""
    return (room - size) // 2 if size <= room else -round((size - room) / 2)


_centred = inline(centred)


@inline
def visible(stretch: Stretch, room: int) -> tuple[int, int]:
    """The first output that the stretch covers, and how many."""
    first = max(stretch.offset, 0)
    return first, min(stretch.offset + stretch.size, room) - first


@inline
def placed_axis(stretch: Stretch, room: int, reverse: bool) -> tuple[Axis, int]:
    """The axis of the visible outputs, and the place of the first."""
    first, count = visible(stretch, room)
    scale, low, high = stretch.extent / stretch.size, stretch.low, stretch.low + stretch.extent
    start = low + (first - stretch.offset) * scale
    if count < stretch.size:  # What no filter reaches need not be decoded.
        reach = 2 * max(scale, 1.0) + 1
        low, high = max(int(start - reach), low), min(int(start + count * scale + reach), high)
    return Axis(low, high, start, scale, count, reverse), room - first - count if reverse else first
