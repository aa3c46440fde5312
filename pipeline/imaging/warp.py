"""Affine warps of 8-bit images, sampled as Pillow's `transform` samples them.

Pixel (x, y) covers the square from (x, y) to (x + 1, y + 1). `warp` handles any matrix, and holds a pixel of up to
four channels in one 32-bit lane. `shift_rows` is a much faster special case, for matrices that only move whole rows.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..jit.kernels import inline, routine
from ..simd.access import gather_words, load, store, three_of_four
from ..simd.lanewise import convert, first_true, floor, maximum, minimum, reinterpret, select
from ..simd.span import Span, cast, copy, stack_span
from ..simd.target import LANES
from ..simd.vector import Vector, ramp, splat
from .blocks import BYTES
from .filters import BILINEAR, NEAREST

#: The size of the largest image that `warp` can read, since it computes offsets as int32.
MOST_BYTES = 2**31 - 1

# Added before truncating, as Pillow does, to a whole level. Otherwise float32's error would darken flat areas by one.
_NUDGE = 1 / 256
#: A matrix entry or a coordinate this close to zero is zero but for rounding, as the cosine of 90 degrees is.
ROUNDING = 1e-9
# `_upright_sources` serves outputs of up to this many rows and columns, since its tables are on the stack.
_TABLE_LENGTH = 4096
_TABLE_BYTES = 4 * _TABLE_LENGTH


class Matrix(NamedTuple):
    """The affine map that takes (x, y) to (a x + b y + c, d x + e y + f)."""

    a: float
    b: float
    c: float
    d: float
    e: float
    f: float


@routine
def inverse_affine(
    centre_x: float,
    centre_y: float,
    angle: float,
    shift_x: float,
    shift_y: float,
    scale: float,
    shear_x: float,
    shear_y: float,
) -> Matrix:
    """The map from output to input coordinates for torchvision's `affine`, whose angles are in degrees.

    The image is sheared, turned clockwise and scaled about a centre, and then shifted.
    """
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    slant_x, slant_y = math.tan(math.radians(shear_x)), math.tan(math.radians(shear_y))
    # (a, d) and (b, e) are where the shear and the turn take the two unit vectors. Their determinant is 1.
    a, d = cos + sin * slant_y, sin - cos * slant_y
    b, e = -a * slant_x - sin, -d * slant_x + cos
    # The order of these operations is torchvision's, since the last bits decide ties in `_upright_sources`.
    a, b, d, e = e / scale, -b / scale, -d / scale, a / scale
    x, y = -centre_x - shift_x, -centre_y - shift_y
    return Matrix(a, b, a * x + b * y + centre_x, d, e, d * x + e * y + centre_y)


@inline
def inverted(matrix: Matrix) -> Matrix:
    factor = 1 / (matrix.a * matrix.e - matrix.b * matrix.d)
    a, b, d, e = matrix.e * factor, -matrix.b * factor, -matrix.d * factor, matrix.a * factor
    return Matrix(a, b, -a * matrix.c - b * matrix.f, d, e, -d * matrix.c - e * matrix.f)


@inline
def applied(matrix: Matrix, x: float, y: float) -> tuple[float, float]:
    return matrix.a * x + matrix.b * y + matrix.c, matrix.d * x + matrix.e * y + matrix.f


def moves_rows(matrix: Matrix) -> bool:
    """Whether `shift_rows` gives the same result for this matrix as `warp` with nearest-neighbour sampling."""
    return (matrix.a, matrix.d, matrix.e) == (1, 0, 1)


@routine
def shift_rows(source: Span, target: Span, channels: int, matrix: Matrix, background: Span) -> None:
    """Warp by copying each row, shifted. Uncovered pixels come from `background`, one row in the fill colour."""
    size = len(background)
    height = len(source) // size
    for y in range(height):
        row, source_y = target[y * size : (y + 1) * size], math.floor(y + 0.5 + matrix.f)
        shift = math.floor(0.5 + matrix.b * (y + 0.5) + matrix.c) * channels
        if not 0 <= source_y < height or abs(shift) >= size:
            copy(background, row)
            continue
        start, stop = max(-shift, 0), min(size - shift, size)
        copy(source[source_y * size + start + shift : source_y * size + stop + shift], row[start:])
        copy(background[: abs(shift)], row[stop if shift > 0 else 0 :])


class _Image(NamedTuple):
    pixels: Span  # At least four bytes.
    height: int
    width: int
    channels: int


@routine
def warp(
    source: Span,
    height: int,
    width: int,
    target: Span,
    out_height: int,
    out_width: int,
    channels: int,
    matrix: Matrix,
    interpolation: int,
    fill: int,
) -> None:
    """Warp an HWC image of 1 to 4 channels.

    `matrix` maps output coordinates to input coordinates. Byte `n` of `fill` is the level of channel `n` in uncovered
    pixels.
    """
    tiny, rest = stack_span(8), stack_span(BYTES)
    pixels = source[: height * width * channels]
    if len(pixels) < 4:
        copy(pixels, tiny)
        pixels = tiny
    image, end = _Image(pixels, height, width, channels), out_height * out_width * channels
    steps_x, steps_y = ramp(np.float32, LANES) * matrix.a, ramp(np.float32, LANES) * matrix.d
    by_column, by_row = cast(stack_span(_TABLE_BYTES), np.float32), cast(stack_span(_TABLE_BYTES), np.float32)
    is_sideways = abs(matrix.a) + abs(matrix.e) < ROUNDING
    has_tables = is_sideways or abs(matrix.b) + abs(matrix.d) < ROUNDING
    has_tables = has_tables and interpolation == NEAREST and max(out_height, out_width) <= _TABLE_LENGTH
    if has_tables:
        _upright_sources(matrix, is_sideways, by_column[: out_width + LANES - 1 & -LANES], by_row[:out_height])
    for row in range(out_height):
        for column in range(0, out_width, LANES):
            if has_tables:
                x, y = load(by_column, column, LANES), splat(by_row[row], np.float32, LANES)
                if is_sideways:
                    x, y = y, x
            else:
                # A point exactly on the image's top or left edge is inside it, and rounding must not push it out.
                first_x, first_y = applied(matrix, column + 0.5, row + 0.5)
                x, y = steps_x + (first_x + ROUNDING), steps_y + (first_y + ROUNDING)
            words = _sample(image, x, y, interpolation, fill)
            at = (row * out_width + column) * channels
            if at + BYTES <= end:  # Bytes stored past the row's end are overwritten by the next row.
                _store_pixels(target[at:], words, channels)
            else:
                _store_pixels(rest, words, channels)
                copy(rest[: min(LANES, out_width - column) * channels], target[at:])


@inline
def _upright_sources(matrix: Matrix, is_sideways: bool, by_column: Span, by_row: Span) -> None:
    """The nearest source row or column of each output column and row, for a turn by a multiple of 90 degrees.

    Whole rows of such a warp can lie exactly between two source pixels. These ties are broken as in Pillow, which
    adds up the steps: in float64 if the image is not turned, and otherwise with 16 bits after the point.
    """
    x, y = matrix.c + (matrix.a + matrix.b) * 0.5, matrix.f + (matrix.d + matrix.e) * 0.5
    is_turned = matrix.b != 0 or matrix.d != 0
    _add_up(y if is_sideways else x, matrix.d if is_sideways else matrix.a, is_turned, by_column)
    _add_up(x if is_sideways else y, matrix.b if is_sideways else matrix.e, is_turned, by_row)


@inline
def _add_up(position: float, step: float, in_fixed_point: bool, sources: Span) -> None:
    if in_fixed_point:
        position, step = np.floor(position * 65536 + 0.5) / 65536, np.floor(step * 65536 + 0.5) / 65536
    for n in range(len(sources)):
        sources[n] = np.floor(position)
        position += step


@inline
def _sample(image: _Image, x: Vector, y: Vector, interpolation: int, fill: int) -> Vector:
    inside = (x >= 0.0) & (x < image.width) & (y >= 0.0) & (y < image.height)
    if first_true(inside) == LANES:
        return splat(fill, np.int32, LANES)
    # With the operands in this order, a NaN coordinate becomes 0 and cannot cause a read outside the image.
    x, y = minimum(maximum(x, 0.0), image.width), minimum(maximum(y, 0.0), image.height)
    if interpolation == NEAREST:
        words = _fetch(image, convert(x, np.int32), convert(y, np.int32))
    elif interpolation == BILINEAR:
        words = _interpolate(image, x - 0.5, y - 0.5, 2)
    else:
        words = _interpolate(image, x - 0.5, y - 0.5, 4)
    return select(inside, words, fill)


@inline
def _fetch(image: _Image, column: Vector, row: Vector) -> Vector:
    column, row = minimum(maximum(column, 0), image.width - 1), minimum(maximum(row, 0), image.height - 1)
    offsets = row * (image.width * image.channels) + column * image.channels
    starts = minimum(offsets, len(image.pixels) - 4)  # The last pixel's word must not reach past the image.
    return gather_words(image.pixels, starts) >> (offsets - starts << 3)


@inline
def _interpolate(image: _Image, x: Vector, y: Vector, taps: int) -> Vector:
    left, top = floor(x), floor(y)
    column, row = convert(left, np.int32) + (1 - taps // 2), convert(top, np.int32) + (1 - taps // 2)
    red = green = blue = alpha = splat(_NUDGE, np.float32, LANES)
    for down in range(taps):
        row_weight = tap_weight(y - top, down, taps)
        for across in range(taps):
            words = _fetch(image, column + across, row + down)
            weight = row_weight * tap_weight(x - left, across, taps)
            red += _channel(words, 0) * weight
            green += _channel(words, 8) * weight
            blue += _channel(words, 16) * weight
            alpha += _channel(words, 24) * weight
    return _level(red) | _level(green) << 8 | _level(blue) << 16 | _level(alpha) << 24


@inline
def tap_weight(fraction: Vector, tap: int, taps: int) -> Vector:
    """The weight of one tap: linear, or Keys' cubic with a = -1 as in Pillow's warp (its resize uses a = -0.5)."""
    distance = fraction if 2 * tap < taps else 1.0 - fraction
    if taps == 2:
        return 1.0 - distance
    if tap == 1 or tap == 2:
        return (distance - 2.0) * distance * distance + 1.0
    return ((2.0 - distance) * distance - 1.0) * distance


@inline
def _channel(words: Vector, shift: int) -> Vector:
    return convert(words >> shift & 255, np.float32)


@inline
def _level(values: Vector) -> Vector:
    return convert(minimum(maximum(values, 0.0), 255.0), np.int32)


@inline
def _store_pixels(target: Span, words: Vector, channels: int) -> None:
    if channels == 3:
        store(target, 0, three_of_four(reinterpret(words, np.uint8)))
    elif channels == 1:
        store(target, 0, convert(words, np.uint8))
    elif channels == 2:
        store(cast(target, np.uint16), 0, convert(words, np.uint16))
    else:
        store(target, 0, reinterpret(words, np.uint8))
