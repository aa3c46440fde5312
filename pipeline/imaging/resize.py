"""The antialiased resize.

Each band of source rows (bands.py) is resized horizontally into a small buffer of rows. Each output row is a weighted
sum of rows in that buffer (passes.py), and is written as soon as they are there (canvas.py). Only a few rows exist at
a time, so the work stays in cache for an image of any size.

`resize` takes an image that is in memory. A decoder can instead produce each band when it is needed:

    resizer = start_resize(main, chroma, has_chroma, geometry, canvas, arena)
    while True:
        plane, row = write_rows(resizer)
        if plane == FINISHED:
            break
        add_band(resizer, plane, decode_band(plane, row))
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..jit.kernels import early_routine, inline, routine
from ..simd.access import end_streaming, load, prefetch, store
from ..simd.loops import keep_rolled
from ..simd.pixels import TILE, transpose_bytes
from ..simd.span import Span, address_of
from .arena import OVERHEAD, round_up, take
from .bands import ACROSS, BAND_ROWS, DOWN, Layer, rows_to_band
from .canvas import AS_THEY_ARE, GRAY, YCBCR, Canvas, Target, make_target, round_row, write_line
from .filters import ALL, MOST_FIXED_TAPS, PADDING, Axis, Filter, is_unscaled, make_filter, most_taps
from .formats import PERIOD
from .passes import STRIP, resize_across, resize_down, resize_far_across, widen

#: What `write_rows` asks for.
MAIN, CHROMA, FINISHED = range(3)

# The entries of a plane's `progress`: the first source row of its next band, and the number of rows in its buffer.
_NEXT_BAND, _HELD = range(2)
# Only the start of a long row is prefetched. The CPU's own prefetcher follows the rest.
_MOST_PREFETCHED_BYTES = 1024


class Geometry(NamedTuple):
    """Which part of a source of `height` by `width` goes where on the canvas, and how."""

    height: int
    width: int
    down: Axis
    across: Axis
    interpolation: int
    top: int
    left: int


class _Plane(NamedTuple):
    """A layer's filters, and its latest horizontally resized rows."""

    channels: int
    skipped: int  # Samples in each row of the layer, counting all channels, before those that are read.
    across: Filter
    down: Filter
    rows: Span  # In strips; see passes.py.
    strip_size: int
    sums: Span  # Where the vertical pass leaves a row.
    progress: Span


class Resizer(NamedTuple):
    """A resize in progress. Without chroma, both planes are the main one."""

    planes: tuple[_Plane, _Plane]
    colour: int
    target: Target
    channels: int
    height: int
    width: int
    source: int  # If the source is in rows, the address of the first byte that is read. Otherwise 0.
    source_stride: int
    written: Span  # One number: the output rows so far.
    columns: Span
    sums: Span
    lines: Span
    picks: Span  # Only if pixels are copied and not resized: for each byte of a line, its column's place in a band.


def scratch_size(source_side: int, out_height: int, out_width: int, most_scale: float) -> int:
    """The arena bytes that `resize` needs for sources up to `source_side` wide that shrink by up to `most_scale`."""
    taps, width, height = most_taps(most_scale), out_width + STRIP, out_height + STRIP
    # Each of these is for one channel, of at most four. There are as many pairs of filters if layers are reduced.
    filters = 4 * (taps + 1) * (width + height)
    rows = 2 * (2 * taps + BAND_ROWS) * width
    bands = 3 * BAND_ROWS * source_side
    lines = (BAND_ROWS + 10) * width
    return 4 * (filters + rows + bands + lines + 8 * PERIOD) + 32 * OVERHEAD


@inline
def rows_layer(pixels: Span, width: int, channels: int) -> Layer:
    """Describe an ordinary HWC image as a layer."""
    return Layer(pixels, False, width * channels, channels, 0, 0, 1, 1, ALL, 0)


