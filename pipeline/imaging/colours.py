"""Colour adjustments of 8-bit images, made in place and with Pillow's rounding.

`adjust` is the entry point that the colour transforms and the augmentation policies share. Adjustments that map each
level on its own are look-up tables (see tones.py). This file has those that mix channels or neighbouring pixels:
saturation, hue and sharpness. They work in 16-bit integers, of which a vector holds twice as many as floats.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..jit.kernels import inline, routine
from ..simd.access import load, store
from ..simd.lanewise import convert, maximum, minimum, reinterpret, select
from ..simd.loops import keep_rolled
from ..simd.packed import join, multiply_high, multiply_rounded, narrow_to_bytes, zip_lanes
from ..simd.pixels import load_rgb, store_pixels
from ..simd.shuffles import lane, piece
from ..simd.span import Span, copy, stack_span
from ..simd.vector import Vector, splat
from .blocks import BYTES, SPILL_SIZE, close_block, open_block
from .tones import (
    TABLES_SIZE,
    apply_tables,
    blend_tables,
    equalize_tables,
    invert_tables,
    mask_tables,
    reset_tables,
    stretch_tables,
)

#: The kinds of adjustment. `adjust` relies on their order: those up to EQUALIZE are look-up tables, and the tables of
#: those up to SOLARIZE do not depend on the image.
BRIGHTNESS, POSTERIZE, SOLARIZE, CONTRAST, AUTOCONTRAST, EQUALIZE, SATURATION, HUE, SHARPNESS = range(9)

# A block has as many pixels as a vector has bytes.
_BLOCK = 3 * BYTES
_HALF = BYTES // 2
# Levels are summed in runs of this many bytes, so that the 16-bit sums cannot overflow.
_SUMMED_BYTES = 64 * _BLOCK


class Picture(NamedTuple):
    """A uint8 image of 1 or 3 interleaved channels, with the scratch memory that `adjust` needs."""

    pixels: Span
    width: int
    channels: int
    tables: Span
    spare: Span


def scratch_size(image_bytes: int) -> int:
    """The bytes of scratch that `open_picture` needs."""
    return TABLES_SIZE + image_bytes + BYTES


@inline
def open_picture(pixels: Span, width: int, channels: int, scratch: Span) -> Picture:
    return Picture(pixels, width, channels, scratch[:TABLES_SIZE], scratch[TABLES_SIZE:])


@inline
def _widened(levels: Vector) -> Vector:
    """Bytes as int16, in an order that only `_narrowed` undoes. Keeping their order would take more instructions."""
    low, high = zip_lanes(levels, splat(0, np.uint8, BYTES))
    return reinterpret(join(low, high), np.int16)


@inline
def _narrowed(values: Vector) -> Vector:
    """The reverse of `_widened`, which also clips to 0..255."""
    return narrow_to_bytes(piece(values, 0, _HALF), piece(values, _HALF, _HALF))


@inline
def _load_widened(block: Span) -> tuple[Vector, Vector, Vector]:
    red, green, blue = load_rgb(block, BYTES)
    return _widened(red), _widened(green), _widened(blue)


@inline
def _luma(red: Vector, green: Vector, blue: Vector) -> Vector:
    """The gray level as Pillow computes it: `19595 * red + 38470 * green + 7471 * blue + 32768 >> 16`.

    The weights add up to 2**16, so green can be taken out. The other two are split into a high and a low byte
    (77 * 256 - 117 and 29 * 256 + 47), and then every partial sum fits in 16 bits.
    """
    red, blue = red - green, blue - green
    return green + (red * 77 + blue * 29 + 128 + (blue * 47 - red * 117 >> 8) >> 8)


class _Factor(NamedTuple):
    """A blend's factor, rounded up to `whole + fraction / 2**15`."""

    whole: int
    fraction: int
    limit: int  # Differences are clipped to this size, where the result is clipped anyway, so that nothing overflows.


