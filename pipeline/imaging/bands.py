"""The horizontal pass of the resize, which works on one band of rows at a time.

A band is `BAND_ROWS` rows of an image, stored column by column, so that one vector holds one column of one channel.
Each output column is then a weighted sum of whole vectors, and no lanes need to be shuffled.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..jit.kernels import inline, routine
from ..simd.access import load, prefetch, store
from ..simd.lanewise import convert
from ..simd.shuffles import transpose_tile
from ..simd.span import Span, address_of, cast, copy
from ..simd.target import LANES
from .blocks import BYTES
from .filters import ALL, CONTRAST, Filter

#: The height of a band.
BAND_ROWS = LANES
TILE_BYTES = 4 * LANES * LANES


class Layer(NamedTuple):
    """One or more interleaved 8-bit channels of the same resolution, such as RGB, luma alone, or Cb and Cr."""

    data: Span
    in_bands: bool  # Whether `data` holds bands. Otherwise it holds ordinary rows.
    stride: int  # Bytes from one band or row to the next.
    channels: int
    left: int  # The coordinates of the first sample in `data`.
    top: int
    subsampling_x: int
    subsampling_y: int
    kept: int  # Samples on each side of an 8×8 block: `ALL`, or 4 or 2 in a reduced layer (see filters.py).


@routine
def load_band(layer: Layer, row: int, left: int, width: int, columns: Span, tile: Span) -> None:
    """Convert the band that starts at `row` to floats in `columns`. In a banded layer, `row` must start a band."""
    first, count = (left - layer.left) * layer.channels, width * layer.channels
    if layer.in_bands:
        source = layer.data[(row - layer.top) // LANES * layer.stride + first * LANES :]
        for at in range(0, count * LANES, LANES):
            levels = convert(load(source, at, LANES), np.float32)
            store(columns, at, levels if layer.kept == ALL else (levels - 128.0) * (1 / CONTRAST) + 128.0)
        return
    for column in range(0, count, BYTES):
        _load_tile(layer.data[(row - layer.top) * layer.stride + first + column :], layer.stride, tile)
        words = cast(tile, np.int32)
        for word in range(LANES):
            four = load(words, word * LANES, LANES)
            for byte in range(4):
                store(columns, (column + 4 * word + byte) * LANES, convert(four >> 8 * byte & 255, np.float32))


@inline
def _load_tile(source: Span, stride: int, tile: Span) -> None:
    """Transpose a tile of rows. Treating four bytes as one element takes a quarter of the shuffles."""
    if (LANES - 1) * stride + BYTES <= len(source):
        for row in range(LANES):
            store(tile, row * BYTES, load(source, row * stride, BYTES))
            prefetch(address_of(source) + (row + LANES) * stride)
    else:  # The image ends within this tile. The rest of the tile keeps old values, which are never used.
        for row in range(min(LANES, (len(source) + stride - 1) // stride)):
            copy(source[row * stride : min(row * stride + BYTES, len(source))], tile[row * BYTES :])
    words = cast(tile, np.int32)
    transpose_tile(words, LANES, words, LANES, LANES)


@routine
def resize_band(columns: Span, channels: int, across: Filter, rows: Span, row_stride: int, tile: Span) -> None:
    """Resize a band horizontally, and write it as `LANES` rows that have `across.stride` floats for each channel."""
    sums, step = cast(tile, np.float32), channels * LANES
    for channel in range(channels):
        plane = columns[channel * LANES :]
        for start in range(0, across.stride, LANES):
            # A constant number of taps lets the compiler unroll their loop. These cases cover shrinking by up to two.
            if across.taps == 2:
                _sum_columns(plane, step, across, 2, start, sums)
            elif across.taps == 3:
                _sum_columns(plane, step, across, 3, start, sums)
            elif across.taps == 4:
                _sum_columns(plane, step, across, 4, start, sums)
            else:
                for n in range(start, start + LANES, 4):
                    _sum_four_columns(plane, step, across, n, sums[(n - start) * LANES :])
            transpose_tile(sums, LANES, rows[channel * across.stride + start :], row_stride, LANES)


@inline
def _sum_columns(plane: Span, step: int, across: Filter, taps: int, start: int, sums: Span) -> None:
    first, weights = across.first[start:], across.weights[start:]
    for n in range(LANES):
        at = first[n] * step
        total = load(plane, at, LANES) * weights[n]
        for tap in range(1, taps):
            total += load(plane[tap * step :], at, LANES) * weights[tap * across.stride :][n]
        store(sums, n * LANES, total)


@inline
def _sum_four_columns(plane: Span, step: int, across: Filter, n: int, sums: Span) -> None:
    """Compute four output columns together, so that the CPU can overlap their chains of additions."""
    first, weights = across.first, across.weights
    at_a, at_b, at_c, at_d = first[n] * step, first[n + 1] * step, first[n + 2] * step, first[n + 3] * step
    a, b = load(plane, at_a, LANES) * weights[n], load(plane, at_b, LANES) * weights[n + 1]
    c, d = load(plane, at_c, LANES) * weights[n + 2], load(plane, at_d, LANES) * weights[n + 3]
    for tap in range(1, across.taps):
        source, weight = plane[tap * step :], weights[tap * across.stride + n :]
        a, b = a + load(source, at_a, LANES) * weight[0], b + load(source, at_b, LANES) * weight[1]
        c, d = c + load(source, at_c, LANES) * weight[2], d + load(source, at_d, LANES) * weight[3]
    store(sums, 0, a)
    store(sums, LANES, b)
    store(sums, 2 * LANES, c)
    store(sums, 3 * LANES, d)
