"""Decoding sample tiles: one tile into columns, and a whole image into an array.

Nothing in a value is trusted. Each plane's widths are checked against its tile's size before its groups are read, so
the loop over the columns needs no checks of its own.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError
from ...dataset_format.common.limits import check_image_size
from ...dataset_format.common.memory import Array
from ...pipeline.jit.kernels import inline, kernel, routine
from ...pipeline.simd.access import load, store
from ...pipeline.simd.lanewise import convert, first_true, maximum, minimum, select, sum_lanes
from ...pipeline.simd.shuffles import transpose_tile
from ...pipeline.simd.span import Span, cast, copy, span_of
from ...pipeline.simd.vector import ramp, splat
from .groups import unpack_pair
from .sample_layout import (
    HEADER,
    HEADER_SIZE,
    PADDING,
    PLANE_HEADER_SIZE,
    RELATIVE,
    TILE_COLUMNS,
    TILE_ROWS,
    WIDEST,
    count_tiles,
    tiles_start,
)

_DAMAGED = "the image's sample tiles are damaged"
_WRONG_SIZE = "the image's sample tiles do not have the size that its record gives"


class _Plane(NamedTuple):
    """One plane of a tile, with offsets into the stored value."""

    is_relative: bool
    base: int
    widths: Span  # A byte for each stored column.
    groups_start: int
    end: int


def unpack_samples(value: Array, shape: tuple[int, int, int], dtype: Any) -> Array:
    """Decode all of a stored value into a new array of `shape`, which is (height, width, channels), and `dtype`."""
    (height, width, channels), dtype = shape, np.dtype(dtype)
    check_image_size(height, width)
    header = value[:HEADER_SIZE].view(HEADER)[0].item() if len(value) >= HEADER_SIZE else None
    if header != (*shape, dtype.itemsize) or 0 in shape:
        raise CorruptDatasetError(_WRONG_SIZE)
    # Checked before allocating, so that a small value cannot claim a huge image.
    planes = channels * dtype.itemsize
    if len(value) < tiles_start(height, width) + count_tiles(height, width) * planes * PLANE_HEADER_SIZE + PADDING:
        raise CorruptDatasetError(_DAMAGED)
    value = value.view()
    value.flags.writeable = False  # numba would otherwise compile a version for each state of this flag.
    pixels = np.empty((height, width, planes), np.uint8)
    _unpack_image(value, dtype.itemsize, np.empty((2, planes * TILE_ROWS * TILE_COLUMNS), np.uint8), pixels)
    samples: Array = pixels.view(dtype.newbyteorder("<")).astype(dtype, copy=False)
    return samples


@kernel
def _unpack_image(value: Array, item_size: int, scratch: Array, pixels: Array) -> None:
    height, width, planes = pixels.shape
    row_size, out = planes * TILE_COLUMNS, span_of(pixels)
    columns, rows = span_of(scratch)[: row_size * TILE_ROWS], span_of(scratch)[row_size * TILE_ROWS :]
    offsets = cast(span_of(value)[HEADER_SIZE:], np.int64)
    for top in range(0, height, TILE_ROWS):
        for left in range(0, width, TILE_COLUMNS):
            unpack_tile(span_of(value), offsets[0], offsets[1], planes, item_size, columns)
            offsets = offsets[1:]
            for start in range(0, row_size, TILE_ROWS):
                transpose_tile(columns[start * TILE_ROWS :], TILE_ROWS, rows[start:], row_size, TILE_ROWS)
            size = min(width - left, TILE_COLUMNS) * planes
            for row in range(min(height - top, TILE_ROWS)):
                copy(rows[row * row_size : row * row_size + size], out[((top + row) * width + left) * planes :])


@routine
def unpack_tile(value: Span, start: int, stop: int, planes: int, item_size: int, out: Span) -> None:
    """Decode `value[start:stop]`. Plane `p` of column `x` goes to the 16 bytes from `(x * planes + p) * 16`."""
    if not HEADER_SIZE <= start <= stop <= len(value) - PADDING:
        raise CorruptDatasetError(_DAMAGED)
    step = planes * TILE_ROWS
    for number in range(planes):
        plane, own = _read_plane(value, start, stop), out[number * TILE_ROWS :]
        if not plane.is_relative:
            _add_differences(value, plane, own, step, False, own)
        elif number >= item_size:
            _add_differences(value, plane, own, step, True, out[(number - item_size) * TILE_ROWS :])
        else:
            raise CorruptDatasetError(_DAMAGED)
        start = plane.end
    if start != stop:
        raise CorruptDatasetError(_DAMAGED)


@inline
def _read_plane(value: Span, start: int, stop: int) -> _Plane:
    """Read the header and widths of the plane at `start`, and check that it ends by `stop`."""
    control, base, first_width = value[start], value[start + 1], start + PLANE_HEADER_SIZE
    count = control & ~RELATIVE
    if first_width > stop or count > TILE_COLUMNS:
        raise CorruptDatasetError(_DAMAGED)
    widths = select(ramp(np.uint8, TILE_COLUMNS) < count, load(value, first_width, TILE_COLUMNS), 0)
    upper, lower = widths & 15, widths >> 4
    end = first_width + count + sum_lanes(upper + lower)  # A group takes as many bytes as its width.
    if end > stop or first_true(maximum(upper, lower) > WIDEST) < TILE_COLUMNS:
        raise CorruptDatasetError(_DAMAGED)
    return _Plane(control & RELATIVE != 0, base, value[first_width : first_width + count], first_width + count, end)


@inline
def _add_differences(value: Span, plane: _Plane, out: Span, step: int, is_relative: bool, reference: Span) -> None:
    """Write a plane's columns `step` apart. Callers pass a constant `is_relative`, so its tests are compiled away."""
    column, at = splat(plane.base, np.uint8, TILE_ROWS), plane.groups_start
    for x in range(len(plane.widths)):
        differences, at = unpack_pair(value, at, plane.widths[x])
        # They are in this range already. Saying so lets the CPU narrow them with one saturating instruction.
        column += convert(minimum(maximum(differences, -128), 127), np.uint8)
        store(out, x * step, column + load(reference, x * step, TILE_ROWS) if is_relative else column)
    for x in range(len(plane.widths), TILE_COLUMNS):
        store(out, x * step, column + load(reference, x * step, TILE_ROWS) if is_relative else column)
