"""Pillow's sharpness: a blend of the image with its 3×3 smoothing."""

from __future__ import annotations

import numpy as np

from ..kernels import inline, routine
from ..simd.access import load, store
from ..simd.lanewise import convert
from ..simd.span import Span, copy, stack_span
from ..simd.target import LANES
from ..simd.vector import Vector
from .blocks import SPILL_SIZE, close_block, open_block
from .tones import blend


@inline
def _levels(source: Span, at: int) -> Vector:
    return convert(load(source, at, LANES), np.int32)


@inline
def _three(source: Span, at: int, step: int) -> Vector:
    return _levels(source, at - step) + _levels(source, at) + _levels(source, at + step)


@routine
def sharpen(image: Span, width: int, channels: int, factor: float, spare: Span) -> None:
    """The outermost pixels stay. `spare` is a vector longer than the image."""
    row = width * channels
    if width < 3 or len(image) < 3 * row:
        return
    copy(image, spare)
    inner, spill = image[: len(image) - row - channels], stack_span(SPILL_SIZE)
    for at in range(row + channels, len(inner), LANES):
        centre = _levels(spare, at)
        around = _three(spare, at - row, channels) + _three(spare, at, channels) + _three(spare, at + row, channels)
        smooth = convert(convert(around + (centre << 2), np.float32) * (1 / 13) + 0.5, np.int32)
        sharp = blend(convert(smooth, np.float32), convert(centre, np.float32), factor)
        store(open_block(inner, at, LANES, spill), 0, sharp)
        close_block(inner, at, LANES, spill)
    # The pass ran through the ends of the rows, as if they were joined.
    for start in range(row, len(image), row):
        for at in range(start - channels, start + channels):
            image[at] = spare[at]
