"""The two passes of the resize, in 16-bit fixed point: horizontally from a band to rows, and vertically over those.

Levels have 128 subtracted, which leaves room for the overshoot of bicubic weights. They start with eight bits after
the binary point and lose one in each pass, because a weight of one is 2**14 and a product is divided by 2**15.

Between the passes, a row holds one channel after the other, each padded to the horizontal filter's `stride`. The rows
are cut into vertical strips of `STRIP` values, and each strip is stored on its own. Rows are then a constant distance
apart, which saves both passes most of their address arithmetic.
"""

from __future__ import annotations

import numpy as np

from ..jit.kernels import inline, routine
from ..simd.access import load, store
from ..simd.lanewise import convert, reinterpret, rint
from ..simd.loops import keep_rolled
from ..simd.packed import multiply_rounded
from ..simd.shuffles import lane, piece, transpose
from ..simd.span import Span, cast
from ..simd.vector import Vector, splat
from .bands import BAND_ROWS
from .filters import MOST_FIXED_TAPS, Filter

#: Bits after the binary point in the result of the vertical pass.
FRACTION_BITS = 6
#: The vertical pass sums this many values together. Several vectors share the cost of its loop over the taps.
STRIP = 64

# The horizontal pass computes this many columns together, which is as many as one transposition takes.
_GROUP = 8
_HALF_BAND, _HALF_STRIP = BAND_ROWS // 2, STRIP // 2


@routine
def widen(band: Span, columns: Span) -> None:
    """Convert a band's levels to fixed point."""
    for at in range(0, len(band), BAND_ROWS):
        store(columns, at, convert(load(band, at, BAND_ROWS) ^ 128, np.int16) << 8)


@routine
def resize_across(columns: Span, step: int, across: Filter, size: int, rows: Span, strip_size: int, start: int) -> None:
    """Resize one channel of a widened band, whose columns are `step` apart, into `size` values from `start` on.

    `across.first` must be multiplied by `step` already. Strips start `strip_size` elements apart in `rows`.
    """
    zero = splat(0, np.int16, BAND_ROWS)
    for x in range(0, size, _GROUP):
        first, weights = across.first[x:], across.weights[x:]
        out = rows[(start + x) // STRIP * strip_size + (start + x) % STRIP :]
        sums = _add_tap((zero, zero, zero, zero, zero, zero, zero, zero), columns, first, weights)
        for tap in range(1, across.taps):
            keep_rolled()
            sums = _add_tap(sums, columns[tap * step :], first, weights[tap * across.stride :])
        sums = transpose(sums)
        for y in range(_HALF_BAND):
            store(out, y * STRIP, piece(sums[y], 0, _GROUP))
            store(out, (y + _HALF_BAND) * STRIP, piece(sums[y], _GROUP, _GROUP))


@routine
def resize_far_across(
    columns: Span, step: int, across: Filter, size: int, rows: Span, strip_size: int, start: int
) -> None:
    """`resize_across` for a filter that has more than `MOST_FIXED_TAPS`."""
    for x in range(size):
        column = _float_sum(columns[across.first[x] :], step, across, x)
        for y in range(BAND_ROWS):
            keep_rolled()
            rows[(start + x) // STRIP * strip_size + y * STRIP + (start + x) % STRIP] = lane(column, y)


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
    return multiply_rounded(load(columns, at, BAND_ROWS), reinterpret(splat(weight, np.int32, _HALF_BAND), np.int16))


@routine
def resize_down(rows: Span, strip_size: int, down: Filter, n: int, sums: Span) -> None:
    """Fill `sums`, a whole number of strips, with output row `n`. `rows` starts at the first row that it reads."""
    if down.taps > MOST_FIXED_TAPS:
        for x in range(0, len(sums), BAND_ROWS):
            store(sums, x, _float_sum(rows[x // STRIP * strip_size + x % STRIP :], STRIP, down, n))
        return
    # Most filters have two or three taps, so the first two are taken outside the loop, with weights that stay in
    # registers. If there is only one tap, the row after it may hold anything.
    weights, start = down.weights[n:], 0
    first, second = weights[0], weights[down.stride] if down.taps > 1 else 0
    for x in range(0, len(sums), STRIP):
        total = _weighted_row(rows, start, first) + _weighted_row(rows, start + STRIP, second)
        for tap in range(2, down.taps):
            keep_rolled()
            total += _weighted_row(rows, start + tap * STRIP, weights[tap * down.stride])
        store(sums, x, total)
        start += strip_size


@inline
def _weighted_row(rows: Span, at: int, weight: int) -> Vector:
    return multiply_rounded(load(rows, at, STRIP), reinterpret(splat(weight, np.int32, _HALF_STRIP), np.int16))


@inline
def _float_sum(source: Span, step: int, floats: Filter, n: int) -> Vector:
    """Output `n` of a filter with float weights, scaled as a sum of fixed-point products would be."""
    total, weights = splat(0, np.float32, BAND_ROWS), cast(floats.weights, np.float32)
    for tap in range(floats.taps):
        keep_rolled()
        total += convert(load(source, tap * step, BAND_ROWS), np.float32) * weights[tap * floats.stride + n]
    return convert(rint(total * 2.0**-15), np.int16)
