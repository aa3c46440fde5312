"""The last steps for each output row: colour conversion, rounding, layout, normalisation and type.

A row is first rounded to a *line* of bytes in the canvas's layout, and then converted to the canvas's type. Because of
that rounding, a fused pipeline gives exactly what its operations would give one by one.
"""

from __future__ import annotations

from typing import Annotated, NamedTuple

import numpy as np

from ..jit.kernels import inline, routine
from ..simd.access import load, store
from ..simd.lanewise import convert, maximum, minimum
from ..simd.loops import keep_rolled
from ..simd.packed import add_saturating, multiply_rounded
from ..simd.pixels import store_pixels
from ..simd.span import Span
from ..simd.vector import Vector, splat
from .arena import take
from .filters import PADDING
from .formats import PERIOD, item_size, write_levels
from .passes import FRACTION_BITS

#: What the planes of a resized row hold: the canvas's own channels, one gray plane for all of them, or Y, Cb and Cr.
AS_THEY_ARE, GRAY, YCBCR = range(3)

# Adds back the 128 that the passes subtracted, and a half for rounding.
_OFFSET = (128 << FRACTION_BITS) + (1 << FRACTION_BITS - 1)
# JPEG's factors from Cb and Cr to RGB, in units of 2**-15. Red and blue also take Cr and Cb once in full.
_RED_CR, _GREEN_CB, _GREEN_CR, _BLUE_CB = (round(factor * 2**15) for factor in (0.402, -0.344136, -0.714136, 0.772))


class Canvas(NamedTuple):
    """An output image. In a float format, each channel is written as `level * gain + bias`."""

    out: Span  # Bytes.
    height: int
    width: int
    channels: int  # 1, 3 or 4.
    planar: bool
    number_format: int
    streaming: bool
    gain: Annotated[Span, np.float32]
    bias: Annotated[Span, np.float32]


class Target(NamedTuple):
    """The rectangle of a canvas that a resize fills. A line has a part for each plane of the canvas."""

    out: Span  # Bytes.
    start: int  # The offset of the first row that is written.
    row_step: int  # Negative if the image is flipped vertically.
    plane_step: int
    parts: int
    length: int  # Elements in each part.
    number_format: int
    streaming: bool
    factors: Span  # For each part, what `write_levels` takes.


@inline
def make_target(canvas: Canvas, top: int, left: int, height: int, width: int, flipped: bool, arena: Span) -> Target:
    parts = canvas.channels if canvas.planar else 1
    interleaved = canvas.channels // parts
    factors = take(arena, 4 * 2 * PERIOD * parts, np.float32)
    for part in range(parts):
        for channel in range(interleaved):
            for at in range(2 * PERIOD * part + channel, 2 * PERIOD * part + PERIOD, interleaved):
                keep_rolled()
                factors[at], factors[at + PERIOD] = canvas.gain[part + channel], canvas.bias[part + channel]
    pixel = interleaved * item_size(canvas.number_format)
    row = canvas.width * pixel
    start, step = (top + flipped * (height - 1)) * row + left * pixel, -row if flipped else row
    plane, length = canvas.height * row, width * interleaved
    return Target(canvas.out, start, step, plane, parts, length, canvas.number_format, canvas.streaming, factors)


@inline
def write_line(target: Target, n: int, line: Span, stride: int) -> None:
    """Write row `n` from a line whose parts are `stride` apart."""
    for part in range(target.parts):
        levels, factors = line[part * stride : part * stride + target.length], target.factors[2 * PERIOD * part :]
        out = target.out[target.start + n * target.row_step + part * target.plane_step :]
        write_levels(levels, out, factors, target.number_format, target.streaming)


@inline
def _levels(values: Vector) -> Vector:
    """Convert fixed-point values, to which `_OFFSET` has been added, to bytes."""
    return convert(minimum(maximum(values >> FRACTION_BITS, 0), 255), np.uint8)


@routine
def round_row(sums: Span, stride: int, colour: int, channels: int, planar: bool, spare: Span) -> Span:
    """Turn the planes of a resized row, which are `stride` apart, into a line. It is placed somewhere in `spare`."""
    if channels == 3 and not planar:
        # Constant arguments give each of the two commonest cases a loop without tests.
        if colour == YCBCR:
            _round_rgb(sums, stride, stride, True, True, spare)
        else:
            _round_rgb(sums, stride, stride * (colour != GRAY), False, True, spare)
        return spare
    if colour == YCBCR:
        _round_rgb(sums, stride, stride, True, False, spare)
    for channel in range(3 if colour == YCBCR else 0, channels):
        is_missing, plane = channel == 3 and colour != AS_THEY_ARE, sums[channel * stride * (colour == AS_THEY_ARE) :]
        for x in range(0, stride, PADDING):
            keep_rolled()
            levels = splat(255, np.uint8, PADDING) if is_missing else _levels(load(plane, x, PADDING) + _OFFSET)
            store(spare, channel * stride + x, levels)
    if planar or channels == 1:
        return spare
    line = spare[4 * stride :]
    for x in range(0, stride, PADDING):
        keep_rolled()
        red, green = load(spare, x, PADDING), load(spare, stride + x, PADDING)
        blue, alpha = load(spare, 2 * stride + x, PADDING), load(spare, 3 * stride + x, PADDING)
        store_pixels(line[4 * x :], (red, green, blue, alpha))
    return line


@inline
def _round_rgb(sums: Span, stride: int, plane_step: int, is_ycbcr: bool, interleaves: bool, line: Span) -> None:
    for x in range(0, stride, PADDING):
        keep_rolled()
        first = load(sums, x, PADDING) + _OFFSET
        second, third = load(sums, x + plane_step, PADDING), load(sums, x + 2 * plane_step, PADDING)
        if is_ycbcr:
            red = add_saturating(first, third + multiply_rounded(third, _RED_CR))
            green = add_saturating(first, multiply_rounded(second, _GREEN_CB) + multiply_rounded(third, _GREEN_CR))
            blue = add_saturating(first, second + multiply_rounded(second, _BLUE_CB))
        else:
            red, green, blue = first, second + _OFFSET, third + _OFFSET
        levels = _levels(red), _levels(green), _levels(blue)
        if interleaves:
            store_pixels(line[3 * x :], levels)
        else:
            store(line, x, levels[0])
            store(line, stride + x, levels[1])
            store(line, 2 * stride + x, levels[2])
