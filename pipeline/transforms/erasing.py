"""`Cutout` and `RandomErasing`, which paint over a random rectangle of each image."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from ...dataset_format.common.arguments import positive_range, probability, real_number, whole_number
from ...dataset_format.common.errors import PipelineError, UsageError
from ...dataset_format.common.memory import Array, array_address
from ..builtin import BuiltinOperation, Role
from ..context import Context, pack, unpack
from ..imaging.painting import fill_row, paint, stored_values
from ..interop.dtypes import dtype_name
from ..jit.draws import Key, integer, random_bits, uniform
from ..jit.kernels import inline, kernel
from ..simd.scalars import i64
from ..simd.span import Span, cast, span_at, span_of
from ..state import Allocation, State
from .base import image_shape, pixel_layout, require_cpu

#: How often `RandomErasing` draws a rectangle before it gives up on finding one that fits, as in torchvision.
_ATTEMPTS = 10
#: Noise is looked up in a table of this many quantiles of the normal distribution, which fits the CPU's first cache.
_QUANTILES = 4096
#: The number of the first draw that is used for noise. Those before it choose the rectangle.
_NOISE_DRAW = 3 + 2 * _ATTEMPTS


class Cutout(BuiltinOperation, builtin="Cutout"):
    """Paints over a square of each image, at a random place that is wholly inside it.

    Args:
        crop_size: The square's side, in pixels.
        fill: Its colour: one number, or one for each channel.
    """

    per_sample = True
    with_context = True
    keeps_geometry = True
    _role = Role.PIXELS
    _sees_bytes = True

    def __init__(self, crop_size: int, fill: Any = (0, 0, 0)) -> None:
        self.crop_size = whole_number("crop_size", crop_size, 0)
        self.fill = np.array([real_number("fill", level) for level in np.ravel(fill)])
        if not self.fill.size:
            raise UsageError(f"fill must be one number, or one for each channel; got {fill!r}")

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        require_cpu(previous_state)
        height, width, _ = image_shape(previous_state)
        if whole_number("crop_size", self.crop_size, 0) > min(height, width):
            raise PipelineError(f"crop_size={self.crop_size} does not fit in images of {height}x{width} pixels")
        sizes = np.array([self.crop_size, height, width, *pixel_layout(previous_state)], np.int64)
        self._settings = pack(sizes, fill_row(np.ravel(self.fill), previous_state))
        return previous_state, None

    def generate_code(self) -> Callable[..., Any]:
        return cut_out


@kernel
def cut_out(images: Array, dst: None, context: Context) -> Array:
    sizes, colour = unpack(context.settings, 0, np.int64), unpack(context.settings, 1, np.uint8)
    side, height, width, planes, pixel_size = sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]
    row_size = width * pixel_size
    for sample in range(len(images)):
        key = context.keys[sample]
        top, left = integer(key, 0, 0, height - side + 1), integer(key, 1, 0, width - side + 1)
        for plane in range(planes):
            start = (plane * height + top) * row_size + left * pixel_size
            paint(span_of(images[sample]), start, row_size, side, side * pixel_size, colour[plane * row_size :])
    return images


class RandomErasing(BuiltinOperation, builtin="RandomErasing"):
    """With probability `p`, paints over a random rectangle. As in torchvision, it usually follows normalisation.

    Args:
        p: The probability.
        scale: The range of the rectangle's area, as a share of the image's.
        ratio: The range of its height over its width.
        value: A number, one for each channel, or, in float images, "random" for standard normal noise or
            "random-color" for one such value in each channel.
        inplace: Ignored: it always works in place, on the loader's own memory.
    """

    per_sample = True
    with_context = True
    keeps_geometry = True
    takes_any_size = True
    _role = Role.PIXELS
    _sees_bytes = True

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: float | Sequence[float] | str = 0.0,
        inplace: bool = False,
    ) -> None:
        self.p, self.scale, self.ratio, self.value = p, scale, ratio, value
        self._ranges()
        self._colour()

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        require_cpu(previous_state)
        (height, width, channels), colour = image_shape(previous_state), self._colour()
        item_size = previous_state.storage_dtype.itemsize
        if colour is not None:
            if len(colour) not in (1, channels):
                raise PipelineError(f"value has {len(colour)} numbers, for images of {channels} channels")
            stored_values("value", colour, previous_state.dtype)
            pattern = fill_row(colour, previous_state)
        elif "float" in dtype_name(previous_state.dtype) and item_size <= 8:
            pattern = stored_values("value", _normal_quantiles(), previous_state.dtype).view(np.uint8)
        else:
            raise PipelineError(
                f"value={self.value!r} is normal noise, which needs floats, but it is given {previous_state}. "
                "Put it after NormalizeImage, or give a number as the value"
            )
        planes, pixel_size = pixel_layout(previous_state)
        self._pattern = pattern  # The kernel has only its address.
        self._settings = {
            "height": height,
            "width": width,
            "planes": planes,
            "pixel_size": pixel_size,
            "noise_size": item_size if colour is None else 0,
            "is_one_colour": colour is None and self.value == "random-color",
            "pattern": array_address(pattern),
            "pattern_size": len(pattern),
            "ranges": self._ranges(),
        }
        return previous_state, None

    def generate_code(self) -> Callable[..., Any]:
        return erase_images

    def _ranges(self) -> Array:
        """The probability, the range of the area and the range of the ratio's logarithm, as five numbers."""
        try:
            low, high = (probability("scale", share) for share in self.scale)
        except (TypeError, ValueError):
            low, high = 1, 0
        if low > high:
            raise UsageError(f"scale must be a pair with 0 <= low <= high <= 1, not {self.scale!r}")
        return np.array([probability("p", self.p), low, high, *np.log(positive_range("ratio", self.ratio))])

    def _colour(self) -> Array | None:
        """The value to paint with, or None for noise."""
        if isinstance(self.value, str):
            if self.value not in ("random", "random-color"):
                rule = "value must be a number, one for each channel, or 'random' or 'random-color'"
                raise UsageError(f"{rule}; got {self.value!r}")
            return None
        return np.array([real_number("value", level) for level in np.ravel(self.value).tolist()])


