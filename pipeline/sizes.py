"""Images whose size differs from sample to sample, or from batch to batch.

Before a batch is decoded, such an image's decoder chooses a *frame* for each sample: the box to keep, and its size in
the output. Followers, such as masks and boxes, read the same frames.

The pipeline is still planned and compiled once. In a shape or in an operation's settings, a `Side` stands for a member
of the frame, and the workers put in the sample's value before each call. So steps see each image at its own size.
It is padded to the size of its batch only after the last per-sample step.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self, cast

import numpy as np

from ..dataset_format.common.memory import Array

_MEMBERS = (
    *("source_height", "source_width"),  # The stored image, upright.
    *("top", "left", "box_height", "box_width"),  # The box of it that is kept.
    *("resized_height", "resized_width"),  # The size that the box is resized to.
    *("offset_y", "offset_x"),  # Where that lands on the output. What falls outside the output is cut off.
    *("height", "width", "area"),  # The sample's own output.
    *("batch_height", "batch_width", "batch_area"),  # The output with its padding.
)
FRAME = np.dtype([(name, "i8") for name in _MEMBERS])
FRAME_WORDS = len(_MEMBERS)


class Patching(NamedTuple):
    """How an image is cut into square patches, which takes the place of padding it."""

    size: int
    max_count: int


class Side(int):
    """A length that varies: `factor` times a `member` of the frame of the output whose number is `slot`.

    As a number it is the largest value that the length can take, so memory that is sized by it is always enough.
    """

    slot: int
    member: str
    factor: int
    #: For a side that differs within a batch, one of these says how the samples come to share a shape.
    padded: Side | None = None
    patching: Patching | None = None

    def __new__(cls, largest: int, slot: int = 0, member: str = "height", factor: int = 1) -> Self:
        side = super().__new__(cls, largest)
        side.slot, side.member, side.factor = slot, member, factor
        return side

    def __repr__(self) -> str:
        return f"<={int(self)}"

    @property
    def word(self) -> int:
        """The member's position among all frames of a sample, seen as one row of integers."""
        return self.slot * FRAME_WORDS + _MEMBERS.index(self.member)


class FrameRequest(NamedTuple):
    """What a decoder is given to choose the frames of a batch. The arrays have a row for each sample."""

    #: The frames to fill in.
    frames: Array
    #: A column of frames for each output. An output that is followed has chosen before its followers.
    all_frames: Array
    #: The random keys of this decoder.
    keys: Array
    indices: Array
    storage_state: Array
    #: The (height, width) that the loader's order gives this batch, if it has buckets.
    bucket: tuple[int, int] | None
    #: The `storage_state` of each lane. The values of another field are reached through that of its own lane.
    states_by_lane: Array


def scaled_side(extent: int, factor: int) -> int:
    """A length times a whole number. Unlike `*`, this keeps a `Side` varying."""
    if not isinstance(extent, Side):
        return extent * factor
    side = Side(extent * factor, extent.slot, extent.member, extent.factor * factor)
    side.padded = extent.padded and cast(Side, scaled_side(extent.padded, factor))
    side.patching = extent.patching and extent.patching._replace(size=extent.patching.size * factor)
    return side


def sides_in(shape: Iterable[int]) -> list[Side]:
    return [extent for extent in shape if isinstance(extent, Side)]


def is_uneven(shape: Iterable[int]) -> bool:
    """Whether the samples of a batch may differ in this shape."""
    return any(side.padded or side.patching for side in sides_in(shape))


def is_padded(shape: Iterable[int]) -> bool:
    return any(side.member.startswith("batch_") for side in sides_in(shape))


def padded_shape(shape: Iterable[int]) -> tuple[int, ...]:
    return tuple(extent.padded or extent if isinstance(extent, Side) else extent for extent in shape)


def patching_of(shape: Iterable[int]) -> Patching | None:
    return next((side.patching for side in sides_in(shape)), None)


def byte_count(shape: Sequence[int], item_size: int) -> int:
    """The bytes of an array of this shape. The result is a `Side` if that number varies."""
    sides, largest = sides_in(shape), math.prod(shape) * item_size
    if not sides:
        return largest
    factor = item_size * math.prod(extent.factor if isinstance(extent, Side) else extent for extent in shape)
    member = sides[0].member if len(sides) == 1 else "batch_area" if is_padded(sides) else "area"
    return Side(largest, sides[0].slot, member, factor)


def actual_shape(shape: Iterable[int], frames: Array) -> tuple[int, ...]:
    """The shape that one sample has. `frames` are that sample's, as one row of integers."""
    return tuple(int(frames[extent.word]) * extent.factor if isinstance(extent, Side) else extent for extent in shape)