@inline
def _split(factor: float) -> _Factor:
    fixed = math.ceil(min(factor, 255.0) * 2**15)
    return _Factor(fixed >> 15, fixed & 0x7FFF, min(32000 // ((fixed >> 15) + 1), 255))


@inline
def _blend(base: Vector, values: Vector, factor: _Factor) -> Vector:
    """Interpolate widened levels from `base` (a factor of 0) to `values` (a factor of 1), and round down to bytes."""
    difference = minimum(maximum(values - base, -factor.limit), factor.limit)
    # A product that should be a whole number, such as -10 * 1.3, must not fall just below it. So a negative difference
    # takes the fraction rounded down.
    part = multiply_high(difference << 1, (difference >> 15) + factor.fraction)
    return _narrowed(base + difference * factor.whole + part)


@routine
def mean_luma(image: Span, channels: int) -> int:
    """The image's mean gray level, rounded to an integer."""
    total, spill = 0, stack_span(SPILL_SIZE)
    for start in range(0, len(image), _SUMMED_BYTES):
        sums = splat(0, np.int16, BYTES)
        for at in range(start, min(start + _SUMMED_BYTES, len(image)), _BLOCK):
            red, green, blue = _load_widened(open_block(image, at, _BLOCK, spill))
            sums += _luma(red, green, blue) if channels == 3 else red + green + blue
        for number in range(BYTES):
            total += lane(sums, number) & 0xFFFF
    return int(total * channels / max(len(image), 1) + 0.5)


@routine
def saturate(image: Span, factor: float) -> None:
    """Blend each pixel with its gray level. A factor of 0 gives gray, and 1 changes nothing."""
    spill, fixed = stack_span(SPILL_SIZE), _split(factor)
    for at in range(0, len(image), _BLOCK):
        block = open_block(image, at, _BLOCK, spill)
        red, green, blue = _load_widened(block)
        gray = _luma(red, green, blue)
        store_pixels(block, (_blend(gray, red, fixed), _blend(gray, green, fixed), _blend(gray, blue, fixed)))
        close_block(image, at, _BLOCK, spill)


@inline
def _quotient(numerator: Vector, factor: float, denominator: Vector) -> Vector:
    """`numerator * factor / denominator`, rounded down, for int16 lanes that are not negative."""
    above, below = reinterpret(numerator, np.int32), reinterpret(denominator, np.int32)
    even = convert(above & 0xFFFF, np.float32) * factor / convert(below & 0xFFFF, np.float32)
    odd = convert(above >> 16, np.float32) * factor / convert(below >> 16, np.float32)
    return reinterpret(convert(even, np.int32) | convert(odd, np.int32) << 16, np.int16)


@inline
def _as_fraction(levels: Vector) -> Vector:
    """Bytes as widened fractions of 255, in units of 2**-15. A byte repeated twice is 257 times the byte."""
    low, high = zip_lanes(levels, levels)
    return reinterpret(reinterpret(join(low, high), np.uint16) >> 1, np.int16)


@inline
def _distance(hues: Vector, hue: int) -> Vector:
    return maximum(hues - hue, hue - hues)


@inline
def _channel(value: Vector, chroma: Vector, share: Vector) -> Vector:
    """One channel of the conversion from HSV to RGB: `value` less `share` 255ths, at most all, of `chroma`."""
    return _narrowed(value - multiply_rounded(chroma, _as_fraction(_narrowed(share))) >> 7)


@routine
def turn_hue(image: Span, turns: float) -> None:
    """Rotate each pixel's hue by a fraction of a full turn.

    Hue and saturation are rounded to 8 bits on the way, as in Pillow. Without that rounding, the results would differ
    from Pillow's by more than a level.
    """
    spill, shift, zero = stack_span(SPILL_SIZE), int(turns * 255), splat(0, np.uint8, BYTES)
    for at in range(0, len(image), _BLOCK):
        block = open_block(image, at, _BLOCK, spill)
        red, green, blue = load_rgb(block, BYTES)
        highest = maximum(maximum(red, green), blue)
        value, spread = _widened(highest), _widened(highest - minimum(minimum(red, green), blue))
        # In sixths of a turn, the hue is that of the highest channel plus the other two's difference over the spread.
        is_red, is_green = red == highest, green == highest
        primary = select(is_red, select(green < blue, zero + 6, 0), select(is_green, zero + 2, 4))
        ahead, behind = (
            select(is_red, green, select(is_green, blue, red)),
            select(is_red, blue, select(is_green, red, green)),
        )
        hue = _quotient(_widened(primary) * spread + _widened(ahead) - _widened(behind), 255 / 6, maximum(spread, 1))
        saturation = _quotient(spread, 255.0, maximum(value, 1))
        # From here on, a sixth of a turn is 255, and levels have seven bits after the binary point.
        hue, value = (hue + shift & 255) * 6, value << 7
        chroma, value = multiply_rounded(value, (saturation << 7) + (saturation >> 1)), value + 64
        red = _channel(value, chroma, 2 * 255 - _distance(hue, 3 * 255))
        green = _channel(value, chroma, _distance(hue, 2 * 255) - 255)
        blue = _channel(value, chroma, _distance(hue, 4 * 255) - 255)
        store_pixels(block, (red, green, blue))
        close_block(image, at, _BLOCK, spill)


@inline
def _three(source: Span, at: int, step: int) -> Vector:
    left, right = load(source, at - step, BYTES), load(source, at + step, BYTES)
    return _widened(left) + _widened(load(source, at, BYTES)) + _widened(right)


@routine
def sharpen(image: Span, width: int, channels: int, factor: float, spare: Span) -> None:
    """Blend the image with its 3×3 smoothing, as Pillow does. The pixels on the border do not change.

    `spare` must be at least one vector longer than the image.
    """
    row = width * channels
    if width < 3 or len(image) < 3 * row:
        return
    copy(image, spare)
    inner, spill, fixed = image[: len(image) - row - channels], stack_span(SPILL_SIZE), _split(factor)
    for at in range(row + channels, len(inner), BYTES):
        centre = _widened(load(spare, at, BYTES))
        around = _three(spare, at - row, channels) + _three(spare, at, channels) + _three(spare, at + row, channels)
        smooth = multiply_high(around + (centre << 2) + 6, 2**16 // 13 + 1)  # The weights add up to 13.
        store(open_block(inner, at, BYTES, spill), 0, _blend(smooth, centre, fixed))
        close_block(inner, at, BYTES, spill)
    # The loop above treated the image as one long row, so restore the first and last pixel of each row.
    for start in range(row, len(image), row):
        for at in range(start - channels, start + channels):
            keep_rolled()
            image[at] = spare[at]


@routine
def adjust(picture: Picture, pending: bool, kind: int, amount: float) -> bool:
    """Make one adjustment, and return whether the picture's tables still have to be applied to its pixels.

    Consecutive tone curves are combined in the tables, so that they cost one pass over the image. Pass the previous
    call's result as `pending`, and call `apply_tables` if the last call returns True.
    """
    pixels, width, channels, tables, spare = picture
    if pending and kind > SOLARIZE:
        apply_tables(tables, pixels)
    if kind <= EQUALIZE and (not pending or kind > SOLARIZE):
        reset_tables(tables)
    if kind in (BRIGHTNESS, CONTRAST):
        blend_tables(tables, mean_luma(pixels, channels) if kind == CONTRAST else 0, amount)
    elif kind == POSTERIZE:
        mask_tables(tables, 0xFF00 >> int(amount))
    elif kind == SOLARIZE:
        invert_tables(tables, math.ceil(amount))
    elif kind == AUTOCONTRAST:
        stretch_tables(tables, pixels, channels)
    elif kind == EQUALIZE:
        equalize_tables(tables, pixels, channels)
    elif kind == SHARPNESS:
        sharpen(pixels, width, channels, amount, spare)
    elif kind == SATURATION and channels == 3:
        saturate(pixels, amount)
    elif kind == HUE and channels == 3:
        turn_hue(pixels, amount)
    return kind <= EQUALIZE
