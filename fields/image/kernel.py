"""The one kernel behind all image decoders. They differ only in their settings, so they share its compiled code.

The kernel chooses the crop and resizes it. The pixels of a compressed image come from the plane decoder of its kind
(`kinds.py`), a strip at a time. When several decoders take views of one image, they share each thread's scratch memory:
the first has the whole image decoded there, and the others resize from the same planes.

What Python prepares for an `ENCODED` image is its pixels, unless the field has a plane decoder for that, as videos do.

Every first run waits for this kernel to compile. So long conditions use `&` and `|`, which compile faster than `and`
and `or` because they add no branches.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError
from ...dataset_format.common.memory import Array
from ...dataset_format.layout import align
from ...pipeline.context import NEEDS_PYTHON, Context
from ...pipeline.imaging.arena import OVERHEAD, open_arena
from ...pipeline.imaging.canvas import Canvas
from ...pipeline.imaging.decoding import (
    DECODING,
    OPEN,
    SCRATCH_SIZE,
    band_of,
    decoding_at,
    free_heap,
    layer_of,
    set_stored_value,
)
from ...pipeline.imaging.filters import ALL, BICUBIC, BILINEAR, mirrored, samples_to_keep
from ...pipeline.imaging.formats import UINT8, item_size
from ...pipeline.imaging.frames import placed_axis, placement_of
from ...pipeline.imaging.options import EITHER
from ...pipeline.imaging.resize import FINISHED, Geometry, add_band, resize, rows_layer, start_resize, write_rows
from ...pipeline.jit.draws import Key, uniform
from ...pipeline.jit.kernels import inline, kernel, routine
from ...pipeline.memory import FRAMES, prepared_span
from ...pipeline.moves import WHOLE
from ...pipeline.parts import check_parts, value_in_parts
from ...pipeline.simd.control import rethrow, try_call
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span, address_of, clear, copy, span_at, span_of
from ..jpeg.workspace import WORKSPACE_SIZE
from .record import ENCODED, INDEXED_JPEG, RAW

# A thread's scratch memory holds a `DECODING` record, the plane decoders' own memory, the planes (as many bytes as the
# setting `planes_size` says), and the resize's arena.
_DECODERS_START = align(DECODING.itemsize, 64)
PLANES_START = _DECODERS_START + SCRATCH_SIZE + WORKSPACE_SIZE

#: Views of a larger tiled image each decode their own crop: its planes would not stay in cache, and views that shrink
#: it can skip most of its frequencies.
_MOST_SHARED_TILED_PIXELS = 1 << 20

#: The number of the draw that picks a random interpolation. Those that choose the crop have lower numbers.
_INTERPOLATION_DRAW = 1 << 20

# Bit n is set if EXIF orientation n mirrors that axis, after any transposition.
_MIRRORS_ACROSS, _MIRRORS_DOWN = 0b011001100, 0b110011000


def planes_size(height: int, width: int, channels: int) -> int:
    """The most bytes that the planes of a whole image take, with their padding to whole tiles or MCUs."""
    return max(channels, 3) * (height + 32) * (width + 32) + 4 * OVERHEAD


_planes_size = inline(planes_size)


@kernel
def decode_images(indices: Array, dst: Any, metadata: Array, storage_state: Array, context: Context) -> Array:
    out, scratch = dst
    for sample in range(len(indices)):
        record, prepared = metadata[indices[sample]], prepared_span(storage_state, sample)
        _check(record, context.settings)
        if record.codec == ENCODED and not len(prepared):
            context.errors[sample, 0] = NEEDS_PYTHON
            continue
        canvas = _canvas(context.settings, span_of(out[sample]))
        key, frames = context.keys[sample], storage_state[sample, FRAMES]
        geometry = geometry_of(i64(record.height), i64(record.width), context.settings, key, frames)
        if geometry.down.size < canvas.height or geometry.across.size < canvas.width:
            paint_borders(canvas, geometry, context.settings)
        own, settings = span_of(scratch[sample]), context.settings
        arena = open_arena(own[PLANES_START + settings.planes_size :])
        if settings.decoders[record.codec]:
            geometry, decoder = _unmirrored(geometry, i64(record.orientation)), settings.decoders[record.codec]
            job = decoding_at(address_of(own))
            job.index, job.index_size = address_of(prepared), len(prepared)
            _open_planes(own, indices[sample], record, storage_state, settings, geometry)
            _resize_planes(address_of(own), decoder, geometry, canvas, arena)
        else:
            pixels = prepared if record.codec == ENCODED else _checked_value(record.data_ptr, storage_state)
            _resize_pixels(pixels, settings, geometry, canvas, arena)
    return out  # type: ignore[no-any-return]


@inline
def _check(record: Any, settings: Any) -> None:
    height, width, codec, orientation = record.height, record.width, record.codec, record.orientation
    fits = (settings.heights[0] <= height) & (height <= settings.heights[1]) & (record.channels == settings.channels)
    fits &= (settings.widths[0] <= width) & (width <= settings.widths[1]) & (record.bit_depth == 8)
    fits &= (orientation >= 1) & (orientation <= 8) & (codec < len(settings.decoders))
    if not (fits and (codec == RAW) | (codec == ENCODED) | (settings.decoders[codec] != 0)):
        raise CorruptDatasetError("the image's record does not fit the file's description")


@inline
def _canvas(settings: Any, out: Span) -> Canvas:
    return Canvas(
        out,
        settings.canvas_height,
        settings.canvas_width,
        settings.channels,
        settings.planar,
        settings.number_format,
        settings.streaming,
        span_of(settings.gain),
        span_of(settings.bias),
    )


@inline
def _checked_value(pointer: int, storage_state: Array) -> Span:
    value = value_in_parts(pointer, storage_state)
    check_parts(value, 0, len(value.data))
    return value.data


@inline
def _resize_pixels(pixels: Span, settings: Any, geometry: Geometry, canvas: Canvas, arena: Span) -> None:
    if len(pixels) % canvas.channels or len(pixels) // canvas.channels != geometry.height * geometry.width:
        raise CorruptDatasetError("the pixels do not fit the image's size")
    if _is_copy(geometry, settings):
        copy(pixels, canvas.out)
    else:
        layer = rows_layer(pixels, geometry.width, canvas.channels)
        resize(layer, layer, False, geometry, canvas, arena)


@inline
def _open_planes(scratch: Span, index: int, record: Any, storage_state: Array, settings: Any, crop: Geometry) -> None:
    """Have the image's plane decoder declare its planes, unless an earlier view of the same sample has left them."""
    address, height, width = address_of(scratch), crop.height, crop.width
    job, decoder = decoding_at(address), settings.decoders[record.codec]
    shares = settings.shares & (_planes_size(height, width, settings.channels) <= settings.planes_size)
    shares &= (record.codec == INDEXED_JPEG) | (height * width <= _MOST_SHARED_TILED_PIXELS)
    if shares & (job.shared_sample == index + 1):
        return
    job.shared_sample = job.num_planes = job.heap[0] = job.heap[1] = 0
    job.height, job.width, job.transposed, job.channels = height, width, record.orientation >= 5, settings.channels
    _request_crop(job, crop, shares)
    set_stored_value(job, value_in_parts(record.data_ptr, storage_state))
    if record.codec == INDEXED_JPEG:
        jpeg_index = _checked_value(record.index_ptr, storage_state)
        job.index, job.index_size = address_of(jpeg_index), len(jpeg_index)
    job.scratch, job.scratch_size = address + _DECODERS_START, PLANES_START - _DECODERS_START
    job.free_start, job.free_stop = address + PLANES_START, address + PLANES_START + settings.planes_size
    _call(decoder, address, OPEN)
    if shares:
        for number in range(job.num_planes):
            plane = job.planes[number]
            while plane.decoded < plane.top + plane.rows:
                _decode_strip(decoder, address, number, plane.decoded)
        job.shared_sample = index + 1


