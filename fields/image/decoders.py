"""The decoders of `ImageField`. They share one kernel, and each describes its crop and size to it as a `Move`.

Deep images have a second kernel. Where a docstring says uint8, they come in their field's dtype.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...dataset_format.common.arguments import image_size, positive_range, real_number, whole_number
from ...dataset_format.common.errors import PipelineError, UsageError
from ...dataset_format.common.limits import IMAGE_PIXELS
from ...dataset_format.common.memory import Array, array_address
from ...dataset_format.description import Range
from ...dataset_format.layout import align
from ...dataset_format.sample import StoredSample
from ...pipeline.builtin import BuiltinOperation, Finish, is_unmodified
from ...pipeline.clips import clip_of
from ...pipeline.imaging.deep_resize import deep_scratch_size
from ...pipeline.imaging.options import EITHER, Fill, fill_values, interpolation_code
from ...pipeline.imaging.painting import fill_pixel, fill_row
from ...pipeline.imaging.resize import scratch_size
from ...pipeline.imaging.values import deep_format_of
from ...pipeline.moves import CENTRE, LETTERBOX, RANDOM, SHORTER_SIDE, WHOLE, Move
from ...pipeline.sizes import padded_shape
from ...pipeline.state import Allocation, AllocationQuery, SharedQuery, State
from ..builtin_decoder import BuiltinDecoder, MixedSizesError
from .arrays import check_value_count
from .deep_kernel import decode_deep_images, finish_factors, tile_row_size
from .kernel import PLANES_START, decode_images, planes_size
from .kinds import decoder_addresses, plane_decoders

#: Several outputs of one field decode the whole image once, and share it, if their crops add up to more than this
#: share of its area on average. Below that, decoding each crop on its own is less work.
_SHARE_FROM = 1.0
#: The most scratch that a thread reserves for decoded planes: enough for all of a 16-megapixel image. A crop that
#: needs more takes it from the heap while it is being decoded.
_MOST_PLANES_SIZE = 48 << 20


class ImageDecoder(BuiltinDecoder):
    """Decodes, crops and resizes in one pass, which also does the work of the operations that are fused into it."""

    with_context = True
    interpolation: Any = "bilinear"
    fill: Fill = 0

    _field_types = ("image",)
    _sees_bytes = True
    _checks_parts = True
    _finish = Finish()
    _absorbed: tuple[str, ...] = ()
    #: Whether `from_torchvision` made it. The steps that follow it then assume levels from 0 to 255.
    _is_translated = False

    @abstractmethod
    def _move(self) -> Move: ...

    def accept_field(self, field: Any) -> None:
        super().accept_field(field)
        self._finish = replace(self._finish, dtype=field.dtype)
        if self._is_translated and field.dtype != np.uint8:
            raise PipelineError(
                f"from_torchvision translates for 8-bit images, but these are {field.dtype}. List the operations "
                "yourself: a decoder, flips and turns, and NormalizeImage with statistics of the stored values"
            )

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        heights, widths = self._sides("height"), self._sides("width")
        IMAGE_PIXELS.check(pixels := max(heights.high * widths.low, heights.low * widths.high), "an image has at least")
        check_value_count(pixels * self.field.channels, "an image's")
        canvas, channels, planar = self._canvas_size(), self.field.channels, self._finish.planar
        shape = (channels, *canvas) if planar else (*canvas, channels)
        state = replace(previous_state, shape=shape, dtype=self._finish.dtype, layout="chw" if planar else "hwc")
        self._fill_row, size = fill_row(self._finished_fill(), state), (self._scratch_size(),)
        scratch = (
            SharedQuery(size, np.uint8, key=self._source.number) if self._shares else AllocationQuery(size, np.uint8)
        )
        return state, (AllocationQuery(shape, state.dtype), scratch)

    def generate_code(self) -> Callable[..., Any]:
        return decode_deep_images if self.field.is_deep else decode_images

    def settings(self) -> dict[str, Any]:
        finish, (canvas_height, canvas_width) = self._finish, self._canvas_size()
        return {
            "heights": np.array(self._sides("height"), np.int64),
            "widths": np.array(self._sides("width"), np.int64),
            "channels": self.field.channels,
            **self._move()._settings(),
            "canvas_height": canvas_height,
            "canvas_width": canvas_width,
            "interpolation": self._interpolation_code(),
            "fill_row": array_address(self._fill_row),
            "fill_width": int(canvas_width),
            "flip_probability": finish.flip_probability or 0.0,
            "flip_stream": np.uint64(finish.flip_stream ^ self._stream),
            "number_format": deep_format_of(finish.dtype),
            "planar": finish.planar,
            # A batch of floats is larger than the CPU's caches, so it is written past them.
            "streaming": self._writes_batch and finish.gain is not None,
            **(self._deep_settings() if self.field.is_deep else self._8_bit_settings()),
        }

    def _8_bit_settings(self) -> dict[str, Any]:
        gain, bias = np.ones(4, np.float32), np.zeros(4, np.float32)
        if self._finish.gain is not None:
            gain[: self.field.channels], bias[: self.field.channels] = self._finish.gain, self._finish.bias
        planes = {"planes_size": self._planes_size(), "shares": self._shares}
        return {"decoders": decoder_addresses(self._plane_decoders), **planes, "gain": gain, "bias": bias}

    def _deep_settings(self) -> dict[str, Any]:
        """The factors go by address, so that another number of bands compiles nothing."""
        self._factors = finish_factors(self._finish, self.field.channels)
        factors = {"factors": array_address(self._factors), "num_factors": len(self._factors)}
        return {**factors, "stored_format": deep_format_of(self.field.dtype)}

    def _absorb(self, following: BuiltinOperation) -> bool:
        finish = following._extend_finish(self._finish)
        if finish is not None:
            self._finish, self._absorbed = finish, (*self._absorbed, following._describe())
        return finish is not None

    def _prepare_sample(self, sample: StoredSample) -> Array:
        pixels: Array = self.field.pixels(sample.record(self._source.number), sample.read)
        return pixels

    def _describe(self) -> str:
        return " + ".join((type(self).__name__, *self._absorbed)) + ", on shared planes" * self._shares

    def _canvas_size(self) -> tuple[int, ...]:
        """The height and the width that it writes: those of its move, and the padding if that is fused into it."""
        move = self._move()
        return padded_shape((move.height, move.width)) if self._finish.pads else (move.height, move.width)

    def _interpolation_code(self) -> int:
        return interpolation_code(self.interpolation)

    def _sides(self, member: str) -> Range:
        """The range of the file's heights or widths, limited to the values that a valid image can have."""
        return Range(*(min(max(side, 1), 2**31 - 1) for side in self._entry.range_of(member)))

    @property
    def _plane_decoders(self) -> dict[int, Any]:
        """By codec. The frames of a video may bring one of their own."""
        return plane_decoders(self._entry.range_of("codec")) | getattr(self.field, "_plane_decoders", {})

    @property
    def _may_hold_compressed(self) -> bool:
        return bool(self._plane_decoders)

    @property
    def _shares(self) -> bool:
        """Whether this decoder shares one decoding of each image with the other outputs of its field."""
        views = [view for view in self._views if isinstance(view, ImageDecoder) and _can_share(view)]
        is_worth_it = len(views) > 1 and sum(map(_mean_area, views)) > _SHARE_FROM
        return is_worth_it and self._may_hold_compressed and _can_share(self) and not self.field.is_deep

    def _finished_fill(self) -> Array:
        """The border's colour as it must appear in the output, after any normalisation that was fused in."""
        levels = fill_pixel(self.fill, self.field.channels, self.field.dtype)
        if self._finish.gain is None:
            return levels
        gain, bias = (np.asarray(factor, np.float32) for factor in (self._finish.gain, self._finish.bias))
        return (levels.astype(np.float64) * gain + bias).astype(np.float32)

    def _scratch_size(self) -> int:
        """The bytes of scratch for the largest image. A thread touches only the part that its current image needs."""
        move, tallest, widest = self._move(), self._sides("height").high, self._sides("width").high
        if self.field.is_deep:
            channels, scale = self.field.channels, self._most_scale(tallest, widest)
            resizing = deep_scratch_size((tallest, widest), (move.height, move.width), channels, scale)
            return resizing + tile_row_size(widest, channels * self.field.dtype.itemsize)
        resizing = scratch_size(widest, move.height, move.width, self._most_scale(tallest, widest))
        return int(PLANES_START + self._planes_size() + resizing)

    def _most_scale(self, tallest: int, widest: int) -> float:
        """The most that a side shrinks by, for images up to this size."""
        move = self._move()
        # These moves round a side to whole pixels, which can double its scale if it is only a pixel or two long.
        rounding = 2 if move.kind in (LETTERBOX, SHORTER_SIDE) else 1
        return rounding * max(tallest / move.height, widest / move.width)

    def _planes_size(self) -> int:
        size = planes_size(self._sides("height").high, self._sides("width").high, self.field.channels)
        return align(min(size, _MOST_PLANES_SIZE), 64) if self._may_hold_compressed else 0


