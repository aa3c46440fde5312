"""The one kernel behind all image decoders. They differ only in their settings, so they share its compiled code.

When several decoders take views of one JPEG, the first decodes the whole image and the others resize from its planes.
They share each thread's scratch memory, and a *note* in that memory says which sample's planes it holds and where.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError
from ...dataset_format.common.memory import Array
from ...pipeline.context import NEEDS_PYTHON, Context
from ...pipeline.imaging.arena import open_arena
from ...pipeline.imaging.bands import Layer
from ...pipeline.imaging.canvas import Canvas
from ...pipeline.imaging.filters import ALL, mirrored, whole_axis
from ...pipeline.imaging.formats import UINT8, item_size
from ...pipeline.imaging.frames import frame_of, placed_axis
from ...pipeline.imaging.resize import Geometry, resize, rows_layer
from ...pipeline.jit.draws import Key, uniform
from ...pipeline.jit.kernels import inline, kernel
from ...pipeline.memory import prepared_span, value_span
from ...pipeline.moves import WHOLE
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span, address_of, cast, copy, span_at, span_of
from ..jpeg.decoder import decode_jpeg
from ..jpeg.workspace import WORKSPACE_SIZE
from .record import ENCODED, INDEXED_JPEG

NOTE_SIZE = 128

_NOTE = np.dtype([(name, "i8") for name in ("sample", "arena_used", "has_chroma")])
_LAYER = np.dtype([(name, "i8") for name in ("address", "size", "stride", "subsampling_x", "subsampling_y")])
_LAYERS_START = _NOTE.itemsize

# Bit n is set if EXIF orientation n mirrors that axis, after any transposition.
_MIRRORS_ACROSS, _MIRRORS_DOWN = 0b011001100, 0b110011000


@kernel
def decode_images(indices: Array, dst: Any, metadata: Array, storage_state: Array, context: Context) -> Array:
    out, scratch = dst
    for sample in range(len(indices)):
        record, prepared = metadata[indices[sample]], prepared_span(storage_state, sample)
        _check(record, context.settings)
        if record.codec == ENCODED and not len(prepared):
            context.errors[sample, 0] = NEEDS_PYTHON
            continue
        data = prepared if record.codec == ENCODED else value_span(record.data_ptr, storage_state)
        index = value_span(record.index_ptr, storage_state) if record.codec == INDEXED_JPEG else data
        canvas = _canvas(context.settings, span_of(out[sample]))
        geometry = _geometry(i64(record.height), i64(record.width), context.settings, context.keys[sample])
        if geometry.down.size < canvas.height or geometry.across.size < canvas.width:
            _paint_borders(canvas, geometry, context.settings.fill_row)
        _decode(indices[sample], record, data, index, context.settings, geometry, canvas, span_of(scratch[sample]))
    return out  # type: ignore[no-any-return]


@inline
def _check(record: Any, settings: Any) -> None:
    if not (
        settings.heights[0] <= record.height <= settings.heights[1]
        and settings.widths[0] <= record.width <= settings.widths[1]
        and record.codec <= ENCODED
        and record.channels == settings.channels
        and record.bit_depth == 8
        and 1 <= record.orientation <= 8
    ):
        raise CorruptDatasetError("the image's record does not fit the file's description")


@inline
def _canvas(settings: Any, out: Span) -> Canvas:
    return Canvas(
        out,
        settings.height,
        settings.width,
        settings.channels,
        settings.planar,
        settings.number_format,
        settings.streaming,
        span_of(settings.gain),
        span_of(settings.bias),
    )


@inline
def _decode(
    sample: int, record: Any, data: Span, index: Span, settings: Any, geometry: Geometry, canvas: Canvas, scratch: Span
) -> None:
    is_jpeg = record.codec == INDEXED_JPEG
    if not is_jpeg and (
        len(data) % canvas.channels or len(data) // canvas.channels != geometry.height * geometry.width
    ):
        raise CorruptDatasetError("the pixels do not fit the image's size")
    if not is_jpeg and _is_copy(geometry, settings):
        copy(data, canvas.out)
        return
    workspace, note = scratch[:WORKSPACE_SIZE], scratch[WORKSPACE_SIZE:]
    arena = open_arena(note[NOTE_SIZE:])
    main = chroma = rows_layer(data, geometry.width, canvas.channels)
    has_chroma = False
    if is_jpeg:
        geometry = _unmirrored(geometry, i64(record.orientation))
    if settings.shares and _holds(note, sample):
        main, chroma, has_chroma = _recall(note, arena)
    else:
        _forget(note)
        if is_jpeg:
            wanted = _whole(geometry) if settings.shares else geometry
            planes = decode_jpeg(data, index, wanted, record.orientation >= 5, canvas.channels > 1, workspace, arena)
            main, chroma, has_chroma = planes.luma, planes.chroma, planes.has_chroma
            _remember(note, sample, main, chroma, has_chroma, arena)
    resize(main, chroma, has_chroma, geometry, canvas, arena)


@inline
def _geometry(height: int, width: int, settings: Any, key: Key) -> Geometry:
    frame = frame_of(settings, height, width, key)
    is_flipped = uniform(key ^ settings.flip_stream, 0) < settings.flip_probability
    down, top = placed_axis(frame[0], settings.height, False)
    across, left = placed_axis(frame[1], settings.width, is_flipped)
    return Geometry(height, width, down, across, settings.interpolation, top, left)


@inline
def _whole(geometry: Geometry) -> Geometry:
    height, width = geometry.height, geometry.width
    down, across = whole_axis(0, height, height, False), whole_axis(0, width, width, False)
    return Geometry(height, width, down, across, geometry.interpolation, 0, 0)


@inline
def _paint_borders(canvas: Canvas, geometry: Geometry, fill_address: int) -> None:
    """Copy a row of the fill colour, already in the output format, to each row that the image does not cover."""
    planes = canvas.channels if canvas.planar else 1
    size = canvas.width * canvas.channels // planes * item_size(canvas.number_format)
    for line in range(planes * canvas.height):
        plane, y = line // canvas.height, line % canvas.height
        if geometry.across.size < canvas.width or not 0 <= y - geometry.top < geometry.down.size:
            copy(span_at(fill_address + plane * size, size, np.uint8), canvas.out[line * size :])


@inline
def _is_copy(geometry: Geometry, settings: Any) -> bool:
    is_whole = settings.kind == WHOLE and geometry.height == settings.height and geometry.width == settings.width
    return bool(is_whole and settings.number_format == UINT8 and not (settings.planar or geometry.across.reversed))


@inline
def _unmirrored(geometry: Geometry, orientation: int) -> Geometry:
    """Express a crop of the upright image as a crop of the decoded planes, which EXIF may still want mirrored."""
    down = mirrored(geometry.down, geometry.height) if _MIRRORS_DOWN >> orientation & 1 else geometry.down
    across = mirrored(geometry.across, geometry.width) if _MIRRORS_ACROSS >> orientation & 1 else geometry.across
    return Geometry(geometry.height, geometry.width, down, across, geometry.interpolation, geometry.top, geometry.left)


@inline
def _holds(note: Span, index: int) -> bool:
    """Whether the scratch holds this sample's planes. The note stores `index + 1`, so zeroed memory holds none."""
    return bool(cast(note, _NOTE)[0].sample == index + 1)


