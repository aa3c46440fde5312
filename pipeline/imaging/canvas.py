"""The last steps for each output row: colour conversion, rounding, layout, normalisation and type.

A row is first rounded to a *line* of bytes in the canvas's layout, and then converted to the canvas's type. Because of
that rounding, a fused pipeline gives exactly what its operations would give one by one.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..jit.kernels import inline, routine
from ..simd.access import load, store
from ..simd.fixed_point import add_saturating, multiply_fraction
from ..simd.lanewise import convert, maximum, minimum
from ..simd.shuffles import interleave
from ..simd.span import Span, cast
from ..simd.vector import Vector
from .arena import take
from .filters import STRIP
from .formats import PERIOD, item_size, write_levels
from .passes import FRACTION_BITS, Taps, resize_down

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
    gain: Span
    bias: Span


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


@inline
def round_channel(taps: Taps, stride: int, line: Span) -> None:
    """Resize one channel vertically, into `stride` bytes of a line."""
    for strip in range(stride // STRIP):
        store(line, strip * STRIP, _levels(resize_down(taps, strip) + _OFFSET))


@routine
def round_colours(taps: tuple[Taps, Taps, Taps], is_ycbcr: bool, planar: bool, stride: int, line: Span) -> None:
    """Resize three channels vertically, into a line of RGB that is `stride` pixels long."""
    for strip in range(stride // STRIP):
        first = resize_down(taps[0], strip) + _OFFSET
        second, third = resize_down(taps[1], strip), resize_down(taps[2], strip)
        if is_ycbcr:
            red = add_saturating(first, third + multiply_fraction(third, _RED_CR))
            green = add_saturating(first, multiply_fraction(second, _GREEN_CB) + multiply_fraction(third, _GREEN_CR))
            blue = add_saturating(first, second + multiply_fraction(second, _BLUE_CB))
        else:
            red, green, blue = first, second + _OFFSET, third + _OFFSET
        levels, start, step = (_levels(red), _levels(green), _levels(blue)), strip * STRIP, stride
        if not planar:
            levels, start, step = interleave(levels), 3 * start, STRIP
        store(line, start, levels[0])
        store(line, start + step, levels[1])
        store(line, start + 2 * step, levels[2])


@inline
def interleave_four(planes: Span, stride: int, line: Span) -> None:
    for x in range(0, stride, 16):
        pixels = convert(load(planes, x, 16), np.uint32)
        for channel in range(1, 4):
            pixels = pixels | convert(load(planes, channel * stride + x, 16), np.uint32) << 8 * channel
        store(cast(line, np.uint32), x, pixels)
