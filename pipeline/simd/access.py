"""Loading and storing vectors and 64-bit words in spans. An offset counts the span's elements, not bytes."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

from .emit import I1, I8, I32, I64, as_index, call_llvm, lane_list, primitive
from .span import SpanType, element_pointer
from .target import CHECK_BOUNDS, IS_X86
from .vector import VectorType


def _vector_pointer(context: Any, builder: Any, span: Any, value: Any, start: Any, vector: VectorType) -> Any:
    pointer = element_pointer(context, builder, span, value, start, I64(vector.lanes))
    return builder.bitcast(pointer, vector.llvm.as_pointer())


@primitive
def load(span: Any, offset: Any, lanes: Any) -> Any:
    if not (isinstance(span, SpanType) and isinstance(lanes, types.IntegerLiteral)):
        return None
    vector = VectorType(span.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, value: Any, start: Any, _: Any) -> Any:
        start = as_index(context, builder, start, offset)
        return builder.load(_vector_pointer(context, builder, span, value, start, vector), align=1)

    return vector, emit


def _store(span: Any, offset: Any, vector: Any, streaming: bool) -> Any:
    if not (isinstance(span, SpanType) and isinstance(vector, VectorType) and span.dtype == vector.dtype):
        return None

    def emit(context: Any, builder: Any, value: Any, start: Any, lanes: Any) -> None:
        pointer = _vector_pointer(context, builder, span, value, as_index(context, builder, start, offset), vector)
        instruction = builder.store(lanes, pointer, align=vector.lanes * vector.dtype.bitwidth // 8 if streaming else 1)
        if streaming:
            instruction.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    return types.none, emit


@primitive
def store(span: Any, offset: Any, vector: Any) -> Any:
    return _store(span, offset, vector, streaming=False)


@primitive
def stream(span: Any, offset: Any, vector: Any) -> Any:
    """Store without filling the CPU's caches. The address must be a multiple of the vector's size."""
    return _store(span, offset, vector, streaming=True)


@primitive
def end_streaming() -> Any:
    """Make what `stream` has stored visible to other threads."""

    def emit(context: Any, builder: Any) -> None:
        # On x86, LLVM's own fence may become a locked instruction, which need not order such stores on AMD's CPUs.
        if IS_X86:
            call_llvm(builder, "llvm.x86.sse.sfence", ir.VoidType(), [])
        else:
            builder.fence("seq_cst")

    return types.none, emit


def _word(span: Any, offset: Any, swap: bool) -> Any:
    def emit(context: Any, builder: Any, value: Any, start: Any) -> Any:
        pointer = element_pointer(context, builder, span, value, as_index(context, builder, start, offset), I64(8))
        word = builder.load(builder.bitcast(pointer, I64.as_pointer()), align=1)
        return builder.bswap(word) if swap else word

    return (types.uint64, emit) if span == SpanType(types.uint8) else None


@primitive
def load_word(span: Any, offset: Any) -> Any:
    """Eight bytes as a little-endian integer."""
    return _word(span, offset, swap=False)


@primitive
def load_big_endian_word(span: Any, offset: Any) -> Any:
    return _word(span, offset, swap=True)


@primitive
def prefetch(address: Any) -> Any:
    """Ask the CPU to start loading an address into its cache. An invalid address does no harm."""

    def emit(context: Any, builder: Any, value: Any) -> None:
        pointer = builder.inttoptr(as_index(context, builder, value, address), I8.as_pointer())
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, I32(0), I32(3), I32(1)])

    return types.none, emit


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
        # One base with a vector of offsets becomes a single instruction. llvmlite gives that the wrong type.
        pointers = builder.gep(base, [places], source_etype=I8)
        pointers.type = ir.VectorType(base.type, lanes)
        words = builder.bitcast(pointers, ir.VectorType(I32.as_pointer(), lanes))
        arguments = [words, I32(1), ir.Constant(ir.VectorType(I1, lanes), [1] * lanes), ir.Constant(offsets.llvm, None)]
        return call_llvm(builder, f"llvm.masked.gather.v{lanes}i32.v{lanes}p0", offsets.llvm, arguments)

    return offsets, emit


@primitive
def three_of_four(vector: Any) -> Any:
    """RGBxRGBx... becomes RGBRGB..., and the last quarter of the lanes is to be ignored."""
    kept = [lane for lane in range(vector.lanes) if lane % 4 != 3]
    picks = lane_list(kept + list(range(len(kept), vector.lanes)))
    return vector, lambda context, builder, value: builder.shuffle_vector(value, value, picks)
