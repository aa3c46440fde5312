"""Packing a JPEG's coefficients into tiles, and unpacking them again exactly.

All arithmetic is exact, so every CPU writes the same bytes. An image whose EXIF orientation swaps rows and columns is
stored transposed: that loses nothing in the DCT domain, and leaves the decoder only mirroring to do.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError
from ...dataset_format.common.limits import check_image_size
from ...dataset_format.common.memory import Array
from ...pipeline.jit.kernels import inline, kernel
from ...pipeline.simd.access import load, store
from ...pipeline.simd.lanewise import convert, first_true
from ...pipeline.simd.shuffles import transpose_tile
from ...pipeline.simd.span import Span, cast, clear, span_of, stack_span
from ...pipeline.simd.vector import Vector, splat
from .coefficients import (
    CHROMA,
    FREQUENCIES,
    HALF_ROWS,
    HEADER,
    HEADER_SIZE,
    LONGEST_TILE,
    LUMA,
    MOST_ENERGY,
    MOST_SUBSAMPLING,
    QUANTISERS_SIZE,
    TILE_COLUMNS,
    ZIGZAG,
    Coefficients,
    tile_grid,
)
from .groups import MARGIN, PAIR, folded, pack_pair, smallest_widths, unpack_pair

# libjpeg repeats chroma samples, and does not interpolate them, if a row of half resolution has only one or two.
_NARROWEST_SUBSAMPLED = 5
_FIRST_TRANSPOSING_ORIENTATION = 5
_LONGEST_VALUE = 2**32 - 1  # Offsets have 32 bits.
_TILE_BYTES = 2 * 64 * PAIR
_WEIGHTS_SIZE = 4 * 64 * PAIR
_REFUSED = -1

#: For each frequency in a tile, its place in the JPEG's zigzag order: as the JPEG is, and transposed.
_PLACES = np.argsort(ZIGZAG)[np.stack([FREQUENCIES, FREQUENCIES % 8 * 8 + FREQUENCIES // 8])]

_Shape = tuple[int, int, int, int]  # The stored image's height and width, and its subsampling across and down.


class _PlaneBlocks(NamedTuple):
    """Where the blocks of a plane's tiles lie in memory. Rows and columns are those of the stored image."""

    first: Array  # The flat coefficients of the component that fills each tile's first half,
    second: Array  # and of the one that fills its second half.
    second_row: int  # The row of blocks, within a tile, at which the second half starts.
    rows: int  # Of blocks.
    columns: int
    row_step: int  # In coefficients.
    column_step: int
    places: Array


def pack_coefficients(coefficients: Coefficients, orientation: int) -> Array | None:
    """The bytes of the tiles, or None if decoding them could not give the pixels that libjpeg gives.

    `orientation` is the EXIF orientation that the image's record will hold.
    """
    subsampling = _subsampling(coefficients)
    if subsampling is None:
        return None
    transposed = orientation >= _FIRST_TRANSPOSING_ORIENTATION
    height, width, (across, down) = coefficients.height, coefficients.width, subsampling
    shape = (width, height, down, across) if transposed else (height, width, across, down)
    planes = _planes(coefficients.blocks, shape, transposed)
    quantisers = np.ascontiguousarray(coefficients.quantisers[:, planes[LUMA].places], np.uint16)
    counts = _tile_counts(shape, len(quantisers))
    start = HEADER_SIZE + quantisers.nbytes
    at = start + 4 * (sum(counts) + 1)
    # Most of this is never touched, and so takes no memory.
    out = np.empty(at + sum(counts) * LONGEST_TILE + MARGIN, np.uint8)
    out[:HEADER_SIZE].view(HEADER)[0] = *shape[:2], len(quantisers), *shape[2:], 0
    out[HEADER_SIZE:start], offsets = quantisers.ravel().view(np.uint8), out[start:at].view(np.uint32)
    for number, plane in enumerate(planes):
        own = quantisers[number], quantisers[2 * number]
        at = _pack_plane(plane, *own, offsets[number * counts[LUMA] :], out, at)
        if not 0 <= at <= _LONGEST_VALUE:
            return None
    offsets[-1] = at
    return out[:at]


