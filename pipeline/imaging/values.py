"""Rows of a deep image's values: converting them between number formats, and copying pixels of any size.

A *deep* image has uint16 or float32 values, or 8-bit ones in a number of bands that the other kernels do not take.
Its bands are interleaved, and all arithmetic on it is in float32, which holds every uint16 exactly.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.common.memory import Array
from ..interop.dtypes import dtype_name
from ..jit.kernels import inline, routine
from ..simd.access import load, store, stream
from ..simd.lanewise import convert, maximum, minimum, rint
from ..simd.loops import keep_rolled
from ..simd.span import Span, address_of, cast, copy, span_at, stack_span
from ..simd.vector import Vector
from .formats import FLOAT32, UINT8, UINT16, format_of, item_size, short_float_bits

#: The values that are converted at once.
STEP = 16
#: Bands are blended this many at a time. The spare lanes reach into the next pixel, so rows of floats end in `SLACK`.
BAND_LANES = 8
SLACK = 4 * BAND_LANES

_STEP_BYTES = 4 * STEP
_CHUNK = 32


class Values(NamedTuple):
    data: Span  # Bytes.
    number_format: int


def deep_format_of(dtype: Any) -> int:
    """The number format of a dtype that a deep image is stored in or converted to."""
    found = UINT16 if dtype_name(dtype) == "uint16" else format_of(dtype)
    assert found is not None
    return found


def factor_table(gain: Any, bias: Any) -> Array:
    """The `factors` for `convert_values`: the bands' gains and then their biases, each repeated.

    The repetition lets one load get the factors of `STEP` neighbouring values, whichever band the first is in.
    """
    gain, bias = np.broadcast_arrays(np.ravel(gain), np.ravel(bias))
    period = len(gain) * -(-STEP // len(gain))
    return np.append(np.resize(gain, period + STEP), np.resize(bias, period + STEP)).astype(np.float32)


@inline
def convert_plainly(source: Values, target: Values) -> None:
    convert_values(source, target, span_at(0, 0, np.float32), False)


@routine
def convert_values(source: Values, target: Values, factors: Span, streaming: bool) -> None:
    """Write all of `source` to the start of `target` as `value * gain + bias`, or as it is if `factors` is empty.

    An integer target gets the nearest value that it can hold. `streaming` writes floats past the CPU's caches.
    """
    count = len(source.data) // item_size(source.number_format)
    if source.number_format == target.number_format and not len(factors):
        copy(source.data, target.data)
    elif count >= STEP:
        _convert(source, target, count, factors, streaming)
    else:
        before, after = stack_span(_STEP_BYTES), stack_span(_STEP_BYTES)
        copy(source.data, before)
        _convert(Values(before, source.number_format), Values(after, target.number_format), STEP, factors, False)
        copy(after[: count * item_size(target.number_format)], target.data)


@routine
def _convert(source: Values, target: Values, count: int, factors: Span, streaming: bool) -> None:
    """The first step is short, so that the others are aligned as streaming needs. The last overlaps the one before."""
    half, first = len(factors) // 2, address_of(target.data) // item_size(target.number_format)
    at = phase = 0
    while True:
        keep_rolled()
        values, misalignment = _loaded(source, at), first + at & STEP - 1
        if half:
            values = values * load(factors, phase, STEP) + load(factors, half + phase, STEP)
        _store(target, at, values, streaming and not misalignment)
        advance = min(STEP - misalignment, count - STEP - at)
        if not advance:
            return
        at, phase = at + advance, phase + advance
        if phase >= half - STEP:
            phase -= half - STEP


@inline
def _loaded(source: Values, at: int) -> Vector:
    if source.number_format == UINT16:
        return convert(load(cast(source.data, np.uint16), at, STEP), np.float32)
    if source.number_format == UINT8:
        return convert(load(source.data, at, STEP), np.float32)
    return load(cast(source.data, np.float32), at, STEP)


@inline
def _store(target: Values, at: int, values: Vector, streams: bool) -> None:
    if target.number_format == FLOAT32:
        _put(cast(target.data, np.float32), at, values, streams)
    elif target.number_format == UINT16:
        store(cast(target.data, np.uint16), at, convert(rint(minimum(maximum(values, 0.0), 65535.0)), np.uint16))
    elif target.number_format == UINT8:
        store(target.data, at, convert(rint(minimum(maximum(values, 0.0), 255.0)), np.uint8))
    else:
        _put(cast(target.data, np.uint16), at, short_float_bits(values, target.number_format), streams)


@inline
def _put(out: Span, at: int, values: Vector, streams: bool) -> None:
    if streams:
        stream(out, at, values)
    else:
        store(out, at, values)


@inline
def copy_pixel(source: Span, start: int, target: Span, at: int, size: int) -> None:
    """Copy `size` bytes. Some bytes after them in `target` may be overwritten, so write pixels from left to right."""
    if start + size + _CHUNK > len(source) or at + size + _CHUNK > len(target):
        copy(source[start : start + size], target[at:])
        return
    store(target, at, load(source, start, _CHUNK))
    for offset in range(_CHUNK, size, _CHUNK):
        keep_rolled()
        store(target, at + offset, load(source, start + offset, _CHUNK))
