"""Rearranging lanes among vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .emit import I64, as_index, lane_list, primitive
from .span import element_pointer
from .vector import VectorType


def joined(builder: Any, vectors: Sequence[Any]) -> Any:
    """The vectors end to end. The last ones are repeated until their number is a power of two."""
    parts = list(vectors)
    while len(parts) > 1:
        parts += parts[-1:] * (len(parts) % 2)
        both = lane_list(range(2 * parts[0].type.count))
        parts = [builder.shuffle_vector(a, b, both) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _rearrange(vectors: Any, source_of: Callable[[int], int]) -> Any:
    """Lane `n` of the tuple's vectors, counted through them all, comes from lane `source_of(n)`."""
    lanes = vectors.dtype.lanes

    def emit(context: Any, builder: Any, value: Any) -> Any:
        whole = joined(builder, cgutils.unpack_tuple(builder, value))
        picks = [lane_list([source_of(k * lanes + n) for n in range(lanes)]) for k in range(len(vectors))]
        return context.make_tuple(builder, vectors, [builder.shuffle_vector(whole, whole, pick) for pick in picks])

    return vectors, emit


@primitive
def interleave(vectors: Any) -> Any:
    """(RRRR, GGGG, BBBB) becomes (RGBR, GBRG, BRGB), for any number of vectors."""
    if len(vectors) == 3 and vectors.dtype.lanes == 8 and vectors.dtype.dtype.bitwidth == 32:
        return vectors, lambda context, builder, value: context.make_tuple(builder, vectors, _blended(builder, value))
    return _rearrange(vectors, lambda n: n % len(vectors) * vectors.dtype.lanes + n // len(vectors))


def _blended(builder: Any, three: Any) -> list[Any]:
    """Interleave three channels with one permutation of each, and then blends. LLVM would permute each three times."""
    moved = [
        builder.shuffle_vector(vector, vector, lane_list([(n - channel) * 3 % 8 for n in range(8)]))
        for channel, vector in enumerate(cgutils.unpack_tuple(builder, three))
    ]
    results = [moved[0]] * 3
    for number in range(3):
        for channel in (1, 2):
            pick = lane_list([n + 8 * ((8 * number + n) % 3 == channel) for n in range(8)])
            results[number] = builder.shuffle_vector(results[number], moved[channel], pick)
    return results


@primitive
def reverse_pixels(vectors: Any) -> Any:
    """Reverse interleaved pixels that have as many channels as there are vectors."""
    channels, last = len(vectors), vectors.dtype.lanes - 1
    return _rearrange(vectors, lambda n: (last - n // channels) * channels + n % channels)


@primitive
def piece(vector: Any, start: Any, lanes: Any) -> Any:
    """`vector[start : start + lanes]`, for constant `start` and `lanes`."""
    if not (isinstance(start, types.IntegerLiteral) and isinstance(lanes, types.IntegerLiteral)):
        return None
    pick = lane_list(range(start.literal_value, start.literal_value + lanes.literal_value))
    result = VectorType(vector.dtype, lanes.literal_value)
    return result, lambda context, builder, value, *_: builder.shuffle_vector(value, value, pick)


def _transposed(builder: Any, rows: Sequence[Any], group: int) -> list[Any]:
    """Transpose each square of `len(rows)` lanes.

    The first rounds interleave within groups of `group` lanes (128 bits) and the rest exchange whole
    groups, because CPUs have one cheap instruction for each of those.
    """
    rows, size, lanes = list(rows), len(rows), rows[0].type.count
    group = min(group, size)
    low = [n - n % group + n % group // 2 + n % 2 * lanes for n in range(lanes)]
    picks = lane_list(low), lane_list([n + group // 2 for n in low])
    for _ in range(group.bit_length() - 1):
        rows = [
            builder.shuffle_vector(rows[start + k], rows[start + k + group // 2], pick)
            for start in range(0, size, group)
            for k in range(group // 2)
            for pick in picks
        ]
    step = group
    while step < size:
        keep = lane_list([lanes + n - step if n & step else n for n in range(lanes)])
        swap = lane_list([lanes + n if n & step else n + step for n in range(lanes)])
        for r in (r for r in range(size) if not r & step):
            a, b = rows[r], rows[r + step]
            rows[r], rows[r + step] = builder.shuffle_vector(a, b, keep), builder.shuffle_vector(a, b, swap)
        step *= 2
    return rows


@primitive
def transpose(rows: Any) -> Any:
    """Transpose each square of `len(rows)` lanes within a tuple of vectors."""

    def emit(context: Any, builder: Any, value: Any) -> Any:
        group = 128 // rows.dtype.dtype.bitwidth
        return context.make_tuple(builder, rows, _transposed(builder, cgutils.unpack_tuple(builder, value), group))

    return rows, emit


@primitive
def transpose_tile(source: Any, source_stride: Any, target: Any, target_stride: Any, size: Any) -> Any:
    """Move `size` rows of `size` elements from the start of one span, transposed, to that of another."""
    if source != target or not isinstance(size, types.IntegerLiteral):
        return None
    count = size.literal_value
    row_type = VectorType(source.dtype, count).llvm

    def row_pointers(context: Any, builder: Any, span: Any, stride: Any) -> list[Any]:
        starts = [builder.mul(stride, I64(row)) for row in range(count)]
        pointers = [element_pointer(context, builder, source, span, start, I64(count)) for start in starts]
        return [builder.bitcast(pointer, ir.PointerType(row_type)) for pointer in pointers]

    def emit(
        context: Any, builder: Any, from_span: Any, from_stride: Any, to_span: Any, to_stride: Any, _: Any
    ) -> None:
        reads = row_pointers(context, builder, from_span, as_index(context, builder, from_stride, source_stride))
        writes = row_pointers(context, builder, to_span, as_index(context, builder, to_stride, target_stride))
        rows = [builder.load(pointer, align=1) for pointer in reads]
        for row, pointer in zip(_transposed(builder, rows, 128 // source.dtype.bitwidth), writes, strict=True):
            builder.store(row, pointer, align=1)

    return types.none, emit


@primitive
def lane(vector: Any, number: Any) -> Any:
    return vector.dtype, lambda context, builder, value, position: builder.extract_element(value, position)