@inline
def _forget(note: Span) -> None:
    cast(note, _NOTE)[0].sample = 0


@inline
def _remember(note: Span, index: int, luma: Layer, chroma: Layer, has_chroma: bool, arena: Span) -> None:
    head, layers = cast(note, _NOTE)[0], cast(note[_LAYERS_START:], _LAYER)
    head.sample, head.arena_used, head.has_chroma = index + 1, cast(arena, np.int64)[0], has_chroma
    _write(layers[0], luma)
    _write(layers[1], chroma)


@inline
def _recall(note: Span, arena: Span) -> tuple[Layer, Layer, bool]:
    """The noted luma and chroma layers, and whether chroma exists. Later memory from the arena comes after them."""
    head, layers = cast(note, _NOTE)[0], cast(note[_LAYERS_START:], _LAYER)
    cast(arena, np.int64)[0] = head.arena_used
    return _read(layers[0], 1), _read(layers[1], 2), head.has_chroma != 0


@inline
def _write(entry: Any, layer: Layer) -> None:
    entry.address, entry.size, entry.stride = address_of(layer.data), len(layer.data), layer.stride
    entry.subsampling_x, entry.subsampling_y = layer.subsampling_x, layer.subsampling_y


@inline
def _read(entry: Any, channels: int) -> Layer:
    data = span_at(entry.address, entry.size, np.uint8)
    return Layer(data, True, entry.stride, channels, 0, 0, entry.subsampling_x, entry.subsampling_y, ALL)
