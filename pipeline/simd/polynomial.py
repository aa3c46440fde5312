"""The instructions that CPUs have for CRCs."""

from __future__ import annotations

from typing import Any

from numba import types

from .emit import I8, I32, I64, as_index, call_llvm, primitive


@primitive
def fold(vector: Any, factors: Any) -> Any:
    """The sum of the carry-less products of two pairs of 64-bit lanes. Needs `HAS_CARRYLESS_MULTIPLY`."""

    def emit(context: Any, builder: Any, left: Any, right: Any) -> Any:
        low, high = (call_llvm(builder, "llvm.x86.pclmulqdq", left.type, [left, right, I8(half)]) for half in (0, 17))
        return builder.xor(low, high)

    return vector, emit


@primitive
def crc_instruction(state: Any, word: Any) -> Any:
    """Advance a CRC-32 by eight bytes. Needs `HAS_CRC_INSTRUCTION`."""

    def emit(context: Any, builder: Any, crc: Any, data: Any) -> Any:
        narrow = builder.trunc(as_index(context, builder, crc, state), I32)
        return builder.zext(call_llvm(builder, "llvm.aarch64.crc32x", I32, [narrow, data]), I64)

    return types.int64, emit
