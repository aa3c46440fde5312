"""Packing an array of pixels into sample tiles.

Only integer arithmetic decides the stored bytes, so they are the same on every CPU.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...dataset_format.common.memory import Array
from ...pipeline.imaging.bands import rows_to_band
from ...pipeline.jit.kernels import inline, kernel, routine
from ...pipeline.simd.access import load, store
from ...pipeline.simd.lanewise import convert, reinterpret, select, sum_lanes
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span, cast, span_of, stack_span
from ...pipeline.simd.vector import ramp, splat
from .groups import MARGIN, pack_pair
from .sample_layout import (
    HEADER,
    HEADER_SIZE,
    LARGEST_PLANE,
    PADDING,
    PLANE_HEADER_SIZE,
    RELATIVE,
    TILE_COLUMNS,
    TILE_ROWS,
    WIDEST,
    count_tiles,
    tiles_start,
)

#: An image is packed in pieces of about this many bytes, which bounds the memory needed beside the result.
_PIECE_BYTES = 1 << 20

_PLANE_BYTES = TILE_ROWS * TILE_COLUMNS
_GROUPS = _PLANE_BYTES // 8
_SCRATCH_SIZE = _PLANE_BYTES + _GROUPS


class _Tile(NamedTuple):
    """A tile's pixels, column by column. Plane `p` of column `x` is the 16 bytes from `(x * planes + p) * 16`."""

    data: Span
    planes: int
    rows: int  # The rows and columns that lie inside the image. The others may hold anything.
    columns: int


class _Differences(NamedTuple):
    """One plane of a tile, ready to be packed."""

    base: int
    columns: int  # Those up to the last one that differs from the column before it.
    values: Span
    widths: Span
    size: int  # The bytes that its widths and groups will take.


def pack_samples(pixels: Array) -> Array:
    """Pack an array of shape (height, width, channels), of any strides and numeric type, into one stored value."""
    height, width, channels = pixels.shape
    little_endian = pixels.dtype.newbyteorder("<")
    value = bytearray(tiles_start(height, width))
    value[:HEADER_SIZE] = np.array((height, width, channels, pixels.itemsize), HEADER).tobytes()
    offsets = [np.array([len(value)])]
    for piece in _pieces(pixels):
        planes = np.ascontiguousarray(piece, little_endian).view(np.uint8)
        planes.flags.writeable = False  # numba would otherwise compile a version for each state of this flag.
        ends = np.empty(count_tiles(*planes.shape[:2]), np.int64)
        packed = np.empty(len(ends) * planes.shape[2] * LARGEST_PLANE + MARGIN, np.uint8)
        _pack_tiles(planes, pixels.itemsize, np.empty(planes.shape[2] * _PLANE_BYTES, np.uint8), packed, ends)
        offsets.append(len(value) + ends)
        value += packed[: ends[-1]].data
    value[HEADER_SIZE : tiles_start(height, width)] = np.concatenate(offsets).astype("<u8").tobytes()
    value += bytes(PADDING)
    return np.frombuffer(value, np.uint8)


