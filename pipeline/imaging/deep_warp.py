"""Affine warps of deep images (`values.py`), sampled at the places and with the weights of `warp.py`.

As in the resize, a value whose weight is zero is left out of the sum, and integers are rounded to the nearest.
"""

from __future__ import annotations

import math

import numpy as np

from ..jit.kernels import inline, routine
from ..simd.access import load, store
from ..simd.loops import keep_rolled
from ..simd.span import Span, cast, clear, stack_span
from ..simd.vector import splat
from .filters import BILINEAR, NEAREST
from .formats import FLOAT32, item_size
from .moving import Raster
from .values import BAND_LANES, SLACK, Values, convert_plainly, copy_pixel
from .warp import ROUNDING, Matrix, applied, tap_weight

#: The bytes of a table with a 32-bit number for each of the 4×4 pixels under a bicubic sample, and with 64-bit ones.
_WEIGHTS_SIZE, _STARTS_SIZE = 4 * 16, 8 * 16


def warp_scratch_size(source_values: int, row_values: int, channels: int) -> int:
    """The bytes for the source, one output row and the fill as floats, which any warp but the nearest needs."""
    return 4 * (source_values + row_values + channels) + 3 * SLACK


@routine
def warp_values(
    source: Raster, target: Raster, number_format: int, matrix: Matrix, interpolation: int, fill: Span, scratch: Span
) -> None:
    """`matrix` maps output coordinates to input coordinates. `fill` starts with the bytes of an uncovered pixel."""
    if interpolation == NEAREST or _keeps_grid(matrix):
        _pick_pixels(source, target, matrix, fill)
    else:
        _blend_pixels(source, target, number_format, matrix, 2 if interpolation == BILINEAR else 4, fill, scratch)


@inline
def _keeps_grid(matrix: Matrix) -> bool:
    """Whether pixels' centres land on pixels' centres, as in a quarter turn. Any interpolation then only copies."""
    x, y = applied(matrix, 0.5, 0.5)
    error = 0.0
    for number in (matrix.a, matrix.b, matrix.d, matrix.e, x - 0.5, y - 0.5):
        error += abs(number - np.rint(number))
    return error < ROUNDING


@inline
def _place_of(matrix: Matrix, column: int, row: int) -> tuple[float, float]:
    """A point exactly on the image's top or left edge is inside it, and rounding must not push it out."""
    x, y = applied(matrix, column + 0.5, row + 0.5)
    return x + ROUNDING, y + ROUNDING


@inline
def _pick_pixels(source: Raster, target: Raster, matrix: Matrix, fill: Span) -> None:
    size, at = source.pixel_size, 0
    for row in range(target.height):
        for column in range(target.width):
            x, y = _place_of(matrix, column, row)
            is_inside = 0 <= x < source.width and 0 <= y < source.height
            start = (int(y) * source.width + int(x)) * size if is_inside else 0
            copy_pixel(source.pixels if is_inside else fill, start, target.pixels, at, size)
            at += size


@inline
def _blend_pixels(
    source: Raster, target: Raster, number_format: int, matrix: Matrix, taps: int, fill: Span, scratch: Span
) -> None:
    channels, floats = source.pixel_size // item_size(number_format), cast(scratch, np.float32)
    # The fill is kept as one more pixel after the image, so that it is sampled like any other.
    fill_start = source.height * source.width * channels
    convert_plainly(Values(source.pixels, number_format), Values(scratch, FLOAT32))
    convert_plainly(Values(fill[: source.pixel_size], number_format), Values(scratch[4 * fill_start :], FLOAT32))
    clear(floats[fill_start + channels :][:BAND_LANES])
    line = floats[fill_start + channels + BAND_LANES :]
    weights, starts = cast(stack_span(_WEIGHTS_SIZE), np.float32), cast(stack_span(_STARTS_SIZE), np.int64)
    for row in range(target.height):
        for column in range(target.width):
            x, y = _place_of(matrix, column, row)
            weights[0], starts[0], count = 1.0, fill_start, 1
            if 0 <= x < source.width and 0 <= y < source.height:
                count = _find_taps(source, channels, x - 0.5, y - 0.5, taps, weights, starts)
            for band in range(0, channels, BAND_LANES):
                keep_rolled()
                total = splat(0, np.float32, BAND_LANES)
                for tap in range(count):
                    keep_rolled()
                    total += load(floats, starts[tap] + band, BAND_LANES) * weights[tap]
                store(line, column * channels + band, total)
        out = Values(target.pixels[row * target.width * target.pixel_size :], number_format)
        convert_plainly(Values(cast(line[: target.width * channels], np.uint8), FLOAT32), out)


@inline
def _find_taps(source: Raster, channels: int, x: float, y: float, taps: int, weights: Span, starts: Span) -> int:
    """List the pixels around (x, y) that have a weight, and return their number. The edge's pixels are repeated."""
    left, top, count = math.floor(x), math.floor(y), 0
    for down in range(taps):
        keep_rolled()
        row_weight = tap_weight(y - top, down, taps)
        row = min(max(top + down + 1 - taps // 2, 0), source.height - 1) * source.width
        for across in range(taps):
            keep_rolled()
            weight = row_weight * tap_weight(x - left, across, taps)
            column = min(max(left + across + 1 - taps // 2, 0), source.width - 1)
            weights[count], starts[count] = weight, (row + column) * channels
            count += abs(weight) > 8 * ROUNDING  # A weight this small comes only from the nudge in `_place_of`.
    return count
