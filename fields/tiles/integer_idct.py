"""The inverse DCT of a tile's 16 blocks at once, in 16-bit fixed point, into bands.

Each lane of a vector belongs to one block, so both passes are plain arithmetic on whole vectors. Lanes move only at the
end, when the pixels have become bytes. The factorisation is Chen's: it has more multiplications than the one in
`jpeg/idct.py`, but needs no irrational factor on its inputs, which 16 bits could not hold precisely.

A value is in sixteenths of a level. Every value that is multiplied or stored is a weighted sum of a block's
coefficients whose weights have a norm of at most one, in levels for each unit of a dequantised coefficient. So
`MOST_ENERGY` keeps it within 1904 levels, and with the level shift within 16 bits.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...pipeline.imaging.filters import CONTRAST
from ...pipeline.jit.kernels import inline
from ...pipeline.simd.access import load, store
from ...pipeline.simd.lanewise import reinterpret
from ...pipeline.simd.packed import multiply_rounded, narrow_to_bytes, zip_lanes
from ...pipeline.simd.shuffles import piece
from ...pipeline.simd.span import Span
from ...pipeline.simd.vector import Vector, splat
from .coefficients import FREQUENCIES
from .groups import PAIR

_FRACTION_BITS = 4
#: JPEG's level shift of 128, and a half for rounding.
_LEVEL_SHIFT = 257 << _FRACTION_BITS - 1

#: The factor, beside the quantiser, for each frequency in a tile's order. It has the DCT's division by eight, and it
#: doubles frequencies other than 0 and 4 along each axis, so that all the constants below are less than one.
GAINS = np.array([(1 << _FRACTION_BITS - 3) << bool(n // 8 % 4) + bool(n % 4) for n in FREQUENCIES.tolist()], np.uint8)


def _fraction(number: float) -> int:
    return round(number * 2**15)


def _cosine(sixteenths: int) -> float:
    return math.cos(sixteenths * math.pi / 16)


_HALF_ROOT = math.sqrt(0.5)
_, _C1, _C2, _C3, _, _C5, _C6, _C7 = (_fraction(_HALF_ROOT * _cosine(k)) for k in range(8))
_DIAGONAL = _fraction(_HALF_ROOT)

# The reduced transforms weaken frequency k by cos(kπ/16), as averaging neighbouring pixels would. The resize's weights
# for reduced layers assume that. `_Wkn` is the weight of frequency k in the first or second of four samples.
_W10, _W11, _W20, _W30, _W31 = (
    _fraction(_HALF_ROOT * _cosine(k) * _cosine(angle)) for k, angle in ((1, 2), (1, 6), (2, 4), (3, 6), (3, 18))
)
_SLOPE = _fraction(_HALF_ROOT * _cosine(1) * _cosine(4))
_REDUCED_GAIN = _fraction(CONTRAST / 2**_FRACTION_BITS)

_ROW = 8 * PAIR  # From one vertical frequency to the next.


@inline
def transform_eight(frequencies: Span, extent: int, rows: Span, out: Span, step: int, half_step: int) -> None:
    """Write the tile's 32 columns of 16 bytes, `step` apart. Those of its second half lie `half_step` further on.

    `frequencies` holds a vector for each frequency, row by row, and `rows` is as much memory to work in. Only the
    lowest `extent` × `extent` frequencies are read. Pass a constant 4 or 8, so that the work on the others is left out.
    """
    shift = _level_shift(frequencies)
    for at in range(0, extent * _ROW, _ROW):
        row = _eight_points(_load_eight(frequencies[at:], PAIR, extent), splat(0, np.int16, PAIR))
        _store_four(rows[at:], row[0], row[1], row[2], row[3])
        _store_four(rows[at + 4 * PAIR :], row[4], row[5], row[6], row[7])
    for x in range(8):
        columns = _to_columns(_eight_points(_load_eight(rows[x * PAIR :], _ROW, extent), shift))
        _store_halves(out, x * step, half_step, columns[0])
        _store_halves(out, (x + 8) * step, half_step, columns[1])
        _store_halves(out, (x + 16) * step, half_step, columns[2])
        _store_halves(out, (x + 24) * step, half_step, columns[3])


@inline
def transform_four(frequencies: Span, rows: Span, out: Span, step: int, half_step: int) -> None:
    """As `transform_eight`, from the lowest 4×4 frequencies to 16 columns of 8 bytes."""
    for at in range(0, 4 * _ROW, _ROW):
        x0, x1, x2, x3 = _four_points(_load_four(frequencies[at:], PAIR))
        _store_four(rows[at:], x0, x1, x2, x3)
    for x in range(4):
        y0, y1, y2, y3 = _four_points(_load_four(rows[x * PAIR :], _ROW))
        even, odd = narrow_to_bytes(_reduced(y0), _reduced(y2)), narrow_to_bytes(_reduced(y1), _reduced(y3))
        upper, lower = zip_lanes(even, odd)
        sides = _zip_as(upper, lower, np.uint16)  # Each half of each is two columns of the tile.
        for side in range(2):
            levels, at = sides[side], (x + 8 * side) * step
            store(out, at, piece(levels, 0, 8))
            store(out, at + 4 * step, piece(levels, 8, 8))
            store(out, at + half_step, piece(levels, 16, 8))
            store(out, at + half_step + 4 * step, piece(levels, 24, 8))


@inline
def transform_two(frequencies: Span, out: Span, step: int, half_step: int) -> None:
    """As `transform_eight`, from the lowest 2×2 frequencies to 8 columns of 4 bytes."""
    means = _two_points(load(frequencies, 0, PAIR), load(frequencies, PAIR, PAIR))
    slopes = _two_points(load(frequencies, _ROW, PAIR), load(frequencies, _ROW + PAIR, PAIR))
    left, right = _two_points(means[0], slopes[0]), _two_points(means[1], slopes[1])
    upper = narrow_to_bytes(_reduced(left[0]), _reduced(right[0]))
    columns = zip_lanes(upper, narrow_to_bytes(_reduced(left[1]), _reduced(right[1])))
    for x in range(2):
        _store_quarters(out[x * step :], 2 * step, piece(columns[x], 0, 16))
        _store_quarters(out[x * step + half_step :], 2 * step, piece(columns[x], 16, 16))


@inline
def _level_shift(frequencies: Span) -> Vector:
    """What is added to each block's pixels before their fractions are cut off.

    A sixteenth of all values end in exactly a half, so always rounding those up would brighten the image by 1/32 of a
    level. They are rounded down in the blocks that slope one way. Flat blocks round up, as they do in libjpeg.
    """
    slope = load(frequencies, PAIR, PAIR) + load(frequencies, _ROW, PAIR)
    return (slope >> 15) + _LEVEL_SHIFT


@inline
def _eight_points(v: tuple[Vector, ...], shift: Vector) -> tuple[Vector, ...]:
    """The one-dimensional inverse DCT, plus `shift`."""
    sum04, difference04 = v[0] + shift + v[4], v[0] + shift - v[4]
    outer, inner = _rotated(v[2], v[6], _C2, _C6)
    even0, even1, even2, even3 = sum04 + outer, difference04 + inner, difference04 - inner, sum04 - outer
    (first17, last17), (first35, last35) = _rotated(v[1], v[7], _C1, _C7), _rotated(v[3], v[5], _C3, _C5)
    odd0, odd3, first, last = first17 + first35, last17 - last35, first17 - first35, last17 + last35
    odd1, odd2 = multiply_rounded(first + last, _DIAGONAL), multiply_rounded(first - last, _DIAGONAL)
    upper = even0 + odd0, even1 + odd1, even2 + odd2, even3 + odd3
    return upper + (even3 - odd3, even2 - odd2, even1 - odd1, even0 - odd0)  # noqa: RUF005 - numba cannot unpack here.


@inline
def _rotated(a: Vector, b: Vector, cosine: int, sine: int) -> tuple[Vector, Vector]:
    first = multiply_rounded(a, cosine) + multiply_rounded(b, sine)
    return first, multiply_rounded(a, sine) - multiply_rounded(b, cosine)


@inline
def _four_points(v: tuple[Vector, ...]) -> tuple[Vector, ...]:
    curve = multiply_rounded(v[2], _W20)
    even0, even1 = v[0] + curve, v[0] - curve
    odd0 = multiply_rounded(v[1], _W10) + multiply_rounded(v[3], _W30)
    odd1 = multiply_rounded(v[1], _W11) + multiply_rounded(v[3], _W31)
    return even0 + odd0, even1 + odd1, even1 - odd1, even0 - odd0


@inline
def _two_points(mean: Vector, slope: Vector) -> tuple[Vector, Vector]:
    change = multiply_rounded(slope, _SLOPE)
    return mean + change, mean - change


@inline
def _to_columns(rows: tuple[Vector, ...]) -> tuple[Vector, ...]:
    """Turn eight rows into bytes, and transpose them so that each block's eight lie together.

    Each half of each result is one column of the tile: the bytes of a block, then those of the block below it.
    """
    first, second = zip_lanes(_two_rows(rows[0], rows[4]), _two_rows(rows[1], rows[5]))
    third, fourth = zip_lanes(_two_rows(rows[2], rows[6]), _two_rows(rows[3], rows[7]))
    upper, lower = _zip_as(first, third, np.uint16), _zip_as(second, fourth, np.uint16)
    return _zip_as(upper[0], lower[0], np.uint32) + _zip_as(upper[1], lower[1], np.uint32)


@inline
def _two_rows(first: Vector, second: Vector) -> Vector:
    return narrow_to_bytes(first >> _FRACTION_BITS, second >> _FRACTION_BITS)


@inline
def _zip_as(first: Vector, second: Vector, dtype: Any) -> tuple[Vector, Vector]:
    """`zip_lanes` for vectors of bytes, in units of `dtype`."""
    low, high = zip_lanes(reinterpret(first, dtype), reinterpret(second, dtype))
    return reinterpret(low, np.uint8), reinterpret(high, np.uint8)


@inline
def _reduced(values: Vector) -> Vector:
    """Levels with the lower contrast of a reduced layer."""
    return multiply_rounded(values, _REDUCED_GAIN) + 128


@inline
def _load_four(span: Span, step: int) -> tuple[Vector, ...]:
    return load(span, 0, PAIR), load(span, step, PAIR), load(span, 2 * step, PAIR), load(span, 3 * step, PAIR)


@inline
def _load_eight(span: Span, step: int, extent: int) -> tuple[Vector, ...]:
    zero = splat(0, np.int16, PAIR)
    return _load_four(span, step) + (_load_four(span[4 * step :], step) if extent > 4 else (zero, zero, zero, zero))


@inline
def _store_four(span: Span, a: Vector, b: Vector, c: Vector, d: Vector) -> None:
    store(span, 0, a)
    store(span, PAIR, b)
    store(span, 2 * PAIR, c)
    store(span, 3 * PAIR, d)


@inline
def _store_halves(out: Span, at: int, half_step: int, levels: Vector) -> None:
    if half_step == 16:
        store(out, at, levels)
    else:
        store(out, at, piece(levels, 0, 16))
        store(out, at + half_step, piece(levels, 16, 16))


@inline
def _store_quarters(out: Span, step: int, levels: Vector) -> None:
    store(out, 0, piece(levels, 0, 4))
    store(out, step, piece(levels, 4, 4))
    store(out, 2 * step, piece(levels, 8, 4))
    store(out, 3 * step, piece(levels, 12, 4))