def _pieces(pixels: Array) -> Iterator[Array]:
    """Cut an image into runs of tiles, in stored order: several whole rows of tiles, or parts of one long row."""
    height, width, channels = pixels.shape
    tiles = max(_PIECE_BYTES // (_PLANE_BYTES * channels * pixels.itemsize), 1)
    rows, columns = TILE_ROWS * max(tiles // count_tiles(1, width), 1), TILE_COLUMNS * tiles
    for top in range(0, height, rows):
        for left in range(0, width, columns):
            yield pixels[top : top + rows, left : left + columns]


@kernel
def _pack_tiles(pixels: Array, item_size: int, scratch: Array, packed: Array, ends: Array) -> None:
    """Write the tiles of `pixels` to `packed`, and the offset at which each one ends to `ends`."""
    height, width, planes = pixels.shape
    at, number = 0, 0
    for top in range(0, height, TILE_ROWS):
        for left in range(0, width, TILE_COLUMNS):
            tile = _Tile(span_of(scratch), planes, min(height - top, TILE_ROWS), min(width - left, TILE_COLUMNS))
            rows = span_of(pixels)[(top * width + left) * planes :]
            rows_to_band(rows, width * planes, tile.columns * planes, tile.data)
            at += _pack_tile(tile, item_size, span_of(packed)[at:])
            span_of(ends)[number] = at
            number += 1


@routine
def _pack_tile(tile: _Tile, item_size: int, out: Span) -> int:
    """Pack each plane either as it is or less the previous channel, whichever is smaller. Returns the tile's size."""
    first, second = stack_span(_SCRATCH_SIZE), stack_span(_SCRATCH_SIZE)
    at = 0
    for plane in range(tile.planes):
        best, flag = _take_differences(tile, plane, 0, first), 0
        if plane >= item_size:
            relative = _take_differences(tile, plane, item_size, second)
            if relative.size < best.size:
                best, flag = relative, RELATIVE
        out[at], out[at + 1] = best.columns | flag, best.base
        _write_columns(best, out[at + PLANE_HEADER_SIZE :])
        at += PLANE_HEADER_SIZE + best.size
    return at


@routine
def _take_differences(tile: _Tile, plane: int, distance: int, scratch: Span) -> _Differences:
    """Subtract from each column the one before it. If `distance` is not 0, first subtract the plane that far back."""
    own, reference = tile.data[plane * TILE_ROWS :], tile.data[(plane - distance) * TILE_ROWS :]
    reference_mask = 255 if distance else 0
    # Rows below the image get differences of zero, which take no bits.
    is_inside = ramp(np.uint8, TILE_ROWS) < tile.rows
    values, widths = cast(scratch[:_PLANE_BYTES], np.int8), scratch[_PLANE_BYTES:]
    base = own[tile.rows // 2] - (reference[tile.rows // 2] & reference_mask) & 255
    previous = splat(base, np.uint8, TILE_ROWS)
    for x in range(TILE_COLUMNS):
        at = min(x, tile.columns - 1) * tile.planes * TILE_ROWS  # Right of the image, the last column is repeated.
        column = load(own, at, TILE_ROWS) - (load(reference, at, TILE_ROWS) & reference_mask)
        store(values, x * TILE_ROWS, reinterpret(select(is_inside, column - previous, 0), np.int8))
        previous = column
    size, count = _find_widths(values, widths), tile.columns
    while count and not widths[count - 1]:
        count -= 1
    return _Differences(base, count, values, widths, count + size)


@inline
def _find_widths(differences: Span, out: Span) -> int:
    """Write each column's byte of widths to the start of `out`, and return the size of all groups."""
    for group in range(0, _GROUPS, 4):
        numbers = load(differences, 8 * group, 32)
        # This maps 0, -1, 1, -2, ... to 0, 1, 2, 3, ..., whose bit lengths are the widths that the numbers need.
        bits = reinterpret(numbers << 1 ^ numbers >> 7, np.uint64)
        bits = bits | bits >> 32
        bits = bits | bits >> 16
        store(out, group, convert(bits | bits >> 8, np.uint8))
    used_bits, widths = load(out, 0, _GROUPS), splat(0, np.uint8, _GROUPS)
    for width in range(WIDEST):
        widths = select(used_bits >= 1 << width, widths + 1, widths)
    pairs = reinterpret(widths, np.uint16)
    store(out, 0, convert(pairs | pairs >> 4, np.uint8))
    return i64(sum_lanes(widths))


@inline
def _write_columns(differences: _Differences, out: Span) -> None:
    """Write the widths and then the groups. Up to `MARGIN` bytes after them are overwritten."""
    at = differences.columns
    for x in range(differences.columns):
        widths = out[x] = differences.widths[x]
        at = pack_pair(convert(load(differences.values, x * TILE_ROWS, TILE_ROWS), np.int16), widths, out, at)
