"""The decoders of `ImageField`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.arguments import image_size, one_of, positive_range, real_number
from ...dataset_format.description import Range
from ...dataset_format.errors import PipelineError, UsageError
from ...dataset_format.layout import Array
from ...dataset_format.sample import StoredSample
from ...pipeline.builtin import BuiltinOperation, Finish
from ...pipeline.imaging.filters import BICUBIC, BILINEAR, NEAREST
from ...pipeline.imaging.formats import UINT8, format_of
from ...pipeline.imaging.resize import scratch_size
from ...pipeline.state import Allocation, AllocationQuery, State
from ..builtin_decoder import BuiltinDecoder
from ..jpeg.planes import planes_size
from ..jpeg.workspace import WORKSPACE_SIZE
from .field import ImageField
from .kernel import CENTRE, RANDOM, WHOLE, decode_images
from .record import INDEXED_JPEG

_INTERPOLATIONS = {"nearest": NEAREST, "bilinear": BILINEAR, "bicubic": BICUBIC}
_LONGEST_JPEG_SIDE = 65535


class Crop(NamedTuple):
    kind: int
    scale: tuple[float, float] = (1.0, 1.0)
    ratio: tuple[float, float] = (1.0, 1.0)


class ImageDecoder(BuiltinDecoder):
    """Crops, resizes, and does the work of the operations that it absorbs, in one pass."""

    with_context = True
    interpolation = "bilinear"

    _field_types = (ImageField,)
    _sees_bytes = True
    _finish = Finish()
    _absorbed: tuple[str, ...] = ()

    @abstractmethod
    def _output_size(self) -> tuple[int, int]: ...

    @abstractmethod
    def _crop(self) -> Crop: ...

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        (height, width), channels, planar = self._output_size(), self.field.channels, self._finish.planar
        shape = (channels, height, width) if planar else (height, width, channels)
        state = replace(previous_state, shape=shape, dtype=self._finish.dtype, layout="chw" if planar else "hwc")
        return state, (AllocationQuery(shape, state.dtype), AllocationQuery((self._scratch_size(),), np.uint8))

    def generate_code(self) -> Callable[..., Any]:
        return decode_images

    def settings(self) -> dict[str, Any]:
        (height, width), crop, finish = self._output_size(), self._crop(), self._finish
        gain, bias = np.ones(4, np.float32), np.zeros(4, np.float32)
        if finish.gain is not None:
            gain[: self.field.channels], bias[: self.field.channels] = finish.gain, finish.bias
        return {
            "heights": np.array(self._sides("height"), np.int64),
            "widths": np.array(self._sides("width"), np.int64),
            "channels": self.field.channels,
            "crop": crop.kind,
            "scale": crop.scale,
            "ratio": crop.ratio,
            "interpolation": _INTERPOLATIONS[one_of("interpolation", self.interpolation, tuple(_INTERPOLATIONS))],
            "height": height,
            "width": width,
            "flip_probability": finish.flip_probability or 0.0,
            "flip_stream": np.uint64(finish.flip_stream ^ self._stream),
            "gain": gain,
            "bias": bias,
            "number_format": format_of(finish.dtype),
            "planar": finish.planar,
            # Floats are a pipeline's last word, and a batch of them is larger than any cache.
            "streaming": format_of(finish.dtype) != UINT8,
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
        return " + ".join((type(self).__name__, *self._absorbed))

    def _sides(self, member: str) -> Range:
        """The file's heights or widths, cut to what a record can hold."""
        return Range(*(min(max(side, 1), 2**31 - 1) for side in self._entry.range_of(member)))

    @property
    def _may_hold_jpegs(self) -> bool:
        codecs = self._entry.range_of("codec")
        return codecs.low <= INDEXED_JPEG <= codecs.high

    def _scratch_size(self) -> int:
        """Enough for the largest image. A thread touches only what the image in hand needs."""
        (height, width), tallest, widest = self._output_size(), self._sides("height").high, self._sides("width").high
        planes = planes_size(min(tallest, _LONGEST_JPEG_SIDE), min(widest, _LONGEST_JPEG_SIDE))
        resizing = scratch_size(widest, height, width, max(tallest / height, widest / width))
        return int(WORKSPACE_SIZE + planes * self._may_hold_jpegs + resizing)


class SimpleRGBImageDecoder(ImageDecoder):
    """Decodes images that all have one size, as uint8 of shape (B, H, W, C)."""

    def _output_size(self) -> tuple[int, int]:
        heights, widths = self._sides("height"), self._sides("width")
        if heights.low != heights.high or widths.low != widths.high:
            raise PipelineError(
                f"the images' sizes differ (heights {heights.low} to {heights.high}, widths {widths.low} to "
                f"{widths.high}), so they cannot share a batch. Start the pipeline with "
                "RandomResizedCropRGBImageDecoder or CenterCropRGBImageDecoder"
            )
        return heights.high, widths.high

    def _crop(self) -> Crop:
        return Crop(WHOLE)

    def _absorb(self, following: BuiltinOperation, state: State) -> bool:
        # Pixels need no resize, and the plain operations are faster on them than a pass through one.
        return self._may_hold_jpegs and super()._absorb(following, state)


class ResizingDecoder(ImageDecoder):
    def __init__(self, output_size: int | tuple[int, int], interpolation: str) -> None:
        #: (height, width). It may be changed between epochs, and nothing is compiled again.
        self.output_size: int | tuple[int, int] = image_size("output_size", output_size)
        self.interpolation = one_of("interpolation", interpolation, tuple(_INTERPOLATIONS))
        self._crop()

    def _output_size(self) -> tuple[int, int]:
        return image_size("output_size", self.output_size)


class CenterCropRGBImageDecoder(ResizingDecoder):
    """Decodes a central square and resizes it, as uint8 of shape (B, H, W, C).

    Args:
        output_size: (height, width).
        ratio: The square's side, as a share of the image's shorter side.
        interpolation: "nearest", "bilinear" or "bicubic", as Pillow defines them.
    """

    def __init__(
        self, output_size: int | tuple[int, int], ratio: float = 224 / 256, *, interpolation: str = "bilinear"
    ) -> None:
        self.ratio = ratio
        super().__init__(output_size, interpolation)

    def _crop(self) -> Crop:
        if not 0 < real_number("ratio", self.ratio) <= 1:
            raise UsageError(f"ratio must be above 0 and at most 1, such as 224 / 256; got {self.ratio}")
        return Crop(CENTRE, ratio=(float(self.ratio), 1.0))


class RandomResizedCropRGBImageDecoder(ResizingDecoder):
    """Decodes a random box, drawn as torchvision draws it, and resizes it, as uint8 of shape (B, H, W, C).

    Args:
        output_size: (height, width).
        scale: The range of the box's area, as a share of the image's.
        ratio: The range of the box's width over its height.
        interpolation: "nearest", "bilinear" or "bicubic", as Pillow defines them.
    """

    def __init__(
        self,
        output_size: int | tuple[int, int],
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (0.75, 4 / 3),
        *,
        interpolation: str = "bilinear",
    ) -> None:
        self.scale, self.ratio = scale, ratio
        super().__init__(output_size, interpolation)

    def _crop(self) -> Crop:
        return Crop(RANDOM, positive_range("scale", self.scale), positive_range("ratio", self.ratio))
