"""`Mosaic`, which puts four images of a batch together, and the step that does the same to what follows them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...dataset_format.common.arguments import positive_range, probability, real_number
from ...dataset_format.common.errors import PipelineError
from ...dataset_format.common.memory import Array, array_address
from ..builtin import BuiltinOperation
from ..clips import clip_axes
from ..context import Context
from ..imaging.filters import NEAREST
from ..imaging.frames import Stretch, visible
from ..imaging.moving import Raster
from ..imaging.options import Fill, fill_values, interpolation_code
from ..imaging.painting import fill_row, paint
from ..imaging.placing import NO_SOURCE, TILES, mosaic_source, mosaic_tile, place
from ..imaging.resize import scratch_size
from ..jit.kernels import inline, kernel
from ..moves import FLIP_ACROSS, FLIP_DOWN, GATE, LETTERBOX, MOSAIC, Move, move_table
from ..operation import StoredField
from ..simd.span import cast, span_at, span_of
from ..state import Allocation, AllocationQuery, State
from .base import image_shape, is_deep_field, pixel_layout, require_bytes, require_cpu

#: The smallest factor by which a mosaic may scale its images, which bounds the scratch for resizing them.
_LEAST_SCALE = 0.01


class MosaicStep(BuiltinOperation):
    """The base of `Mosaic` and of its repetition on masks and second images. It sees whole batches."""

    with_context = True
    interpolation: Any
    fill: Fill
    _needs_declared_shape = True
    #: The first move of the image, and the field that it is stored in.
    _first: Move
    _image: StoredField
    #: For instance masks with a plane for each object: each tile's objects get planes of their own.
    _stacks = False
    #: For instance masks that are merged: what the objects' numbers grow by from one tile to the next.
    _number_step = 0

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        require_cpu(previous_state)
        self._size = image_shape(previous_state)[:2]
        if interpolation_code(self.interpolation) != NEAREST:
            if is_deep_field(self):
                raise PipelineError("it scales deep images by their nearest pixels only. Pass interpolation='nearest'")
            require_bytes(previous_state, (1, 3, 4))
        self._planes, self._pixel_size = pixel_layout(previous_state)
        shape = (TILES * self._planes, *self._size) if self._stacks else previous_state.shape
        state = replace(previous_state, shape=shape)
        self._fill_row = fill_row(np.array(fill_values(self.fill)), state)
        return state, AllocationQuery(shape, state.storage_dtype)

    def generate_code(self) -> Callable[..., Any]:
        move = self._move()
        assert move is not None
        moves, needed = move_table([self._first, move], 0), scratch_size(move.width, *self._size, 2 / move.scale[0])
        records = self._image.storage.records(self._image.number) if move.trims else None

        def assemble(images: Array, dst: Array, indices: Array, context: Context) -> Array:
            sizes = np.ones((len(indices), 2), np.int64)
            if records is not None:
                sizes[:, 0], sizes[:, 1] = records["height"][indices], records["width"][indices]
            source, target = (
                np.ascontiguousarray(each).reshape(len(each), -1).view(np.uint8) for each in (images, dst)
            )
            assemble_mosaics(source, target, moves, sizes, np.empty(needed, np.uint8), context)
            return dst

        assemble.with_indices = True  # type: ignore[attr-defined]
        return assemble

    def settings(self) -> dict[str, Any]:
        return {
            "planes": self._planes,
            "pixel_size": self._pixel_size,
            "interpolation": interpolation_code(self.interpolation),
            "fill_row": array_address(self._fill_row),
            "stacks": self._stacks,
            "number_step": self._number_step,
        }


class Mosaic(MosaicStep, builtin="Mosaic"):
    """Puts each image and three others of its batch around a random point, and scales and shifts that, as YOLO does.

    The size stays the same. Boxes, keypoints and instance masks get four times their rows, the image's own coming
    first. Right after a letterboxing decoder and any flips, the images' borders are left out.

    Args:
        p: The probability that an image becomes a mosaic. Otherwise it is left as it is.
        scale: The range of the factor by which the mosaic is scaled.
        translate: The largest shift of the mosaic, as a share of each side.
        fill: The level of what no image covers, or one for each channel. A mask's is set by `MaskDecoder`.
        interpolation: "nearest", "bilinear" or "bicubic".
    """

    def __init__(
        self,
        p: float = 1.0,
        *,
        scale: tuple[float, float] = (0.5, 1.5),
        translate: float = 0.1,
        fill: Fill = 114,
        interpolation: Any = "bilinear",
    ) -> None:
        self.p, self.translate = probability("p", p), real_number("translate", translate, 0, 1)
        self.scale, self.fill, self.interpolation = positive_range("scale", scale), fill, interpolation
        for factor in self.scale:
            real_number("scale", factor, _LEAST_SCALE, 1 / _LEAST_SCALE)
        fill_values(fill)
        interpolation_code(interpolation)

    def _accept_moves(self, moves: Sequence[Move]) -> None:
        if clip_axes(self):
            raise PipelineError("it works on images, and not on clips. CutMix puts a part of one clip into another")
        if any(move.kind == MOSAIC for move in moves):
            raise PipelineError("a pipeline can have only one. For more and smaller images, lower its scale")
        self._first, self._image = moves[0] if moves else Move(GATE), self._source
        are_flips = all(move.kind in (FLIP_ACROSS, FLIP_DOWN, GATE) for move in moves[1:])
        self._trims = self._first.kind == LETTERBOX and are_flips

    def _move(self) -> Move:
        height, width = self._size
        down, across = self.translate * height, self.translate * width
        shifts: dict[str, Any] = {"shift_y": (-down, down), "shift_x": (-across, across)}
        return Move(MOSAIC, height, width, chance=(0.0, self.p), scale=self.scale, trims=self._trims, **shifts)


@kernel
def assemble_mosaics(images: Array, dst: Array, moves: Array, sizes: Array, scratch: Array, context: Context) -> None:
    settings, move = context.settings, moves[1]
    height, width, size = move.height, move.width, settings.pixel_size
    row, plane_size = width * size, height * width * size
    for sample in range(len(images)):
        key, out = context.keys[sample], span_of(dst[sample])
        for plane in range(len(out) // plane_size):
            paint(out, plane * plane_size, row, height, row, span_at(settings.fill_row + plane * row, row, np.uint8))
        for tile in range(TILES):
            other = mosaic_source(move, key, tile, sample, len(images))
            if other == NO_SOURCE:
                continue
            down, across = mosaic_tile(moves[0], move, key, tile, sizes[other, 0], sizes[other, 1])
            for plane in range(settings.planes):
                source = Raster(span_of(images[other])[plane * plane_size :][:plane_size], height, width, size)
                start = (plane + tile * settings.planes * settings.stacks) * plane_size
                target = Raster(out[start : start + plane_size], height, width, size)
                place(source, target, down, across, settings.interpolation, span_of(scratch))
                if settings.number_step:
                    _renumber(target, down, across, tile * settings.number_step)


@inline
def _renumber(target: Raster, down: Stretch, across: Stretch, step: int) -> None:
    """Add `step` to the objects' numbers within one tile."""
    (top, rows), (left, columns) = visible(down, target.height), visible(across, target.width)
    numbers = cast(target.pixels, np.int16)
    for y in range(top, top + rows):
        for at in range(y * target.width + left, y * target.width + left + columns):
            numbers[at] += step if numbers[at] else 0