@functools.cache
def _normal_quantiles() -> Array:
    return np.array([NormalDist().inv_cdf((number + 0.5) / _QUANTILES) for number in range(_QUANTILES)])


@inline
def _draw_size(key: Key, ranges: Span, height: int, width: int) -> tuple[int, int]:
    """The rectangle's (rows, columns), or zeros if the image is left as it is."""
    for attempt in range(_ATTEMPTS if uniform(key, 0) < ranges[0] else 0):
        area = height * width * (ranges[1] + (ranges[2] - ranges[1]) * uniform(key, 3 + 2 * attempt))
        ratio = math.exp(ranges[3] + (ranges[4] - ranges[3]) * uniform(key, 4 + 2 * attempt))
        rows, columns = np.rint(math.sqrt(area * ratio)), np.rint(math.sqrt(area / ratio))
        if rows < height and columns < width:
            return int(rows), int(columns)
    return 0, 0


@inline
def _fill_noise(key: Key, row: Span, quantiles: Span) -> None:
    """Fill a row with noise. Each draw of 64 bits gives four values."""
    whole = len(row) & -4
    for at in range(0, whole, 4):
        bits = i64(random_bits(key, at))
        for part in range(4):
            row[at + part] = quantiles[bits >> 16 * part & _QUANTILES - 1]
    for at in range(whole, len(row)):
        row[at] = quantiles[i64(random_bits(key, at)) & _QUANTILES - 1]


@inline
def _fill_colour(key: Key, row: Span, first_channel: int, pixel_size: int, quantiles: Span, item_size: int) -> None:
    """Fill a row of bytes with one pixel, which has a value of noise for each of its channels."""
    for at in range(min(pixel_size, len(row))):
        quantile = i64(random_bits(key, _NOISE_DRAW + first_channel + at // item_size)) & _QUANTILES - 1
        row[at] = quantiles[quantile * item_size + at % item_size]
    for at in range(pixel_size, len(row)):
        row[at] = row[at - pixel_size]


@kernel
def erase_images(images: Array, dst: None, context: Context) -> Array:
    settings = context.settings
    height, width, planes, pixel_size = settings.height, settings.width, settings.planes, settings.pixel_size
    ranges, noise_size, row_size = span_of(settings.ranges), settings.noise_size, width * pixel_size
    pattern = span_at(settings.pattern, settings.pattern_size, np.uint8)
    for sample in range(len(images)):
        key, image = context.keys[sample], span_of(images[sample])
        rows, columns = _draw_size(key, ranges, height, width)
        top, left = integer(key, 1, 0, height - rows + 1), integer(key, 2, 0, width - columns + 1)
        for plane in range(planes):
            start, size = (plane * height + top) * row_size + left * pixel_size, columns * pixel_size
            if not noise_size:
                paint(image, start, row_size, rows, size, pattern[plane * (len(pattern) // planes) :])
                continue
            if settings.is_one_colour and rows:
                _fill_colour(key, image[start : start + size], plane, pixel_size, pattern, noise_size)
                paint(image, start + row_size, row_size, rows - 1, size, image[start:])
                continue
            for at in range(start, start + rows * row_size, row_size):
                row_key, row = random_bits(key, _NOISE_DRAW + at), image[at : at + size]
                if noise_size == 2:
                    _fill_noise(row_key, cast(row, np.int16), cast(pattern, np.int16))
                elif noise_size == 4:
                    _fill_noise(row_key, cast(row, np.int32), cast(pattern, np.int32))
                else:
                    _fill_noise(row_key, cast(row, np.int64), cast(pattern, np.int64))
    return images