@inline
def _request_crop(job: Any, crop: Geometry, is_shared: bool) -> None:
    """Planes that other views will read must cover the whole image, at its full resolution."""
    job.keeps_all = is_shared
    if is_shared:
        job.top, job.bottom, job.left, job.right, job.kept = 0, crop.height, 0, crop.width, ALL
    else:
        job.top, job.bottom, job.left, job.right = crop.down.low, crop.down.high, crop.across.low, crop.across.high
        job.kept = samples_to_keep(crop.down, crop.across, crop.interpolation)


@inline
def _resize_planes(address: int, decoder: int, geometry: Geometry, canvas: Canvas, arena: Span) -> None:
    """Give the resize each band that it asks for, and have a strip decoded whenever that band is not there yet."""
    job = decoding_at(address)
    main, last = layer_of(job.planes[0]), layer_of(job.planes[job.num_planes - 1])
    resizer = start_resize(main, last, job.num_planes > 1, geometry, canvas, arena)
    while True:
        number, row = write_rows(resizer)
        if number == FINISHED:
            break
        if row >= job.planes[number].decoded:
            _decode_strip(decoder, address, number, row)
        add_band(resizer, number, band_of(job.planes[number], row))
    free_heap(job)


@routine
def _decode_strip(decoder: int, address: int, number: int, row: int) -> None:
    """Have the strip decoded that holds this row of a plane."""
    job = decoding_at(address)
    plane = job.planes[number]
    plane.row = row - (row - plane.top) % plane.strip_rows
    plane.decoded = plane.row + plane.strip_rows
    if not job.keeps_all:
        plane.first_held = plane.row
    _call(decoder, address, number)


