"""Functions that work on each lane of a vector, such as `minimum`, rounding and conversions."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .emit import I8, I32, I64, call_llvm, element_type, lane_list, primitive
from .target import FEATURES, HAS_ROUNDING
from .vector import VectorType, broadcast, common_vector, compare


def _choose(symbol: str, first: Any, second: Any) -> Any:
    vector = common_vector(first, second)
    if vector is None:
        return None

    def emit(context: Any, builder: Any, left: Any, right: Any) -> Any:
        left, right = (
            broadcast(context, builder, left, first, vector),
            broadcast(context, builder, right, second, vector),
        )
        return builder.select(compare(builder, vector, symbol, left, right), left, right)

    return vector, emit


@primitive
def minimum(first: Any, second: Any) -> Any:
    """A NaN in `first` gives `second`."""
    return _choose("<", first, second)


@primitive
def maximum(first: Any, second: Any) -> Any:
    """A NaN in `first` gives `second`."""
    return _choose(">", first, second)


@primitive
def select(mask: Any, if_true: Any, if_false: Any) -> Any:
    vector = common_vector(if_true, if_false)
    if vector is None:
        return None

    def emit(context: Any, builder: Any, condition: Any, first: Any, second: Any) -> Any:
        first = broadcast(context, builder, first, if_true, vector)
        return builder.select(condition, first, broadcast(context, builder, second, if_false, vector))

    return vector, emit


@primitive
def multiply_then_add(first: Any, factor: Any, addend: Any) -> Any:
    """`first * factor + addend` of floats, with the product rounded. The operators fuse the two on CPUs that can."""
    vector = common_vector(first, factor, addend)
    if vector is None:
        return None

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        pairs = zip(values, (first, factor, addend), strict=True)
        left, right, last = (broadcast(context, builder, *pair, vector) for pair in pairs)
        return builder.fadd(builder.fmul(left, right), last)

    return vector, emit


def _float_function(name: str, vector: VectorType) -> Any:
    full_name = f"llvm.{name}.v{vector.lanes}f{vector.dtype.bitwidth}"
    return vector, lambda context, builder, value: call_llvm(builder, full_name, value.type, [value])


@primitive
def absolute(vector: Any) -> Any:
    return _float_function("fabs", vector)


@primitive
def floor(vector: Any) -> Any:
    return _float_function("floor", vector)


@primitive
def rint(vector: Any) -> Any:
    """Round float32 lanes below 2**22 in size to the nearest integer, ties to even."""
    if HAS_ROUNDING:
        return _float_function("rint", vector)
    shifter = ir.Constant(vector.llvm, [1.5 * 2**23] * vector.lanes)  # Adding this rounds, without a call to libm.
    return vector, lambda context, builder, value: builder.fsub(builder.fadd(value, shifter), shifter)


@primitive
def convert(vector: Any, dtype: Any) -> Any:
    """As `astype`: floats are truncated and must fit, integers wrap."""
    result = VectorType(element_type(dtype), vector.lanes)
    words = VectorType(types.int32, vector.lanes)

    def step(builder: Any, value: Any, source: VectorType, target: VectorType) -> Any:
        narrows = target.dtype.bitwidth < source.dtype.bitwidth
        if source.is_float and target.is_float:
            instruction = builder.fptrunc if narrows else builder.fpext
        elif source.is_float or target.is_float:
            instruction = builder.fptosi if source.is_float else builder.sitofp if source.is_signed else builder.uitofp
        else:
            instruction = builder.trunc if narrows else builder.sext if source.is_signed else builder.zext
        return instruction(value, target.llvm)

    def emit(context: Any, builder: Any, value: Any, _: Any) -> Any:
        # CPUs convert only between floats and 32-bit integers.
        if vector.is_float != result.is_float and min(vector.dtype.bitwidth, result.dtype.bitwidth) < 32:
            return step(builder, step(builder, value, vector, words), words, result)
        return step(builder, value, vector, result)

    return result, emit


@primitive
def reinterpret(vector: Any, dtype: Any) -> Any:
    """The same bits as lanes of another type."""
    result = VectorType(element_type(dtype), vector.lanes * vector.dtype.bitwidth // element_type(dtype).bitwidth)
    return result, lambda context, builder, value, _: builder.bitcast(value, result.llvm)


@primitive
def native_half_bits(vector: Any) -> Any:
    """The float16 encodings of float32 lanes. Needs `HAS_HALF_FLOATS`."""
    result, halves = VectorType(types.uint16, vector.lanes), ir.VectorType(ir.HalfType(), vector.lanes)
    return result, lambda context, builder, value: builder.bitcast(builder.fptrunc(value, halves), result.llvm)


@primitive
def first_true(mask: Any) -> Any:
    """The first true lane, or the number of lanes if there is none."""

    def emit(context: Any, builder: Any, value: Any) -> Any:
        bits = builder.bitcast(value, ir.IntType(mask.lanes))
        return builder.zext(builder.cttz(bits, ir.IntType(1)(0)), ir.IntType(64))

    return types.int64, emit


@primitive
def saturate_to_bytes(vectors: Any) -> Any:
    """Truncate a tuple of float32 vectors to uint8, clamping to 0..255. Their lanes must be below 2**31 in size."""
    lanes = vectors.dtype.lanes
    result = types.UniTuple(VectorType(types.uint8, lanes), len(vectors))

    def emit(context: Any, builder: Any, value: Any) -> Any:
        floats = cgutils.unpack_tuple(builder, value)
        if "avx2" in FEATURES and lanes == 8 and len(floats) % 4 == 0:
            levels = [level for at in range(0, len(floats), 4) for level in _packed(builder, floats[at : at + 4])]
        else:
            levels = [_clamped(builder, vector) for vector in floats]
        return context.make_tuple(builder, result, levels)

    return result, emit


def _clamped(builder: Any, floats: Any) -> Any:
    lanes = floats.type.count
    for symbol, limit in ((">", 0.0), ("<", 255.0)):
        limits = ir.Constant(floats.type, [limit] * lanes)
        floats = builder.select(builder.fcmp_ordered(symbol, floats, limits), floats, limits)
    return builder.trunc(builder.fptosi(floats, ir.VectorType(I32, lanes)), ir.VectorType(I8, lanes))


def _packed(builder: Any, four: list[Any]) -> list[Any]:
    """AVX2 can narrow four vectors together in four instructions. LLVM would take six for each vector."""
    words, halves, levels = ir.VectorType(I32, 8), ir.VectorType(ir.IntType(16), 16), ir.VectorType(I8, 32)
    whole = [call_llvm(builder, "llvm.x86.avx.cvtt.ps2dq.256", words, [floats]) for floats in four]
    pairs = [call_llvm(builder, "llvm.x86.avx2.packssdw", halves, whole[at : at + 2]) for at in (0, 2)]
    mixed = builder.bitcast(call_llvm(builder, "llvm.x86.avx2.packuswb", levels, pairs), words)
    ordered = builder.bitcast(builder.shuffle_vector(mixed, mixed, lane_list([0, 4, 1, 5, 2, 6, 3, 7])), levels)
    return [builder.shuffle_vector(ordered, ordered, lane_list(range(at, at + 8))) for at in range(0, 32, 8)]


@primitive
def sum_lanes(vector: Any) -> Any:
    """The sum of a vector of uint8, as an int64."""
    if vector.dtype != types.uint8:
        return None

    def emit(context: Any, builder: Any, value: Any) -> Any:
        words = builder.zext(value, ir.VectorType(I32, vector.lanes))
        return builder.zext(call_llvm(builder, f"llvm.vector.reduce.add.v{vector.lanes}i32", I32, [words]), I64)

    return types.int64, emit
