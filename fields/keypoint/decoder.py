"""`KeypointDecoder`: decodes keypoints and moves them with their image."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError
from ...dataset_format.common.memory import Array, array_address
from ...pipeline.context import Context
from ...pipeline.imaging.placing import NO_SOURCE
from ...pipeline.imaging.warp import applied
from ...pipeline.jit.kernels import inline, kernel
from ...pipeline.memory import value_span
from ...pipeline.moves import FLIP_ACROSS, FLIP_DOWN
from ...pipeline.simd.span import Span, cast, clear, span_at, span_of
from ...pipeline.state import Allocation, AllocationQuery, State
from ..box.replay import CoordinateDecoder, Mapping2D, MosaicTile, determinant, first_mapping, next_mapping, tile_of

#: A distance in pixels that is far too small to matter, and far larger than any rounding error.
_NUDGE = 1e-4


class KeypointDecoder(CoordinateDecoder, builtin="KeypointDecoder"):
    """Gives (x, y, visibility) in the pixels of the image as it comes out, as float32 of shape (B, N, K, 3).

    An object has the same row as in the decoders of its boxes. A keypoint that is not labelled or has left the image
    is zeros, as are spare rows. In a mirrored image, the keypoints of each of the field's `flip_pairs` change places.

    Args:
        follow: The name of the image output. True is the only one, if there is any; False gives keypoints as stored.
    """

    _field_types = ("keypoints",)
    _objects = "keypoints"

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        count, dtype = len(self.field.names), np.dtype(np.float32)
        shape = self._declare_rows(3 * count * dtype.itemsize), count, 3
        queries = AllocationQuery(shape, dtype), AllocationQuery(shape, np.float64)
        return replace(previous_state, shape=shape, dtype=dtype), queries

    def generate_code(self) -> Callable[..., Any]:
        return self._code(decode_keypoints)

    def settings(self) -> dict[str, Any]:
        self._mirrored = np.arange(len(self.field.names), dtype=np.int64)
        for first, second in self.field.flip_pairs:
            self._mirrored[[first, second]] = second, first
        keypoints = {"mirrored": array_address(self._mirrored), "num_keypoints": len(self._mirrored)}
        return self._coordinate_settings() | keypoints


@kernel
def decode_keypoints(indices: Array, dst: Any, metadata: Array, storage_state: Array, context: Context) -> Array:
    out, scratch = dst
    for sample in range(len(indices)):
        rows, moving = cast(span_of(out[sample]), np.float32), cast(span_of(scratch[sample]), np.float64)
        clear(rows)
        room = len(rows) // context.settings.tiles
        for number in range(context.settings.tiles):
            tile, own = tile_of(context, sample, number), rows[number * room : (number + 1) * room]
            if tile.source != NO_SOURCE:
                _decode_tile(metadata[indices[tile.source]], context, storage_state, tile, moving, own)
    return out  # type: ignore[no-any-return]


@inline
def _decode_tile(
    record: Any, context: Context, storage_state: Array, tile: MosaicTile, moving: Span, rows: Span
) -> None:
    mirrored = span_at(context.settings.mirrored, context.settings.num_keypoints, np.int64)
    data, total = value_span(record.data_ptr, storage_state), np.int64(record.count) * len(mirrored)
    if len(data) != 12 * total or 3 * total > len(rows):
        raise CorruptDatasetError("the keypoints' data does not fit their number")
    points = moving[: 3 * total]
    for n in range(len(points)):
        points[n] = cast(data, np.float32)[n]
    last = mapping = first_mapping(record, context, storage_state, tile)
    is_mirrored = False
    while mapping.height:
        _map_points(points, mapping, last)
        is_mirrored ^= determinant(mapping.matrix) < 0
        last, mapping = mapping, next_mapping(mapping, context, storage_state, tile)
    for n in range(total):
        keypoint = n % len(mirrored)
        place = n - keypoint + mirrored[keypoint] if is_mirrored else n
        for member in range(3):
            rows[3 * place + member] = points[3 * n + member]


@inline
def _map_points(points: Span, mapping: Mapping2D, last: Mapping2D) -> None:
    """Move each point, and make it zeros if it leaves the image.

    A flip takes x to width - 1 - x, as in torchvision: a keypoint's coordinates are the numbers of its pixel.
    """
    across, down = int(mapping.kind == FLIP_ACROSS), int(mapping.kind == FLIP_DOWN)
    for at in range(0, len(points), 3):
        point = points[at : at + 3]
        if point[2] > 0 and _is_shown(point[0], point[1], mapping, last):
            x, y = applied(mapping.matrix, point[0], point[1])
            point[0], point[1] = x - across, y - down
        else:
            clear(point)


@inline
def _is_shown(x: float, y: float, mapping: Mapping2D, last: Mapping2D) -> bool:
    """Whether the image shows a point after `mapping`, given that it did after `last`."""
    left, top, right, bottom = mapping.drawn
    if not mapping.next_move:  # Annotators put points on any edge of the stored image.
        x, y = applied(mapping.matrix, x, y)
        return min(x - left, y - top, right - x, bottom - y) >= -_NUDGE
    # A point on the line between two pixels goes with the pixel that has its number, so a crop that ends there drops
    # it. One that a flip or a turn has put just outside the image goes with the nearest pixel.
    x, y = min(max(x, 0.0) + _NUDGE, last.width - _NUDGE), min(max(y, 0.0) + _NUDGE, last.height - _NUDGE)
    x, y = applied(mapping.matrix, x, y)
    return left <= x < right and top <= y < bottom
