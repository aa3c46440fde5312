"""Dequantising and the inverse DCT, by the Arai-Agui-Nakajima factorisation, on a group of blocks at once."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...dataset_format.errors import CorruptDatasetError
from ...pipeline.kernels import inline, routine
from ...pipeline.simd.access import load, store
from ...pipeline.simd.lanewise import convert, maximum, minimum
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.shuffles import piece, transpose
from ...pipeline.simd.span import Span, span_of
from ...pipeline.simd.target import LANES
from ...pipeline.simd.vector import Vector, splat
from .cells import block_start, place_of
from .grid import Grid, component_of
from .workspace import GROUP

# The factorisation leaves each frequency to be scaled by this, which the quantisers absorb.
_FREQUENCY_SCALES = np.array([1.0, *(np.cos(k * np.pi / 16) * np.sqrt(2) for k in range(1, 8))], np.float32)
_LAST_BLOCK_LANE = LANES - 8


@routine
def make_scales(jpeg: Span, header: Any, grid: Grid, transposed: bool, scales: Span) -> None:
    """The factors for `grid.blocks` groups of coefficients, after which their pattern repeats."""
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
        for k in range(64):
            at = start + 1 + k * width
            quantiser = jpeg[at] if width == 1 else jpeg[at] << 8 | jpeg[at + 1]
            row, column = place_of(k, transposed)
            own[row * LANES + column] = np.float32(quantiser) * frequency[row] * frequency[column] * np.float32(0.125)


@inline
def transform_group(coefficients: Span, scales: Span, pixels: Span, targets: Span) -> None:
    """Turn one group of blocks into pixels, and leave its coefficients zeroed.

    `targets` holds each block's offset in `pixels` and the distance between its columns. The pixels
    come out column by column, which is how bands hold them, so there is no second transposition.
    """
    rows = (
        _take_row(coefficients, scales, 0),
        _take_row(coefficients, scales, 1),
        _take_row(coefficients, scales, 2),
        _take_row(coefficients, scales, 3),
        _take_row(coefficients, scales, 4),
        _take_row(coefficients, scales, 5),
        _take_row(coefficients, scales, 6),
        _take_row(coefficients, scales, 7),
    )
    x0, x1, x2, x3, x4, x5, x6, x7 = transpose(_butterflies(rows))
    # Adding to the lowest frequency adds to every pixel: JPEG's level shift, and a half for rounding.
    columns = _butterflies((x0 + 128.5, x1, x2, x3, x4, x5, x6, x7))
    first, first_step = pixels[targets[0] :], targets[1]
    last, last_step = pixels[targets[2 * GROUP - 2] :], targets[2 * GROUP - 1]
    for x in range(8):
        levels = convert(minimum(maximum(columns[x], 0.0), 255.0), np.uint8)
        store(first, x * first_step, piece(levels, 0, 8))
        if GROUP == 2:
            store(last, x * last_step, piece(levels, _LAST_BLOCK_LANE, 8))


@inline
def _take_row(coefficients: Span, scales: Span, row: int) -> Vector:
    values = convert(load(coefficients, row * LANES, LANES), np.float32) * load(scales, row * LANES, LANES)
    store(coefficients, row * LANES, splat(0, np.int16, LANES))
    return values


@inline
def _butterflies(v: tuple[Vector, ...]) -> tuple[Vector, ...]:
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
