"""The antialiased resize.

Each band of source rows is resized horizontally into a ring buffer of rows. Each output row is then a weighted sum of
rows in that buffer. Only a few rows exist at a time, so the work stays in cache for an image of any size.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..jit.kernels import inline, routine
from ..simd.access import end_streaming, load, store
from ..simd.span import Span
from ..simd.target import LANES
from .arena import OVERHEAD, round_up, take
from .bands import TILE_BYTES, Layer, load_band, resize_band
from .canvas import AS_THEY_ARE, GRAY, YCBCR, Canvas, write_row
from .filters import ALL, Axis, Filter, make_filter, most_taps, reduced_filter, reduced_range, sample_range


class Geometry(NamedTuple):
    """Which part of a source of `height` by `width` goes where on the canvas, and how."""

    height: int
    width: int
    down: Axis
    across: Axis
    interpolation: int
    top: int
    left: int


class _Ring(NamedTuple):
    """A ring buffer of a layer's horizontally resized rows. Source row `first_band + n` is in slot `n & mask`."""

    layer: Layer
    across: Filter
    down: Filter
    left: int
    width: int
    top: int
    first_band: int
    rows: Span
    row_stride: int
    mask: int


def scratch_size(source_side: int, out_height: int, out_width: int, most_scale: float) -> int:
    """The arena bytes that `resize` needs for sources up to `source_side` wide that shrink by up to `most_scale`."""
    taps, width, height = most_taps(most_scale), out_width + LANES, out_height + LANES
    filters = 4 * (taps + 1) * (width + height)
    rings = 2 * (taps + LANES) * 4 * width
    return 4 * (filters + rings + 4 * (source_side + LANES) * LANES + 8 * width) + TILE_BYTES + 20 * OVERHEAD


@inline
def rows_layer(pixels: Span, width: int, channels: int) -> Layer:
    """Describe an ordinary HWC image as a layer."""
    return Layer(pixels, False, width * channels, channels, 0, 0, 1, 1, ALL)


@routine
def resize(main: Layer, chroma: Layer, has_chroma: bool, geometry: Geometry, canvas: Canvas, arena: Span) -> None:
    """Resize an image onto the canvas. `main` holds all channels or, with `has_chroma`, only the luma."""
    main_ring = _make_ring(main, geometry, arena)
    chroma_ring = _make_ring(chroma, geometry, arena) if has_chroma else main_ring
    colour = YCBCR if has_chroma else AS_THEY_ARE if main.channels == canvas.channels else GRAY
    stride, down = main_ring.across.stride, geometry.down
    most_columns = max(main_ring.width * main.channels, chroma_ring.width * chroma_ring.layer.channels)
    columns = take(arena, 4 * LANES * round_up(most_columns, 4 * LANES), np.float32)
    tile = take(arena, TILE_BYTES, np.uint8)
    planes, line = take(arena, 4 * 4 * stride, np.float32), take(arena, 4 * 4 * stride, np.float32)
    main_rows, chroma_rows = main_ring.first_band, chroma_ring.first_band
    for n in range(down.size):
        main_rows = _resize_row(main_ring, n, main_rows, columns, tile, planes)
        if has_chroma:
            chroma_rows = _resize_row(chroma_ring, n, chroma_rows, columns, tile, planes[stride:])
        y = geometry.top + (down.size - 1 - n if down.reversed else n)
        write_row(canvas, y, geometry.left, geometry.across.size, planes, stride, colour, line)
    if canvas.streaming:
        end_streaming()


@inline
def _make_ring(layer: Layer, geometry: Geometry, arena: Span) -> _Ring:
    x, y, interpolation = geometry.across, geometry.down, geometry.interpolation
    across = make_filter(x, layer.subsampling_x, geometry.width, interpolation, x.reversed, arena)
    down = make_filter(y, layer.subsampling_y, geometry.height, interpolation, False, arena)
    left, right = sample_range(x, layer.subsampling_x, geometry.width)
    top, bottom = sample_range(y, layer.subsampling_y, geometry.height)
    if layer.kept < ALL:
        across = reduced_filter(across, left, right, layer.kept, arena)
        down = reduced_filter(down, top, bottom, layer.kept, arena)
        (left, right), top = reduced_range(left, right, layer.kept), reduced_range(top, bottom, layer.kept)[0]
    first_band = top - (top - layer.top) % LANES if layer.in_bands else top
    places = 2 * LANES
    while places < down.taps + LANES:
        places *= 2
    row_stride = layer.channels * across.stride
    rows = take(arena, 4 * places * row_stride, np.float32)
    return _Ring(layer, across, down, left, right - left, top, first_band, rows, row_stride, places - 1)


@inline
def _resize_row(ring: _Ring, n: int, next_band: int, columns: Span, tile: Span, out: Span) -> int:
    """Write output row `n` of a layer, after resizing the bands that it needs. Returns the next band's row."""
    first = ring.top + ring.down.first[n]
    while next_band < first + ring.down.taps:
        load_band(ring.layer, next_band, ring.left, ring.width, columns, tile)
        rows = ring.rows[(next_band - ring.first_band & ring.mask) * ring.row_stride :]
        resize_band(columns, ring.layer.channels, ring.across, rows, ring.row_stride, tile)
        next_band += LANES
    if ring.down.taps == 2:
        _add_rows(ring, n, first, 0, 2, out)
    elif ring.down.taps == 3:
        _add_rows(ring, n, first, 0, 3, out)
    else:
        for tap in range(0, ring.down.taps, 4):
            _add_rows(ring, n, first, tap, 4, out)
    return next_band


@inline
def _add_rows(ring: _Ring, n: int, first: int, tap: int, count: int, out: Span) -> None:
    """Add `count` taps (two to four) to output row `n`. Callers pass a constant, so its tests are compiled away."""
    (a, weight_a), (b, weight_b) = _tap(ring, n, first, tap), _tap(ring, n, first, tap + 1)
    (c, weight_c), (d, weight_d) = _tap(ring, n, first, tap + 2), _tap(ring, n, first, tap + 3)
    for x in range(0, ring.row_stride, LANES):
        total = load(a, x, LANES) * weight_a + load(b, x, LANES) * weight_b
        if count > 2:
            total += load(c, x, LANES) * weight_c
        if count > 3:
            total += load(d, x, LANES) * weight_d
        store(out, x, total + load(out, x, LANES) if tap else total)


@inline
def _tap(ring: _Ring, n: int, first: int, tap: int) -> tuple[Span, Any]:
    """Return the row and the weight of one tap. Past the last tap, it returns the last row with a weight of zero."""
    last = min(tap, ring.down.taps - 1)
    row = ring.rows[(first + last - ring.first_band & ring.mask) * ring.row_stride :]
    return row, ring.down.weights[last * ring.down.stride + n] if tap == last else np.float32(0)
