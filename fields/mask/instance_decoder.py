"""`InstanceMaskDecoder`: decodes instance masks and moves them with their image.

Sixteen instances at a time become the bits of one mask of uint16 labels, which is then moved like any other mask.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError, PipelineError
from ...dataset_format.common.limits import IMAGE_PIXELS
from ...dataset_format.common.memory import Array
from ...pipeline.builtin import BuiltinOperation
from ...pipeline.context import Context
from ...pipeline.imaging.moving import Raster
from ...pipeline.imaging.placing import TILES
from ...pipeline.jit.kernels import inline, kernel
from ...pipeline.memory import value_span
from ...pipeline.moves import WHOLE, Move
from ...pipeline.planning.chains import OperationUse
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span, cast, clear, copy, span_of
from ...pipeline.sizes import padded_shape
from ...pipeline.state import Allocation, AllocationQuery, State
from ...pipeline.transforms.mosaic import MosaicStep
from ...pipeline.transforms.padding import Padding
from .replay import LabelDecoder, fits_image, replayed

_BITS = 16
_MOST_MERGED = np.iinfo(np.int16).max


class InstanceMaskDecoder(LabelDecoder, builtin="InstanceMaskDecoder"):
    """Decodes an `InstanceMaskField` to bool of shape (B, N, H, W), cropped, flipped and warped as its image is.

    N is the most instances that any sample has. An object has the same row as in the decoders of its boxes, and spare
    rows are False.

    Args:
        follow: The name of the image output. True is the only one, if there is any; False gives masks as stored.
        merged: Whether to give one int16 map of shape (B, H, W) instead, which takes far less memory. It holds each
            object's row plus 1, and 0 for no object. Where objects overlap, it holds the smallest, as in YOLO.
        interpolation: As for `MaskDecoder`.
    """

    _field_types = ("instances",)
    #: Whether it pads its masks to the size of their batch as it writes them.
    _pads = False

    def __init__(self, follow: str | bool = True, *, merged: bool = False, interpolation: str = "nearest") -> None:
        self._set_follow(follow)
        self.merged = bool(merged)
        self._set_interpolation(interpolation)

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        size, scratch = self._declare_moves()
        self._plane, self._rows = padded_shape(size) if self._pads else size, self._count_rows()
        most = self._rows * (1 if self._followed is None or self._followed.mosaic is None else TILES)
        if self.merged and most > _MOST_MERGED:
            raise PipelineError(f"merged=True numbers up to {_MOST_MERGED} objects, but a sample may have {most}")
        shape = self._plane if self.merged else (self._rows, *self._plane)
        dtype = np.dtype(np.int16 if self.merged else bool)
        stored = min(max(self._entry.range_of("height").high, 1) * self._stored_width, IMAGE_PIXELS.value)
        return replace(previous_state, shape=shape, dtype=dtype, layout="chw"), (
            AllocationQuery(shape, dtype),
            *scratch,
            AllocationQuery((stored,), np.uint16),
            AllocationQuery((self._rows + 1,), np.int64),
        )

    def generate_code(self) -> Callable[..., Any]:
        return decode_instances

    def settings(self) -> dict[str, Any]:
        plane = {"plane_height": self._plane[0], "plane_width": self._plane[1]}
        return {**self._label_settings(), **plane, "rows": self._rows, "merged": self.merged}

    def _absorb(self, following: BuiltinOperation) -> bool:
        """The masks are by far the largest output, so a second pass over them would double the time of a batch."""
        self._pads = self._pads or isinstance(following, Padding)
        return isinstance(following, Padding)

    def _count_rows(self) -> int:
        return max(min(self._entry.range_of("count").high, self._entry.size_range.high // 4), 1)

    def _expansion(self, use: OperationUse) -> list[OperationUse]:
        uses = super()._expansion(use)
        for mosaic in (each.operation for each in uses if isinstance(each.operation, MosaicStep)):
            mosaic._stacks, mosaic._number_step = not self.merged, self._count_rows() if self.merged else 0
        return uses

    def _as_stored(self) -> Move:
        """A sample without objects may have no size, so only the sizes of the others have to agree."""
        size = None if self._followed is None else self._followed.size
        heights, widths = self._entry.range_of("height"), self._entry.range_of("width")
        if size is None and heights.low == 0:
            records = self.metadata[self.metadata["height"] > 0]
            if len(np.unique(records[["height", "width"]])) <= 1:
                size = max(heights.high, 1), max(widths.high, 1)
        return super()._as_stored() if size is None else Move(WHOLE, *size)


@kernel
def decode_instances(indices: Array, dst: Any, metadata: Array, storage_state: Array, context: Context) -> Array:
    settings = context.settings
    for sample in range(len(indices)):
        record, out, room = metadata[indices[sample]], span_of(dst[0][sample]), span_of(dst[5][sample])
        count, height, width = i64(record.count), i64(record.height), i64(record.width)
        if count > settings.rows or width > settings.stored_width or height >= 2**31 or height * width > len(room) // 2:
            raise CorruptDatasetError("the masks' record does not fit the file's description")
        firsts, runs = _checked(value_span(record.data_ptr, storage_state), count, height * width)
        clear(out)
        if not (len(runs) and fits_image(height, width, storage_state, context, sample)):
            continue
        mask = Raster(room[: 2 * height * width], height, width, 2)
        labels = cast(mask.pixels, np.uint16)
        for first in range(0, 1 if settings.merged else count, _BITS):
            clear(labels)
            if settings.merged:
                _paint_numbers(firsts, runs, labels, cast(span_of(dst[6][sample]), np.int64))
            else:
                _paint_bits(firsts[first : min(first + _BITS, count) + 1], runs, labels)
            _deliver(replayed(mask, dst, storage_state, context, sample), first, count, out, settings)
    return dst[0]  # type: ignore[no-any-return]


@inline
def _checked(data: Span, count: int, pixels: int) -> tuple[Span, Span]:
    """The number of each instance's first run, and the runs' starts and ends, once they are known to be in order."""
    if len(data) < 4 * (count + 1) or (len(data) - 4 * (count + 1)) % 8:
        raise CorruptDatasetError("the masks' data does not fit their number")
    firsts, runs = cast(data, np.uint32)[: count + 1], cast(data, np.uint32)[count + 1 :]
    if firsts[0] or 2 * firsts[count] != len(runs):
        raise CorruptDatasetError("the masks' data does not fit their number")
    for n in range(count):
        if not firsts[n] <= firsts[n + 1] <= firsts[count]:
            raise CorruptDatasetError("the masks' data does not fit their number")
        last = 0
        for at in range(2 * firsts[n], 2 * firsts[n + 1]):
            if not last <= runs[at] <= pixels:
                raise CorruptDatasetError("the masks' data does not fit their size")
            last = runs[at]
    return firsts, runs


@inline
def _paint_bits(firsts: Span, runs: Span, labels: Span) -> None:
    for bit in range(len(firsts) - 1):
        for run in range(firsts[bit], firsts[bit + 1]):
            covered = labels[runs[2 * run] : runs[2 * run + 1]]
            for n in range(len(covered)):
                covered[n] |= 1 << bit


@inline
def _paint_numbers(firsts: Span, runs: Span, labels: Span, areas: Span) -> None:
    """Give each pixel the number, from 1, of the smallest instance that covers it."""
    areas[0] = len(labels)
    for number in range(1, len(firsts)):
        areas[number] = 0
        for run in range(firsts[number - 1], firsts[number]):
            areas[number] += runs[2 * run + 1] - runs[2 * run]
        for run in range(firsts[number - 1], firsts[number]):
            for n in range(runs[2 * run], runs[2 * run + 1]):
                if areas[number] <= areas[labels[n]]:
                    labels[n] = number


@inline
def _deliver(moved: Raster, first: int, count: int, out: Span, settings: Any) -> None:
    """Write the merged map, or else the masks from row `first` on that are the bits of `moved`. `out` is zeroed."""
    for y in range(moved.height):
        labels = cast(moved.pixels, np.uint16)[y * moved.width : (y + 1) * moved.width]
        if settings.merged:
            copy(labels, cast(out, np.uint16)[y * settings.plane_width :])
            continue
        present = np.uint16(0)  # Most objects miss most rows, which then need no writing.
        for x in range(len(labels)):
            present = np.uint16(present | labels[x])
        for bit in range(min(_BITS, count - first)):
            if present >> bit & 1:
                line = out[((first + bit) * settings.plane_height + y) * settings.plane_width :]
                for x in range(len(labels)):
                    line[x] = labels[x] & 1 << bit != 0