@routine
def _call(decoder: int, address: int, step: int) -> None:
    status, exception = try_call(decoder, address, step)
    if status:
        free_heap(decoding_at(address))
        rethrow(status, exception)


@inline
def geometry_of(height: int, width: int, settings: Any, key: Key, frames: int) -> Geometry:
    frame = placement_of(settings, height, width, key, frames)
    # numba would compile `uniform` again for each constant that it is given.
    is_flipped = uniform(key ^ settings.flip_stream, i64(0)) < settings.flip_probability
    down, top = placed_axis(frame[0], settings.height, False)
    across, left = placed_axis(frame[1], settings.width, is_flipped)
    interpolation = settings.interpolation
    if interpolation == EITHER:
        interpolation = BILINEAR if uniform(key, i64(_INTERPOLATION_DRAW)) < 0.5 else BICUBIC
    return Geometry(height, width, down, across, interpolation, top, left)


@inline
def paint_borders(canvas: Canvas, geometry: Geometry, settings: Any) -> None:
    """Paint the rows that the image does not cover in the fill colour, and set the padding to zero.

    The padding is the part of the canvas beyond the move's own size. The fill is already in the output format.
    """
    planes = canvas.channels if canvas.planar else 1
    pixel = canvas.channels // planes * item_size(canvas.number_format)
    row = canvas.width * pixel
    for line in range(planes * canvas.height):
        plane, y = line // canvas.height, line % canvas.height
        out, own = canvas.out[line * row : (line + 1) * row], settings.width * pixel * (y < settings.height)
        if geometry.across.size < settings.width or not 0 <= y - geometry.top < geometry.down.size:
            copy(span_at(settings.fill_row + plane * settings.fill_width * pixel, own, np.uint8), out)
        clear(out[own:])


@inline
def _is_copy(geometry: Geometry, settings: Any) -> bool:
    is_whole = (settings.kind == WHOLE) & (geometry.height == settings.height) & (geometry.width == settings.width)
    return bool(is_whole & (settings.number_format == UINT8) & (not (settings.planar | geometry.across.reversed)))


@inline
def _unmirrored(geometry: Geometry, orientation: int) -> Geometry:
    """Express a crop of the upright image as a crop of the decoded planes, which EXIF may still want mirrored."""
    down = mirrored(geometry.down, geometry.height) if _MIRRORS_DOWN >> orientation & 1 else geometry.down
    across = mirrored(geometry.across, geometry.width) if _MIRRORS_ACROSS >> orientation & 1 else geometry.across
    return Geometry(geometry.height, geometry.width, down, across, geometry.interpolation, geometry.top, geometry.left)