def unpack_coefficients(data: Array, orientation: int) -> Coefficients:
    """The inverse of `pack_coefficients`. Sampling factors come back in their lowest terms."""
    header = data[:HEADER_SIZE].view(HEADER)[0].item() if len(data) >= HEADER_SIZE else (0,) * len(HEADER)
    height, width, components, across, down, _ = header
    most = MOST_SUBSAMPLING if components == 3 else 1
    if not (height and width and components in (1, 3) and 1 <= across <= most and 1 <= down <= most):
        raise CorruptDatasetError("the header of the coefficient tiles is invalid")
    check_image_size(height, width)
    shape, transposed = (height, width, across, down), orientation >= _FIRST_TRANSPOSING_ORIENTATION
    counts, start = _tile_counts(shape, components), HEADER_SIZE + components * QUANTISERS_SIZE
    if len(data) < start + 4 * (sum(counts) + 1):
        raise CorruptDatasetError("the coefficient tiles are cut short")
    order = -1 if transposed else 1
    sizes = [_block_grid(shape, min(component, CHROMA))[::order] for component in range(components)]
    blocks = tuple(np.empty((*size, 64), np.int16) for size in sizes)
    padded = np.concatenate([data, np.zeros(LONGEST_TILE + MARGIN, np.uint8)])
    offsets = padded[start : start + 4 * (sum(counts) + 1)].view(np.uint32)
    if offsets[0] != start + offsets.nbytes or offsets[-1] != len(data) or (offsets[1:] <= offsets[:-1]).any():
        raise CorruptDatasetError("the offsets of the coefficient tiles are invalid")
    for number, plane in enumerate(_planes(blocks, shape, transposed)):
        if not _unpack_plane(plane, offsets[number * counts[LUMA] :], padded):
            raise CorruptDatasetError("a coefficient tile does not have the length that its offsets give")
    quantisers = np.empty((components, 64), np.uint16)
    quantisers[:, _PLACES[int(transposed)]] = padded[HEADER_SIZE:start].view(np.uint16).reshape(-1, 64)
    sampling = ((down, across) if transposed else (across, down), (1, 1), (1, 1))[:components]
    height, width = (height, width)[::order]
    return Coefficients(height, width, sampling, quantisers, blocks)


def _subsampling(coefficients: Coefficients) -> tuple[int, int] | None:
    """The pixels for each chroma sample, across and down, or None if tiles cannot hold this sampling."""
    if len(coefficients.sampling) == 1:
        return 1, 1
    luma, blue, red = coefficients.sampling
    (across, rest_across), (down, rest_down) = divmod(luma[0], blue[0]), divmod(luma[1], blue[1])
    is_narrow = across == 2 and down <= 2 and coefficients.width < _NARROWEST_SUBSAMPLED
    return None if blue != red or rest_across or rest_down or is_narrow else (across, down)


def _tile_counts(shape: _Shape, components: int) -> list[int]:
    grids = [tile_grid(*shape, plane) for plane in range(min(components, 2))]
    return [rows * columns for rows, columns in grids]