def _can_share(decoder: ImageDecoder) -> bool:
    return decoder.per_sample and is_unmodified(decoder) and not decoder._chooses_frames


def _mean_area(decoder: ImageDecoder) -> float:
    """An estimate of a crop's mean share of the image.

    Shares above 0.8 rarely fit a photo, and are then drawn again.
    """
    low, high = getattr(decoder, "scale", (1.0, 1.0))
    return float(min(low, 0.8) + min(high, 0.8)) / 2


class SimpleRGBImageDecoder(ImageDecoder, builtin="SimpleRGBImageDecoder"):
    """Decodes images that all have one size, as uint8 of shape (B, H, W, C)."""

    def _move(self) -> Move:
        heights, widths = self._sides("height"), self._sides("width")
        if heights.low != heights.high or widths.low != widths.high:
            raise MixedSizesError(
                f"the images' sizes differ (heights {heights.low} to {heights.high}, widths {widths.low} to "
                f"{widths.high}), so they cannot share a batch. Start the pipeline with "
                "RandomResizedCropRGBImageDecoder or CenterCropRGBImageDecoder, with ResizeCenterCropRGBImageDecoder "
                "for Resize and CenterCrop, or with ResizeRGBImageDecoder for the whole image. "
                "PaddedRGBImageDecoder and ShortestSideRGBImageDecoder pad each batch to its largest image"
                + ". For clips, that decoder goes inside ClipDecoder"
                * (clip_of(self._source) is not None)
            )
        return Move(WHOLE, heights.high, widths.high)

    def _absorb(self, following: BuiltinOperation) -> bool:
        # Raw pixels are only copied. Fusing would send them through the resize, which is slower than separate steps.
        return self._may_hold_compressed and super()._absorb(following)


