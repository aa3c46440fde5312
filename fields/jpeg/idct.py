"""From a JPEG's coefficients to its planes of Y, Cb and Cr: dequantisation, the inverse DCT, and where the pixels go.

The planes cover only the MCUs under a crop. The inverse DCT is the Arai-Agui-Nakajima (AAN) factorisation in float32,
applied to one or two blocks at once (`GROUP`), with a row of each block in a vector.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError
from ...pipeline.imaging.bands import BAND_ROWS, Layer
from ...pipeline.imaging.decoding import crop_axes, plane_memory
from ...pipeline.imaging.filters import ALL, CONTRAST, Axis, sample_range
from ...pipeline.jit.kernels import inline, routine
from ...pipeline.simd.access import load, store
from ...pipeline.simd.lanewise import convert, saturate_to_bytes
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.shuffles import piece, transpose
from ...pipeline.simd.span import Span, span_of
from ...pipeline.simd.target import LANES
from ...pipeline.simd.vector import Vector, splat
from .scan import Grid, component_of
from .states import block_start, place_of
from .workspace import GROUP

#: The first bytes of `Planes.pixels` receive unwanted blocks, which are transformed only because they share a vector
#: with a wanted one.
DISCARD_BYTES = 64

# The AAN factorisation needs each frequency multiplied by this first. It is folded into the quantisation tables.
_FREQUENCY_SCALES = np.array([1.0, *(np.cos(k * np.pi / 16) * np.sqrt(2) for k in range(1, 8))], np.float32)
_LAST_BLOCK_LANE = LANES - 8
# JPEG's level shift of 128, and a half for rounding. Adding it to the lowest frequency adds it to every pixel.
_LEVEL_SHIFT = 128.5


class Planes(NamedTuple):
    """The decoded part of a JPEG. If `transposed`, the layers' rows are the JPEG's columns. They are never mirrored."""

    pixels: Span
    luma: Layer
    chroma: Layer
    chroma_offset: int
    has_chroma: bool
    transposed: bool
    sampling_x: int  # This and the range of MCUs below refer to the JPEG as stored, before any transposition.
    first_row: int
    stop_row: int
    first_column: int
    stop_column: int


@inline
def make_planes(header: Any, job: Any) -> Planes:
    """Take the memory for the MCUs under the crop that `job`, a `DECODING` record, asks for."""
    transposed, kept = job.transposed != 0, job.kept
    sampling_x, sampling_y = i64(header.sampling_x), i64(header.sampling_y)
    across, down = (sampling_y, sampling_x) if transposed else (sampling_x, sampling_y)
    left, right = _mcu_range(crop_axes(job)[1], across, job.width)
    top, bottom = _mcu_range(crop_axes(job)[0], down, job.height)
    has_chroma = job.channels > 1 and header.components == 3
    # An MCU gives `wide` × `tall` luma samples and `side` × `side` chroma samples. Subsampled chroma has half the
    # resolution already, so it keeps twice as many samples of each block as luma does.
    wide, tall, side = kept * across, kept * down, min(kept * max(across, down), ALL)
    luma_stride, chroma_stride = (right - left) * wide * BAND_ROWS, (right - left) * side * 2 * BAND_ROWS
    chroma_offset = DISCARD_BYTES + luma_stride * -(-(bottom - top) * tall // BAND_ROWS)
    pixels = plane_memory(job, chroma_offset + has_chroma * chroma_stride * -(-(bottom - top) * side // BAND_ROWS))
    luma = Layer(pixels[DISCARD_BYTES:chroma_offset], True, luma_stride, 1, left * wide, top * tall, 1, 1, kept, 0)
    chroma = Layer(pixels[chroma_offset:], True, chroma_stride, 2, left * side, top * side, across, down, side, 0)
    mcus = (left, right, top, bottom) if transposed else (top, bottom, left, right)
    return Planes(pixels, luma, chroma, chroma_offset, has_chroma, transposed, sampling_x, *mcus)


@inline
def _mcu_range(axis: Axis, sampling: int, extent: int) -> tuple[int, int]:
    """The MCUs that a crop reads along one axis.

    The range is taken from the chroma samples, of which an MCU has eight, because they reach at least as far as luma.
    """
    low, high = sample_range(axis, sampling, extent)
    return low >> 3, high + 7 >> 3


@inline
def set_target(target: Any, planes: Planes, grid: Grid, row: int, column: int, block: int) -> None:
    """Record in `target` where the pixels of one block of the MCU at (`row`, `column`) go."""
    y, x = row - planes.first_row, column - planes.first_column
    is_luma = block < grid.luma_blocks
    target.kept = kept = planes.luma.kept if is_luma else planes.chroma.kept
    if x < 0 or not (is_luma or planes.has_chroma):
        discard(target)
        return
    if is_luma:
        shift = planes.sampling_x - 1
        y, x = y * (grid.luma_blocks >> shift) + (block >> shift), (x << shift) + (block & shift)
        start, stride, step = DISCARD_BYTES, planes.luma.stride, BAND_ROWS
    else:
        start, stride, step = (
            planes.chroma_offset + (block - grid.luma_blocks) * BAND_ROWS,
            planes.chroma.stride,
            2 * BAND_ROWS,
        )
    if planes.transposed:
        y, x = x, y
    target.offset, target.step = start + kept * y // BAND_ROWS * stride + kept * x * step + kept * y % BAND_ROWS, step


@inline
def discard(target: Any) -> None:
    target.offset, target.step = 0, 8


@routine
def make_scales(jpeg: Span, header: Any, grid: Grid, planes: Planes, scales: Span) -> None:
    """Fill `scales` with the factors that dequantise coefficients, laid out like the coefficients themselves.

    They cover `grid.blocks` groups of blocks, after which the sequence of components repeats.
    """
    frequency = span_of(_FREQUENCY_SCALES)
    for block in range(grid.blocks * GROUP):
        component = component_of(block % grid.blocks, grid.luma_blocks)
        own, model = scales[block_start(block) :], component and grid.luma_blocks + component - 1
        if model < block:
            for row in range(0, 8 * LANES, LANES):
                store(own, row, load(scales, block_start(model) + row, 8))
            continue
        start = i64(header.quantisers[component])
        width = 2 if start < len(jpeg) and jpeg[start] >> 4 else 1
        if start + 1 + 64 * width > len(jpeg):
            raise CorruptDatasetError("the JPEG's index points at a quantiser outside it")
        gain = np.float32(0.125 if (planes.chroma if component else planes.luma).kept == ALL else 0.125 * CONTRAST)
        for k in range(64):
            at = start + 1 + k * width
            quantiser = jpeg[at] if width == 1 else jpeg[at] << 8 | jpeg[at + 1]
            row, column = place_of(k, planes.transposed)
            own[row * LANES + column] = np.float32(quantiser) * frequency[row] * frequency[column] * gain


@inline
def transform_group(coefficients: Span, scales: Span, pixels: Span, targets: Span) -> None:
    """Turn one group of blocks into pixels, and leave its coefficients zeroed.

    The pixels come out column by column, which is how the resize wants them, so there is no second transposition.
    Both blocks of a group always keep the same number of samples: chroma keeps more than luma only when it is
    subsampled, and then an MCU has an even number of luma blocks, so no group mixes the two.
    """
    first, last = targets[0], targets[GROUP - 1]
    out = _Out(pixels[first.offset :], i64(first.step), pixels[last.offset :], i64(last.step))
    if first.kept == ALL:
        _transform_eight(coefficients, scales, out)
    elif first.kept == 4:
        _transform_four(coefficients, scales, out)
    else:
        _transform_two(coefficients, scales, out)


class _Out(NamedTuple):
    """The pixels of a group's first and last block, and the distances between their columns."""

    first: Span
    first_step: int
    last: Span
    last_step: int


