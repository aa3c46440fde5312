"""Cropping and resizing deep images (`values.py`), with the filters of the 8-bit resize but in float32.

The source arrives a few rows at a time, so a decoder never holds more than one row of tiles. Each row is resized
across into a ring of rows, and an output row is written as soon as the last source row under it has arrived. A crop
or a nearest-neighbour resize only copies pixels, and so keeps every bit.

A value whose weight is zero is left out of the sum. A NaN therefore spreads only to the outputs that depend on it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..jit.kernels import inline, routine
from ..simd.access import load, store
from ..simd.lanewise import select
from ..simd.loops import keep_rolled
from ..simd.span import Span, cast, clear
from ..simd.vector import splat
from .arena import OVERHEAD, take
from .canvas import Canvas
from .filters import PADDING, Filter, is_unscaled, make_float_filter, most_taps
from .formats import FLOAT32, item_size
from .resize import Geometry
from .values import BAND_LANES, SLACK, STEP, Values, convert_plainly, convert_values, copy_pixel

#: `start_deep_resize` takes this many pieces of its arena.
_PIECES = 10


class DeepResizer(NamedTuple):
    """A resize in progress. The canvas's `gain` is a `factor_table`, or one for each band if it is planar, or empty."""

    geometry: Geometry
    canvas: Canvas
    source_format: int
    down: Filter
    across: Filter
    written: Span  # One number: the output rows that are done.
    floats: Span  # A source row as float32, and later an output row.
    ring: Span  # The latest `down.taps` rows, resized across.
    line: Span  # An output row in the source's format.
    plane: Span  # One band of that.


def deep_scratch_size(source: tuple[int, int], output: tuple[int, int], channels: int, scale: float) -> int:
    """The bytes of an arena for sources and outputs up to these (height, width), if no side shrinks over `scale`."""
    taps = [min(most_taps(scale), side) for side in source]
    filters = sum(4 * (count + 1) * (side + PADDING) for count, side in zip(taps, output, strict=True))
    row, source_row = (4 * (width * channels + STEP) + SLACK for width in (output[1], source[1]))
    return int(filters + max(row, source_row) + (taps[0] + 2) * row + (_PIECES + 1) * OVERHEAD)


@routine
def start_deep_resize(geometry: Geometry, canvas: Canvas, source_format: int, arena: Span) -> DeepResizer:
    down = make_float_filter(geometry.down, geometry.height, geometry.interpolation, arena)
    across = make_float_filter(geometry.across, geometry.width, geometry.interpolation, arena)
    row, written = _ring_row(geometry, canvas), take(arena, 8, np.int64)
    written[0] = 0
    floats = take(arena, max(4 * row, 4 * across.length * canvas.channels + SLACK), np.float32)
    ring = take(arena, 4 * down.taps * row, np.float32)
    if down.taps > 1 or across.taps > 1:  # Stale bytes in the spare lanes could be subnormal floats, which are slow.
        clear(floats)
    line, plane = take(arena, 4 * row, np.uint8), take(arena, 4 * geometry.across.size, np.uint8)
    return DeepResizer(geometry, canvas, source_format, down, across, written, floats, ring, line, plane)


@inline
def next_row(resizer: DeepResizer) -> int:
    """The first source row that an unwritten output row depends on, or the source's height if there is none."""
    if resizer.written[0] == resizer.geometry.down.size:
        return resizer.geometry.height
    return int(resizer.down.start + resizer.down.first[resizer.written[0]])


@routine
def add_rows(resizer: DeepResizer, rows: Span, stride: int, top: int, count: int, left: int) -> None:
    """Take `count` source rows from row `top` on, which are `stride` bytes apart and start at column `left`."""
    down, across, height = resizer.down, resizer.across, resizer.geometry.down.size
    pixel = resizer.canvas.channels * item_size(resizer.source_format)
    blends, y = down.taps > 1 or across.taps > 1, resizer.written[0]
    for source_y in range(top, top + count):
        position = source_y - down.start
        if y == height or position < down.first[y]:
            continue
        row = rows[(source_y - top) * stride + (across.start - left) * pixel :]
        if blends:
            _blend_across(resizer, row[: across.length * pixel], position % down.taps)
        while y < height and down.first[y] + down.taps - 1 == position:
            line = _blended_down(resizer, y) if blends else _picked(resizer, row, pixel)
            _write_line(resizer, line[: resizer.geometry.across.size * pixel], resizer.geometry.top + y)
            y += 1
    resizer.written[0] = y


