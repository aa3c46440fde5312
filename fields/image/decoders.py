"""The decoders of `ImageField`."""

from __future__ import annotations

from typing import Any

from ...dataset_format.arguments import image_size, positive_range, real_number, whole_number
from ...dataset_format.errors import PipelineError, UsageError
from ...pipeline.builtin import BuiltinOperation
from ...pipeline.imaging.options import Fill, fill_levels, interpolation_code
from ...pipeline.moves import CENTRE, LETTERBOX, RANDOM, SHORTER_SIDE, WHOLE, Move
from ...pipeline.state import State
from .base_decoder import ImageDecoder


class SimpleRGBImageDecoder(ImageDecoder):
    """Decodes images that all have one size, as uint8 of shape (B, H, W, C)."""

    def _move(self) -> Move:
        heights, widths = self._sides("height"), self._sides("width")
        if heights.low != heights.high or widths.low != widths.high:
            raise PipelineError(
                f"the images' sizes differ (heights {heights.low} to {heights.high}, widths {widths.low} to "
                f"{widths.high}), so they cannot share a batch. Start the pipeline with "
                "RandomResizedCropRGBImageDecoder or CenterCropRGBImageDecoder, with ResizeCenterCropRGBImageDecoder "
                "for Resize and CenterCrop, or with ResizeRGBImageDecoder for the whole image"
            )
        return Move(WHOLE, heights.high, widths.high)

    def _absorb(self, following: BuiltinOperation, state: State) -> bool:
        # Pixels need no resize, and the plain operations are faster on them than a pass through one.
        return self._may_hold_jpegs and super()._absorb(following, state)


class ResizingDecoder(ImageDecoder):
    def __init__(self, output_size: int | tuple[int, int], interpolation: Any) -> None:
        #: (height, width). It may be changed between epochs, and nothing is compiled again.
        self.output_size: int | tuple[int, int] = image_size("output_size", output_size)
        self.interpolation = interpolation
        interpolation_code(interpolation)
        self._move()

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
        self, output_size: int | tuple[int, int], ratio: float = 224 / 256, *, interpolation: Any = "bilinear"
    ) -> None:
        self.ratio = ratio
        super().__init__(output_size, interpolation)

    def _move(self) -> Move:
        if not 0 < real_number("ratio", self.ratio) <= 1:
            raise UsageError(f"ratio must be above 0 and at most 1, such as 224 / 256; got {self.ratio}")
        return Move(CENTRE, *self._output_size(), scale=(self.ratio, self.ratio))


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
        interpolation: Any = "bilinear",
    ) -> None:
        self.scale, self.ratio = scale, ratio
        super().__init__(output_size, interpolation)

    def _move(self) -> Move:
        scale, ratio = positive_range("scale", self.scale), positive_range("ratio", self.ratio)
        return Move(RANDOM, *self._output_size(), scale=scale, ratio=ratio)


class ResizeRGBImageDecoder(ResizingDecoder):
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
        fill_levels(fill)
        self.letterbox, self.fill = letterbox, fill
        super().__init__(output_size, interpolation)

    def _move(self) -> Move:
        return Move(LETTERBOX if self.letterbox else WHOLE, *self._output_size())


class ResizeCenterCropRGBImageDecoder(ResizingDecoder):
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
