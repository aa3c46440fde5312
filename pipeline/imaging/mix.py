"""Mixing each image of a batch with the one before it, in place."""

from __future__ import annotations

import numpy as np

from ...dataset_format.layout import Array
from ..kernels import inline, kernel
from ..simd.access import load
from ..simd.lanewise import convert, reinterpret
from ..simd.span import Span, cast, copy, span_of, stack_span
from ..simd.target import LANES
from ..simd.vector import Vector
from .blocks import SPILL_SIZE, close_block, open_block
from .formats import BFLOAT16, FLOAT32, UINT8, item_size, put


@inline
def _get(data: Span, number_format: int) -> Vector:
    """The first lanes of a span of bytes, as float32."""
    if number_format == FLOAT32:
        return load(cast(data, np.float32), 0, LANES)
    if number_format == UINT8:
        return convert(load(data, 0, LANES), np.float32)
    bits = convert(load(cast(data, np.uint16), 0, LANES), np.uint32)
    if number_format == BFLOAT16:
        return reinterpret(bits << 16, np.float32)
    # Moved into place, a finite float16 is a float32 that is too small by the difference of their biases.
    return reinterpret((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13, np.float32) * 2.0**112


@kernel
def blend_neighbours(images: Array, last: Array, weight: float, number_format: int) -> None:
    """`images` has a row of bytes for each image, and `last` is a copy of the last. Each keeps `weight` of itself."""
    size, rounding = LANES * item_size(number_format), 0.5 if number_format == UINT8 else 0.0
    spill, other_spill = stack_span(SPILL_SIZE), stack_span(SPILL_SIZE)
    for sample in range(len(images) - 1, -1, -1):  # Backwards, so that the one before is still whole.
        image, other = span_of(images[sample]), span_of(images[sample - 1]) if sample else span_of(last)
        for at in range(0, len(image), size):
            block, theirs = open_block(image, at, size, spill), open_block(other, at, size, other_spill)
            mixed = _get(block, number_format) * weight + (_get(theirs, number_format) * (1 - weight) + rounding)
            put(block, 0, mixed, number_format)
            close_block(image, at, size, spill)


@kernel
def paste_neighbours(images: Array, last: Array, starts: Array, size: int) -> None:
    """As `blend_neighbours`, but each image takes `size` bytes from each of `starts`."""
    for sample in range(len(images) - 1, -1, -1):
        image, other = span_of(images[sample]), span_of(images[sample - 1]) if sample else span_of(last)
        for start in starts:
            copy(other[start : start + size], image[start:])