@inline
def _ring_row(geometry: Geometry, canvas: Canvas) -> int:
    """The floats from one row of the ring to the next: whole vectors, with room for the last pixel's spare lanes."""
    return geometry.across.size * canvas.channels + BAND_LANES + STEP - 1 & -STEP


@inline
def _picked(resizer: DeepResizer, row: Span, pixel: int) -> Span:
    axis, picks = resizer.geometry.across, resizer.across.first
    if is_unscaled(axis) and not axis.reversed and axis.size <= resizer.across.length - picks[0]:
        return row[picks[0] * pixel :]
    for x in range(axis.size):
        copy_pixel(row, picks[x] * pixel, resizer.line, x * pixel, pixel)
    return resizer.line


@inline
def _blend_across(resizer: DeepResizer, row: Span, slot: int) -> None:
    across, channels, floats = resizer.across, resizer.canvas.channels, resizer.floats
    convert_plainly(Values(row, resizer.source_format), Values(cast(floats, np.uint8), FLOAT32))
    out = resizer.ring[slot * _ring_row(resizer.geometry, resizer.canvas) :]
    for x in range(resizer.geometry.across.size):
        for band in range(0, channels, BAND_LANES):
            keep_rolled()
            total, at = splat(0, np.float32, BAND_LANES), across.first[x] * channels + band
            for tap in range(across.taps):
                keep_rolled()
                weight = splat(across.weights[tap * across.stride + x], np.float32, BAND_LANES)
                total += weight * select(weight != 0.0, load(floats, at + tap * channels, BAND_LANES), 0.0)
            store(out, x * channels + band, total)


@inline
def _blended_down(resizer: DeepResizer, y: int) -> Span:
    """An integer image is rounded here, so that a fused normalisation gives what a separate one would."""
    down, count = resizer.down, resizer.geometry.across.size * resizer.canvas.channels
    total, row_size = resizer.floats, _ring_row(resizer.geometry, resizer.canvas)
    clear(total[: count + STEP - 1 & -STEP])
    for tap in range(down.taps):
        weight, row = down.weights[tap * down.stride + y], resizer.ring[(down.first[y] + tap) % down.taps * row_size :]
        for at in range(0, count if weight else 0, STEP):
            keep_rolled()
            store(total, at, load(total, at, STEP) + load(row, at, STEP) * weight)
    convert_plainly(Values(cast(total[:count], np.uint8), FLOAT32), Values(resizer.line, resizer.source_format))
    return resizer.line


@inline
def _write_line(resizer: DeepResizer, line: Span, y: int) -> None:
    canvas, size = resizer.canvas, item_size(resizer.source_format)
    planes = canvas.channels if canvas.planar else 1
    pixel, factors = canvas.channels // planes * item_size(canvas.number_format), len(canvas.gain) // planes
    for number in range(planes):
        keep_rolled()
        values = _band_of(line, number, planes, size, resizer.plane) if planes > 1 else line
        out = canvas.out[((number * canvas.height + y) * canvas.width + resizer.geometry.left) * pixel :]
        source, target = Values(values, resizer.source_format), Values(out, canvas.number_format)
        convert_values(source, target, canvas.gain[number * factors : (number + 1) * factors], canvas.streaming)


@inline
def _band_of(line: Span, band: int, channels: int, size: int, out: Span) -> Span:
    out = out[: len(line) // channels]
    if size == 2:
        _take_every(cast(line, np.uint16)[band:], channels, cast(out, np.uint16))
    elif size == 4:
        _take_every(cast(line, np.uint32)[band:], channels, cast(out, np.uint32))
    else:
        _take_every(line[band:], channels, out)
    return out


@inline
def _take_every(source: Span, step: int, out: Span) -> None:
    for n in range(len(out)):
        out[n] = source[n * step]
