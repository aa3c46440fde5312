"""Where decoded blocks go: a luma layer and a chroma layer that cover the MCUs under a crop."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...pipeline.imaging.arena import OVERHEAD, take
from ...pipeline.imaging.bands import Layer
from ...pipeline.imaging.filters import Axis, sample_range
from ...pipeline.imaging.reduction import ALL, samples_to_keep
from ...pipeline.imaging.resize import Geometry
from ...pipeline.kernels import inline
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span
from ...pipeline.simd.target import LANES
from .grid import Grid

#: The start of `pixels` takes blocks that are decoded only because they share a group with others.
DISCARD_BYTES = 64


class Planes(NamedTuple):
    """Layers are upright but for mirroring: if `transposed`, their rows are the JPEG's columns."""

    pixels: Span
    luma: Layer
    chroma: Layer
    chroma_offset: int
    has_chroma: bool
    transposed: bool
    sampling_x: int  # As in the JPEG, like the range of MCUs below.
    first_row: int
    stop_row: int
    first_column: int
    stop_column: int


def planes_size(height: int, width: int) -> int:
    return 3 * (height + 32) * (width + 32) + DISCARD_BYTES + OVERHEAD


@inline
def make_planes(header: Any, geometry: Geometry, transposed: bool, wants_colour: bool, arena: Span) -> Planes:
    sampling_x, sampling_y = i64(header.sampling_x), i64(header.sampling_y)
    across, down = (sampling_y, sampling_x) if transposed else (sampling_x, sampling_y)
    left, right = _mcu_range(geometry.across, across, geometry.width)
    top, bottom = _mcu_range(geometry.down, down, geometry.height)
    has_chroma = wants_colour and header.components == 3
    kept = samples_to_keep(geometry.down, geometry.across, geometry.interpolation)
    # An MCU's luma samples each way, and its chroma samples. Subsampled chroma shrinks half as far.
    wide, tall, side = kept * across, kept * down, min(kept * max(across, down), ALL)
    luma_stride, chroma_stride = (right - left) * wide * LANES, (right - left) * side * 2 * LANES
    chroma_offset = DISCARD_BYTES + luma_stride * -(-(bottom - top) * tall // LANES)
    pixels = take(arena, chroma_offset + has_chroma * chroma_stride * -(-(bottom - top) * side // LANES), np.uint8)
    luma = Layer(pixels[DISCARD_BYTES:chroma_offset], True, luma_stride, 1, left * wide, top * tall, 1, 1, kept)
    chroma = Layer(pixels[chroma_offset:], True, chroma_stride, 2, left * side, top * side, across, down, side)
    mcus = (left, right, top, bottom) if transposed else (top, bottom, left, right)
    return Planes(pixels, luma, chroma, chroma_offset, has_chroma, transposed, sampling_x, *mcus)


@inline
def _mcu_range(axis: Axis, sampling: int, extent: int) -> tuple[int, int]:
    """An MCU has eight chroma samples each way, and those under a crop reach at least as far as its luma."""
    low, high = sample_range(axis, sampling, extent)
    return low >> 3, high + 7 >> 3


@inline
def aim(target: Any, planes: Planes, grid: Grid, row: int, column: int, block: int) -> None:
    """Fill in the `TARGET` of a block of an MCU."""
    y, x = row - planes.first_row, column - planes.first_column
    is_luma = block < grid.luma_blocks
    target.kept = kept = planes.luma.kept if is_luma else planes.chroma.kept
    if x < 0 or not (is_luma or planes.has_chroma):
        discard(target)
        return
    if is_luma:
        shift = planes.sampling_x - 1
        y, x = y * (grid.luma_blocks >> shift) + (block >> shift), (x << shift) + (block & shift)
        start, stride, step = DISCARD_BYTES, planes.luma.stride, LANES
    else:
        start, stride, step = planes.chroma_offset + (block - grid.luma_blocks) * LANES, planes.chroma.stride, 2 * LANES
    if planes.transposed:
        y, x = x, y
    target.offset, target.step = start + kept * y // LANES * stride + kept * x * step + kept * y % LANES, step


@inline
def discard(target: Any) -> None:
    target.offset, target.step = 0, 8