@inline
def _transform_eight(coefficients: Span, scales: Span, out: _Out) -> None:
    rows = _take_four(coefficients, scales, 0) + _take_four(coefficients, scales, 4)
    x0, x1, x2, x3, x4, x5, x6, x7 = transpose(_eight_points(rows))
    columns = saturate_to_bytes(_eight_points((x0 + _LEVEL_SHIFT, x1, x2, x3, x4, x5, x6, x7)))
    for x in range(8):
        _put_column(out, x, piece(columns[x], 0, 8), piece(columns[x], _LAST_BLOCK_LANE, 8))


@inline
def _transform_four(coefficients: Span, scales: Span, out: _Out) -> None:
    x0, x1, x2, x3 = transpose(_four_points(_take_four(coefficients, scales, 0)))
    columns = saturate_to_bytes(_four_points((x0 + _LEVEL_SHIFT, x1, x2, x3)))
    for x in range(4):
        _put_column(out, x, piece(columns[x], 0, 4), piece(columns[x], _LAST_BLOCK_LANE, 4))


@inline
def _transform_two(coefficients: Span, scales: Span, out: _Out) -> None:
    x0, x1 = transpose(_two_points(_take_row(coefficients, scales, 0), _take_row(coefficients, scales, 1)))
    columns = saturate_to_bytes(_two_points(x0 + _LEVEL_SHIFT, x1))
    for x in range(2):
        _put_column(out, x, piece(columns[x], 0, 2), piece(columns[x], _LAST_BLOCK_LANE, 2))


