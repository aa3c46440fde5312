"""`MaskDecoder`.

Decoding a mask and replaying its image's moves on it, one at a time, as torchvision would. Labels are uint16.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.common.arguments import one_of, whole_number
from ...dataset_format.common.errors import CorruptDatasetError, PipelineError
from ...dataset_format.common.limits import IMAGE_PIXELS
from ...dataset_format.common.memory import Array, array_address
from ...pipeline.context import Context
from ...pipeline.imaging.filters import NEAREST
from ...pipeline.imaging.frames import Stretch, frame_of, visible
from ...pipeline.imaging.moving import Raster, flip_down, is_taken, matrix_of, shift, shift_of
from ...pipeline.imaging.warp import MOST_BYTES, warp
from ...pipeline.interop.dtypes import dtype_name
from ...pipeline.jit.draws import Key
from ...pipeline.jit.kernels import inline, kernel, routine
from ...pipeline.memory import value_span
from ...pipeline.moves import AFFINE, FLIP_ACROSS, FLIP_DOWN, GATE, MOVE, SHIFT, WHOLE, Move
from ...pipeline.simd.access import store
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span, address_of, cast, copy, span_at, span_of
from ...pipeline.simd.vector import splat
from ...pipeline.state import Allocation, AllocationQuery, State
from ..following_decoder import FollowingDecoder, image_size_of
from .field import PLAIN, RUNS, MaskField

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


_DTYPES = ("uint8", "uint16", "int16", "int32", "int64")


class MaskDecoder(FollowingDecoder):
    """Decodes a `MaskField` to labels of shape (B, H, W), cropped, flipped and warped as its image is.

    Args:
        follow: The name of the image output. True is the only one, if there is any; False gives masks as stored.
        fill: The label of pixels that padding or a warp uncovers, such as the loss's `ignore_index`.
        dtype: The labels' type, by default the field's. Torch's losses want int64.
        interpolation: How labels are resized. "nearest" is torchvision's rule, which takes the pixel at each
            output pixel's corner. "nearest-exact" takes that at its centre, and so lines up best with the image.
    """

    _field_types = (MaskField,)

    def __init__(
        self, follow: str | bool = True, *, fill: int = 0, dtype: Any = None, interpolation: str = "nearest"
    ) -> None:
        self._set_follow(follow)
        self.fill = whole_number("fill", fill)
        self.dtype = None if dtype is None else np.dtype(one_of("dtype", dtype_name(dtype), _DTYPES))
        name = getattr(interpolation, "value", interpolation)
        self.interpolation = one_of("interpolation", name, ("nearest", "nearest-exact"))

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        self._dtype = self.field.dtype if self.dtype is None else self.dtype
        if not np.can_cast(self.field.dtype, self._dtype):
            raise PipelineError(
                f"dtype={self._dtype} cannot hold the field's {self.field.dtype} labels. Use a wider one"
            )
        # Labels travel as 16 bits, which leaves an 8-bit mask room for a negative fill.
        carrier, limits = np.iinfo(np.int16 if self.field.dtype == np.uint8 else np.uint16), np.iinfo(self._dtype)
        whole_number(
            f"fill, for {self._dtype} labels,", self.fill, max(carrier.min, limits.min), min(carrier.max, limits.max)
        )
        self._largest = int(carrier.max)
        heights, widths = self._entry.range_of("height"), self._entry.range_of("width")
        IMAGE_PIXELS.check(max(heights.high * widths.low, heights.low * widths.high), "a mask has at least")
        self._moves = [] if self._route is None else list(self._route.moves)
        if not self._moves or self._moves[0].kind >= SHIFT:  # No decoder of ours has set the size.
            self._moves.insert(0, self._as_stored())
        sizes = [(move.height, move.width) for move in self._moves if move.height]
        area, self._widest = max(height * width for height, width in sizes), max(width for _, width in sizes)
        if 2 * area > MOST_BYTES:
            raise PipelineError(f"it works on masks of up to 2**30 pixels, not {area}")
        self._stored_width = min(max(widths.high, 1), 2**31 - 1)
        return replace(previous_state, shape=sizes[-1], dtype=self._dtype), (
            AllocationQuery(sizes[-1], self._dtype),
            AllocationQuery((area,), np.uint16),
            AllocationQuery((area,), np.uint16),
            AllocationQuery((self._widest + SPILL,), np.uint16),
            AllocationQuery((self._widest + self._stored_width + 1,), np.int32),
        )

    def generate_code(self) -> Callable[..., Any]:
        return decode_masks

    def settings(self) -> dict[str, Any]:
        self._fill_row = np.full(self._widest, self.fill & 0xFFFF, np.uint16)
        return {
            **self._route_settings(self._moves),
            "stored_width": self._stored_width,
            "stored_item_size": self.field.dtype.itemsize,
            "item_size": self._dtype.itemsize,
            "largest": self._largest,
            "fill_row": array_address(self._fill_row),
            "widest": self._widest,
            "sampling_point": 0.5 if self.interpolation == "nearest-exact" else 0.0,
        }

    def describe_error(self, code: int, value: int) -> str:
        assert self._route is not None
        return (
            f"the mask's height and width are {divmod(value, 2**32)}, but those of its image, in the field "
            f"{self._route.source.entry.name!r}, are {divmod(code, 2**32)}. Write them at one size: give both fields "
            "the same max_resolution, and mind that ImageField turns photos upright unless apply_orientation=False"
        )

    def _as_stored(self) -> Move:
        heights, widths = self._entry.range_of("height"), self._entry.range_of("width")
        if heights.low != heights.high or widths.low != widths.high:
            raise PipelineError(
                f"the masks' sizes differ (heights {heights.low} to {heights.high}, widths {widths.low} to "
                f"{widths.high}), so they cannot share a batch. Let them follow an image whose decoder resizes"
            )
        return Move(WHOLE, max(heights.high, 1), max(widths.high, 1))