class ResizingDecoder(ImageDecoder):
    def __init__(self, output_size: int | tuple[int, int], interpolation: Any) -> None:
        #: (height, width). It may be changed between epochs, and nothing is compiled again.
        self.output_size: int | tuple[int, int] = image_size("output_size", output_size)
        self.interpolation = interpolation
        self._interpolation_code()
        self._move()

    def _output_size(self) -> tuple[int, int]:
        return image_size("output_size", self.output_size)


class CenterCropRGBImageDecoder(ResizingDecoder, builtin="CenterCropRGBImageDecoder"):
    """Decodes a central square and resizes it, as uint8 of shape (B, H, W, C).

    Args:
        output_size: (height, width).
        ratio: The square's side, as a share of the image's shorter side.
        interpolation: "nearest", "bilinear" or "bicubic", as Pillow defines them.
    """

    def __init__(
        self, output_size: int | tuple[int, int], ratio: float = 224 / 256, *, interpolation: Any = "bilinear"
    ) -> None:
        self.ratio = ratio
        super().__init__(output_size, interpolation)

    def _move(self) -> Move:
        if not 0 < real_number("ratio", self.ratio) <= 1:
            raise UsageError(f"ratio must be above 0 and at most 1, such as 224 / 256; got {self.ratio}")
        return Move(CENTRE, *self._output_size(), scale=(self.ratio, self.ratio))


class RandomResizedCropRGBImageDecoder(ResizingDecoder, builtin="RandomResizedCropRGBImageDecoder"):
    """Decodes a random box, drawn as torchvision draws it, and resizes it, as uint8 of shape (B, H, W, C).

    Args:
        output_size: (height, width).
        scale: The range of the box's area, as a share of the image's.
        ratio: The range of the box's width over its height.
        interpolation: "nearest", "bilinear" or "bicubic", as Pillow defines them, or "random" for one of the last two.
    """

    def __init__(
        self,
        output_size: int | tuple[int, int],
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (0.75, 4 / 3),
        *,
        interpolation: Any = "bilinear",
    ) -> None:
        self.scale, self.ratio = scale, ratio
        super().__init__(output_size, interpolation)

    def _move(self) -> Move:
        scale, ratio = positive_range("scale", self.scale), positive_range("ratio", self.ratio)
        return Move(RANDOM, *self._output_size(), scale=scale, ratio=ratio)

    def _interpolation_code(self) -> int:
        return EITHER if self.interpolation == "random" else super()._interpolation_code()


class ResizeRGBImageDecoder(ResizingDecoder, builtin="ResizeRGBImageDecoder"):
    """Decodes the whole image at one size, as uint8 of shape (B, H, W, C).

    Args:
        output_size: (height, width).
        letterbox: Whether to keep the image's proportions and centre it between borders. Otherwise it is stretched.
        fill: The borders' level, or one for each channel. A mask's is set by `MaskDecoder`.
        interpolation: "nearest", "bilinear" or "bicubic", as Pillow defines them.
    """

    def __init__(
        self,
        output_size: int | tuple[int, int],
        *,
        letterbox: bool = False,
        fill: Fill = 0,
        interpolation: Any = "bilinear",
    ) -> None:
        fill_values(fill)
        self.letterbox, self.fill = letterbox, fill
        super().__init__(output_size, interpolation)

    def _move(self) -> Move:
        return Move(LETTERBOX if self.letterbox else WHOLE, *self._output_size())


class ResizeCenterCropRGBImageDecoder(ResizingDecoder, builtin="ResizeCenterCropRGBImageDecoder"):
    """Gives what torchvision's `Resize(resize_size)` and `CenterCrop(output_size)` do, as uint8 of shape (B, H, W, C).

    Args:
        output_size: (height, width).
        resize_size: The length that the shorter side is resized to.
        interpolation: "nearest", "bilinear" or "bicubic", as Pillow defines them.
    """

    def __init__(
        self, output_size: int | tuple[int, int], resize_size: int, *, interpolation: Any = "bilinear"
    ) -> None:
        self.resize_size = resize_size
        super().__init__(output_size, interpolation)

    def _move(self) -> Move:
        size = self._output_size()
        if whole_number("resize_size", self.resize_size, 1, 2**31 - 1) < min(size):
            raise UsageError(
                f"resize_size={self.resize_size} is less than output_size={size}. The crop's size comes first"
            )
        return Move(SHORTER_SIDE, *size, shorter_side=self.resize_size)
