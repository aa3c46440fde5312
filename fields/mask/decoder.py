"""`MaskDecoder`: decodes a mask and repeats its image's geometric steps on it, one at a time, as torchvision would.

Between the steps, labels are held as uint16.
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
from ..builtin_decoder import FollowingDecoder, image_size_of
from .record import PLAIN, RUNS

_DTYPES = ("uint8", "uint16", "int16", "int32", "int64")
#: A run is written in whole vectors of this many labels, so a line needs that much room after its end.
SPILL = 32
#: A `Raster` with this pixel size holds run-length encoded data.
_AS_RUNS = 0


class MaskDecoder(FollowingDecoder, builtin="MaskDecoder"):
    """Decodes a `MaskField` to labels of shape (B, H, W), cropped, flipped and warped as its image is.

    Args:
        follow: The name of the image output. True is the only one, if there is any; False gives masks as stored.
        fill: The label of pixels that padding or a warp uncovers, such as the loss's `ignore_index`.
        dtype: The labels' type, by default the field's. Torch's losses want int64.
        interpolation: How labels are resized. "nearest" is torchvision's rule, which takes the pixel at each
            output pixel's corner. "nearest-exact" takes that at its centre, and so lines up best with the image.
    """

    _field_types = ("mask",)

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
        # The kernel holds labels in 16 bits. An 8-bit mask does not need them all, so its fill may be negative.
        carrier, limits = np.iinfo(np.int16 if self.field.dtype == np.uint8 else np.uint16), np.iinfo(self._dtype)
        whole_number(
            f"fill, for {self._dtype} labels,", self.fill, max(carrier.min, limits.min), min(carrier.max, limits.max)
        )
        self._largest = int(carrier.max)
        heights, widths = self._entry.range_of("height"), self._entry.range_of("width")
        IMAGE_PIXELS.check(max(heights.high * widths.low, heights.low * widths.high), "a mask has at least")
        self._moves = [] if self._followed is None else list(self._followed.moves)
        if not self._moves or self._moves[0].kind >= SHIFT:  # The image's decoder, if there is one, does not resize.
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
            **self._following_settings(self._moves),
            "stored_width": self._stored_width,
            "stored_item_size": self.field.dtype.itemsize,
            "item_size": self._dtype.itemsize,
            "largest": self._largest,
            "fill_row": array_address(self._fill_row),
            "widest": self._widest,
            "sampling_point": 0.5 if self.interpolation == "nearest-exact" else 0.0,
        }

    def describe_error(self, code: int, value: int) -> str:
        assert self._followed is not None
        return (
            f"the mask's height and width are {divmod(value, 2**32)}, but those of its image, in the field "
            f"{self._followed.source.entry.name!r}, are {divmod(code, 2**32)}. Write them at one size: give both "
            "fields the same max_resolution, and mind that ImageField turns photos upright unless "
            "apply_orientation=False. If the mask does not belong to that image, pass follow=False"
        )

    def _as_stored(self) -> Move:
        heights, widths = self._entry.range_of("height"), self._entry.range_of("width")
        if heights.low != heights.high or widths.low != widths.high:
            raise PipelineError(
                f"the masks' sizes differ (heights {heights.low} to {heights.high}, widths {widths.low} to "
                f"{widths.high}), so they cannot share a batch. Let them follow an image whose decoder resizes"
            )
        return Move(WHOLE, max(heights.high, 1), max(widths.high, 1))


class _MaskScratch(NamedTuple):
    """What the moves need besides the mask."""

    #: Room for one row of output.
    line: Span
    #: Room for the tables that relate the columns of the output to those of the source.
    tables: Span
    #: A row of the fill label.
    fill_row: Span
    #: Where in an output pixel the source is sampled: 0 is its corner, and 0.5 its centre.
    sampling_point: float


@kernel
def decode_masks(indices: Array, dst: Any, metadata: Array, storage_state: Array, context: Context) -> Array:
    out, first, second, lines, tables = dst
    settings = context.settings
    moves = span_at(settings.moves, settings.num_moves, MOVE)
    fill_row = span_at(settings.fill_row, settings.widest, np.uint16)
    for sample in range(len(indices)):
        record = metadata[indices[sample]]
        mask = _stored(record, value_span(record.data_ptr, storage_state), settings)
        height, width = image_size_of(settings, storage_state, sample)
        if height and (height != mask.height or width != mask.width):
            # `describe_error` unpacks the two sizes from the error's code and value.
            context.errors[sample, 0], context.errors[sample, 1] = height << 32 | width, mask.height << 32 | mask.width
            continue
        line, table = cast(span_of(lines[sample]), np.uint16), cast(span_of(tables[sample]), np.int32)
        scratch, number = _MaskScratch(line, table, fill_row, settings.sampling_point), 0
        while number < len(moves):  # The first move always resizes, which also unpacks the stored form.
            move, spare = moves[number], span_of(first[sample])
            key = context.keys[sample] ^ move.stream
            if move.kind != GATE:
                spare = span_of(second[sample]) if address_of(spare) == address_of(mask.pixels) else spare
                mask = _moved(mask, move, key, spare, scratch)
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
def _moved(mask: Raster, move: Any, key: Key, spare: Span, scratch: _MaskScratch) -> Raster:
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
        shift(mask, target, down, right, move.padding_mode, cast(scratch.fill_row, np.uint8))
    elif move.kind == AFFINE:
        matrix, fill = matrix_of(move, key), scratch.fill_row[0]
        warp(mask.pixels, mask.height, mask.width, spare, move.height, move.width, 2, matrix, NEAREST, fill)
    else:
        frame = frame_of(move, mask.height, mask.width, key)
        _resize(mask, frame[0], frame[1], target, scratch)
    return target


@inline
def _flip_across(source: Span, height: int, width: int, target: Span) -> None:
    for start in range(0, height * width, width):
        for x in range(width):
            target[start + x] = source[start + width - 1 - x]


@routine
def _resize(mask: Raster, down: Stretch, across: Stretch, target: Raster, scratch: _MaskScratch) -> None:
    (top, height), (left, width) = visible(down, target.height), visible(across, target.width)
    columns, outputs_before, out = scratch.tables[:width], scratch.tables[width:], cast(target.pixels, np.uint16)
    for x in range(width):
        columns[x] = _source_of(across, left + x, scratch.sampling_point)
    if mask.pixel_size == _AS_RUNS:
        x = 0
        for column in range(mask.width + 1):
            while x < width and columns[x] < column:
                x += 1
            outputs_before[column] = x
    last_row = -1
    for y in range(target.height):
        if width < target.width or not top <= y < top + height:
            copy(scratch.fill_row[: target.width], out[y * target.width :])
        if top <= y < top + height:
            row = _source_of(down, y, scratch.sampling_point)
            if row != last_row:
                _read_row(mask, row, columns, outputs_before, scratch.line)
            copy(scratch.line[:width], out[y * target.width + left :])
            last_row = row


@inline
def _source_of(stretch: Stretch, output: int, sampling_point: float) -> int:
    """The source row or column of an output one.

    It is computed in float32, as in torch, so that ties fall the same way.
    """
    scale = np.float32(stretch.extent) / np.float32(stretch.size)
    return stretch.low + min(int(np.float32(output - stretch.offset + sampling_point) * scale), stretch.extent - 1)


@inline
def _read_row(mask: Raster, row: int, columns: Span, outputs_before: Span, line: Span) -> None:
    """Put the labels at `columns` of one stored row into `line`.

    For run-length data, `outputs_before[c]` is the number of output pixels whose source lies left of column `c`.
    """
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
    """Widen or narrow the labels. A value above `largest` is a negative fill, whose sign must be kept."""
    sign = (largest + 1) & 0x8000
    for n in range(len(labels)):
        out[n] = (labels[n] ^ sign) - sign
