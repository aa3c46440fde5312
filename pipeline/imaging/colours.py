"""Colour adjustments of 8-bit images, made in place and with Pillow's rounding.

`adjust` is the entry point that the colour transforms and the augmentation policies share. Adjustments that map each
level on its own are look-up tables (see tones.py). This file has those that mix channels or neighbouring pixels:
saturation, hue and sharpness.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..jit.kernels import inline, routine
from ..simd.access import load, store
from ..simd.lanewise import convert, maximum, minimum, select
from ..simd.shuffles import deinterleave, interleave, lane
from ..simd.span import Span, copy, stack_span
from ..simd.target import LANES
from ..simd.vector import Vector, splat
from .blocks import BYTES, SPILL_SIZE, close_block, open_block
from .tones import (
    TABLES_SIZE,
    apply_tables,
    blend,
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

_BLOCK = 3 * LANES
# Levels are summed in runs of this many bytes, so that the 32-bit sums cannot overflow.
_SUMMED_BYTES = _BLOCK << 20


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
def _load_pixels(block: Span) -> tuple[Vector, Vector, Vector]:
    red, green, blue = deinterleave((load(block, 0, LANES), load(block, LANES, LANES), load(block, 2 * LANES, LANES)))
    return convert(red, np.float32), convert(green, np.float32), convert(blue, np.float32)


@inline
def _store_pixels(block: Span, red: Vector, green: Vector, blue: Vector) -> None:
    parts = interleave((red, green, blue))
    store(block, 0, parts[0])
    store(block, LANES, parts[1])
    store(block, 2 * LANES, parts[2])


@inline
def _whole(values: Vector) -> Vector:
    """Round positive values down. Unlike `floor`, this is fast on CPUs that have no rounding instruction."""
    return convert(convert(values, np.int32), np.float32)


@inline
def _luma(red: Vector, green: Vector, blue: Vector) -> Vector:
    """The gray level as Pillow computes it: ITU-R 601 with 16-bit weights, which float32 represents exactly."""
    return convert(red * (19595 / 65536) + 0.5 + green * (38470 / 65536) + blue * (7471 / 65536), np.int32)


@routine
def mean_luma(image: Span, channels: int) -> int:
    """The image's mean gray level, rounded to an integer."""
    total, spill = 0, stack_span(SPILL_SIZE)
    for start in range(0, len(image), _SUMMED_BYTES):
        sums = splat(0, np.int32, LANES)
        for at in range(start, min(start + _SUMMED_BYTES, len(image)), _BLOCK):
            red, green, blue = _load_pixels(open_block(image, at, _BLOCK, spill))
            sums += _luma(red, green, blue) if channels == 3 else convert(red + green + blue, np.int32)
        for number in range(LANES):
            total += lane(sums, number)
    return int(total * channels / max(len(image), 1) + 0.5)


@routine
def saturate(image: Span, factor: float) -> None:
    """Blend each pixel with its gray level. A factor of 0 gives gray, and 1 changes nothing."""
    spill = stack_span(SPILL_SIZE)
    for at in range(0, len(image), _BLOCK):
        block = open_block(image, at, _BLOCK, spill)
        red, green, blue = _load_pixels(block)
        gray = convert(_luma(red, green, blue), np.float32)
        _store_pixels(block, blend(gray, red, factor), blend(gray, green, factor), blend(gray, blue, factor))
        close_block(image, at, _BLOCK, spill)


@inline
def _channel(value: Vector, chroma: Vector, sixths: Vector) -> Vector:
    """One channel of the conversion from HSV to RGB. `sixths` is the hue in sixths of a turn, plus an offset."""
    sixths = select(sixths >= 6.0, sixths - 6.0, sixths)
    return convert(value + 0.5 - chroma * minimum(maximum(minimum(sixths, 4.0 - sixths), 0.0), 1.0), np.uint8)


@routine
def turn_hue(image: Span, turns: float) -> None:
    """Rotate each pixel's hue by a fraction of a full turn.

    Hue and saturation are rounded to 8 bits on the way, as in Pillow. Without that rounding, the results would differ
    from Pillow's by more than a level.
    """
    spill, shift = stack_span(SPILL_SIZE), int(turns * 255)
    for at in range(0, len(image), _BLOCK):
        block = open_block(image, at, _BLOCK, spill)
        red, green, blue = _load_pixels(block)
        value = maximum(maximum(red, green), blue)
        spread = value - minimum(minimum(red, green), blue)
        from_red = green - blue + select(green < blue, spread * 6.0, 0.0)
        from_others = select(green == value, blue - red + spread * 2.0, red - green + spread * 4.0)
        hue = convert(select(red == value, from_red, from_others) * 42.5 / maximum(spread, 1.0), np.int32)
        sixths = convert(hue + shift & 255, np.float32) * (6 / 255)
        chroma = _whole(spread * 255.0 / maximum(value, 1.0)) * value * (1 / 255)
        _store_pixels(
            block,
            _channel(value, chroma, sixths + 5.0),
            _channel(value, chroma, sixths + 3.0),
            _channel(value, chroma, sixths + 1.0),
        )
        close_block(image, at, _BLOCK, spill)


@inline
def _levels(source: Span, at: int) -> Vector:
    return convert(load(source, at, LANES), np.int32)


@inline
def _three(source: Span, at: int, step: int) -> Vector:
    return _levels(source, at - step) + _levels(source, at) + _levels(source, at + step)


@routine
def sharpen(image: Span, width: int, channels: int, factor: float, spare: Span) -> None:
    """Blend the image with its 3×3 smoothing, as Pillow does. The pixels on the border do not change.

    `spare` must be at least one vector longer than the image.
    """
    row = width * channels
    if width < 3 or len(image) < 3 * row:
        return
    copy(image, spare)
    inner, spill = image[: len(image) - row - channels], stack_span(SPILL_SIZE)
    for at in range(row + channels, len(inner), LANES):
        centre = _levels(spare, at)
        around = _three(spare, at - row, channels) + _three(spare, at, channels) + _three(spare, at + row, channels)
        smooth = convert(convert(around + (centre << 2), np.float32) * (1 / 13) + 0.5, np.int32)
        sharp = blend(convert(smooth, np.float32), convert(centre, np.float32), factor)
        store(open_block(inner, at, LANES, spill), 0, sharp)
        close_block(inner, at, LANES, spill)
    # The loop above treated the image as one long row, so restore the first and last pixel of each row.
    for start in range(row, len(image), row):
        for at in range(start - channels, start + channels):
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