@routine
def resize(main: Layer, chroma: Layer, has_chroma: bool, geometry: Geometry, canvas: Canvas, arena: Span) -> None:
    """Resize an image onto the canvas. `main` holds all channels or, with `has_chroma`, only the luma."""
    resizer = start_resize(main, chroma, has_chroma, geometry, canvas, arena)
    transposed = take(arena, len(resizer.columns), np.uint8)
    while True:
        number, row = write_rows(resizer)
        if number == FINISHED:
            return
        layer, plane = (main, chroma)[number], resizer.planes[number]
        if layer.in_bands:
            band = layer.data[(row - layer.top) // BAND_ROWS * layer.stride + plane.skipped * BAND_ROWS :]
        else:
            rows, band = layer.data[(row - layer.top) * layer.stride + plane.skipped :], transposed
            rows_to_band(rows, layer.stride, plane.across.length * plane.channels, band)
        _add_columns(resizer, number, band)


@early_routine
def start_resize(
    main: Layer, chroma: Layer, has_chroma: bool, geometry: Geometry, canvas: Canvas, arena: Span
) -> Resizer:
    """Prepare what `resize` does. The `data` and `stride` of a layer in bands are not used."""
    height, width, channels = geometry.down.size, geometry.across.size, canvas.channels
    stride = round_up(width, PADDING)
    sums = take(arena, 2 * (channels * stride + STRIP), np.int16)
    first = _make_plane(main, geometry, sums, arena)
    second = _make_plane(chroma, geometry, sums[stride:], arena) if has_chroma else first
    colour = YCBCR if has_chroma else AS_THEY_ARE if main.channels == channels else GRAY
    target = make_target(canvas, geometry.top, geometry.left, height, width, geometry.down.reversed, arena)
    written = take(arena, 8, np.int64)
    written[0] = 0
    most_columns = max(first.across.length * first.channels, second.across.length * second.channels)
    columns = take(arena, 2 * BAND_ROWS * most_columns, np.int16)
    lines = take(arena, BAND_ROWS * channels * stride, np.uint8)
    is_whole = colour == AS_THEY_ARE and main.subsampling_x == main.subsampling_y == 1
    copies = is_whole and is_unscaled(geometry.down) and is_unscaled(geometry.across)
    picks = take(arena, 8 * channels * stride * copies, np.int64)
    channel_step, pixel_step = (stride, 1) if canvas.planar else (1, channels)
    for channel in range(channels * copies):
        for x in range(stride):
            keep_rolled()
            picks[channel * channel_step + x * pixel_step] = first.across.first[x] + channel * BAND_ROWS
    source = 0 if main.in_bands else address_of(main.data) + (first.down.start - main.top) * main.stride + first.skipped
    memory = written, columns, sums, lines, picks
    return Resizer((first, second), colour, target, channels, height, width, source, main.stride, *memory)


@routine
def _make_plane(layer: Layer, geometry: Geometry, sums: Span, arena: Span) -> _Plane:
    # libjpeg interpolates only between samples that are at most two pixels apart. Otherwise it repeats them.
    repeats = layer.repeats if max(layer.subsampling_x, layer.subsampling_y) <= 2 else ACROSS | DOWN
    x, y, kept, method = geometry.across, geometry.down, layer.kept, geometry.interpolation
    across = make_filter(x, geometry.width, layer.subsampling_x, not repeats & ACROSS, kept, method, x.reversed, arena)
    down = make_filter(y, geometry.height, layer.subsampling_y, not repeats & DOWN, kept, method, False, arena)
    for n in range(across.stride):  # The horizontal pass wants places in a band, not column numbers.
        across.first[n] *= layer.channels * BAND_ROWS
    progress = take(arena, 16, np.int64)
    progress[_NEXT_BAND] = down.start - (down.start - layer.top) % BAND_ROWS * layer.in_bands
    progress[_HELD] = 0
    # With room for twice the taps, a long filter's rows are seldom moved to make room for a band.
    length, capacity = round_up(layer.channels * across.stride, STRIP), 2 * down.taps - 1 + BAND_ROWS
    rows, skipped = take(arena, 2 * length * capacity, np.int16), (across.start - layer.left) * layer.channels
    return _Plane(layer.channels, skipped, across, down, rows, capacity * STRIP, sums[:length], progress)


@inline
def add_band(resizer: Resizer, number: int, band: Span) -> None:
    """Take the band that `write_rows` asked for, which starts at the layer's `left`. Its memory is then free."""
    _add_columns(resizer, number, band[resizer.planes[number].skipped * BAND_ROWS :])


@routine
def _add_columns(resizer: Resizer, number: int, band: Span) -> None:
    """Like `add_band`, for a band that starts at the first column that is read."""
    plane = resizer.planes[number]
    plane.progress[_NEXT_BAND] += BAND_ROWS
    if len(resizer.picks):
        _copy_band(resizer, band)
        return
    held, strip_size = plane.progress[_HELD], plane.strip_size
    if (held + BAND_ROWS) * STRIP > strip_size:
        # The next output row reaches into the new band, so it needs fewer of the older rows than it has taps.
        needed = plane.down.taps - 1
        for y in range(needed):
            for at in range(y * STRIP, len(plane.rows), strip_size):
                keep_rolled()
                store(plane.rows, at, load(plane.rows, at + (held - needed) * STRIP, STRIP))
        held = needed
    plane.progress[_HELD] = held + BAND_ROWS
    step = plane.channels * BAND_ROWS
    widen(band[: plane.across.length * step], resizer.columns)
    across, rows = plane.across, plane.rows[held * STRIP :]
    for channel in range(plane.channels):
        columns = resizer.columns[channel * BAND_ROWS :]
        if across.taps > MOST_FIXED_TAPS:
            resize_far_across(columns, step, across, resizer.width, rows, strip_size, channel * across.stride)
        else:
            resize_across(columns, step, across, resizer.width, rows, strip_size, channel * across.stride)


@inline
def _copy_band(resizer: Resizer, band: Span) -> None:
    """Write a band's rows to the canvas as they are. Picking its columns in order does any flip or change of layout."""
    plane, size = resizer.planes[MAIN], len(resizer.picks)
    for at in range(0, size, TILE):
        transpose_bytes(band, resizer.picks[at:], resizer.lines[at:], size)
    # The output row that the band's first row would be.
    first = plane.progress[_NEXT_BAND] - BAND_ROWS - plane.down.start - plane.down.first[0]
    for n in range(resizer.written[0], min(first + BAND_ROWS, resizer.height)):
        _prefetch_rows(resizer, n)
        write_line(resizer.target, n, resizer.lines[(n - first) * size :], plane.across.stride)
        resizer.written[0] = n + 1


@routine
def write_rows(resizer: Resizer) -> tuple[int, int]:
    """Write every output row whose source rows have been added.

    Returns MAIN or CHROMA and the first row of the band that is needed next from that layer, or else FINISHED.
    """
    (main, chroma), target, stride = resizer.planes, resizer.target, resizer.planes[MAIN].across.stride
    for n in range(resizer.written[0], resizer.height):
        lacks_main = _first_row(main, n) + main.down.taps > 0
        if lacks_main or _first_row(chroma, n) + chroma.down.taps > 0:
            resizer.written[0] = n
            return (MAIN, main.progress[_NEXT_BAND]) if lacks_main else (CHROMA, chroma.progress[_NEXT_BAND])
        _prefetch_rows(resizer, n)
        _sum_rows(main, n)
        if resizer.colour == YCBCR:
            _sum_rows(chroma, n)
        line = round_row(resizer.sums, stride, resizer.colour, resizer.channels, target.parts > 1, resizer.lines)
        write_line(target, n, line, stride)
    if target.streaming:
        end_streaming()
    return FINISHED, 0


@inline
def _prefetch_rows(resizer: Resizer, n: int) -> None:
    """Prefetch the source rows that lie one band past those which output row `n` is the first to read.

    The CPU does not foresee reads of short pieces of many rows. It also drops most of a long run of prefetches, so they
    are spread over the output rows.
    """
    if resizer.source:
        plane = resizer.planes[MAIN]
        ahead = resizer.source + (plane.down.taps + BAND_ROWS) * resizer.source_stride
        for row in range(plane.down.first[n - 1] if n else -plane.down.taps, plane.down.first[n]):
            for x in range(0, min(plane.across.length * plane.channels, _MOST_PREFETCHED_BYTES) + 63, 64):
                keep_rolled()
                prefetch(ahead + row * resizer.source_stride + x)


@inline
def _first_row(plane: _Plane, n: int) -> int:
    """The first source row that output row `n` reads, counted from the plane's next band."""
    return plane.down.start + plane.down.first[n] - plane.progress[_NEXT_BAND]  # type: ignore[no-any-return]


@inline
def _sum_rows(plane: _Plane, n: int) -> None:
    first = plane.progress[_HELD] + _first_row(plane, n)
    resize_down(plane.rows[first * STRIP :], plane.strip_size, plane.down, n, plane.sums)
