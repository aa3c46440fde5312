"""What the decoders of `ImageField` share. Each is defined by its `Move`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...dataset_format.description import Range
from ...dataset_format.layout import Array
from ...dataset_format.limits import IMAGE_PIXELS
from ...dataset_format.sample import StoredSample
from ...pipeline.builtin import BuiltinOperation, Finish
from ...pipeline.chains import is_unmodified
from ...pipeline.imaging.formats import UINT8, format_of
from ...pipeline.imaging.options import Fill, interpolation_code, packed_fill
from ...pipeline.imaging.painting import fill_row
from ...pipeline.imaging.resize import scratch_size
from ...pipeline.memory import array_address
from ...pipeline.moves import LETTERBOX, SHORTER_SIDE, Move
from ...pipeline.state import Allocation, AllocationQuery, SharedQuery, State
from ..builtin_decoder import BuiltinDecoder
from ..jpeg.planes import planes_size
from ..jpeg.workspace import WORKSPACE_SIZE
from .field import ImageField
from .kernel import decode_images
from .record import INDEXED_JPEG
from .views import NOTE_SIZE

# Views share one decoding of the whole JPEG if their crops add up to this share of it, on average.
_SHARE_FROM = 1.0
_LONGEST_JPEG_SIDE = 65535


class ImageDecoder(BuiltinDecoder):
    """Crops, resizes, and does the work of the operations that it absorbs, in one pass."""

    with_context = True
    interpolation: Any = "bilinear"
    fill: Fill = 0

    _field_types = (ImageField,)
    _sees_bytes = True
    _finish = Finish()
    _absorbed: tuple[str, ...] = ()

    @abstractmethod
    def _move(self) -> Move: ...

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        heights, widths = self._sides("height"), self._sides("width")
        IMAGE_PIXELS.check(max(heights.high * widths.low, heights.low * widths.high), "an image has at least")
        move, channels, planar = self._move(), self.field.channels, self._finish.planar
        shape = (channels, move.height, move.width) if planar else (move.height, move.width, channels)
        state = replace(previous_state, shape=shape, dtype=self._finish.dtype, layout="chw" if planar else "hwc")
        self._fill_row, size = fill_row(self._finished_fill(), state), (self._scratch_size(),)
        scratch = (
            SharedQuery(size, np.uint8, key=self._source.number) if self._shares else AllocationQuery(size, np.uint8)
        )
        return state, (AllocationQuery(shape, state.dtype), scratch)

    def generate_code(self) -> Callable[..., Any]:
        return decode_images

    def settings(self) -> dict[str, Any]:
        finish = self._finish
        gain, bias = np.ones(4, np.float32), np.zeros(4, np.float32)
        if finish.gain is not None:
            gain[: self.field.channels], bias[: self.field.channels] = finish.gain, finish.bias
        return {
            "heights": np.array(self._sides("height"), np.int64),
            "widths": np.array(self._sides("width"), np.int64),
            "channels": self.field.channels,
            **self._move().settings(),
            "interpolation": interpolation_code(self.interpolation),
            "fill_row": array_address(self._fill_row),
            "shares": self._shares,
            "flip_probability": finish.flip_probability or 0.0,
            "flip_stream": np.uint64(finish.flip_stream ^ self._stream),
            "gain": gain,
            "bias": bias,
            "number_format": format_of(finish.dtype),
            "planar": finish.planar,
            # A batch of floats is larger than any cache.
            "streaming": self._writes_batch and format_of(finish.dtype) != UINT8,
        }

    def _absorb(self, following: BuiltinOperation, state: State) -> bool:
        finish = following._extend_finish(self._finish)
        if finish is not None:
            self._finish, self._absorbed = finish, (*self._absorbed, following._describe())
        return finish is not None

    def _prepare_sample(self, sample: StoredSample) -> Array:
        pixels: Array = self.field.pixels(sample.record(self._source.number), sample.read)
        return pixels

    def _describe(self) -> str:
        return " + ".join((type(self).__name__, *self._absorbed)) + ", on shared planes" * self._shares

    def _sides(self, member: str) -> Range:
        """The file's heights or widths, cut to what a record can hold."""
        return Range(*(min(max(side, 1), 2**31 - 1) for side in self._entry.range_of(member)))

    @property
    def _may_hold_jpegs(self) -> bool:
        codecs = self._entry.range_of("codec")
        return codecs.low <= INDEXED_JPEG <= codecs.high

    @property
    def _shares(self) -> bool:
        views = [view for view in self._views if isinstance(view, ImageDecoder) and _can_share(view)]
        is_worth_it = len(views) > 1 and sum(map(_mean_area, views)) > _SHARE_FROM
        return is_worth_it and self._may_hold_jpegs and _can_share(self)

    def _finished_fill(self) -> Array:
        levels = np.frombuffer(
            packed_fill(self.fill, self.field.channels).to_bytes(self.field.channels, "little"), np.uint8
        )
        if self._finish.gain is None:
            return levels
        gain, bias = (np.asarray(factor, np.float32) for factor in (self._finish.gain, self._finish.bias))
        return (levels.astype(np.float64) * gain + bias).astype(np.float32)

    def _scratch_size(self) -> int:
        """Enough for the largest image. A thread touches only what the image in hand needs."""
        move, tallest, widest = self._move(), self._sides("height").high, self._sides("width").high
        planes = planes_size(min(tallest, _LONGEST_JPEG_SIDE), min(widest, _LONGEST_JPEG_SIDE))
        rounding = 2 if move.kind in (LETTERBOX, SHORTER_SIDE) else 1  # Of a side that comes to a pixel or two.
        most_scale = rounding * max(tallest / move.height, widest / move.width)
        resizing = scratch_size(widest, move.height, move.width, most_scale)
        return int(NOTE_SIZE + WORKSPACE_SIZE + planes * self._may_hold_jpegs + resizing)


def _can_share(decoder: ImageDecoder) -> bool:
    return decoder.per_sample and is_unmodified(decoder)


def _mean_area(decoder: ImageDecoder) -> float:
    """Roughly. Few boxes above four fifths fit a photo that is not square, so they are drawn again."""
    low, high = getattr(decoder, "scale", (1.0, 1.0))
    return float(min(low, 0.8) + min(high, 0.8)) / 2
