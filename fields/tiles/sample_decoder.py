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
from ...pipeline.simd.lanewise import convert, first_true, maximum, minimum, reinterpret, select, sum_lanes
from ...pipeline.simd.packed import aligned_constant, join, multiply_high, shuffle_bytes
from ...pipeline.simd.pixels import transpose_bytes
from ...pipeline.simd.span import Span, cast, copy, span_at, span_of, stack_span
from ...pipeline.simd.vector import Vector, ramp, splat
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

DAMAGED = "the image's sample tiles are damaged"
WRONG_SIZE = "the image's sample tiles do not have the size that its record gives"

_STARTS_SIZE = 8 * TILE_ROWS

# A recipe is what `_unpack_column` needs for one byte of widths: three vectors, and the size of the two groups.
_PICKS, _SHIFT_UP, _SHIFT_DOWN, _GROUPS_SIZE, _RECIPE_SIZE = range(0, 160, 32)


def _recipes() -> bytes:
    """The recipes for all 256 bytes, so that a lookup is always in bounds. Those of invalid widths are never used."""
    widths = np.minimum(np.arange(256)[:, None] >> np.repeat([0, 4], 8) & 15, WIDEST)  # One for each row of a column.
    first_byte, first_bit = np.divmod(widths.cumsum(axis=1) - widths, 8)
    picks = np.minimum(first_byte, 15) | np.minimum(first_byte + 1, 15) << 8
    sizes = np.pad(widths.sum(axis=1, keepdims=True) // 8, ((0, 0), (0, 15)))
    return np.hstack([picks, 1 << 16 - widths - first_bit, 1 << widths, sizes]).astype("<u2").tobytes()


_recipes_address = aligned_constant(_recipes())


class _PackedPlane(NamedTuple):
    """One plane of a tile, as it is stored."""

    is_valid: bool  # Whether its count and its widths are in range.
    is_relative: bool
    base: int
    widths: Span  # A byte for each stored column.
    groups: Span  # This runs on to the end of the value, since a load may reach past the last group.
    size: int


def unpack_samples(value: Array, shape: tuple[int, int, int], dtype: Any) -> Array:
    """Decode all of a stored value into a new array of `shape`, which is (height, width, channels), and `dtype`."""
    (height, width, channels), dtype = shape, np.dtype(dtype)
    check_image_size(height, width)
    header = value[:HEADER_SIZE].view(HEADER)[0].item() if len(value) >= HEADER_SIZE else None
    if header != (*shape, dtype.itemsize) or 0 in shape:
        raise CorruptDatasetError(WRONG_SIZE)
    # Checked before allocating, so that a small value cannot claim a huge image.
    planes = channels * dtype.itemsize
    if len(value) < tiles_start(height, width) + count_tiles(height, width) * planes * PLANE_HEADER_SIZE + PADDING:
        raise CorruptDatasetError(DAMAGED)
    value = value.view()
    value.flags.writeable = False  # numba would otherwise compile a version for each state of this flag.
    pixels = np.empty((height, width, planes), np.uint8)
    if not _unpack_image(value, dtype.itemsize, np.empty((2, planes * TILE_ROWS * TILE_COLUMNS), np.uint8), pixels):
        raise CorruptDatasetError(DAMAGED)
    samples: Array = pixels.view(dtype.newbyteorder("<")).astype(dtype, copy=False)
    return samples


@kernel
def _unpack_image(value: Array, item_size: int, scratch: Array, pixels: Array) -> bool:
    """Returns whether the tiles were valid. If this raised instead, numba would never release its arrays."""
    height, width, planes = pixels.shape
    row_size, out = planes * TILE_COLUMNS, span_of(pixels)
    columns, rows = span_of(scratch)[: row_size * TILE_ROWS], span_of(scratch)[row_size * TILE_ROWS :]
    offsets = cast(span_of(value)[HEADER_SIZE:], np.int64)
    for top in range(0, height, TILE_ROWS):
        for left in range(0, width, TILE_COLUMNS):
            if not unpack_tile(span_of(value), offsets[0], offsets[1], planes, item_size, columns):
                return False
            offsets = offsets[1:]
            tile_to_rows(columns, rows, row_size)
            size = min(width - left, TILE_COLUMNS) * planes
            for row in range(min(height - top, TILE_ROWS)):
                copy(rows[row * row_size : row * row_size + size], out[((top + row) * width + left) * planes :])
    return True


@inline
def tile_to_rows(tile: Span, rows: Span, stride: int) -> None:
    """Transpose all of a tile, as `unpack_tile` writes it, into ordinary rows that are `stride` bytes apart."""
    starts = cast(stack_span(_STARTS_SIZE), np.int64)
    for n in range(TILE_ROWS):
        starts[n] = n * TILE_ROWS
    for at in range(0, len(tile) // TILE_ROWS, TILE_ROWS):
        transpose_bytes(tile[at * TILE_ROWS :], starts, rows[at:], stride)


@routine
def unpack_tile(value: Span, start: int, stop: int, planes: int, item_size: int, out: Span) -> bool:
    """Decode `value[start:stop]`, and return whether it is a valid tile.

    Plane `p` of column `x` goes to the 16 bytes of `out` from `(x * planes + p) * 16`.
    """
    if not HEADER_SIZE <= start <= stop <= len(value) - PADDING:
        return False
    for number in range(planes):
        if start + PLANE_HEADER_SIZE > stop:
            return False
        plane = _read_plane(value[start:])
        reference, start = number - item_size * plane.is_relative, start + plane.size
        if not plane.is_valid or reference < 0 or start > stop:
            return False
        _add_differences(plane, out[reference * TILE_ROWS :], out[number * TILE_ROWS :], planes * TILE_ROWS)
    return start == stop


@inline
def _read_plane(data: Span) -> _PackedPlane:
    """Read a plane's header and widths. `data` must have `TILE_COLUMNS` bytes after the header."""
    control, base, rest = data[0], data[1], data[PLANE_HEADER_SIZE:]
    count = min(control & ~RELATIVE, TILE_COLUMNS)
    widths = select(ramp(np.uint8, TILE_COLUMNS) < count, load(rest, 0, TILE_COLUMNS), 0)
    upper, lower = widths & 15, widths >> 4
    is_valid = count == control & ~RELATIVE and first_true(maximum(upper, lower) > WIDEST) == TILE_COLUMNS
    size = PLANE_HEADER_SIZE + count + sum_lanes(upper + lower)  # A group takes as many bytes as its width.
    return _PackedPlane(is_valid, control >= RELATIVE, base, rest[:count], rest[count:], size)


@inline
def _add_differences(plane: _PackedPlane, reference: Span, out: Span, step: int) -> None:
    """Write a plane's columns `step` bytes apart. If it is relative, those of `reference` are added to them."""
    # A mask is faster than a branch, because in photos it is hard to predict which planes are relative.
    column, reference_mask, at = splat(plane.base, np.uint8, TILE_ROWS), 255 * plane.is_relative, 0
    for x in range(len(plane.widths)):
        differences, size = _unpack_column(load(plane.groups, at, 16), plane.widths[x])
        column, at = column + differences, at + size
        store(out, x * step, column + (load(reference, x * step, TILE_ROWS) & reference_mask))
    for x in range(len(plane.widths), TILE_COLUMNS):
        store(out, x * step, column + (load(reference, x * step, TILE_ROWS) & reference_mask))


@inline
def _unpack_column(data: Vector, widths: int) -> tuple[Vector, int]:
    """The differences in the two groups at the start of `data`, modulo 256, and the number of bytes that they take.

    Each 16-bit lane picks the two bytes that hold its number, shifts the number to the top of the lane, and shifts it
    down again with its sign. The shifts are multiplications, since AVX2 cannot shift such lanes by different amounts.
    `groups.unpack_pair` does the same for wider groups, but needs a second load, which costs a fifth more time.
    """
    recipe = span_at(_recipes_address() + widths * _RECIPE_SIZE, _RECIPE_SIZE, np.uint8)
    up, down = load(cast(recipe[_SHIFT_UP:], np.int16), 0, 16), load(cast(recipe[_SHIFT_DOWN:], np.int16), 0, 16)
    words = reinterpret(shuffle_bytes(join(data, data), load(recipe, _PICKS, 32)), np.int16)
    # The numbers are in this range already. Saying so lets the CPU narrow them with one saturating instruction.
    differences = minimum(maximum(multiply_high(words * up, down), -128), 127)
    return convert(differences, np.uint8), cast(recipe[_GROUPS_SIZE:], np.int64)[0]
