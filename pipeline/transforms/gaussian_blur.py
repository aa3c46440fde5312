"""`GaussianBlur`."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...dataset_format.arguments import positive_range, whole_number
from ...dataset_format.errors import PipelineError, UsageError
from ...dataset_format.layout import Array
from ..builtin import BuiltinOperation, Role
from ..context import Context
from ..draws import uniform
from ..imaging.blur import gaussian_blur, scratch_size
from ..kernels import kernel
from ..simd.span import span_of
from ..state import Allocation, AllocationQuery, State
from .image_state import image_shape, require_bytes


class GaussianBlur(BuiltinOperation):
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


@kernel
def blur_images(images: Array, dst: Array, context: Context) -> Array:
    settings, (_, _, width, channels) = context.settings, images.shape
    for sample in range(len(images)):
        sigma = settings.low + (settings.high - settings.low) * uniform(context.keys[sample], 0)
        radii = settings.across, settings.down
        gaussian_blur(span_of(images[sample]), width, channels, sigma, radii, span_of(dst[sample]))
    return images
