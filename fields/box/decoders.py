"""The decoders of `BoxField`.

Each gives N entries for a sample, where N is the most boxes that any sample in the file has. A box has the same
position among them in all the decoders, even after it has left the image.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...dataset_format.common.arguments import real_number
from ...dataset_format.common.errors import CorruptDatasetError, PipelineError
from ...dataset_format.common.memory import Array
from ...pipeline.context import Context
from ...pipeline.imaging.placing import NO_SOURCE
from ...pipeline.imaging.warp import applied
from ...pipeline.jit.kernels import inline, kernel
from ...pipeline.memory import value_span
from ...pipeline.simd.span import Span, cast, clear, copy, span_of
from ...pipeline.state import Allocation, AllocationQuery, State
from .record import AREA, BOX
from .replay import CoordinateDecoder, Mapping2D, MosaicTile, determinant, first_mapping, next_mapping, tile_of

_CORNERS, _LABELS, _VALID, _ATTRIBUTE, _AREA, _FLAG = range(6)
#: A box that only touches the image's edge can keep this width through rounding. It counts as empty.
_SLIVER = 1e-6
#: A box while it is moved is this many float64: its corners, and the factor by which its object's area has changed.
_MOVING = 5


class _BoxPartDecoder(CoordinateDecoder):
    _field_types = ("boxes",)
    _objects = "boxes"
    _part: int

    def __init__(self, follow: str | bool = True, *, min_size: float = 1.0) -> None:
        self._set_follow(follow)
        self.min_size = real_number("min_size", min_size, 0)

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        rows, dtype = self._declare_rows(self.field._bytes_per_box()), self._dtype()
        shape = (rows, 4) if self._part == _CORNERS else (rows,)
        queries = AllocationQuery(shape, dtype), AllocationQuery((rows, _MOVING), np.float64)
        return replace(previous_state, shape=shape, dtype=dtype), queries

    def generate_code(self) -> Callable[..., Any]:
        return self._code(decode_boxes)

    def settings(self) -> dict[str, Any]:
        return {
            **self._coordinate_settings(),
            "part": self._part,
            "min_size": float(self.min_size),
            "box_size": self.field._bytes_per_box(),
            "item_size": self._dtype().itemsize * (4 if self._part == _CORNERS else 1),
            "column": 0,
        }

    def _dtype(self) -> np.dtype[Any]:
        return np.dtype(("float32", "int64", "bool")[self._part])


class BoxDecoder(_BoxPartDecoder, builtin="BoxDecoder"):
    """Gives (left, top, right, bottom) in the pixels of the image as it comes out, as float32 of shape (B, N, 4).

    Boxes are clipped to the image after each step. Spare places, and boxes that left the image, are zeros.

    Args:
        follow: The name of the image output. True is the only one, if there is any; False gives boxes as stored.
    """

    _part = _CORNERS

    def __init__(self, follow: str | bool = True) -> None:
        super().__init__(follow)


class BoxLabelDecoder(_BoxPartDecoder, builtin="BoxLabelDecoder"):
    """Gives each box's label, or -1 where `BoxValidDecoder` gives False, as int64 of shape (B, N).

    Args:
        follow: As for `BoxDecoder`.
        min_size: As for `BoxValidDecoder`.
    """

    _part = _LABELS


class BoxValidDecoder(_BoxPartDecoder, builtin="BoxValidDecoder"):
    """Tells which places hold a box that is still in the image, as bool of shape (B, N).

    Args:
        follow: As for `BoxDecoder`.
        min_size: The least width and height of a valid box, in the output's pixels.
    """

    _part = _VALID


class BoxAttributeDecoder(_BoxPartDecoder, builtin="BoxAttributeDecoder"):
    """Gives one attribute of each box, or 0 where `BoxValidDecoder` gives False, in its own dtype and the shape (B, N).

    "area" is given in the output's pixels. It is scaled with the image, and a box that is cut keeps the share of it
    that the box keeps of its own area.

    Args:
        name: One of the field's `attributes`.
        follow: As for `BoxDecoder`.
        min_size: As for `BoxValidDecoder`.
    """

    def __init__(self, name: str, follow: str | bool = True, *, min_size: float = 1.0) -> None:
        super().__init__(follow, min_size=min_size)
        self.name = name

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        if self.name not in self.field.attributes:
            known = ", ".join(map(repr, self.field.attributes)) or "none"
            raise PipelineError(
                f"the boxes have no attribute {self.name!r}, but {known}. "
                f"To store it, write the file with BoxField(attributes={{{self.name!r}: dtype}})"
            )
        self._part = _AREA if self.name == AREA else _FLAG if self._dtype().kind == "b" else _ATTRIBUTE
        return super().declare_state_and_memory(previous_state)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"column": self.field._bytes_per_box(before=self.name)}

    def _dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(self.field.attributes[self.name])
        return dtype


@kernel
def decode_boxes(indices: Array, dst: Any, metadata: Array, storage_state: Array, context: Context) -> Array:
    out, scratch = dst
    settings = context.settings
    for sample in range(len(indices)):
        rows, moving = span_of(out[sample]), cast(span_of(scratch[sample]), np.float64)
        _blank(rows, settings)
        room = len(rows) // settings.tiles
        for number in range(settings.tiles):
            tile, own = tile_of(context, sample, number), rows[number * room : (number + 1) * room]
            if tile.source != NO_SOURCE:
                _decode_tile(metadata[indices[tile.source]], context, storage_state, tile, moving, own)
    return out  # type: ignore[no-any-return]


@inline
def _decode_tile(
    record: Any, context: Context, storage_state: Array, tile: MosaicTile, moving: Span, rows: Span
) -> None:
    settings, size = context.settings, context.settings.item_size
    data, count = value_span(record.data_ptr, storage_state), np.int64(record.count)
    if len(data) != count * settings.box_size or count * size > len(rows):
        raise CorruptDatasetError("the boxes' data does not fit their number")
    boxes = cast(data, BOX)
    for n in range(count):
        box, own = boxes[n], moving[_MOVING * n :]
        own[0], own[1], own[2], own[3], own[4] = box.left, box.top, box.right, box.bottom, 1.0
    mapping = first_mapping(record, context, storage_state, tile)
    is_following = mapping.height > 0
    while mapping.height:
        for n in range(count):
            _map_box(moving[_MOVING * n : _MOVING * (n + 1)], mapping)
        mapping = next_mapping(mapping, context, storage_state, tile)
    for n in range(count):
        own = moving[_MOVING * n :]
        side = min(own[2] - own[0], own[3] - own[1])
        if settings.part == _CORNERS or not is_following or (side > 0 and side + _SLIVER >= settings.min_size):
            attribute = data[count * settings.column + n * size :][:size] if settings.column else data
            _deliver(own, boxes[n].label, attribute, settings, rows[n * size : (n + 1) * size])


@inline
def _map_box(box: Span, mapping: Mapping2D) -> None:
    """Replace a box with the upright box around its mapped corners, clipped to the image.

    An empty box stays empty. Without that rule, a rotation would give it an area again.
    """
    matrix, half_width, half_height = mapping.matrix, (box[2] - box[0]) / 2, (box[3] - box[1]) / 2
    x, y, (left, top, right, bottom) = box[0] + half_width, box[1] + half_height, mapping.centres
    is_kept = half_width > 0 and half_height > 0 and left < x < right and top < y < bottom
    x, y = applied(matrix, x, y)
    reach_x = abs(matrix.a) * half_width + abs(matrix.b) * half_height
    reach_y = abs(matrix.d) * half_width + abs(matrix.e) * half_height
    box[0], box[1] = max(x - reach_x, mapping.drawn[0]), max(y - reach_y, mapping.drawn[1])
    box[2], box[3] = min(x + reach_x, mapping.drawn[2]), min(y + reach_y, mapping.drawn[3])
    if not (is_kept and box[2] - box[0] > _SLIVER and box[3] - box[1] > _SLIVER):
        clear(box)
        return
    box[4] *= abs(determinant(matrix))
    if mapping.next_move:  # What an annotation has outside the stored image is not part of its object.
        box[4] *= (box[2] - box[0]) * (box[3] - box[1]) / (4 * reach_x * reach_y)


@inline
def _blank(rows: Span, settings: Any) -> None:
    """Give all rows the value that means "no box"."""
    for n in range(len(rows)):
        rows[n] = 0xFF if settings.part == _LABELS else 0


@inline
def _deliver(moved: Span, label: int, attribute: Span, settings: Any, out: Span) -> None:
    """Write the part of one box that the decoder asks for."""
    if settings.part == _CORNERS:
        for n in range(4):
            cast(out, np.float32)[n] = moved[n]
    elif settings.part == _LABELS:
        cast(out, np.int64)[0] = label
    elif settings.part == _VALID:
        out[0] = 1
    elif settings.part == _FLAG:
        out[0] = attribute[0] != 0
    elif settings.part == _ATTRIBUTE:
        copy(attribute, out)
    elif len(out) == 4:
        cast(out, np.float32)[0] = cast(attribute, np.float32)[0] * moved[4]
    else:
        cast(out, np.float64)[0] = cast(attribute, np.float64)[0] * moved[4]
