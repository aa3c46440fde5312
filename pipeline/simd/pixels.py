"""Loads and stores that rearrange the bytes of an image: between rows and columns, and between planes and pixels."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .emit import I8, I64, as_index, lane_list, primitive
from .span import SpanType, element_pointer
from .vector import VectorType

#: The side of a tile.
TILE = 16

_BYTES, _STARTS = SpanType(types.uint8), SpanType(types.int64)
# These interleave the low, and the high, halves of each 16 bytes of two vectors. x86 and NEON have an instruction each.
_LOW = [n // 16 * 16 + n % 16 // 2 + n % 2 * 32 for n in range(32)]
_HIGH = [n + 8 for n in _LOW]
_SWAP_MIDDLE_QUARTERS = [*range(8), *range(16, 24), *range(8, 16), *range(24, 32)]


def _pointer(context: Any, builder: Any, span: Any, start: Any, count: int) -> Any:
    first = element_pointer(context, builder, _BYTES, span, start, I64(count))
    return builder.bitcast(first, ir.VectorType(I8, count).as_pointer())


@primitive
def transpose_bytes(source: Any, starts: Any, target: Any, stride: Any) -> Any:
    """Set `target[x * stride + y] = source[starts[y] + x]` for all `x` and `y` below `TILE`."""
    if (source, starts, target) != (_BYTES, _STARTS, _BYTES):
        return None
    is_contiguous = isinstance(stride, types.IntegerLiteral) and stride.literal_value == TILE

    def emit(context: Any, builder: Any, from_span: Any, offsets: Any, to_span: Any, step: Any) -> None:
        def row(y: int) -> Any:
            start = builder.load(element_pointer(context, builder, _STARTS, offsets, I64(y), I64(1)))
            return builder.load(_pointer(context, builder, from_span, start, TILE), align=1)

        # With rows y and y + 8 in one vector, three rounds of interleaving leave two columns in each vector.
        vectors = [builder.shuffle_vector(row(y), row(y + 8), lane_list(range(32))) for y in range(8)]
        for _ in range(3):
            pairs = zip(vectors[:4], vectors[4:], strict=True)
            vectors = [builder.shuffle_vector(a, b, lane_list(pick)) for a, b in pairs for pick in (_LOW, _HIGH)]
        step, size = as_index(context, builder, step, stride), 2 * TILE if is_contiguous else TILE
        for at in range(0, TILE * TILE, size):
            vector, pick = vectors[at // 32], lane_list(_SWAP_MIDDLE_QUARTERS[at % 32 : at % 32 + size])
            place = _pointer(context, builder, to_span, builder.mul(step, I64(at // TILE)), size)
            builder.store(builder.shuffle_vector(vector, vector, pick), place, align=1)

    return types.none, emit


@primitive
def store_pixels(target: Any, channels: Any) -> Any:
    """Interleave a tuple of three or four vectors of bytes, and store them at the start of `target`.

    LLVM has short sequences for this, but finds them only where one shuffle feeds one store.
    """
    if target != _BYTES or len(channels) not in (3, 4) or channels.dtype.dtype != types.uint8:
        return None
    count, lanes = len(channels), channels.dtype.lanes

    def emit(context: Any, builder: Any, span: Any, value: Any) -> None:
        vectors, both = cgutils.unpack_tuple(builder, value), lane_list(range(2 * lanes))
        low, high = builder.shuffle_vector(*vectors[:2], both), builder.shuffle_vector(vectors[2], vectors[-1], both)
        pick = lane_list([n % count * lanes + n // count for n in range(count * lanes)])
        place = _pointer(context, builder, span, I64(0), count * lanes)
        builder.store(builder.shuffle_vector(low, high, pick), place, align=1)

    return types.none, emit


@primitive
def load_rgb(source: Any, lanes: Any) -> Any:
    """Load `lanes` pixels of three bytes from the start of `source`, as a vector for each channel."""
    if source != _BYTES or not isinstance(lanes, types.IntegerLiteral):
        return None
    size = 3 * lanes.literal_value
    result = types.UniTuple(VectorType(types.uint8, lanes.literal_value), 3)

    def emit(context: Any, builder: Any, span: Any, _: Any) -> Any:
        pixels = builder.load(_pointer(context, builder, span, I64(0), size), align=1)
        channels = [builder.shuffle_vector(pixels, pixels, lane_list(range(start, size, 3))) for start in range(3)]
        return context.make_tuple(builder, result, channels)

    return result, emit
