"""How labels follow an image: its geometric steps are repeated on them one at a time, as torchvision would.

Between the steps, labels are held as uint16. The decoders of masks and of instance masks share this.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.common.arguments import one_of
from ...dataset_format.common.errors import CorruptDatasetError, PipelineError
from ...dataset_format.common.limits import IMAGE_PIXELS
from ...dataset_format.common.memory import Array, array_address
from ...pipeline.context import Context
from ...pipeline.imaging.filters import NEAREST
from ...pipeline.imaging.frames import Stretch, placement_of, visible
from ...pipeline.imaging.moving import Raster, flip_down, matrix_of, shift, shift_of
from ...pipeline.imaging.replay import image_size_of, next_taken
from ...pipeline.imaging.warp import MOST_BYTES, warp
from ...pipeline.jit.draws import Key
from ...pipeline.jit.kernels import inline, routine
from ...pipeline.memory import FRAMES
from ...pipeline.moves import AFFINE, FLIP_ACROSS, FLIP_DOWN, MOVE, SHIFT, WHOLE, Move
from ...pipeline.planning.chains import OperationUse
from ...pipeline.planning.following import repeating_uses
from ...pipeline.simd.access import store
from ...pipeline.simd.span import Span, address_of, cast, copy, span_at, span_of
from ...pipeline.simd.vector import splat
from ...pipeline.state import AllocationQuery
from ..builtin_decoder import FollowingDecoder

#: A run is written in whole vectors of this many labels, so a line needs that much room after its end.
SPILL = 32
#: A `Raster` with this pixel size holds run-length encoded data.
AS_RUNS = 0


class LabelDecoder(FollowingDecoder):
    """A decoder of labels for each pixel. Its `dst` is the output followed by the scratch that `replayed` needs."""

    fill = 0

    def _set_interpolation(self, interpolation: Any) -> None:
        name = getattr(interpolation, "value", interpolation)
        self.interpolation = one_of("interpolation", name, ("nearest", "nearest-exact"))

    def _expansion(self, use: OperationUse) -> list[OperationUse]:
        """A mosaic needs the masks of other samples, so it and the moves after it are steps of their own."""
        if self._followed is None or (start := self._followed.mosaic) is None:
            return [use]
        return [use, *repeating_uses(self._followed, start, 1, "nearest", self.fill, is_plain=False)]

    def _declare_moves(self) -> tuple[tuple[int, int], tuple[AllocationQuery, ...]]:
        """Find the moves to repeat. Return the height and width after them, and the scratch that they need."""
        heights, widths = self._entry.range_of("height"), self._entry.range_of("width")
        IMAGE_PIXELS.check(max(heights.high * widths.low, heights.low * widths.high), "a mask has at least")
        self._moves = [] if self._followed is None else list(self._followed.moves[: self._followed.mosaic])
        if not self._moves or self._moves[0].kind >= SHIFT:  # The image's decoder, if there is one, does not resize.
            self._moves.insert(0, self._as_stored())
        sizes = [(move.height, move.width) for move in self._moves if move.height]
        area, self._widest = max(height * width for height, width in sizes), int(max(width for _, width in sizes))
        if 2 * area > MOST_BYTES:
            raise PipelineError(f"it works on masks of up to 2**30 pixels, not {area}")
        self._stored_width = min(max(widths.high, 1), 2**31 - 1)
        return sizes[-1], (
            AllocationQuery((area,), np.uint16),
            AllocationQuery((area,), np.uint16),
            AllocationQuery((self._widest + SPILL,), np.uint16),
            AllocationQuery((self._widest + self._stored_width + 1,), np.int32),
        )

    def _label_settings(self) -> dict[str, Any]:
        self._fill_row = np.full(self._widest, self.fill & 0xFFFF, np.uint16)
        return {
            **self._following_settings(self._moves),
            "stored_width": self._stored_width,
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


@inline
def fits_image(height: int, width: int, storage_state: Array, context: Context, sample: int) -> bool:
    """Whether labels of this size fit the image that they follow. If not, the sample fails."""
    image_height, image_width = image_size_of(context.settings, storage_state, sample)
    if image_height and (height != image_height or width != image_width):
        # `describe_error` unpacks the two sizes from the error's code and value.
        context.errors[sample, 0], context.errors[sample, 1] = image_height << 32 | image_width, height << 32 | width
        return False
    return True


@inline
def replayed(mask: Raster, dst: Any, storage_state: Array, context: Context, sample: int) -> Raster:
    """The labels after all moves, as uint16 in the scratch of `dst`."""
    settings, first, second = context.settings, span_of(dst[1][sample]), span_of(dst[2][sample])
    moves = span_at(settings.moves, settings.num_moves, MOVE)
    line, tables = cast(span_of(dst[3][sample]), np.uint16), cast(span_of(dst[4][sample]), np.int32)
    fill_row = span_at(settings.fill_row, settings.widest, np.uint16)
    scratch, number, key = _MaskScratch(line, tables, fill_row, settings.sampling_point), 0, context.keys[sample]
    while number < len(moves):  # The first move always resizes, which also unpacks the stored form.
        move, spare = moves[number], second if address_of(first) == address_of(mask.pixels) else first
        mask = _moved(mask, move, key ^ move.stream, storage_state[sample, FRAMES], spare, scratch)
        number = next_taken(moves, number + 1, key)
    return Raster(mask.pixels[: 2 * mask.height * mask.width], mask.height, mask.width, 2)


@inline
def _moved(mask: Raster, move: Any, key: Key, frames: int, spare: Span, scratch: _MaskScratch) -> Raster:
    if move.kind == FLIP_ACROSS or move.kind == FLIP_DOWN:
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
        frame = placement_of(move, mask.height, mask.width, key, frames)
        target = Raster(spare, frame[2], frame[3], 2)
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
    if mask.pixel_size == AS_RUNS:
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
