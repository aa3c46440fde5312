"""The kernel behind all image decoders when their field holds deep images, which are always sample tiles.

It chooses the crop as the 8-bit kernel does, with the same draws. The tiles under the crop are decoded one row of them
at a time, and go straight into the resize, which also does a fused flip, normalisation and change of layout.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError
from ...dataset_format.common.memory import Array
from ...pipeline.builtin import Finish
from ...pipeline.context import Context
from ...pipeline.imaging.arena import OVERHEAD, open_arena, take
from ...pipeline.imaging.canvas import Canvas
from ...pipeline.imaging.deep_resize import DeepResizer, add_rows, next_row, start_deep_resize
from ...pipeline.imaging.formats import item_size
from ...pipeline.imaging.values import factor_table
from ...pipeline.jit.kernels import inline, kernel
from ...pipeline.memory import FRAMES
from ...pipeline.parts import ValueInParts, value_in_parts
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span, span_at, span_of
from ..tiles.sample_crops import check_header, checked_offsets
from ..tiles.sample_decoder import DAMAGED, tile_to_rows, unpack_tile
from ..tiles.sample_layout import TILE_COLUMNS, TILE_ROWS
from .kernel import geometry_of, paint_borders
from .record import MOST_RECORDED_CHANNELS, SAMPLE_TILES

#: Added to the distance between decoded rows. If that were a multiple of 4096, all 16 would compete for one cache set.
_STAGGER = 64


def tile_row_size(width: int, pixel_size: int) -> int:
    """The bytes of an arena that one tile, and a decoded row of tiles of an image this wide, take."""
    return TILE_ROWS * ((width + 2 * TILE_COLUMNS) * pixel_size + _STAGGER) + 2 * OVERHEAD


def finish_factors(finish: Finish, channels: int) -> Array:
    """The `gain` of the canvas, as `DeepResizer` describes it."""
    if finish.gain is None:
        return np.empty(0, np.float32)
    gain, bias = (np.resize(np.asarray(factor), channels) for factor in (finish.gain, finish.bias))
    return np.concatenate(list(map(factor_table, gain, bias))) if finish.planar else factor_table(gain, bias)


@kernel
def decode_deep_images(indices: Array, dst: Any, metadata: Array, storage_state: Array, context: Context) -> Array:
    (out, scratch), settings = dst, context.settings
    for sample in range(len(indices)):
        record = metadata[indices[sample]]
        _check(record, settings)
        height, width, value = i64(record.height), i64(record.width), value_in_parts(record.data_ptr, storage_state)
        check_header(value, height, width, settings.channels, item_size(settings.stored_format))
        canvas = _canvas(settings, span_of(out[sample]))
        geometry = geometry_of(height, width, settings, context.keys[sample], storage_state[sample, FRAMES])
        if geometry.down.size < canvas.height or geometry.across.size < canvas.width:
            paint_borders(canvas, geometry, settings)
        if geometry.down.size > 0 and geometry.across.size > 0:
            arena = open_arena(span_of(scratch[sample]))
            _decode_crop(value, start_deep_resize(geometry, canvas, settings.stored_format, arena), arena)
    return out  # type: ignore[no-any-return]


@inline
def _check(record: Any, settings: Any) -> None:
    if not (
        settings.heights[0] <= record.height <= settings.heights[1]
        and settings.widths[0] <= record.width <= settings.widths[1]
        and record.codec == SAMPLE_TILES
        and record.channels == min(settings.channels, MOST_RECORDED_CHANNELS)
        and record.bit_depth == 8 * item_size(settings.stored_format)
        and record.orientation == 1
    ):
        raise CorruptDatasetError("the image's record does not fit the file's description")


@inline
def _canvas(settings: Any, out: Span) -> Canvas:
    size = settings.canvas_height, settings.canvas_width
    factors = span_at(settings.factors, settings.num_factors, np.float32)
    planar, number_format, streaming = settings.planar, settings.number_format, settings.streaming
    return Canvas(out, size[0], size[1], settings.channels, planar, number_format, streaming, factors, factors[:0])


@inline
def _decode_crop(value: ValueInParts, resizer: DeepResizer, arena: Span) -> None:
    """Decode each row of tiles that the resize needs, as far as it lies under the crop."""
    height, width, crop = resizer.geometry.height, resizer.geometry.width, resizer.geometry.across
    size, left = item_size(resizer.source_format), crop.low - crop.low % TILE_COLUMNS
    planes, count = resizer.canvas.channels * size, -(-(crop.high - left) // TILE_COLUMNS)
    tile_width = TILE_COLUMNS * planes
    stride = count * tile_width + _STAGGER
    tile, rows = take(arena, TILE_ROWS * tile_width, np.uint8), take(arena, TILE_ROWS * stride, np.uint8)
    top = next_row(resizer) & -TILE_ROWS
    while top < height and next_row(resizer) < height:
        offsets = checked_offsets(value, width, top, left, count)
        for n in range(count):
            if not unpack_tile(value.data, offsets[n], offsets[n + 1], planes, size, tile):
                raise CorruptDatasetError(DAMAGED)
            tile_to_rows(tile, rows[n * tile_width :], stride)
        add_rows(resizer, rows, stride, top, min(TILE_ROWS, height - top), left)
        top = max(top + TILE_ROWS, next_row(resizer) & -TILE_ROWS)
