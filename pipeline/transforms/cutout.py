"""`Cutout`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...dataset_format.arguments import real_number, whole_number
from ...dataset_format.errors import PipelineError, UsageError
from ...dataset_format.layout import Array
from ..builtin import BuiltinOperation, Role
from ..context import Context
from ..draws import integer
from ..imaging.painting import fill_row, paint
from ..kernels import kernel
from ..packing import pack, unpack
from ..simd.span import span_of
from ..state import Allocation, State
from .image_state import image_shape, require_cpu


class Cutout(BuiltinOperation):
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
        height, width, channels = image_shape(previous_state)
        if whole_number("crop_size", self.crop_size, 0) > min(height, width):
            raise PipelineError(f"crop_size={self.crop_size} does not fit in images of {height}x{width} pixels")
        planes = 1 if previous_state.layout == "hwc" else channels
        pixel_size = previous_state.storage_dtype.itemsize * channels // planes
        sizes = np.array([self.crop_size, height, width, planes, pixel_size], np.int64)
        self._settings = pack(sizes, fill_row(np.ravel(self.fill), previous_state))
        return previous_state, None

    def generate_code(self) -> Callable[..., Any]:
        return cut_out

    def settings(self) -> Array:
        return self._settings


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