def _block_grid(shape: _Shape, plane: int) -> tuple[int, int]:
    height, width, across, down = shape if plane == CHROMA else (*shape[:2], 1, 1)
    return -(-height // (8 * down)), -(-width // (8 * across))


def _planes(blocks: tuple[Array, ...], shape: _Shape, transposed: bool) -> list[_PlaneBlocks]:
    planes = []
    for number in range(min(len(blocks), 2)):
        first, second, (rows, columns) = blocks[number], blocks[2 * number], _block_grid(shape, number)
        needed = (columns, rows) if transposed else (rows, columns)
        # The kernels check no bounds.
        if (
            first.shape != second.shape
            or first.shape[2:] != (64,)
            or len(first) < needed[0]
            or first.shape[1] < needed[1]
        ):
            raise ValueError(f"blocks of shape {first.shape} and {second.shape} do not cover {needed}")
        first_flat, second_flat = (own.astype(np.int16, copy=False).ravel() for own in (first, second))
        row_step, column_step = (64, 64 * first.shape[1]) if transposed else (64 * first.shape[1], 64)
        second_row, places = HALF_ROWS if number == LUMA else 0, _PLACES[int(transposed)]
        planes.append(_PlaneBlocks(first_flat, second_flat, second_row, rows, columns, row_step, column_step, places))
    return planes


@kernel
def _pack_plane(plane: _PlaneBlocks, first: Array, second: Array, offsets: Array, out: Array, at: int) -> int:
    """Write a plane's tiles from byte `at` on. Returns where they end, or `_REFUSED`.

    `first` and `second` are the quantisers of the two halves.
    """
    blocks, pairs = cast(stack_span(_TILE_BYTES), np.int16), cast(stack_span(_TILE_BYTES), np.int16)
    weights, widths = cast(stack_span(_WEIGHTS_SIZE), np.float32), stack_span(64)
    places = span_of(plane.places)
    for n in range(64):
        # A coefficient whose quantiser is zero adds no energy, but it must still fit its group.
        store(weights, n * PAIR, splat(max(span_of(first)[n], 1), np.float32, 8))
        store(weights, n * PAIR + 8, splat(max(span_of(second)[n], 1), np.float32, 8))
    number = 0
    for row in range(0, plane.rows, HALF_ROWS + plane.second_row):
        for column in range(0, plane.columns, TILE_COLUMNS):
            first_widths = _gather_half(plane, row, column, 0, blocks)
            store(widths, 0, first_widths | _gather_half(plane, row, column, 8, blocks) << 4)
            for start in range(0, 64, PAIR):
                transpose_tile(blocks[start:], 64, pairs[start * PAIR :], PAIR, PAIR)
            span_of(offsets)[number], number = at, number + 1
            at = _pack_tile(pairs, widths, weights, places, span_of(out), at)
            if at == _REFUSED:
                return at
    return at


@inline
def _block_of(plane: _PlaneBlocks, row: int, column: int, lane: int) -> Span:
    """The block in one lane of the tile whose first block is at (`row`, `column`). Empty if outside the image."""
    component = span_of(plane.first) if lane < 8 else span_of(plane.second)
    row, column = row + (lane >> 3) * plane.second_row + (lane & 1), column + (lane >> 1 & 3)
    if row >= plane.rows or column >= plane.columns:
        return component[:0]
    start = row * plane.row_step + column * plane.column_step
    return component[start : start + 64]


@inline
def _gather_half(plane: _PlaneBlocks, row: int, column: int, first_lane: int, blocks: Span) -> Vector:
    """Copy the eight blocks of half a tile to `blocks`, and return the width of each frequency's group."""
    bits = splat(0, np.uint16, 64)
    for lane in range(first_lane, first_lane + 8):
        block = _block_of(plane, row, column, lane)
        coefficients = load(block, 0, 64) if len(block) else splat(0, np.int16, 64)
        store(blocks, 64 * lane, coefficients)
        bits = bits | folded(coefficients)
    return smallest_widths(bits)


@inline
def _pack_tile(pairs: Span, widths: Span, weights: Span, places: Span, out: Span, at: int) -> int:
    """Write a tile and return where it ends, or `_REFUSED`. `pairs` and `widths` are in the JPEG's order."""
    count = 0
    for n in range(64):
        out[at + 1 + n] = both = widths[places[n]]
        count = n + 1 if both else count
    out[at] = count
    at += 1 + count
    # Whole numbers below 2**24 are exact in float32, so rounding affects only sums that are far above the limit.
    energy = splat(0, np.float32, PAIR)
    for n in range(count):
        coefficients = load(pairs, places[n] * PAIR, PAIR)
        values = convert(coefficients, np.float32) * load(weights, n * PAIR, PAIR)
        energy += values * values
        at = pack_pair(coefficients, widths[places[n]], out, at)
    return at if first_true(energy > MOST_ENERGY) == PAIR else _REFUSED


@kernel
def _unpack_plane(plane: _PlaneBlocks, offset_table: Array, padded: Array) -> bool:
    """Fill a plane's blocks. Returns whether each tile ends where the next begins."""
    blocks, pairs = cast(stack_span(_TILE_BYTES), np.int16), cast(stack_span(_TILE_BYTES), np.int16)
    offsets, data, number = span_of(offset_table), span_of(padded), 0
    for row in range(0, plane.rows, HALF_ROWS + plane.second_row):
        for column in range(0, plane.columns, TILE_COLUMNS):
            start = offsets[number]
            count, number = min(data[start], 64), number + 1
            at = start + 1 + count
            clear(pairs)
            for n in range(count):
                values, at = unpack_pair(data, at, data[start + 1 + n])
                store(pairs, span_of(plane.places)[n] * PAIR, values)
            if at != offsets[number] or count != data[start]:
                return False
            for first in range(0, 64, PAIR):
                transpose_tile(pairs[first * PAIR :], PAIR, blocks[first:], 64, PAIR)
            for lane in range(PAIR):
                block = _block_of(plane, row, column, lane)
                if len(block):
                    store(block, 0, load(blocks, 64 * lane, 64))
    return True
