"""The two passes of the resize, in 16-bit fixed point: horizontally from a band to rows, and vertically over those.

Levels have 128 subtracted, which leaves room for the overshoot of bicubic weights. They start with eight bits after
the binary point and lose one in each pass, because a weight of one is 2**14 and a product is divided by 2**15.

Between the passes, each channel's rows are cut into strips that are `STRIP` pixels wide, and each strip is stored on
its own. Rows are then a constant distance apart, which saves both passes their address arithmetic.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..jit.kernels import inline, routine
from ..simd.access import load, store
from ..simd.fixed_point import multiply_fraction
from ..simd.lanewise import convert, reinterpret, rint
from ..simd.shuffles import lane, piece, transpose
from ..simd.span import Span, cast, span_of
from ..simd.vector import Vector, splat
from .bands import BAND_ROWS
from .filters import MOST_FIXED_TAPS, ONE, STRIP, Filter

#: Bits after the binary point in the result of the vertical pass.
FRACTION_BITS = 6

# The horizontal pass computes this many columns together, which is as many as one transposition takes.
_GROUP = 8
_HALF_BAND, _HALF_STRIP = BAND_ROWS // 2, STRIP // 2
_TWO_ONES = np.full(2, ONE * 0x10001, np.int32)


class Taps(NamedTuple):
    """What one output row of one channel is made from: `count` rows, from the start of `rows` on, and their weights."""

    rows: Span
    strip_size: int  # Elements from one of the channel's strips to the next.
    weights: Span
    weight_stride: int
    count: int


@routine
def widen(band: Span, columns: Span) -> None:
    """Convert a band's levels to fixed point."""
    for at in range(0, len(band), BAND_ROWS):
        store(columns, at, convert(load(band, at, BAND_ROWS) ^ 128, np.int16) << 8)


@routine
def resize_across(columns: Span, step: int, across: Filter, size: int, rows: Span, strip_size: int) -> None:
    """Resize one channel of a widened band, whose columns are `step` apart, to rows of `size` pixels in strips."""
    zero = splat(0, np.int16, BAND_ROWS)
    for x in range(0, size, _GROUP):
        first, weights, out = across.first[x:], across.weights[x:], rows[x // STRIP * strip_size + x % STRIP :]
        if across.taps > MOST_FIXED_TAPS:
            for n in range(_GROUP):
                column = _float_sum(columns[first[n] :], step, weights[n:], across.stride, across.taps)
                for y in range(BAND_ROWS):
                    out[y * STRIP + n] = lane(column, y)
            continue
        sums = _add_tap((zero, zero, zero, zero, zero, zero, zero, zero), columns, first, weights)
        for tap in range(1, across.taps):
            sums = _add_tap(sums, columns[tap * step :], first, weights[tap * across.stride :])
        sums = transpose(sums)
        for y in range(_HALF_BAND):
            store(out, y * STRIP, piece(sums[y], 0, _GROUP))
            store(out, (y + _HALF_BAND) * STRIP, piece(sums[y], _GROUP, _GROUP))


@inline
def _add_tap(sums: tuple[Vector, ...], columns: Span, first: Span, weights: Span) -> tuple[Vector, ...]:
    return (
        sums[0] + _weighted_column(columns, first[0], weights[0]),
        sums[1] + _weighted_column(columns, first[1], weights[1]),
        sums[2] + _weighted_column(columns, first[2], weights[2]),
        sums[3] + _weighted_column(columns, first[3], weights[3]),
        sums[4] + _weighted_column(columns, first[4], weights[4]),
        sums[5] + _weighted_column(columns, first[5], weights[5]),
        sums[6] + _weighted_column(columns, first[6], weights[6]),
        sums[7] + _weighted_column(columns, first[7], weights[7]),
    )


@inline
def _weighted_column(columns: Span, at: int, weight: int) -> Vector:
    return multiply_fraction(load(columns, at, BAND_ROWS), reinterpret(splat(weight, np.int32, _HALF_BAND), np.int16))


@inline
def resize_down(taps: Taps, strip: int) -> Vector:
    """Return one strip of an output row."""
    rows = taps.rows[strip * taps.strip_size :]
    # Most filters have two or three taps, so the first two are taken outside the loop, with weights that stay in
    # registers. If there is only one tap, the row after it may hold anything.
    second = taps.weights[taps.weight_stride] if taps.count > 1 else 0
    total = _weighted_row(rows, 0, taps.weights[0]) + _weighted_row(rows, 1, second)
    for tap in range(2, taps.count):
        total += _weighted_row(rows, tap, taps.weights[tap * taps.weight_stride])
    return total


@inline
def _weighted_row(rows: Span, y: int, weight: int) -> Vector:
    return multiply_fraction(load(rows, y * STRIP, STRIP), reinterpret(splat(weight, np.int32, _HALF_STRIP), np.int16))


@inline
def shortened(taps: Taps, strips: int, spare: Span) -> Taps:
    """Return taps that `resize_down` can take. Those with float weights are summed here, into two rows of `spare`."""
    if taps.count <= MOST_FIXED_TAPS:
        return taps
    for x in range(0, strips * STRIP, BAND_ROWS):
        at = x // STRIP * taps.strip_size + x % STRIP
        total = _float_sum(taps.rows[at:], STRIP, taps.weights, taps.weight_stride, taps.count)
        store(spare, at, total)
        store(spare, at + STRIP, total)
    # The sum has lost its bit already. Adding two copies of it, each halved by a weight of one, leaves it as it is.
    return Taps(spare, taps.strip_size, span_of(_TWO_ONES), 1, 2)


@routine
def _float_sum(source: Span, step: int, weights: Span, weight_stride: int, taps: int) -> Vector:
    """The sum for a filter that has more than `MOST_FIXED_TAPS`, scaled as a sum of fixed-point products would be."""
    total, floats = splat(0, np.float32, BAND_ROWS), cast(weights, np.float32)
    for tap in range(taps):
        total += convert(load(source, tap * step, BAND_ROWS), np.float32) * floats[tap * weight_stride]
    return convert(rint(total * 2.0**-15), np.int16)
