"""The plane decoder of kept packets: it hands the planes of a frame that PyAV has decoded to the resize.

Only the samples under the crop are read. On their way into bands they go from the stream's depth, range and colour
matrix to those of JPEG. Chroma keeps its resolution, and the resize enlarges it as FFmpeg's conversion does.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...pipeline.imaging.bands import ACROSS, BAND_ROWS, DOWN, rows_to_band
from ...pipeline.imaging.decoding import OPEN, Area, add_plane, decoding_at, strip_of
from ...pipeline.imaging.filters import ALL, sample_range, whole_axis
from ...pipeline.jit.kernels import inline, routine
from ...pipeline.jit.linking import linked
from ...pipeline.simd.access import load, prefetch, store
from ...pipeline.simd.lanewise import convert, maximum, minimum, reinterpret
from ...pipeline.simd.loops import keep_rolled
from ...pipeline.simd.packed import join, multiply_rounded, zip_lanes
from ...pipeline.simd.pixels import transpose_bytes
from ...pipeline.simd.span import Span, address_of, cast, span_at, stack_span
from ...pipeline.simd.vector import Vector, splat
from .pictures import LANES, PICTURE

_HALF, _TWICE, _TILE_SIZE, _STARTS_SIZE = LANES // 2, 2 * LANES, LANES * BAND_ROWS, 8 * BAND_ROWS
# The bytes in a line of the CPU's cache.
_LINE = 64


@linked
def decode_picture(address: int, step: int) -> int:
    """The job's `index` is a `PICTURE`, whose size Python has compared with the frame's record."""
    job = decoding_at(address)
    picture = span_at(job.index, 1, PICTURE)[0]
    if step == OPEN:
        _open(job, picture)
    elif picture.depth:
        for channel in range(job.planes[step].channels):
            _fill_band(job.planes[step], picture, step + channel, channel, job.transposed)
    else:
        plane, stride = job.planes[0], picture.strides[0]
        pixels = span_at(picture.addresses[0], stride * picture.heights[0], np.uint8)
        rows_to_band(pixels[plane.row * stride + 3 * plane.left :], stride, 3 * plane.columns, strip_of(plane))
    return 0


@inline
def _open(job: Any, picture: Any) -> None:
    if not picture.depth:
        area = Area(job.top, job.left, job.bottom - job.top, job.right - job.left)
        add_plane(job, area, 3, BAND_ROWS, 1, 1, ALL)
        return
    shift_x, shift_y = (picture.shift_y, picture.shift_x) if job.transposed else (picture.shift_x, picture.shift_y)
    for number in range(2):
        across, down = 1 << shift_x * number, 1 << shift_y * number
        top, rows = _in_tiles(job.top, job.bottom, down, job.height)
        left, columns = _in_tiles(job.left, job.right, across, job.width)
        add_plane(job, Area(top, left, rows, columns), 1 + number, BAND_ROWS, across, down, ALL)
    along_rows, along_columns = (DOWN, ACROSS) if job.transposed else (ACROSS, DOWN)
    job.planes[1].repeats = along_rows * picture.repeats_x + along_columns * picture.repeats_y


@inline
def _in_tiles(low: int, high: int, subsampling: int, extent: int) -> tuple[int, int]:
    """The first of the samples that the resize reads for these pixels, and their number, in whole tiles."""
    start, stop = sample_range(whole_axis(low, high - low, 1, False), subsampling, extent)
    return start & -LANES, (stop + LANES - 1 & -LANES) - (start & -LANES)


@routine
def _fill_band(plane: Any, picture: Any, component: int, channel: int, transposed: int) -> None:
    """Fill one channel of the plane's strip with Y, Cb or Cr, a square tile at a time."""
    tile, starts = stack_span(_TILE_SIZE), cast(stack_span(_STARTS_SIZE), np.int64)
    samples, stride, last = _samples(picture, component), picture.strides[component], picture.heights[component] - 1
    for y in range(BAND_ROWS):
        starts[y] = min(plane.row + y, last) * stride + plane.left if picture.is_as_jpeg else y * LANES
    step = plane.channels * BAND_ROWS
    for column in range(0, plane.columns, LANES):
        band = strip_of(plane)[column * step + channel * BAND_ROWS :]
        if transposed:  # A band holds columns, which are then the frame's rows.
            _convert_tile(picture, component, plane.left + column, plane.row, band, step)
            continue
        # The CPU does not foresee reads that go down the rows, so those of the next band are asked for, a few a tile.
        ahead = address_of(samples) + (plane.row + BAND_ROWS + column % _LINE // 4) * stride + plane.left + column
        for y in range(4):
            prefetch(ahead + y * stride)
        if picture.is_as_jpeg:
            transpose_bytes(samples[column:], starts, band, step)
        else:
            _convert_tile(picture, component, plane.row, plane.left + column, tile, LANES)
            transpose_bytes(tile, starts, band, step)


@inline
def _convert_tile(picture: Any, component: int, top: int, left: int, out: Span, stride: int) -> None:
    """Rows past the plane's end repeat its last."""
    luma, blue, red = _samples(picture, 0), _samples(picture, 1), _samples(picture, 2)
    luma_stride, blue_stride, red_stride = picture.strides[0], picture.strides[1], picture.strides[2]
    factors, depth, last = picture.matrix[component], picture.depth, picture.heights[component] - 1
    from_luma, from_blue, from_red, offset = factors[0], factors[1], factors[2], factors[3]
    shift_x, shift_y = picture.shift_x * (component == 0), picture.shift_y * (component == 0)
    for n in range(BAND_ROWS):
        keep_rolled()
        y = min(top + n, last)
        total = splat(offset, np.int16, LANES)
        if component == 0:
            total += multiply_rounded(_centred(luma[y * luma_stride :], left, depth, False), from_luma)
        if from_blue | from_red:
            y >>= shift_y
            total += multiply_rounded(_centred(blue[y * blue_stride :], left, depth, shift_x), from_blue)
            total += multiply_rounded(_centred(red[y * red_stride :], left, depth, shift_x), from_red)
        store(out, n * stride, convert(minimum(maximum(total >> 6, 0), 255), np.uint8))


@inline
def _samples(picture: Any, component: int) -> Span:
    return span_at(picture.addresses[component], picture.strides[component] * picture.heights[component], np.uint8)


@inline
def _centred(row: Span, x: int, depth: int, is_halved: int) -> Vector:
    """The samples of the pixels from `x` on, scaled to 8 bits and less 128, in units of 2**-7."""
    if not is_halved:
        samples = reinterpret(load(row, 2 * x, _TWICE), np.int16) if depth > 8 else _widened(load(row, x, LANES))
    else:
        half = reinterpret(load(row, x, LANES), np.int16) if depth > 8 else _widened(load(row, x >> 1, _HALF))
        low, high = zip_lanes(half, half)
        samples = join(low, high)
    return (samples << 15 - depth) - (1 << 14)


@inline
def _widened(levels: Vector) -> Vector:
    return convert(levels, np.int16)
