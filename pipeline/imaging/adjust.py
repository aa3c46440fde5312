"""The colour adjustments that transforms and policies share, each named by a number."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..kernels import inline, routine
from ..simd.span import Span
from .blocks import BYTES
from .colours import mean_luma, saturate, turn_hue
from .sharpen import sharpen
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

#: The first three need not see the image, and the first six only change its tables.
BRIGHTNESS, POSTERIZE, SOLARIZE, CONTRAST, AUTOCONTRAST, EQUALIZE, SATURATION, HUE, SHARPNESS = range(9)


class Picture(NamedTuple):
    """A uint8 image of 1 or 3 interleaved channels, and the memory to work on it."""

    pixels: Span
    width: int
    channels: int
    tables: Span
    spare: Span


def scratch_size(image_bytes: int) -> int:
    return TABLES_SIZE + image_bytes + BYTES


@inline
def open_picture(pixels: Span, width: int, channels: int, scratch: Span) -> Picture:
    return Picture(pixels, width, channels, scratch[:TABLES_SIZE], scratch[TABLES_SIZE:])


@routine
def adjust(picture: Picture, pending: bool, kind: int, amount: float) -> bool:
    """Make one adjustment. `pending`, and the result, say that the tables have yet to be applied."""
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
