"""The transforms that copy rows of pixels, of any dtype and layout: crops, padding, shifts and the vertical flip."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...dataset_format.common.arguments import image_size, one_of, probability, whole_number
from ...dataset_format.common.errors import PipelineError, UsageError
from ...dataset_format.common.memory import Array, array_address
from ..context import Context
from ..imaging.frames import centred
from ..imaging.moving import Raster, flip_down, is_taken, shift, shift_of
from ..imaging.options import Fill, fill_values
from ..imaging.painting import fill_row
from ..jit.kernels import kernel
from ..moves import FLIP_DOWN, PADDING_MODES, SHIFT, Move
from ..simd.span import copy, span_at, span_of
from ..state import Allocation, State
from .base import GeometricTransform, pixel_layout


class _RowTransform(GeometricTransform):
    fill: Fill = 0
    padding_mode = "constant"

    def _set_padding(self, fill: Fill, padding_mode: str) -> None:
        fill_values(fill)
        self.fill, self.padding_mode = fill, one_of("padding_mode", padding_mode, PADDING_MODES)

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        state, allocation = super().declare_state_and_memory(previous_state)
        self._planes, self._pixel_size = pixel_layout(state)
        self._fill_row = fill_row(np.array(fill_values(self.fill)), state)
        return state, allocation

    def generate_code(self) -> Callable[..., Any]:
        return move_rows

    def settings(self) -> dict[str, Any]:
        rows = {"planes": self._planes, "pixel_size": self._pixel_size, "fill_row": array_address(self._fill_row)}
        return {**super().settings(), **rows}

    def _shift(self, size: tuple[int, int], down: tuple[int, int], right: tuple[int, int]) -> Move:
        """A move to an output of `size`, by a distance that is drawn from the ranges `down` and `right`."""
        return Move(SHIFT, *size, shift_y=down, shift_x=right, padding_mode=PADDING_MODES.index(self.padding_mode))


class RandomVerticalFlip(_RowTransform, builtin="RandomVerticalFlip"):
    """Turns each image upside down with probability `p`."""

    takes_any_size = True

    def __init__(self, p: float = 0.5) -> None:
        self.p = probability("p", p)

    def _move_for(self, height: int, width: int) -> Move:
        return Move(FLIP_DOWN, height, width, chance=(0.0, self.p))


class RandomCrop(_RowTransform, builtin="RandomCrop"):
    """Pads each image, then cuts out a box at a random place.

    Args:
        size: (height, width), or the side of a square.
        padding: As for `Pad`.
        pad_if_needed: Whether an image smaller than `size` is padded, on both sides by all that is missing.
        fill: As for `Pad`.
        padding_mode: As for `Pad`.
    """

    def __init__(
        self,
        size: int | tuple[int, int],
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: Fill = 0,
        padding_mode: str = "constant",
    ) -> None:
        self.size, self.pad_if_needed = image_size("size", size), pad_if_needed
        self.padding = _sides(0 if padding is None else padding)
        self._set_padding(fill, padding_mode)

    def _move_for(self, height: int, width: int) -> Move:
        size, (left, top, right, bottom) = image_size("size", self.size), _sides(self.padding)
        spare_height, spare_width = top + height + bottom - size[0], left + width + right - size[1]
        if min(spare_height, spare_width) < 0 and not self.pad_if_needed:
            raise PipelineError(
                f"size={size} does not fit in the padded image, of {(top + height + bottom, left + width + right)}. "
                "Use a smaller size, more padding or pad_if_needed=True"
            )
        down = top - max(spare_height, 0), top - min(spare_height, 0)
        return self._shift(size, down, (left - max(spare_width, 0), left - min(spare_width, 0)))


class CenterCrop(_RowTransform, builtin="CenterCrop"):
    """Cuts out the middle `size`, (height, width) or the side of a square. A smaller image is padded with zeros."""

    def __init__(self, size: int | tuple[int, int]) -> None:
        self.size = image_size("size", size)

    def _move_for(self, height: int, width: int) -> Move:
        size = image_size("size", self.size)
        down, right = centred(height, size[0]), centred(width, size[1])
        return self._shift(size, (down, down), (right, right))


class Pad(_RowTransform, builtin="Pad"):
    """Adds a border.

    Args:
        padding: One width, or (left and right, top and bottom), or (left, top, right, bottom). A negative one cuts.
        fill: The border's value, or one for each channel. A mask's is set by `MaskDecoder`.
        padding_mode: "constant", "edge", "reflect" (without the edge pixel) or "symmetric" (with it).
    """

    def __init__(self, padding: int | Sequence[int], fill: Fill = 0, padding_mode: str = "constant") -> None:
        self.padding = _sides(padding)
        self._set_padding(fill, padding_mode)

    def _move_for(self, height: int, width: int) -> Move:
        left, top, right, bottom = _sides(self.padding)
        size = top + height + bottom, left + width + right
        if min(size) < 1:
            raise PipelineError(f"padding={self.padding} leaves nothing of an image of {(height, width)}")
        return self._shift(size, (top, top), (left, left))


class RandomTranslate(_RowTransform, builtin="RandomTranslate"):
    """Shifts each image by up to `padding` pixels along each axis, and paints what is uncovered with `fill`."""

    def __init__(self, padding: int, fill: Fill = (0, 0, 0)) -> None:
        self.padding = whole_number("padding", padding, 0, 2**31)
        self._set_padding(fill, "constant")

    def _move_for(self, height: int, width: int) -> Move:
        return self._shift((height, width), (-self.padding, self.padding), (-self.padding, self.padding))


def _sides(padding: Any) -> tuple[int, ...]:
    """The padding on the left, top, right and bottom, from any form that torchvision takes."""
    given: Any = [padding] if isinstance(padding, numbers.Number) else padding
    if not hasattr(given, "__len__") or len(given) not in (1, 2, 4):
        raise UsageError(f"padding must be 1, 2 or 4 whole numbers, not {padding!r}")
    return tuple(whole_number("padding", side, -(2**31), 2**31) for side in given) * (4 // len(given))


@kernel
def move_rows(images: Array, dst: Array, context: Context) -> Array:
    move = context.settings
    size = move.pixel_size
    source_bytes, row = move.source_height * move.source_width * size, move.width * size
    for sample in range(len(images)):
        key = context.keys[sample]
        for plane in range(move.planes):
            pixels = span_of(images[sample])[plane * source_bytes : (plane + 1) * source_bytes]
            source = Raster(pixels, move.source_height, move.source_width, size)
            target = Raster(span_of(dst[sample])[plane * move.height * row :], move.height, move.width, size)
            if move.kind == SHIFT:
                down, right = shift_of(move, key)
                shift(
                    source, target, down, right, move.padding_mode, span_at(move.fill_row + plane * row, row, np.uint8)
                )
            elif is_taken(move, key):
                flip_down(source, target.pixels)
            else:
                copy(pixels, target.pixels)
    return dst
