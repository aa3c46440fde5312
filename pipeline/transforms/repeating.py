"""The steps that repeat another output's moves on an image or a mask. Users do not list them; the planner does.

Most are ordinary transforms that are given their `Move` ready-made, so a follower's pixels come from the same kernels
as its leader's. `Placing` is for what those cannot do: borders, chosen frames, and nearest pixels of any dtype.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...dataset_format.common.errors import PipelineError
from ...dataset_format.common.memory import Array, array_address
from ..builtin import BuiltinOperation
from ..context import Context
from ..imaging.filters import NEAREST
from ..imaging.frames import Stretch, frame_of
from ..imaging.moving import Raster, matrix_of
from ..imaging.options import Fill, fill_values, interpolation_code
from ..imaging.painting import fill_row, paint
from ..imaging.placing import place, place_warped
from ..imaging.resize import scratch_size
from ..interop.dtypes import dtype_name
from ..jit.kernels import kernel
from ..moves import AFFINE, CHOSEN, FLIP_ACROSS, FLIP_DOWN, LETTERBOX, MOSAIC, SHIFT, Move
from ..simd.span import span_at, span_of
from ..sizes import Side
from ..state import Allocation, AllocationQuery, State
from .affine import _Warp
from .base import GeometricTransform, pixel_layout
from .crop import _RowTransform
from .flip import RandomHorizontalFlip
from .mosaic import MosaicStep
from .resize import _Resizing

#: The members of a frame that make the vertical and the horizontal `Stretch`.
_STRETCHES = "top", "box_height", "resized_height", "offset_y", "left", "box_width", "resized_width", "offset_x"


def is_plain_image(shape: tuple[int | None, ...], dtype: Any, layout: str) -> bool:
    """Whether samples are 8-bit gray, RGB or RGBA images with their channels last."""
    has_channels = len(shape) == 2 or (layout == "hwc" and shape[2] in (1, 3, 4))
    return has_channels and dtype_name(dtype) == "uint8"


def repeating_step(move: Move, interpolation: Any, fill: Fill, is_plain: bool) -> RepeatedMove:
    """The step that makes a move, other than a gate. `is_plain` is `is_plain_image` of its input."""
    kind: type[RepeatedMove] = RepeatedWarp if move.kind == AFFINE else RepeatedResize
    if move.kind in (SHIFT, FLIP_DOWN):
        kind = RepeatedShift
    elif move.kind == FLIP_ACROSS:
        kind = RepeatedFlip
    elif move.kind == MOSAIC:
        kind = RepeatedMosaic
    elif move.kind in (CHOSEN, LETTERBOX) or (interpolation_code(interpolation) == NEAREST and not is_plain):
        kind = Placing
    return kind(move, interpolation, fill)


class RepeatedMove(BuiltinOperation):
    """Makes a transform take a given move, and samples of two axes too."""

    takes_any_size = True

    def __init__(self, move: Move, interpolation: Any, fill: Fill) -> None:
        self.move, self.interpolation, self.fill = move, interpolation, fill

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        declare: Any = super().declare_state_and_memory  # type: ignore[safe-super]
        if len(previous_state.shape) == 3:
            return declare(previous_state)  # type: ignore[no-any-return]
        state, asked = declare(replace(previous_state, shape=(*previous_state.shape, 1), layout="hwc"))
        out, *scratch = asked if isinstance(asked, tuple) else [asked]
        out = replace(out, shape=out.shape[:2])
        return replace(state, shape=out.shape), (out, *scratch) if scratch else out

    def _move_for(self, height: int, width: int) -> Move:
        return self.move._replace(height=height, width=width) if self.move.kind == FLIP_DOWN else self.move


class RepeatedShift(RepeatedMove, _RowTransform, builtin="RepeatedShift"):
    """A crop, a padding or a vertical flip."""


class RepeatedFlip(RepeatedMove, RandomHorizontalFlip, builtin="RepeatedFlip"):
    """A horizontal flip, which an image decoder can take over."""

    def __init__(self, move: Move, interpolation: Any, fill: Fill) -> None:
        super().__init__(move, interpolation, fill)
        self.flip_prob = move.chance[1]


class RepeatedResize(RepeatedMove, _Resizing, builtin="RepeatedResize"):
    """A resize of the whole image or of a box."""


class RepeatedWarp(RepeatedMove, _Warp, builtin="RepeatedWarp"):
    """A rotation, or any other matrix."""


class RepeatedMosaic(RepeatedMove, MosaicStep, builtin="RepeatedMosaic"):
    """A mosaic."""

    def _move(self) -> Move:
        return self.move


class _PlacingTransform(GeometricTransform):
    interpolation: Any
    fill: Fill

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        state, _ = super().declare_state_and_memory(previous_state)
        is_plain = is_plain_image(state.shape, state.dtype, state.layout)
        if interpolation_code(self.interpolation) != NEAREST and not is_plain:
            raise PipelineError(
                f"an array of {previous_state} follows this decoder by its nearest pixels only. Pass "
                "interpolation='nearest', or store it in an ImageField"
            )
        move = self._move()
        self._planes, self._pixel_size = pixel_layout(state)
        self._fill_row = fill_row(np.array(fill_values(self.fill)), state)
        # Nothing says how small a chosen frame is, but no side can shrink to less than one pixel.
        scratch = scratch_size(self._width, move.height, move.width, max(self._height, self._width) if is_plain else 1)
        return state, (AllocationQuery(state.shape, state.dtype), AllocationQuery((scratch,), np.uint8))

    def generate_code(self) -> Callable[..., Any]:
        return place_images

    def settings(self) -> dict[str, Any]:
        move = self._move()
        return {
            **{name: Side(0, move.slot, name, move.zoom) if move.kind == CHOSEN else 0 for name in _STRETCHES},
            **super().settings(),
            "planes": self._planes,
            "pixel_size": self._pixel_size,
            "interpolation": interpolation_code(self.interpolation),
            "fill_row": array_address(self._fill_row),
            "fill_width": int(move.width),
        }


class Placing(RepeatedMove, _PlacingTransform, builtin="Placing"):
    """Any resize or warp."""


@kernel
def place_images(images: Array, dst: Any, context: Context) -> Array:
    (out, scratch), move = dst, context.settings
    height, width, size = move.source_height, move.source_width, move.pixel_size
    for sample in range(len(images)):
        key, row = context.keys[sample], move.width * size
        for plane in range(move.planes):
            pixels = span_of(images[sample])[plane * height * width * size :][: height * width * size]
            source = Raster(pixels, height, width, size)
            target = Raster(span_of(out[sample])[plane * move.height * row :], move.height, move.width, size)
            fill = span_at(move.fill_row + plane * move.fill_width * size, row, np.uint8)
            paint(target.pixels, 0, row, move.height, row, fill)
            if move.kind == AFFINE:
                place_warped(source, target, matrix_of(move, key))
                continue
            down = Stretch(move.top, move.box_height, move.resized_height, move.offset_y)
            across = Stretch(move.left, move.box_width, move.resized_width, move.offset_x)
            if move.kind != CHOSEN:
                down, across = frame_of(move, height, width, key)
            place(source, target, down, across, move.interpolation, span_of(scratch[sample]))
    return out  # type: ignore[no-any-return]
