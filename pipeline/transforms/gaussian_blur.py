"""`GaussianBlur`: filters uint8 images in place, first along rows and then along columns, with mirrored borders.

The kernel works in 16-bit fixed point, so that a vector holds twice as many values as with floats. Weights are
fractions of 2**16, and levels between the two passes have seven bits after the point.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...dataset_format.common.arguments import positive_range, whole_number
from ...dataset_format.common.errors import PipelineError, UsageError
from ...dataset_format.common.memory import Array
from ..builtin import BuiltinOperation, Role
from ..context import Context
from ..imaging.arena import OVERHEAD, open_arena, round_up, take
from ..jit.draws import uniform
from ..jit.kernels import inline, kernel, routine
from ..simd.access import load, store
from ..simd.lanewise import convert, minimum
from ..simd.loops import keep_rolled
from ..simd.span import Span, cast, copy, span_of
from ..simd.vector import splat
from ..state import Allocation, AllocationQuery, State
from .base import image_shape, is_deep_field, require_bytes

#: Weights beyond this many standard deviations are left out. Together they would change a level by less than 0.12.
_REACH = 3.5
#: The number of values that are filtered together. Several vectors share the cost of the loop over the taps.
_STEP = 64


class GaussianBlur(BuiltinOperation, builtin="GaussianBlur"):
    """Blurs each uint8 image with a Gaussian, mirroring it at the borders.

    Args:
        kernel_size: An odd number, or a pair of them: across, then down, as in torchvision.
        sigma: The standard deviation in pixels, or a range (low, high) to draw it from.
    """

    per_sample = True
    with_context = True
    keeps_geometry = True
    takes_any_size = True
    _role = Role.PIXELS

    def __init__(self, kernel_size: int | Sequence[int], sigma: float | Sequence[float] = (0.1, 2.0)) -> None:
        self.kernel_size, self.sigma = kernel_size, sigma
        self.settings()

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        require_bytes(previous_state, (1, 2, 3, 4), is_deep_field(self))
        (height, width, channels), (across, down) = image_shape(previous_state), self._radii()
        if across >= width or down >= height:
            raise PipelineError(
                f"kernel_size={self.kernel_size} is too large for images of {height}x{width} pixels: "
                "it must be less than twice their side"
            )
        return previous_state, AllocationQuery((scratch_size(height, width, channels, across, down),), np.uint8)

    def generate_code(self) -> Callable[..., Any]:
        return blur_images

    def settings(self) -> dict[str, Any]:
        (across, down), (low, high) = self._radii(), positive_range("sigma", _pair("sigma", self.sigma))
        return {"across": across, "down": down, "low": low, "high": high}

    def _radii(self) -> tuple[int, int]:
        across, down = (whole_number("kernel_size", size, 1) for size in _pair("kernel_size", self.kernel_size))
        if not across % 2 or not down % 2:
            raise UsageError(f"kernel_size must be odd, not {self.kernel_size}")
        return across // 2, down // 2


def _pair(name: str, value: Any) -> tuple[Any, Any]:
    values = [value] if isinstance(value, numbers.Number) else value
    if not isinstance(values, Sequence) or len(values) not in (1, 2):
        raise UsageError(f"{name} must be a number or a pair, not {value!r}")
    return values[0], values[-1]


def scratch_size(height: int, width: int, channels: int, radius_x: int, radius_y: int) -> int:
    line = (width + 2 * radius_x) * channels + _STEP
    return (2 * radius_y + 2) * 2 * line + 8 * height + 18 * (radius_x + radius_y + 2) + 8 * OVERHEAD


@inline
def _gaussian(arena: Span, sigma: float, most: int) -> Span:
    """The weights from the centre outwards.

    Each multiplies the sum of two mirrored pixels, so the centre's is halved.
    """
    count = min(most, int(min(_REACH * sigma + 0.5, most))) + 1
    weights, total, rest = take(arena, 2 * count, np.uint16), 1.0, 1 << 15
    for tap in range(1, count):
        total += 2 * math.exp(-0.5 * (tap / sigma) ** 2)
    for tap in range(1, count):
        weights[tap] = int(math.exp(-0.5 * (tap / sigma) ** 2) / total * 65536)
        rest -= weights[tap]
    weights[0] = rest
    return weights


@routine
def _filter(source: Span, starts: Span, weights: Span, rounding: int, target: Span) -> None:
    """Fill `target` with the weighted sum of the lines that begin at `starts`, whose middle one is the centre."""
    radius = len(weights) - 1
    for at in range(0, len(target), _STEP):
        total = splat(rounding + len(weights) // 2, np.uint16, _STEP)  # Makes up for the products being rounded down.
        for tap in range(len(weights)):
            keep_rolled()
            pairs = load(source[at:], starts[radius - tap], _STEP) + load(source[at:], starts[radius + tap], _STEP)
            factors = convert(splat(weights[tap], np.uint16, _STEP), np.uint32)
            total += convert(convert(pairs, np.uint32) * factors >> 16, np.uint16)
        store(target, at, minimum(total, (255 << 7) + rounding))


@routine
def _widen(row: Span, channels: int, margin: int, line: Span) -> None:
    """Copy a row into `line` in fixed point, between mirrored margins of `margin` values."""
    if len(row) < 16:
        for at in range(len(row)):
            keep_rolled()
            line[margin + at] = row[at] << 7
    else:
        for start in range(0, len(row), 16):
            at = min(start, len(row) - 16)  # The last step overlaps the one before.
            store(line, margin + at, convert(load(row, at, 16), np.uint16) << 7)
    for channel in range(channels):
        first, last = margin + channel, margin + len(row) - channels + channel
        offset = channels
        while offset <= margin:
            keep_rolled()
            line[first - offset], line[last + offset] = line[first + offset], line[last - offset]
            offset += channels


@routine
def gaussian_blur(image: Span, width: int, channels: int, sigma: float, radii: tuple[int, int], scratch: Span) -> None:
    """Blur one image. `radii` are the filter's, across and down, and each is less than that side of the image.

    The rows that have been blurred across wait in a ring buffer, so each output row can overwrite its input.
    """
    arena, row = open_arena(scratch), width * channels
    across, down = _gaussian(arena, sigma, radii[0]), _gaussian(arena, sigma, radii[1])
    if len(across) == 1 and len(down) == 1:
        return
    height, radius, stride = len(image) // row, len(down) - 1, round_up(row, _STEP)
    slots, margin = 2 * radius + 1, (len(across) - 1) * channels
    ring, line = take(arena, 2 * slots * stride, np.uint16), take(arena, 2 * (stride + 2 * margin), np.uint16)
    columns, rows = take(arena, 16 * len(across), np.int64), take(arena, 8 * (height + 2 * radius), np.int64)
    for tap in range(len(columns)):
        keep_rolled()
        columns[tap] = tap * channels
    for y in range(-radius, height + radius):  # Where each row is in the ring, the mirrored ones included.
        keep_rolled()
        rows[radius + y] = (height - 1 - abs(height - 1 - abs(y))) % slots * stride
    for ahead in range(height + radius):
        if ahead < height:
            _widen(image[ahead * row : (ahead + 1) * row], channels, margin, line)
            _filter(line, columns, across, 0, ring[rows[radius + ahead] :][:stride])
        y = ahead - radius
        if y >= 0:
            _filter(ring, rows[y:], down, 64, line[:stride])
            for at in range(0, row, _STEP):
                keep_rolled()
                store(cast(line, np.uint8), at, convert(load(line, at, _STEP) >> 7, np.uint8))
            copy(cast(line, np.uint8)[:row], image[y * row :])


@kernel
def blur_images(images: Array, dst: Array, context: Context) -> Array:
    settings, (_, height, width, channels) = context.settings, images.shape
    for sample in range(len(images)):
        sigma = settings.low + (settings.high - settings.low) * uniform(context.keys[sample], 0)
        radii = min(settings.across, width - 1), min(settings.down, height - 1)  # Sizes may vary, down to a pixel.
        gaussian_blur(span_of(images[sample]), width, channels, sigma, radii, span_of(dst[sample]))
    return images
