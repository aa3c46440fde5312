"""Decoding a mask and replaying its image's moves on it, one at a time, as torchvision would. Labels are uint16."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..dataset_format.errors import CorruptDatasetError
from ..dataset_format.layout import Array
from ..pipeline.context import Context
from ..pipeline.draws import Key
from ..pipeline.imaging.filters import NEAREST
from ..pipeline.imaging.frames import Stretch, frame_of, visible
from ..pipeline.imaging.moving import Raster, flip_down, is_taken, matrix_of, shift, shift_of
from ..pipeline.imaging.warp import warp
from ..pipeline.kernels import inline, kernel, routine
from ..pipeline.memory import value_span
from ..pipeline.moves import AFFINE, FLIP_ACROSS, FLIP_DOWN, GATE, MOVE, SHIFT
from ..pipeline.simd.access import store
from ..pipeline.simd.scalars import i64
from ..pipeline.simd.span import Span, address_of, cast, copy, span_at, span_of
from ..pipeline.simd.vector import splat
from .following_decoder import image_size_of
from .mask_field import PLAIN, RUNS

#: A run is written in whole vectors of this many labels.
SPILL = 32
_AS_RUNS = 0  # In place of a pixel size.


class _Tools(NamedTuple):
    line: Span
    tables: Span
    fill_row: Span
    sampling_point: float


@kernel
def decode_masks(indices: Array, dst: Any, metadata: Array, storage_state: Array, context: Context) -> Array:
    out, first, second, lines, tables = dst
    settings = context.settings
    moves, fill_row = (
        span_at(settings.moves, settings.num_moves, MOVE),
        span_at(settings.fill_row, settings.widest, np.uint16),
    )
    for sample in range(len(indices)):
        record = metadata[indices[sample]]
        mask = _stored(record, value_span(record.data_ptr, storage_state), settings)
        height, width = image_size_of(settings, storage_state, sample)
        if height and (height != mask.height or width != mask.width):
            context.errors[sample, 0], context.errors[sample, 1] = height << 32 | width, mask.height << 32 | mask.width
            continue
        line, table = cast(span_of(lines[sample]), np.uint16), cast(span_of(tables[sample]), np.int32)
        tools, number = _Tools(line, table, fill_row, settings.sampling_point), 0
        while number < len(moves):  # The first move is a decoder's, which reads any stored form.
            move, spare = moves[number], span_of(first[sample])
            key = context.keys[sample] ^ move.stream
            if move.kind != GATE:
                spare = span_of(second[sample]) if address_of(spare) == address_of(mask.pixels) else spare
                mask = _moved(mask, move, key, spare, tools)
            number += 1 + move.skip if move.kind == GATE and not is_taken(move, key) else 1
        _deliver(cast(mask.pixels, np.uint16)[: mask.height * mask.width], span_of(out[sample]), settings)
    return out  # type: ignore[no-any-return]


@inline
def _stored(record: Any, data: Span, settings: Any) -> Raster:
    height, width, size = i64(record.height), i64(record.width), settings.stored_item_size
    fits = len(data) == height * width * size if record.codec == PLAIN else len(data) > 4 * (height + 1)
    if not (0 < height < 2**31 and 0 < width <= settings.stored_width and record.codec <= RUNS and fits):
        raise CorruptDatasetError("the mask's data does not fit its size")
    return Raster(data, height, width, size if record.codec == PLAIN else _AS_RUNS)


@inline
def _moved(mask: Raster, move: Any, key: Key, spare: Span, tools: _Tools) -> Raster:
    if move.kind == FLIP_ACROSS or move.kind == FLIP_DOWN:
        if not is_taken(move, key):
            return mask
        if move.kind == FLIP_DOWN:
            flip_down(mask, spare)
        else:
            _flip_across(cast(mask.pixels, np.uint16), mask.height, mask.width, cast(spare, np.uint16))
        return Raster(spare, mask.height, mask.width, 2)
    target = Raster(spare, move.height, move.width, 2)
    if move.kind == SHIFT:
        down, right = shift_of(move, key)
        shift(mask, target, down, right, move.padding_mode, cast(tools.fill_row, np.uint8))
    elif move.kind == AFFINE:
        matrix, fill = matrix_of(move, key), tools.fill_row[0]
        warp(mask.pixels, mask.height, mask.width, spare, move.height, move.width, 2, matrix, NEAREST, fill)
    else:
        frame = frame_of(move, mask.height, mask.width, key)
        _resize(mask, frame[0], frame[1], target, tools)
    return target


@inline
def _flip_across(source: Span, height: int, width: int, target: Span) -> None:
    for start in range(0, height * width, width):
        for x in range(width):
            target[start + x] = source[start + width - 1 - x]


@routine
def _resize(mask: Raster, down: Stretch, across: Stretch, target: Raster, tools: _Tools) -> None:
    (top, height), (left, width) = visible(down, target.height), visible(across, target.width)
    columns, outputs_before, out = tools.tables[:width], tools.tables[width:], cast(target.pixels, np.uint16)
    for x in range(width):
        columns[x] = _source_of(across, left + x, tools.sampling_point)
    if mask.pixel_size == _AS_RUNS:
        x = 0
        for column in range(mask.width + 1):
            while x < width and columns[x] < column:
                x += 1
            outputs_before[column] = x
    last_row = -1
    for y in range(target.height):
        if width < target.width or not top <= y < top + height:
            copy(tools.fill_row[: target.width], out[y * target.width :])
        if top <= y < top + height:
            row = _source_of(down, y, tools.sampling_point)
            if row != last_row:
                _read_row(mask, row, columns, outputs_before, tools.line)
            copy(tools.line[:width], out[y * target.width + left :])
            last_row = row


@inline
def _source_of(stretch: Stretch, output: int, sampling_point: float) -> int:
    """In float32, as torch computes it, so that ties fall the same way."""
    scale = np.float32(stretch.extent) / np.float32(stretch.size)
    return stretch.low + min(int(np.float32(output - stretch.offset + sampling_point) * scale), stretch.extent - 1)


@inline
def _read_row(mask: Raster, row: int, columns: Span, outputs_before: Span, line: Span) -> None:
    if mask.pixel_size == 1:
        _pick(mask.pixels[row * mask.width :], columns, line)
        return
    if mask.pixel_size == 2:
        _pick(cast(mask.pixels, np.uint16)[row * mask.width :], columns, line)
        return
    firsts, runs = cast(mask.pixels, np.uint32), cast(mask.pixels[4 * (mask.height + 1) :], np.uint16)
    end = x = 0
    for run in range(firsts[row], min(firsts[row + 1], len(runs) // 2)):
        end += runs[2 * run]
        stop = outputs_before[min(end, mask.width)]
        for at in range(x, stop, SPILL):
            store(line, at, splat(runs[2 * run + 1], np.uint16, SPILL))
        x = stop
    if end != mask.width:
        raise CorruptDatasetError("the mask's data does not fit its size")


@inline
def _pick(row: Span, columns: Span, line: Span) -> None:
    for x in range(len(columns)):
        line[x] = row[columns[x]]


@inline
def _deliver(labels: Span, out: Span, settings: Any) -> None:
    if settings.item_size == 1:
        _convert(labels, out, settings.largest)
    elif settings.item_size == 2:
        copy(labels, cast(out, np.uint16))
    elif settings.item_size == 4:
        _convert(labels, cast(out, np.int32), settings.largest)
    else:
        _convert(labels, cast(out, np.int64), settings.largest)


@inline
def _convert(labels: Span, out: Span, largest: int) -> None:
    """Bits above `largest` are a negative fill."""
    sign = (largest + 1) & 0x8000
    for n in range(len(labels)):
        out[n] = (labels[n] ^ sign) - sign
