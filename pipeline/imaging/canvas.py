"""The last pass over an output row: colour conversion, rounding, normalisation, layout and type."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..jit.kernels import inline
from ..simd.access import load, store
from ..simd.lanewise import maximum, minimum, rint
from ..simd.shuffles import interleave
from ..simd.span import Span, cast, copy
from ..simd.target import LANES
from ..simd.vector import Vector
from .formats import can_stream, item_size, put, put_streaming

#: What the planes of a resized row hold: the canvas's own channels, one gray plane for all of them, or Y, Cb and Cr.
AS_THEY_ARE, GRAY, YCBCR = range(3)


class Canvas(NamedTuple):
    """An output image. Each channel is written as `level * gain + bias`."""

    out: Span  # Bytes.
    height: int
    width: int
    channels: int  # 1, 3 or 4.
    planar: bool
    number_format: int
    streaming: bool
    gain: Span
    bias: Span


@inline
def write_row(canvas: Canvas, y: int, x: int, count: int, planes: Span, stride: int, colour: int, line: Span) -> None:
    """Write `count` pixels from (y, x) on. `planes` holds a row of each plane, `stride` floats apart."""
    if canvas.channels == 3 and colour == YCBCR:  # The commonest case gets a loop of its own, without the test.
        _finish_rgb(canvas, planes, stride, YCBCR, line)
    elif canvas.channels == 3:
        _finish_rgb(canvas, planes, stride, colour, line)
    elif canvas.channels == 4:
        _finish_rgba(canvas, planes, stride, colour, line)
    else:
        for at in range(0, stride, LANES):
            store(line, at, _level(load(planes, at, LANES)) * canvas.gain[0] + canvas.bias[0])
    parts, length = (canvas.channels, count) if canvas.planar else (1, count * canvas.channels)
    for part in range(parts):
        pixel = (part * canvas.height + y) * canvas.width + x
        _write_line(canvas, pixel if canvas.planar else pixel * canvas.channels, line[part * stride :], length)


@inline
def _level(values: Vector) -> Vector:
    """Clip and round to a whole level, so that a fused pipeline gives exactly what its operations give one by one."""
    return rint(minimum(maximum(values, 0.0), 255.0))


@inline
def _rgb_levels(planes: Span, at: int, stride: int, colour: int) -> tuple[Vector, Vector, Vector]:
    step = 0 if colour == GRAY else stride
    first, second, third = load(planes, at, LANES), load(planes, at + step, LANES), load(planes, at + 2 * step, LANES)
    if colour == YCBCR:
        blue, red = second - 128.0, third - 128.0
        first, second, third = first + red * 1.402, first - blue * 0.344136 - red * 0.714136, first + blue * 1.772
    return _level(first), _level(second), _level(third)


@inline
def _finish_rgb(canvas: Canvas, planes: Span, stride: int, colour: int, line: Span) -> None:
    gain, bias = (canvas.gain[0], canvas.gain[1], canvas.gain[2]), (canvas.bias[0], canvas.bias[1], canvas.bias[2])
    for at in range(0, stride, LANES):
        red, green, blue = _rgb_levels(planes, at, stride, colour)
        vectors = red * gain[0] + bias[0], green * gain[1] + bias[1], blue * gain[2] + bias[2]
        start, step = at, stride
        if not canvas.planar:
            vectors, start, step = interleave(vectors), 3 * at, LANES
        store(line, start, vectors[0])
        store(line, start + step, vectors[1])
        store(line, start + 2 * step, vectors[2])


@inline
def _finish_rgba(canvas: Canvas, planes: Span, stride: int, colour: int, line: Span) -> None:
    gain, bias = canvas.gain, canvas.bias
    for at in range(0, stride, LANES):
        red, green, blue = _rgb_levels(planes, at, stride, colour)
        alpha = _level(load(planes, at + 3 * stride, LANES)) if colour == AS_THEY_ARE else red * 0.0 + 255.0
        vectors = (
            red * gain[0] + bias[0],
            green * gain[1] + bias[1],
            blue * gain[2] + bias[2],
            alpha * gain[3] + bias[3],
        )
        start, step = at, stride
        if not canvas.planar:
            vectors, start, step = interleave(vectors), 4 * at, LANES
        store(line, start, vectors[0])
        store(line, start + step, vectors[1])
        store(line, start + 2 * step, vectors[2])
        store(line, start + 3 * step, vectors[3])


@inline
def _write_line(canvas: Canvas, offset: int, line: Span, length: int) -> None:
    size = item_size(canvas.number_format)
    out, whole = canvas.out[offset * size : (offset + length) * size], length & -LANES
    if canvas.streaming and can_stream(out):
        for at in range(0, length, LANES):
            put_streaming(out, at, load(line, at, LANES), canvas.number_format)
        return
    for at in range(0, whole, LANES):
        put(out, at, load(line, at, LANES), canvas.number_format)
    if whole < length:
        rest = cast(line[whole:], np.uint8)
        put(rest, 0, load(line, whole, LANES), canvas.number_format)
        copy(rest[: (length - whole) * size], out[whole * size :])