@inline
def _put_column(out: _Out, x: int, first: Vector, last: Vector) -> None:
    store(out.first, x * out.first_step, first)
    if GROUP == 2:
        store(out.last, x * out.last_step, last)


@inline
def _take_four(coefficients: Span, scales: Span, row: int) -> tuple[Vector, ...]:
    return (
        _take_row(coefficients, scales, row),
        _take_row(coefficients, scales, row + 1),
        _take_row(coefficients, scales, row + 2),
        _take_row(coefficients, scales, row + 3),
    )


@inline
def _take_row(coefficients: Span, scales: Span, row: int) -> Vector:
    values = convert(load(coefficients, row * LANES, LANES), np.float32) * load(scales, row * LANES, LANES)
    store(coefficients, row * LANES, splat(0, np.int16, LANES))
    return values


@inline
def _eight_points(v: tuple[Vector, ...]) -> tuple[Vector, ...]:
    """The one-dimensional inverse DCT of eight frequencies that were multiplied by `_FREQUENCY_SCALES`."""
    sum04, difference04, sum26 = v[0] + v[4], v[0] - v[4], v[2] + v[6]
    rotated26 = (v[2] - v[6]) * 1.414213562 - sum26
    even0, even1, even2, even3 = sum04 + sum26, difference04 + rotated26, difference04 - rotated26, sum04 - sum26
    sum53, difference53, sum17, difference17 = v[5] + v[3], v[5] - v[3], v[1] + v[7], v[1] - v[7]
    odd0, shared = sum17 + sum53, (difference53 + difference17) * 1.847759065
    odd1 = shared - difference53 * 2.613125930 - odd0
    odd2 = (sum17 - sum53) * 1.414213562 - odd1
    odd3 = shared - difference17 * 1.082392200 - odd2
    return (
        even0 + odd0,
        even1 + odd1,
        even2 + odd2,
        even3 + odd3,
        even3 - odd3,
        even2 - odd2,
        even1 - odd1,
        even0 - odd0,
    )


@inline
def _four_points(v: tuple[Vector, ...]) -> tuple[Vector, ...]:
    """The inverse DCT of the lowest four frequencies, as four samples.

    `_FREQUENCY_SCALES` is not divided out. It weakens the higher frequencies as averaging neighbouring pixels would,
    and the resize's weights for reduced layers assume that.
    """
    even0, even1 = _two_points(v[0], v[2])
    odd0, odd1 = v[1] * 0.923879533 + v[3] * 0.382683432, v[1] * 0.382683432 - v[3] * 0.923879533
    return even0 + odd0, even1 + odd1, even1 - odd1, even0 - odd0


@inline
def _two_points(mean: Vector, slope: Vector) -> tuple[Vector, Vector]:
    return mean + slope * 0.707106781, mean - slope * 0.707106781
