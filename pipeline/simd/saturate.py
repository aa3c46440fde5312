"""Turning floats into 8-bit levels."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .emit import I8, I32, call_llvm, lane_list, primitive
from .target import FEATURES
from .vector import VectorType


@primitive
def saturate_to_bytes(vectors: Any) -> Any:
    """Truncate a tuple of float32 vectors, whose lanes lie within 2**31, to the nearest that uint8 holds."""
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
    """AVX2 narrows four vectors in four instructions, which LLVM does not find: alone, each takes six."""
    words, halves, levels = ir.VectorType(I32, 8), ir.VectorType(ir.IntType(16), 16), ir.VectorType(I8, 32)
    whole = [call_llvm(builder, "llvm.x86.avx.cvtt.ps2dq.256", words, [floats]) for floats in four]
    pairs = [call_llvm(builder, "llvm.x86.avx2.packssdw", halves, whole[at : at + 2]) for at in (0, 2)]
    mixed = builder.bitcast(call_llvm(builder, "llvm.x86.avx2.packuswb", levels, pairs), words)
    ordered = builder.bitcast(builder.shuffle_vector(mixed, mixed, lane_list([0, 4, 1, 5, 2, 6, 3, 7])), levels)
    return [builder.shuffle_vector(ordered, ordered, lane_list(range(at, at + 8))) for at in range(0, 32, 8)]
