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
from ..imaging.blocks import BYTES
from ..jit.draws import uniform
from ..jit.kernels import inline, kernel, routine
from ..simd.access import load, store
from ..simd.lanewise import convert, minimum
from ..simd.span import Span, copy, span_of
from ..simd.vector import Vector, splat
from ..state import Allocation, AllocationQuery, State
from .base import image_shape, require_bytes

#: Weights beyond this many standard deviations are left out. Together they would change a level by less than 0.12.
_REACH = 3.5


class GaussianBlur(BuiltinOperation, builtin="GaussianBlur"):
    """Blurs each uint8 image with a Gaussian, mirroring it at the borders.

    Args:
        kernel_size: An odd number, or a pair of them: across, then down, as in torchvision.
        sigma: The standard deviation in pixels, or a range (low, high) to draw it from.
    """

    per_sample = True
    with_context = True
    keeps_geometry = True
    _role = Role.PIXELS

    def __init__(self, kernel_size: int | Sequence[int], sigma: float | Sequence[float] = (0.1, 2.0)) -> None:
        self.kernel_size, self.sigma = kernel_size, sigma
        self.settings()

    def declare_state_and_memory(self, previous_state: State) -> tuple[State, Allocation]:
        require_bytes(previous_state, (1, 2, 3, 4))
        (height, width, channels), (across, down) = image_shape(previous_state), self._radii()
        if across >= width or down >= height:
            raise PipelineError(
                f"kernel_size={self.kernel_size} is too large for images of {height}x{width} pixels: "
                "it must be less than twice their side"
            )
        return previous_state, AllocationQuery((scratch_size(width, channels, across, down),), np.uint8)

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


def scratch_size(width: int, channels: int, radius_x: int, radius_y: int) -> int:
    line = (width + 2 * radius_x) * channels + 2 * BYTES
    return (2 * radius_y + 1) * (2 * line + 8) + 3 * line + 2 * (radius_x + radius_y + 2) + 8 * OVERHEAD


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


@inline
def _weighted(pairs: Vector, weight: int) -> Vector:
    factors = convert(splat(weight, np.uint16, BYTES), np.uint32)
    return convert(convert(pairs, np.uint32) * factors >> 16, np.uint16)


@inline
def _filter_row(row: Span, channels: int, weights: Span, line: Span, target: Span) -> None:
    """Blur one row into `target`. `line` is scratch for a copy of the row with mirrored margins."""
    margin, last = (len(weights) - 1) * channels, len(row) - channels
    for at in range(len(row)):
        line[margin + at] = row[at] << 7
    for offset in range(channels, margin + 1, channels):
        for channel in range(channels):
            line[margin - offset + channel] = row[offset + channel] << 7
            line[margin + last + offset + channel] = row[last - offset + channel] << 7
    for at in range(0, len(row), BYTES):
        total = splat(len(weights) // 2, np.uint16, BYTES)  # Makes up for the products being rounded down.
        for tap in range(len(weights)):
            left, right = margin + at - tap * channels, margin + at + tap * channels
            total += _weighted(load(line, left, BYTES) + load(line, right, BYTES), weights[tap])
        store(target, at, minimum(total, 255 << 7))


@routine
def gaussian_blur(image: Span, width: int, channels: int, sigma: float, radii: tuple[int, int], scratch: Span) -> None:
    """Blur one image. `radii` are the filter's, across and down, and each is less than that side of the image.

    The rows that have been blurred across wait in a ring buffer, so each output row can overwrite its input.
    """
    arena, row = open_arena(scratch), width * channels
    across, down = _gaussian(arena, sigma, radii[0]), _gaussian(arena, sigma, radii[1])
    if len(across) == 1 and len(down) == 1:
        return
    height, radius, stride = len(image) // row, len(down) - 1, round_up(row, BYTES)
    slots = 2 * radius + 1
    ring, starts = take(arena, 2 * slots * stride, np.uint16), take(arena, 8 * slots, np.int64)
    line = take(arena, 2 * (stride + 2 * radii[0] * channels), np.uint16)
    result = take(arena, stride, np.uint8)
    for ahead in range(height + radius):
        if ahead < height:
            _filter_row(image[ahead * row : (ahead + 1) * row], channels, across, line, ring[ahead % slots * stride :])
        y = ahead - radius
        if y < 0:
            continue
        for slot in range(slots):
            mirrored = height - 1 - abs(height - 1 - abs(y + slot - radius))
            starts[slot] = np.uint32(mirrored) % np.uint32(slots) * stride
        for at in range(0, row, BYTES):
            total = splat(64 + len(down) // 2, np.uint16, BYTES)
            for tap in range(len(down)):
                above, below = starts[radius - tap] + at, starts[radius + tap] + at
                total += _weighted(load(ring, above, BYTES) + load(ring, below, BYTES), down[tap])
            store(result, at, convert(minimum(total >> 7, 255), np.uint8))
        copy(result[:row], image[y * row :])


@kernel
def blur_images(images: Array, dst: Array, context: Context) -> Array:
    settings, (_, _, width, channels) = context.settings, images.shape
    for sample in range(len(images)):
        sigma = settings.low + (settings.high - settings.low) * uniform(context.keys[sample], 0)
        radii = settings.across, settings.down
        gaussian_blur(span_of(images[sample]), width, channels, sigma, radii, span_of(dst[sample]))
    return images
