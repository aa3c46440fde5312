"""The transforms that choose a new crop or size for each image: IoU crop, zoom-out and large-scale jitter.

They have no kernels. The loader joins them with their decoder, which works out all of their geometry first, and then
decodes only the part of the image that is left; see `fields.box.reframing`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ...dataset_format.common.arguments import image_size, positive_range, probability, real_number, whole_number
from ...dataset_format.common.errors import PipelineError, UsageError
from ..builtin import BuiltinOperation
from ..imaging.options import Fill, fill_values, interpolation_code
from ..state import State

_LARGEST_FACTOR, _MOST_TRIALS = 100.0, 10_000


class Reframing(BuiltinOperation):
    """The base of these. One is planned by itself only if it is in the wrong place."""

    takes_any_size = True

    def declare_state_and_memory(self, previous_state: State) -> NoReturn:
        raise PipelineError(
            "it is done while the image is decoded. Put it right after PaddedRGBImageDecoder(), in this order: "
            "RandomZoomOut and RandomIoUCrop, which a RandomApply may hold; ScaleJitter or Resize((height, width)); "
            "FixedSizeCrop or RandomCrop(pad_if_needed=True). Flips, colours and all else come after those"
        )

    def generate_code(self) -> Callable[..., Any]:
        raise NotImplementedError


class RandomZoomOut(Reframing, builtin="RandomZoomOut"):
    """Puts each image at a random place on a larger canvas, as SSD and torchvision do.

    Args:
        fill: The canvas's level, or one for each channel. A mask's is set by `MaskDecoder`.
        side_range: The range of the factor by which the canvas's sides are longer than the image's.
        p: The probability that it happens.
    """

    def __init__(self, fill: Fill = 0, side_range: Sequence[float] = (1.0, 4.0), p: float = 0.5) -> None:
        fill_values(fill)
        self.fill, self.side_range, self.p = fill, positive_range("side_range", side_range), probability("p", p)
        for factor in self.side_range:
            real_number("side_range", factor, 1, _LARGEST_FACTOR)


class RandomIoUCrop(Reframing, builtin="RandomIoUCrop"):
    """Crops each image so that the crop overlaps one of its boxes enough, as SSD and torchvision do.

    A box whose centre is outside the crop becomes invalid. An image without boxes is left whole.

    Args:
        min_scale: The least length of each side of the crop, as a share of the image's.
        max_scale: The most.
        min_aspect_ratio: The least width of the crop over its height.
        max_aspect_ratio: The most.
        sampler_options: The least intersection over union is drawn from these. One of 1 or more means no crop.
        trials: The number of crops that are tried before another option is drawn.
        boxes: The name of the field of boxes, if the loader reads several.
    """

    def __init__(
        self,
        min_scale: float = 0.3,
        max_scale: float = 1.0,
        min_aspect_ratio: float = 0.5,
        max_aspect_ratio: float = 2.0,
        sampler_options: Sequence[float] | None = None,
        trials: int = 40,
        *,
        boxes: str | None = None,
    ) -> None:
        self.min_scale, self.max_scale = positive_range("(min_scale, max_scale)", (min_scale, max_scale))
        real_number("max_scale", max_scale, 0, 1)
        ratios = positive_range("(min_aspect_ratio, max_aspect_ratio)", (min_aspect_ratio, max_aspect_ratio))
        self.min_aspect_ratio, self.max_aspect_ratio = ratios
        options = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0) if sampler_options is None else sampler_options
        if not hasattr(options, "__len__") or not len(options):
            raise UsageError(f"sampler_options must be a list of at least one number, not {options!r}")
        self.sampler_options = [real_number("each of sampler_options", option, 0) for option in options]
        self.trials, self.boxes = whole_number("trials", trials, 1, _MOST_TRIALS), boxes


class ScaleJitter(Reframing, builtin="ScaleJitter"):
    """Resizes each image to fit `target_size`, times a random factor. With `FixedSizeCrop` it is large-scale jitter.

    Args:
        target_size: As in torchvision, whose factor is `min(target_size[1] / height, target_size[0] / width)`.
        scale_range: The range of the random factor.
        interpolation: "nearest", "bilinear" or "bicubic".
        antialias: Must not be False.
    """

    def __init__(
        self,
        target_size: int | tuple[int, int],
        scale_range: tuple[float, float] = (0.1, 2.0),
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        self.target_size, self.interpolation = image_size("target_size", target_size), interpolation
        self.scale_range = positive_range("scale_range", scale_range)
        for factor in self.scale_range:
            real_number("scale_range", factor, 1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
        interpolation_code(interpolation)
        if antialias is False:
            raise UsageError("antialias=False is not offered: images are always resized as Pillow does it")


class FixedSizeCrop(Reframing, builtin="FixedSizeCrop"):
    """Crops each image at a random place, and pads one that is too small at the right and the bottom.

    It is the class of this name in torchvision's detection reference: one draw places the crop along both sides.

    Args:
        size: (height, width), or the side of a square.
        fill: The padding's level, or one for each channel. A mask's is set by `MaskDecoder`.
    """

    def __init__(self, size: int | tuple[int, int], fill: Fill = 0) -> None:
        fill_values(fill)
        self.size, self.fill = image_size("size", size), fill
