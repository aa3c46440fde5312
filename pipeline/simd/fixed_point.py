"""Arithmetic on int16 lanes that hold fixed-point numbers. Every CPU gives the same results."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

from .emit import I32, call_llvm, lane_list, primitive
from .target import FEATURES, IS_ARM
from .vector import VectorType, broadcast, common_vector

# The CPU's rounding multiplications by their number of lanes, widest first.
_MULTIPLICATIONS = {
    lanes: name
    for lanes, name, is_present in (
        (32, "llvm.x86.avx512.pmul.hr.sw.512", "avx512bw" in FEATURES),
        (16, "llvm.x86.avx2.pmul.hr.sw", "avx2" in FEATURES),
        (8, "llvm.x86.ssse3.pmul.hr.sw.128", "ssse3" in FEATURES),
        (8, "llvm.aarch64.neon.sqrdmulh.v8i16", IS_ARM),
    )
    if is_present
}


def _rounded_product(builder: Any, left: Any, right: Any) -> Any:
    lanes = left.type.count
    if lanes in _MULTIPLICATIONS:
        return call_llvm(builder, _MULTIPLICATIONS[lanes], left.type, [left, right])
    if any(lanes % (2 * native) == 0 for native in _MULTIPLICATIONS):
        picks = lane_list(range(lanes // 2)), lane_list(range(lanes // 2, lanes))
        low, high = (
            _rounded_product(builder, *(builder.shuffle_vector(value, value, pick) for value in (left, right)))
            for pick in picks
        )
        return builder.shuffle_vector(low, high, lane_list(range(lanes)))
    wide = ir.VectorType(I32, lanes)
    product = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
    rounded = builder.add(product, ir.Constant(wide, [1 << 14] * lanes))
    return builder.trunc(builder.ashr(rounded, ir.Constant(wide, [15] * lanes)), left.type)


@primitive
def multiply_fraction(values: Any, fractions: Any) -> Any:
    """`values * fractions / 2**15`, rounded half up. CPUs differ if both are -2**15, so one of them must not be."""
    vector = common_vector(values, fractions)
    if vector is None or vector.dtype != types.int16:
        return None

    def emit(context: Any, builder: Any, left: Any, right: Any) -> Any:
        return _rounded_product(builder, left, broadcast(context, builder, right, fractions, vector))

    return vector, emit


@primitive
def add_saturating(first: Any, second: Any) -> Any:
    """Add two int16 vectors. A sum that does not fit becomes the nearest number that does."""
    if first != second or not isinstance(first, VectorType) or first.dtype != types.int16:
        return None
    name = f"llvm.sadd.sat.v{first.lanes}i16"
    return first, lambda context, builder, left, right: call_llvm(builder, name, left.type, [left, right])
