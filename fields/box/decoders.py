"""The decoders of `BoxField`.

Each gives N entries for a sample, where N is the most boxes that any sample in the file has. A box has the same
position among them in all three decoders, even after it has left the image.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from ...dataset_format.common.arguments import real_number
from ...dataset_format.common.errors import CorruptDatasetError, PipelineError
from ...dataset_format.common.memory import Array
from ...pipeline.context import Context
from ...pipeline.imaging.frames import frame_of
from ...pipeline.imaging.moving import is_taken, matrix_of, shift_of
from ...pipeline.imaging.warp import Matrix, applied, inverted
from ...pipeline.jit.draws import Key
from ...pipeline.jit.kernels import inline, kernel
from ...pipeline.memory import value_span
from ...pipeline.moves import AFFINE, CONSTANT, FLIP_ACROSS, FLIP_DOWN, GATE, MOVE, PADDING_MODES, SHIFT
from ...pipeline.simd.span import Span, cast, clear, span_at, span_of
from ...pipeline.state import Allocation, AllocationQuery, State
from ..builtin_decoder import FollowingDecoder, image_size_of
from .record import BOX

_CORNERS, _LABELS, _VALID = range(3)
_BOX_BYTES = BOX.itemsize
#: A box that only touches the image's edge can keep this width through rounding. It counts as empty.
_SLIVER = 1e-6


class _BoxPartDecoder(FollowingDecoder):
    _field_types = ("boxes",)
    _part: ClassVar[int]

    def __init__(self, follow: str | bool = True, *, min_size: float = 1.0) -> None:
        self._set_follow(follow)
        self.min_size = real_number("min_size", min_size, 0)

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        self._moves = [] if self._followed is None else self._followed.moves
        for mode in {move.padding_mode for move in self._moves} - {CONSTANT}:
            raise PipelineError(
                f"boxes cannot follow padding_mode={PADDING_MODES[mode]!r}, which repeats objects. Use 'constant'"
            )
        places = max(min(self._entry.range_of("count").high, self._entry.size_range.high // BOX.itemsize), 1)
        shape = (places, 4) if self._part == _CORNERS else (places,)
        dtype = np.dtype(("float32", "int64", "bool")[self._part])
        queries = AllocationQuery(shape, dtype), AllocationQuery((places, 4), np.float64)
        return replace(previous_state, shape=shape, dtype=dtype), queries

    def generate_code(self) -> Callable[..., Any]:
        return decode_boxes

    def settings(self) -> dict[str, Any]:
        return {**self._following_settings(self._moves), "part": self._part, "min_size": float(self.min_size)}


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


@kernel
def decode_boxes(indices: Array, dst: Any, metadata: Array, storage_state: Array, context: Context) -> Array:
    out, scratch = dst
    settings = context.settings
    for sample in range(len(indices)):
        record, corners = metadata[indices[sample]], cast(span_of(scratch[sample]), np.float64)
        data = value_span(record.data_ptr, storage_state)
        boxes = cast(data, BOX)
        if len(boxes) != record.count or len(data) % _BOX_BYTES or 4 * len(boxes) > len(corners):
            raise CorruptDatasetError("the boxes' data does not fit their number")
        clear(corners)
        for n in range(len(boxes)):
            box = boxes[n]
            corners[4 * n], corners[4 * n + 1] = box.left, box.top
            corners[4 * n + 2], corners[4 * n + 3] = box.right, box.bottom
        height, width = image_size_of(settings, storage_state, sample)
        if height:
            across, down = width / (record.width or width), height / (record.height or height)
            _map_boxes(corners[: 4 * len(boxes)], Matrix(across, 0.0, 0.0, 0.0, down, 0.0), height, width)
            _replay(corners[: 4 * len(boxes)], height, width, settings, context.keys[sample])
        _deliver(corners, boxes, height > 0, settings, span_of(out[sample]))
    return out  # type: ignore[no-any-return]


@inline
def _replay(corners: Span, height: int, width: int, settings: Any, own_key: Key) -> None:
    """Apply each of the image's moves to the boxes."""
    moves, number = span_at(settings.moves, settings.num_moves, MOVE), 0
    while number < len(moves):
        move = moves[number]
        key, number = own_key ^ move.stream, number + 1
        if move.kind == GATE:
            number += 0 if is_taken(move, key) else move.skip
            continue
        matrix = _matrix_of_move(move, height, width, key)
        height, width = move.height or height, move.width or width
        _map_boxes(corners, matrix, height, width)


@inline
def _matrix_of_move(move: Any, height: int, width: int, key: Key) -> Matrix:
    """The matrix that takes a point of the image before the move to its place after the move."""
    if move.kind == AFFINE:
        return inverted(matrix_of(move, key))
    scale_x, scale_y, x, y = 1.0, 1.0, 0.0, 0.0
    if move.kind == SHIFT:
        y, x = shift_of(move, key)
    elif move.kind == FLIP_ACROSS:
        scale_x, x = (-1.0, float(width)) if is_taken(move, key) else (1.0, 0.0)
    elif move.kind == FLIP_DOWN:
        scale_y, y = (-1.0, float(height)) if is_taken(move, key) else (1.0, 0.0)
    else:
        down, across = frame_of(move, height, width, key)
        scale_x, scale_y = across.size / across.extent, down.size / down.extent
        x, y = across.offset - across.low * scale_x, down.offset - down.low * scale_y
    return Matrix(scale_x, 0.0, x, 0.0, scale_y, y)


@inline
def _map_boxes(corners: Span, matrix: Matrix, height: int, width: int) -> None:
    """Replace each box with the upright box around its mapped corners, clipped to the image.

    An empty box stays empty. Without that rule, a rotation would give it an area again.
    """
    for at in range(0, len(corners), 4):
        box = corners[at : at + 4]
        half_width, half_height = (box[2] - box[0]) / 2, (box[3] - box[1]) / 2
        x, y = applied(matrix, box[0] + half_width, box[1] + half_height)
        reach_x = abs(matrix.a) * half_width + abs(matrix.b) * half_height
        reach_y = abs(matrix.d) * half_width + abs(matrix.e) * half_height
        box[0], box[1] = max(x - reach_x, 0.0), max(y - reach_y, 0.0)
        box[2], box[3] = min(x + reach_x, width), min(y + reach_y, height)
        if not (half_width > 0 and half_height > 0 and box[2] - box[0] > _SLIVER and box[3] - box[1] > _SLIVER):
            clear(box)


@inline
def _deliver(corners: Span, boxes: Span, is_following: bool, settings: Any, out: Span) -> None:
    """Write the corners, the labels or the validity of the boxes, as the decoder asks."""
    if settings.part == _CORNERS:
        for n in range(len(corners)):
            cast(out, np.float32)[n] = corners[n]
        return
    for n in range(len(corners) // 4):
        side = min(corners[4 * n + 2] - corners[4 * n], corners[4 * n + 3] - corners[4 * n + 1])
        is_valid = n < len(boxes) and (not is_following or (side > 0 and side + _SLIVER >= settings.min_size))
        if settings.part == _VALID:
            out[n] = is_valid
        else:
            cast(out, np.int64)[n] = boxes[n].label if is_valid else -1
