"""Transposing square tiles of bytes, which turns an image's rows into columns or its columns into rows."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

from .emit import I8, I64, as_index, lane_list, primitive
from .span import SpanType, element_pointer

#: The side of a tile.
TILE = 16

_BYTES, _STARTS = SpanType(types.uint8), SpanType(types.int64)
# These interleave the low, and the high, halves of each 16 bytes of two vectors. x86 and NEON have an instruction each.
_LOW = [n // 16 * 16 + n % 16 // 2 + n % 2 * 32 for n in range(32)]
_HIGH = [n + 8 for n in _LOW]
_SWAP_MIDDLE_QUARTERS = [*range(8), *range(16, 24), *range(8, 16), *range(24, 32)]


@primitive
def transpose_bytes(source: Any, starts: Any, target: Any, stride: Any) -> Any:
    """Set `target[x * stride + y] = source[starts[y] + x]` for all `x` and `y` below `TILE`."""
    if (source, starts, target) != (_BYTES, _STARTS, _BYTES):
        return None
    is_contiguous = isinstance(stride, types.IntegerLiteral) and stride.literal_value == TILE

    def emit(context: Any, builder: Any, from_span: Any, offsets: Any, to_span: Any, step: Any) -> None:
        def pointer(span: Any, start: Any, count: int) -> Any:
            first = element_pointer(context, builder, _BYTES, span, start, I64(count))
            return builder.bitcast(first, ir.VectorType(I8, count).as_pointer())

        def row(y: int) -> Any:
            start = builder.load(element_pointer(context, builder, _STARTS, offsets, I64(y), I64(1)))
            return builder.load(pointer(from_span, start, TILE), align=1)

        # With rows y and y + 8 in one vector, three rounds of interleaving leave two columns in each vector.
        vectors = [builder.shuffle_vector(row(y), row(y + 8), lane_list(range(32))) for y in range(8)]
        for _ in range(3):
            pairs = zip(vectors[:4], vectors[4:], strict=True)
            vectors = [builder.shuffle_vector(a, b, lane_list(pick)) for a, b in pairs for pick in (_LOW, _HIGH)]
        step, size = as_index(context, builder, step, stride), 2 * TILE if is_contiguous else TILE
        for at in range(0, TILE * TILE, size):
            vector, pick = vectors[at // 32], lane_list(_SWAP_MIDDLE_QUARTERS[at % 32 : at % 32 + size])
            place = pointer(to_span, builder.mul(step, I64(at // TILE)), size)
            builder.store(builder.shuffle_vector(vector, vector, pick), place, align=1)

    return types.none, emit
