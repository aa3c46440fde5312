"""The number formats that kernels can write, and how levels and vectors of float32 are stored in each."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..interop.dtypes import dtype_name
from ..jit.kernels import inline, routine
from ..simd.access import load, store, stream
from ..simd.lanewise import convert, minimum, native_half_bits, reinterpret, select
from ..simd.loops import keep_rolled
from ..simd.span import Span, address_of, cast, copy, stack_span
from ..simd.target import HAS_HALF_FLOATS
from ..simd.vector import Vector

UINT8, FLOAT16, BFLOAT16, FLOAT32 = range(4)
#: Only the kernels of deep images (`values.py`) have this one.
UINT16 = 4

#: `write_levels` takes this many gains, and then as many biases, and repeats them. One to four channels divide it.
PERIOD = 48

_STEP = 16
_STEP_BYTES = 4 * _STEP
# A row that starts or ends within a cache line is streamed, apart from those lines, if it has this many values.
_SHORTEST_SPLIT = 256
_FORMATS = {"uint8": UINT8, "float16": FLOAT16, "bfloat16": BFLOAT16, "float32": FLOAT32}


def format_of(dtype: Any) -> int | None:
    """The number format for a NumPy or torch dtype, or None if kernels cannot write it."""
    return _FORMATS.get(dtype_name(dtype))


@inline
def item_size(number_format: int) -> int:
    return 4 if number_format == FLOAT32 else 1 if number_format == UINT8 else 2


@inline
def can_stream(out: Span) -> bool:
    """Whether `out` consists of whole cache lines. Streaming stores are slow on partial ones."""
    return bool((address_of(out) | len(out)) % 64 == 0)


@inline
def put(out: Span, offset: int, values: Vector, number_format: int) -> None:
    """Store `values` at element `offset` of the bytes `out`. For UINT8 they must be integers from 0 to 255."""
    if number_format == FLOAT32:
        store(cast(out, np.float32), offset, values)
    elif number_format == UINT8:
        store(out, offset, convert(values, np.uint8))
    else:
        store(cast(out, np.uint16), offset, _half_bits(values) if number_format == FLOAT16 else _bfloat_bits(values))


@inline
def put_streaming(out: Span, offset: int, values: Vector, number_format: int) -> None:
    """Like `put` for a float format, but with a streaming store, which bypasses the caches."""
    if number_format == FLOAT32:
        stream(cast(out, np.float32), offset, values)
    else:
        stream(cast(out, np.uint16), offset, _half_bits(values) if number_format == FLOAT16 else _bfloat_bits(values))


@routine
def write_levels(levels: Span, out: Span, factors: Span, number_format: int, streaming: bool) -> None:
    """Write bytes to the start of `out` as `level * gain + bias`, or unchanged if the format is UINT8.

    For `streaming`, `out` must start at a pixel of a buffer that starts at a cache line.
    """
    if number_format == UINT8:
        copy(levels, out)
        return
    size, count = item_size(number_format), len(levels)
    streams = streaming and (count >= _SHORTEST_SPLIT or can_stream(out[: count * size]))
    # Whole vectors are written from `first` to `last`. Streamed ones must fill whole cache lines.
    first = -address_of(out) % 64 // size if streams else 0
    start, last = first, first + (count - first & -(64 // size if streams else _STEP))
    if streams and number_format == FLOAT32:  # The default has a loop of its own, with its factors in registers.
        one, two = _factors(factors, first), _factors(factors, first + _STEP)
        three = _factors(factors, first + 2 * _STEP)
        while start + PERIOD <= last:
            keep_rolled()
            put_streaming(out, start, _scaled(levels, start, one), FLOAT32)
            put_streaming(out, start + _STEP, _scaled(levels, start + _STEP, two), FLOAT32)
            put_streaming(out, start + 2 * _STEP, _scaled(levels, start + 2 * _STEP, three), FLOAT32)
            start += PERIOD
    for at in range(start, last, _STEP):
        keep_rolled()
        values = _scaled(levels, at, _factors(factors, at))
        if streams:
            put_streaming(out, at, values, number_format)
        else:
            put(out, at, values, number_format)
    at = 0 if first else last
    while at < count:  # The values before `first` and after `last`.
        rest, stop = stack_span(_STEP_BYTES), min(at + _STEP, first if at < first else count)
        copy(levels[at:stop], rest)
        put(rest, 0, _scaled(rest, 0, _factors(factors, at)), number_format)
        copy(rest[: (stop - at) * size], out[at * size :])
        at = last if stop == first else stop


@inline
def _factors(factors: Span, at: int) -> tuple[Vector, Vector]:
    """The gains and the biases for the vector that starts with value number `at`.

    A period holds three vectors. With three channels, each starts one channel later than the one before. Channels that
    divide `_STEP` start alike in all vectors, since those lie at multiples of `_STEP` values in their buffer.
    """
    phase = at % 3 * _STEP
    return load(factors, phase, _STEP), load(factors, PERIOD + phase, _STEP)


@inline
def _scaled(levels: Span, at: int, gains_and_biases: tuple[Vector, Vector]) -> Vector:
    return convert(load(levels, at, _STEP), np.float32) * gains_and_biases[0] + gains_and_biases[1]


@inline
def short_float_bits(values: Vector, number_format: int) -> Vector:
    """Round any values to FLOAT16 or BFLOAT16. A NaN becomes the pattern that is one in both."""
    bits = _half_bits(values) if number_format == FLOAT16 else _bfloat_bits(values)
    return select(values == values, bits, 0x7FC0)


@inline
def _bfloat_bits(values: Vector) -> Vector:
    """Round finite values to bfloat16, ties to even."""
    bits = reinterpret(values, np.uint32)
    return convert(bits + 0x7FFF + (bits >> 16 & 1) >> 16, np.uint16)


@inline
def _portable_half_bits(values: Vector) -> Vector:
    """Round finite values to float16, ties to even."""
    bits = reinterpret(values, np.uint32)
    magnitude = bits & 0x7FFFFFFF
    normal = minimum(magnitude + (0xFFF - (112 << 23)) + (magnitude >> 13 & 1) >> 13, 0x7C00)
    # Adding a half leaves a tiny value's float16 mantissa in the low bits, rounded by the addition.
    subnormal = reinterpret(reinterpret(magnitude, np.float32) + 0.5, np.uint32) - (126 << 23)
    return convert(select(magnitude < 113 << 23, subnormal, normal) | bits >> 16 & 0x8000, np.uint16)


_half_bits = native_half_bits if HAS_HALF_FLOATS else _portable_half_bits
