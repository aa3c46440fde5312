"""Instructions for bytes and 16-bit fixed-point numbers that LLVM does not find on its own.

Each has a version for x86, one for NEON and a portable one, and all three give the same result. As on x86, those that
move data do so within each 16 bytes of a vector, so a wide vector behaves as several narrow ones side by side.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .emit import I8, I32, I64, call_llvm, lane_list, primitive
from .shuffles import joined
from .target import FEATURES, IS_ARM
from .vector import VectorType, broadcast

#: For each register size in bytes, the x86 feature that it needs and the pattern of its intrinsics' names.
_X86_NAMES = {64: ("avx512bw", "avx512.{}.512"), 32: ("avx2", "avx2.{}"), 16: ("ssse3", "ssse3.{}.128")}


def _by_registers(builder: Any, x86: str, neon: str, portable: Callable[..., Any], first: Any, second: Any) -> Any:
    """Apply an instruction to two vectors, one register at a time. `portable` is given 16 bytes of each."""
    lane_size = first.type.element.width // 8
    size, name = 16, f"llvm.aarch64.neon.{neon}" if IS_ARM and neon else ""
    for register_size, (feature, pattern) in _X86_NAMES.items():
        if feature in FEATURES and first.type.count * lane_size >= register_size:
            size, name = register_size, "llvm.x86." + pattern.format(x86).replace("ssse3.pack", "sse2.pack")
            break
    results = []
    for start in range(0, first.type.count, size // lane_size):
        lanes = lane_list(range(start, start + size // lane_size))
        operands = [builder.shuffle_vector(vector, vector, lanes) for vector in (first, second)]
        result_type = ir.VectorType(I8, size) if x86 == "packuswb" else operands[0].type
        results.append(call_llvm(builder, name, result_type, operands) if name else portable(builder, *operands))
    return joined(builder, results)


def _is_vector_of(dtype: Any, vector: Any) -> bool:
    return isinstance(vector, VectorType) and vector.dtype == dtype and vector.lanes * dtype.bitwidth % 128 == 0


def _filled(vector: Any, number: int) -> Any:
    return ir.Constant(vector.type, [number] * vector.type.count)


@primitive
def shuffle_bytes(data: Any, picks: Any) -> Any:
    """Within each 16 bytes, `data[picks]`. A pick is 0 to 15, or 0x80 for a zero."""
    if not (_is_vector_of(types.uint8, data) and picks == data):
        return None

    def portable(builder: Any, source: Any, places: Any) -> Any:
        result, within = source, builder.and_(places, _filled(places, 15))
        for lane in map(I32, range(16)):
            byte = builder.extract_element(source, builder.extract_element(within, lane))
            result = builder.insert_element(result, byte, lane)
        return builder.select(builder.icmp_signed("<", places, _filled(places, 0)), _filled(source, 0), result)

    return data, lambda context, builder, *both: _by_registers(builder, "pshuf.b", "tbl1.v16i8", portable, *both)


def _shifted_product(builder: Any, first: Any, second: Any, addend: int, shift: int) -> Any:
    wide = ir.VectorType(I32, first.type.count)
    product = builder.mul(builder.sext(first, wide), builder.sext(second, wide))
    return builder.trunc(
        builder.ashr(builder.add(product, _filled(product, addend)), _filled(product, shift)), first.type
    )


@primitive
def multiply_high(vector: Any, factor: Any) -> Any:
    """`vector * factor >> 16` for int16 lanes, without overflow. `factor` may be a scalar."""
    if not _is_vector_of(types.int16, vector):
        return None

    def emit(context: Any, builder: Any, first: Any, second: Any) -> Any:
        return _shifted_product(builder, first, broadcast(context, builder, second, factor, vector), 0, 16)

    return vector, emit


@primitive
def multiply_rounded(vector: Any, factor: Any) -> Any:
    """`vector * factor / 2**15` for int16 lanes, with halves rounded up. `factor` may be a scalar.

    CPUs disagree about -32768 times -32768, so a factor must not be -32768.
    """
    if not _is_vector_of(types.int16, vector):
        return None

    def portable(builder: Any, first: Any, second: Any) -> Any:
        return _shifted_product(builder, first, second, 1 << 14, 15)

    def emit(context: Any, builder: Any, first: Any, second: Any) -> Any:
        second = broadcast(context, builder, second, factor, vector)
        return _by_registers(builder, "pmul.hr.sw", "sqrdmulh.v8i16", portable, first, second)

    return vector, emit


@primitive
def add_saturating(first: Any, second: Any) -> Any:
    """Add int16 lanes. A sum that does not fit becomes the nearest number that does."""
    if not (_is_vector_of(types.int16, first) and second == first):
        return None
    name = f"llvm.sadd.sat.v{first.lanes}i16"
    return first, lambda context, builder, *both: call_llvm(builder, name, first.llvm, both)


@primitive
def narrow_to_bytes(first: Any, second: Any) -> Any:
    """Clamp int16 lanes to 0..255. Each 16 bytes of the result are eight lanes of `first`, then eight of `second`."""
    if not (_is_vector_of(types.int16, first) and second == first):
        return None

    def portable(builder: Any, *halves: Any) -> Any:
        levels = joined(builder, halves)
        for symbol, limit in ((">", _filled(levels, 0)), ("<", _filled(levels, 255))):
            levels = builder.select(builder.icmp_signed(symbol, levels, limit), levels, limit)
        return builder.trunc(levels, ir.VectorType(I8, 16))

    result = VectorType(types.uint8, 2 * first.lanes)
    return result, lambda context, builder, *both: _by_registers(builder, "packuswb", "", portable, *both)


@primitive
def zip_lanes(first: Any, second: Any) -> Any:
    """Within each 16 bytes, (abcd, ABCD) becomes (aAbB, cCdD)."""
    if not (isinstance(first, VectorType) and _is_vector_of(first.dtype, first) and second == first):
        return None
    result, group = types.UniTuple(first, 2), 128 // first.dtype.bitwidth
    low = [n - n % group + n % group // 2 + n % 2 * first.lanes for n in range(first.lanes)]

    def emit(context: Any, builder: Any, *both: Any) -> Any:
        halves = [builder.shuffle_vector(*both, lane_list([n + start for n in low])) for start in (0, group // 2)]
        return context.make_tuple(builder, result, halves)

    return result, emit


@primitive
def join(low: Any, high: Any) -> Any:
    """One vector with the lanes of `low`, then those of `high`."""
    if not (isinstance(low, VectorType) and high == low):
        return None
    return VectorType(low.dtype, 2 * low.lanes), lambda context, builder, *both: joined(builder, both)


def aligned_constant(data: bytes) -> Any:
    """An intrinsic that gives the address of these bytes, which start a cache line.

    numba aligns a constant array only to its elements, so vector loads from it would straddle cache lines.
    """

    def emit(context: Any, builder: Any) -> Any:
        constant = cgutils.make_bytearray(data)
        variable = cgutils.global_constant(builder.module, builder.module.get_unique_name("table"), constant)
        variable.align = 64
        return builder.ptrtoint(variable, I64)

    @primitive
    def address() -> Any:
        return types.int64, emit

    return address
