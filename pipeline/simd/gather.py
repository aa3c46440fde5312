"""Pixels as 32-bit lanes: fetching them from anywhere, and packing them again."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

from .emit import I1, I8, I32, I64, call_llvm, lane_list, primitive
from .span import SpanType, element_pointer
from .target import CHECK_BOUNDS
from .vector import VectorType


@primitive
def gather_words(span: Any, offsets: Any) -> Any:
    """The four bytes at each int32 offset into a span of bytes, as int32 lanes."""
    if span != SpanType(types.uint8) or not isinstance(offsets, VectorType) or offsets.dtype != types.int32:
        return None
    lanes = offsets.lanes

    def emit(context: Any, builder: Any, value: Any, places: Any) -> Any:
        if CHECK_BOUNDS:
            for lane in range(lanes):
                start = builder.sext(builder.extract_element(places, I32(lane)), I64)
                element_pointer(context, builder, span, value, start, I64(4))
        base = element_pointer(context, builder, span, value, I64(0), I64(0))
        # Only a base with a vector of offsets becomes one instruction, and llvmlite cannot type that itself.
        pointers = builder.gep(base, [places], source_etype=I8)
        pointers.type = ir.VectorType(base.type, lanes)
        words = builder.bitcast(pointers, ir.VectorType(I32.as_pointer(), lanes))
        arguments = [words, I32(1), ir.Constant(ir.VectorType(I1, lanes), [1] * lanes), ir.Constant(offsets.llvm, None)]
        return call_llvm(builder, f"llvm.masked.gather.v{lanes}i32.v{lanes}p0", offsets.llvm, arguments)

    return offsets, emit


@primitive
def three_of_four(vector: Any) -> Any:
    """RGBxRGBx... becomes RGBRGB..., followed by a quarter of lanes that mean nothing."""
    kept = [lane for lane in range(vector.lanes) if lane % 4 != 3]
    picks = lane_list(kept + list(range(len(kept), vector.lanes)))
    return vector, lambda context, builder, value: builder.shuffle_vector(value, value, picks)
